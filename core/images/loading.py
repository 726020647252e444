"""Image file loading with size limits, EXIF orientation, sRGB conversion and alpha flattening."""

import contextlib
import threading
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile, UnidentifiedImageError

from ..errors import ImageError, summarize_error
from ..storage.file_types import describe_unsupported_file
from .background import choose_background
from .color import convert_mode, convert_to_srgb
from .exif import apply_orientation
from .formats import open_image
from .jpeg import restore_end_marker


@dataclass(frozen=True)
class ImageLimits:
    """Size limits that are checked before an image is decoded."""

    max_megapixels: int
    max_frames: int
    max_total_megapixels: int
    remedy: str
    """The sentence that ends the message when `max_megapixels` is exceeded."""

    def validate_size(self, name: str, size: tuple[int, int], frame_count: int = 1) -> None:
        """Raise `ImageError` if `frame_count` frames of `size` (width, height) exceed a limit."""
        megapixels = size[0] * size[1] / 10**6
        if megapixels > self.max_megapixels:
            raise self.build_size_error(name)
        if frame_count > self.max_frames:
            raise ImageError(f"{name} has over {self.max_frames:,} frames. Split it up.")
        if frame_count * megapixels > self.max_total_megapixels:
            raise ImageError(
                f"The frames of {name} have over {self.max_total_megapixels:,} megapixels "
                "together. Split it up."
            )

    def build_size_error(self, name: str) -> ImageError:
        """Return the error for a frame over `max_megapixels`."""
        return ImageError(f"{name} has over {self.max_megapixels} megapixels. {self.remedy}")


DEFAULT_IMAGE_LIMITS = ImageLimits(150, 5_000, 12_000, "Check a smaller copy.")
# Decoding changes process-wide state: a flag of Pillow's, and the warning filters.
_decoder_lock = threading.RLock()


def read_frames(path: Path) -> Iterator[Image.Image]:
    """Yield each frame of an image file as an upright sRGB image in mode RGB.

    Raises:
        ImageError: The file is missing, unsupported, corrupt or over `DEFAULT_IMAGE_LIMITS`.
    """
    with contextlib.ExitStack() as stack:
        with _wrap_decoder_errors(path):
            file = stack.enter_context(_open_within_limits(path, DEFAULT_IMAGE_LIMITS))
            frame_count = count_frames(file)
        for index in range(frame_count):
            with _wrap_decoder_errors(path):
                DEFAULT_IMAGE_LIMITS.validate_size(path.name, file.size, frame_count)
                if index != file.tell():  # a HEIC file opens at its primary image
                    file.seek(index)
                frame = flatten_alpha(
                    convert_to_srgb(normalize_frame(file), file.info.get("icc_profile"))
                )
            yield frame


@contextlib.contextmanager
def open_image_file(
    path: Path, limits: ImageLimits = DEFAULT_IMAGE_LIMITS
) -> Iterator[Image.Image]:
    """Open an image within `limits`. Any exception in the `with` block becomes `ImageError`."""
    with _wrap_decoder_errors(path, limits), _open_within_limits(path, limits) as file:
        yield file


@contextlib.contextmanager
def _wrap_decoder_errors(path: Path, limits: ImageLimits = DEFAULT_IMAGE_LIMITS) -> Iterator[None]:
    """Make Pillow reject truncated files, and convert decoder exceptions to `ImageError`."""
    try:
        with _configure_pillow():
            yield
    except ImageError:
        raise
    except Image.DecompressionBombError as error:
        raise limits.build_size_error(path.name) from error
    except MemoryError as error:
        raise ImageError(
            f"There is not enough memory for {path.name}. Close other programs, or use a smaller "
            "copy."
        ) from error
    except FileNotFoundError as error:
        raise ImageError(f"{path} does not exist. Check the path.") from error
    except UnidentifiedImageError as error:
        raise ImageError(describe_unsupported_file(path.name)) from error
    except ImportError as error:
        raise ImageError(
            f"{path.name} needs a library that does not load ({summarize_error(error)}). "
            "Run Copyward's install.py again, or save the image as PNG."
        ) from error
    except Exception as error:  # decoders raise many exception types for a corrupt file
        raise ImageError(
            f"{path.name} cannot be read ({summarize_error(error)}). Save or copy it again."
        ) from error


@contextlib.contextmanager
def _configure_pillow() -> Iterator[None]:
    """Hold `_decoder_lock`, reject truncated files, and ignore size and metadata warnings."""
    with _decoder_lock, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        # A host's other plugins enable this flag, which would let a truncated image pass as whole.
        previous_setting, ImageFile.LOAD_TRUNCATED_IMAGES = ImageFile.LOAD_TRUNCATED_IMAGES, False
        try:
            yield
        finally:
            ImageFile.LOAD_TRUNCATED_IMAGES = previous_setting


def read_image(path: Path) -> Image.Image:
    """Return the first frame from `read_frames`. Raises `ImageError`."""
    return next(read_frames(path))


@contextlib.contextmanager
def _open_within_limits(path: Path, limits: ImageLimits) -> Iterator[Image.Image]:
    with open_image(path) as file:
        limits.validate_size(path.name, file.size, count_frames(file))
        yield restore_end_marker(file, path) if file.format in ("JPEG", "MPO") else file


def has_image_header(path: Path) -> bool:
    """Return whether the file starts with a supported image header, regardless of its suffix."""
    try:
        with _wrap_decoder_errors(path):
            open_image(path).close()
    except ImageError as error:
        return isinstance(error.__cause__, Image.DecompressionBombError | MemoryError)
    return True


def count_frames(file: Image.Image) -> int:
    """Return the number of animation frames or pages in an open image file."""
    # Additional PSD frames are layers, and additional MPO frames are camera previews.
    return 1 if file.format in ("PSD", "MPO") else getattr(file, "n_frames", 1)


def normalize_frame(frame: Image.Image) -> Image.Image:
    """Return an upright copy of `frame` with 8 bits per channel. Raises `ImageError` if too big."""
    # A later page may be larger than the first.
    DEFAULT_IMAGE_LIMITS.validate_size("The image", frame.size)
    image = apply_orientation(frame)
    if image.mode.startswith(("I", "F")):  # converting these directly clips them to white
        levels = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0)
        # (maximum value, white level) pairs. Floating-point highlights may exceed white.
        ranges = ((16 if image.mode == "F" else 1, 1), (255, 255), (65535, 65535))
        max_level = levels.max()
        white_level = next((level for limit, level in ranges if max_level <= limit), max_level)
        transparent_level = image.info.get("transparency")
        image = Image.fromarray(
            (levels.clip(0, white_level) * (255 / white_level)).round().astype(np.uint8)
        )
        if isinstance(transparent_level, int):
            image.putalpha(Image.fromarray(levels != transparent_level).convert("L"))
    return image


def flatten_alpha(image: Image.Image) -> Image.Image:
    """Return `image` in mode RGB, composited on the gray level from `choose_background`."""
    if not image.has_transparency_data:
        return convert_mode(image, "RGB")
    image = convert_mode(image, "RGBA")
    alpha = image.getchannel("A")
    if not alpha.getbbox():  # some programs write an all-zero alpha channel and ignore it
        return image.convert("RGB")
    background = Image.new("RGB", image.size, (choose_background(image),) * 3)
    background.paste(image, mask=alpha)
    return background
