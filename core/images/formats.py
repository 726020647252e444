"""Decoder selection by file signature, without registering plugins in the host's Pillow."""

import io
import re
from pathlib import Path

from PIL import Image, UnidentifiedImageError

from .png import PNG_SIGNATURE, open_png

# An allowlist: Pillow passes some other formats to external programs, unsafe for untrusted files.
_PILLOW_FORMATS = ("JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM", "TGA")
_PSD_SIGNATURE = b"8BPS"
# An ISO base media file with an HEVC image brand, as its major brand or a compatible one.
_HEIC_SIGNATURE = re.compile(rb"(?s).{4}ftyp(.{4})*?he(i[cxms]|v[cxms])")
_SIGNATURE_BYTES = 40
_EXIF_PARSED_ON_OPEN = re.compile(rb"(?s)\xff\xd8\xff|.{4}ftyp(.{4})*?avi[fs]")  # JPEG, AVIF
# Up to the identifier of a JPEG's APP1 segment, or to the type of an AVIF item.
_EXIF_IDENTIFIER = re.compile(rb"(?s)(\xff\xe1..|infe.{8})Exif")


def open_image(path: Path) -> Image.Image:
    """Open an image lazily, reading only its header.

    psd-tools and pillow-heif are imported only when a file needs them. Decoder exceptions
    propagate; `loading.open_image_file` converts them to `ImageError`.
    """
    with path.open("rb") as file:
        signature = file.read(_SIGNATURE_BYTES)
    if signature.startswith(PNG_SIGNATURE):
        return open_png(path)
    if signature.startswith(_PSD_SIGNATURE):
        from .psd import PsdImageFile

        return PsdImageFile(path)
    if _HEIC_SIGNATURE.match(signature):
        from pillow_heif import HeifImageFile

        image: Image.Image = HeifImageFile(path)
        return image
    return open_with_pillow(path, signature)


def open_with_pillow(source: Path | io.BytesIO, signature: bytes) -> Image.Image:
    """Open `source`, whose first bytes are `signature`, as one of `_PILLOW_FORMATS`.

    If a corrupt EXIF block makes opening fail, retry with that block's identifier changed.
    """
    Image.init()
    formats = [name for name in _PILLOW_FORMATS if name in Image.OPEN]
    try:
        return Image.open(source, formats=formats)
    except (UnidentifiedImageError, ValueError, ArithmeticError):
        if not _EXIF_PARSED_ON_OPEN.match(signature):
            raise
    content = source.read_bytes() if isinstance(source, Path) else source.getvalue()
    image = Image.open(io.BytesIO(_EXIF_IDENTIFIER.sub(rb"\1Skip", content, 1)), formats=formats)
    for _, segment in getattr(image, "applist", ()):
        if segment.startswith(b"Skip"):  # its orientation and author may still be readable
            image.info["exif"] = b"Exif" + segment[4:]
    return image
