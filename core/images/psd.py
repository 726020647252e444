"""Photoshop PSD and PSB files, through psd-tools. Importing this module imports that library."""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image, ImageChops, ImageFile
from psd_tools import PSDImage
from psd_tools.api.pil_io import get_pil_mode
from psd_tools.constants import Compression, Resource
from psd_tools.psd.color_mode_data import ColorModeData
from psd_tools.psd.header import FileHeader
from psd_tools.psd.image_resources import ImageResources

from .color import convert_to_srgb

_METADATA_RESOURCES = {
    "icc_profile": Resource.ICC_PROFILE,
    "exif": Resource.EXIF_DATA_1,
    "xmp": Resource.XMP_METADATA,
}
_PIXELS_PER_STRIP = 8 * 10**6  # compositing holds about 150 bytes per pixel


@contextlib.contextmanager
def _configure_psd_tools() -> Iterator[None]:
    """Make psd-tools raise for a corrupt channel, and keep its logs off stderr."""
    # Without any handler, `logging` prints a warning for every unknown descriptor key.
    library_logger, handler = logging.getLogger("psd_tools"), logging.NullHandler()
    library_logger.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", message=".*channel replaced with black")
            yield
    finally:
        library_logger.removeHandler(handler)


class PsdImageFile(ImageFile.ImageFile):
    """A lazy Pillow image that decodes pixels in `load`. It is not registered with Pillow."""

    format = "PSD"
    _is_loaded = False

    @_configure_psd_tools()
    def _open(self) -> None:
        assert self.fp
        header = FileHeader.read(self.fp)
        ColorModeData.read(self.fp)
        resources = ImageResources.read(self.fp)
        self._size, self._mode = (header.width, header.height), "RGB"
        self.info["bit_depth"] = header.depth
        for key, resource in _METADATA_RESOURCES.items():
            if value := resources.get_data(resource):
                self.info[key] = value

    def load(self) -> Any:
        if not self._is_loaded:
            assert self.fp
            self.fp.seek(0)
            with _configure_psd_tools():
                image, alpha = _decode_document(PSDImage.open(self.fp))
            if alpha and alpha.getextrema() != (255, 255):
                if image.mode not in ("L", "RGB"):  # Pillow has no alpha variant of these
                    image = convert_to_srgb(image, self.info.pop("icc_profile", None))
                image.putalpha(alpha)
            self.im, self._mode, self._is_loaded = image.im, image.mode, True
        return Image.Image.load(self)


def _decode_document(document: PSDImage) -> tuple[Image.Image, Image.Image | None]:
    """Return the color bands and the alpha band."""
    if document.has_preview():
        image, alpha = _decode_composite(document)
        # Some programs store a blank composite without marking it as a placeholder.
        is_blank = image.getcolors(1) and not (alpha and alpha.getcolors(1) is None)
        if not (is_blank and len(document)):
            return image, alpha
    if not len(document):
        raise OSError("it has neither a composite nor layers")
    return _composite_layers(document)


def _decode_composite(document: PSDImage) -> tuple[Image.Image, Image.Image | None]:
    _ensure_complete_composite(document)
    image = document.topil(apply_icc=False)
    assert image
    if image.mode in ("LA", "RGBA"):
        return image.convert(image.mode[:-1]), image.getchannel("A")
    # An extra channel is transparency, unless it is a saved selection: those have an id above 0.
    resources, band_count = document.image_resources, len(image.getbands())
    channel_ids = resources.get_data(Resource.ALPHA_IDENTIFIERS)
    is_selection = channel_ids[0] if channel_ids else Resource.ALPHA_NAMES_PASCAL in resources
    has_alpha = document.channels > band_count and not is_selection
    alpha = document.topil(band_count) if has_alpha else None
    return image.convert("RGB") if image.mode == "P" else image, alpha


def _ensure_complete_composite(document: PSDImage) -> None:
    """Raise `OSError` if run-length encoded rows are missing, which psd-tools would pad."""
    record = getattr(document, "low_level", None) or document._record
    if record.image_data.compression == Compression.RLE:
        data, dtype = record.image_data.data, ">u2" if document.version == 1 else ">u4"
        row_lengths = np.frombuffer(data, dtype, document.height * document.channels)
        if row_lengths.nbytes + row_lengths.sum(dtype=np.int64) > len(data):
            raise OSError("image file is truncated")


def _composite_layers(document: PSDImage) -> tuple[Image.Image, Image.Image]:
    """Composite the layers in horizontal strips, and return the color bands and alpha band."""
    from psd_tools.composite import composite  # lazy: it imports scipy

    mode = get_pil_mode(document.color_mode)
    band_count, (width, height) = Image.getmodebands(mode), document.size
    pixels = np.empty((height, width, band_count + 1), np.uint8)
    strip_height = max(_PIXELS_PER_STRIP // width, 1)
    for top in range(0, height, strip_height):
        bottom = min(top + strip_height, height)
        color, _, alpha = composite(document, viewport=(0, top, width, bottom))
        pixels[top:bottom, :, :-1] = (color[..., :band_count].clip(0, 1) * 255).round()
        pixels[top:bottom, :, -1:] = (alpha.clip(0, 1) * 255).round()
    *bands, alpha_band = (Image.fromarray(pixels[..., index]) for index in range(band_count + 1))
    image = Image.merge(mode, bands)
    return ImageChops.invert(image) if mode == "CMYK" else image, alpha_band
