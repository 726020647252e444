"""Reads and encodes images together with the metadata that protection must preserve."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin

from ..errors import ImageError
from ..images.color import SRGB, convert_mode, convert_to_srgb
from ..images.loading import ImageLimits, count_frames, normalize_frame, open_image_file
from ..images.png import encode_chunk, iterate_chunks
from .attribution import AttributionMetadata, read_attribution
from .stealth import remove_stealth_payload

PROTECTION_LIMITS = ImageLimits(
    80, 1_000, 250, "Protect it at the size at which you will publish it."
)
_MIN_IMAGE_SIZE = 32
_GRAYSCALE_MODES = ("1", "L", "LA")
_COLOR_CHUNK_TYPES = (b"cICP", b"mDCV", b"cLLI", b"sRGB", b"gAMA", b"cHRM")
_PNG_HEADER_END = 33
_SRGB_CICP_CODES = bytes((1, 13, 0, 1))
_PAGED_FORMATS = ("TIFF", "HEIF")
_NEW_SUBFILE_TYPE, _REDUCED_RESOLUTION = 254, 1  # a TIFF tag, and its bit for a thumbnail
_COMPARISON_SIZE = (16, 16)
_MAX_THUMBNAIL_ERROR = 0.4  # relative to the page's standard deviation, at `_COMPARISON_SIZE`


@dataclass(frozen=True)
class AnimationTiming:
    frame_durations_ms: tuple[float, ...]
    loop_count: int
    """How many times the animation plays. 0 means indefinitely."""
    has_default_image: bool = False
    """Whether the first frame is an APNG fallback image that is not part of the animation."""


@dataclass(frozen=True)
class ImageFileMetadata:
    """The properties of an image file other than its pixels."""

    name: str = ""
    is_grayscale: bool = False
    icc_profile: bytes | None = None
    color_chunks: tuple[tuple[bytes, bytes], ...] = ()
    """The (type, data) of the PNG chunks that define a color space without an ICC profile."""
    dpi: tuple[float, float] | None = None
    attribution: AttributionMetadata = field(default_factory=AttributionMetadata)
    timing: AnimationTiming | None = None
    """None for a still image."""
    note: str = ""
    """Tells the user what could not be preserved."""


def read_source_image(path: Path) -> tuple[list[Image.Image], ImageFileMetadata]:
    """Return the frames and the metadata of an image file, without any generation data.

    EXIF orientation is applied, and the frames are all RGB or all RGBA.

    Raises:
        ImageError: The file is unreadable, has several pages, or is too small or too large.
    """
    with open_image_file(path, PROTECTION_LIMITS) as file:
        frame_count = count_frames(file)
        if frame_count > 1 and file.format in _PAGED_FORMATS:
            file.seek(_find_main_page(file, path.name))
            frame_count = 1
        ensure_protectable(file.size, path.name)
        note = "Saved with 8 bits a channel." if _has_high_bit_depth(file) else ""
        frames, timing = (
            _read_animation(file, frame_count)
            if frame_count > 1
            else ([normalize_frame(file)], None)
        )
        profile = file.info.get("icc_profile")
        if frames[0].mode in ("CMYK", "LAB"):
            note = f"Converted from {frames[0].mode} to sRGB."
            frames, profile = [convert_to_srgb(frames[0], profile)], SRGB.tobytes()
        has_gray_mode = all(frame.mode in _GRAYSCALE_MODES for frame in frames)
        mode = "RGBA" if any(frame.has_transparency_data for frame in frames) else "RGB"
        has_payload = False
        for index in range(frame_count):
            frame = convert_mode(frames[index], mode)
            frames[index] = remove_stealth_payload(frame)
            frames[index].info = {}
            has_payload |= frames[index] is not frame
        attribution_metadata = read_attribution(file, is_generated=has_payload)
        if attribution_metadata.is_generated:
            note = f"{note} Removed the generator's data, and any title or description.".strip()
        return frames, ImageFileMetadata(
            name=path.stem,
            is_grayscale=has_gray_mode,
            icc_profile=profile,
            color_chunks=_read_color_chunks(path) if file.format == "PNG" else (),
            dpi=_parse_dpi(file.info),
            attribution=attribution_metadata,
            timing=timing,
            note=note,
        )


def _find_main_page(file: Image.Image, name: str) -> int:
    """Return the index of the largest page. Raises `ImageError` unless the rest are thumbnails.

    Not every scanner flags its thumbnail, so a much smaller copy of the page counts as one too.
    """
    pages = []
    for index in range(count_frames(file)):
        file.seek(index)
        PROTECTION_LIMITS.validate_size(name, file.size, count_frames(file))
        is_flagged = getattr(file, "tag_v2", {}).get(_NEW_SUBFILE_TYPE, 0) & _REDUCED_RESOLUTION
        downscaled = np.asarray(normalize_frame(file).convert("L").resize(_COMPARISON_SIZE), float)
        pages.append((file.width * file.height, index, is_flagged, downscaled))
    (main_area, main_index, _, main_downscaled), *other_pages = sorted(
        pages, key=lambda page: -page[0]
    )
    for area, _, is_flagged, downscaled in other_pages:
        is_copy = (
            np.abs(downscaled - main_downscaled).mean()
            <= _MAX_THUMBNAIL_ERROR * main_downscaled.std()
        )
        if not ((is_copy and area <= main_area / 2) or (is_flagged and area < main_area)):
            raise ImageError(f"{name} has several pages. Save each page as a separate image.")
    return main_index


def is_jpeg(path: Path) -> bool:
    """Return whether the file's header is a JPEG's. Raises `ImageError` if it is unreadable."""
    with open_image_file(path, PROTECTION_LIMITS) as file:
        return file.format in ("JPEG", "MPO")


def ensure_protectable(size: tuple[int, int], name: str) -> None:
    """Raise `ImageError`, naming `name`, if (width, height) `size` is too small or too large."""
    PROTECTION_LIMITS.validate_size(name, size)
    if min(size) < _MIN_IMAGE_SIZE:
        raise ImageError(
            f"{name} is under {_MIN_IMAGE_SIZE} pixels on one side. Use a larger copy."
        )


def encode_artwork(
    frames: Sequence[Image.Image], metadata: ImageFileMetadata, as_jpeg: bool
) -> bytes:
    """Return `frames` and `metadata` as a JPEG or PNG file. No protection setting is written.

    Raises:
        ImageError: `as_jpeg` is set, and JPEG cannot hold the frames or the metadata.
    """
    profile = metadata.icc_profile
    if metadata.is_grayscale:  # a grayscale ICC profile is invalid for color pixels
        if all(map(is_grayscale, frames)):
            frames = [frame.convert("LA" if frame.mode == "RGBA" else "L") for frame in frames]
        else:
            profile = None
    options: dict[str, Any] = {"icc_profile": profile}
    if metadata.dpi:
        options["dpi"] = metadata.dpi
    return (
        _encode_jpeg(frames, metadata, options)
        if as_jpeg
        else _encode_png(frames, metadata, options)
    )


def is_grayscale(image: Image.Image) -> bool:
    """Return whether the three color channels of an RGB or RGBA image are identical."""
    red, green, blue = image.split()[:3]
    return red.tobytes() == green.tobytes() == blue.tobytes()


def _encode_jpeg(
    frames: Sequence[Image.Image], metadata: ImageFileMetadata, options: dict[str, Any]
) -> bytes:
    if len(frames) > 1:
        raise ImageError("JPEG cannot hold an animation. Choose png.")
    if (
        not metadata.icc_profile
        and dict(metadata.color_chunks).get(b"cICP", _SRGB_CICP_CODES) != _SRGB_CICP_CODES
    ):
        raise ImageError("JPEG would lose this image's wide or HDR colors. Choose png.")
    file = io.BytesIO()
    frames[0].save(
        file,
        "JPEG",
        quality=95,
        subsampling=0,
        **options,
        **metadata.attribution.get_jpeg_save_options(),
    )
    return file.getvalue()


def _encode_png(
    frames: Sequence[Image.Image], metadata: ImageFileMetadata, options: dict[str, Any]
) -> bytes:
    if len(frames) > 1 and (timing := metadata.timing):
        options = options | {
            "save_all": True,
            "append_images": frames[1:],
            "duration": timing.frame_durations_ms[timing.has_default_image :],
            "loop": timing.loop_count,
            "default_image": timing.has_default_image,
            "disposal": PngImagePlugin.Disposal.OP_NONE,
            "blend": PngImagePlugin.Blend.OP_SOURCE,
        }
    file = io.BytesIO()
    frames[0].save(
        file, "PNG", compress_level=3, **options, **metadata.attribution.get_png_save_options()
    )
    # Insert the color chunks directly, because Pillow omits chunk types that it does not know.
    color_chunk_bytes = b"".join(encode_chunk(*chunk) for chunk in metadata.color_chunks)
    content = file.getvalue()
    return content[:_PNG_HEADER_END] + color_chunk_bytes + content[_PNG_HEADER_END:]


def _read_animation(
    file: Image.Image, frame_count: int
) -> tuple[list[Image.Image], AnimationTiming]:
    stored_loop_count, has_default_image = (
        file.info.get("loop"),
        bool(file.info.get("default_image")),
    )
    play_count = stored_loop_count or 0
    if file.format == "GIF" and stored_loop_count != 0:  # GIF counts repeats, not plays
        play_count += 1
    frames, durations_ms = [], []
    for index in range(frame_count):
        file.seek(index)
        frames.append(normalize_frame(file))
        durations_ms.append(file.info.get("duration", 0))
    return frames, AnimationTiming(tuple(durations_ms), play_count, has_default_image)


def _has_high_bit_depth(file: Any) -> bool:
    """Return whether the file has more than 8 bits per channel.

    Pillow reads 16-bit color as 8-bit, so the depth shows only in its decoder's arguments.
    """
    if "bit_depth" in file.info:  # PSD and HEIC
        return bool(file.info["bit_depth"] > 8)
    return file.mode.startswith(("I", "F")) or any(";16" in str(tile[3]) for tile in file.tile)


def _read_color_chunks(path: Path) -> tuple[tuple[bytes, bytes], ...]:
    with path.open("rb") as file:
        chunks = {
            chunk_type: file.read(length)
            for chunk_type, length in iterate_chunks(file)
            if chunk_type in _COLOR_CHUNK_TYPES
        }
    return tuple(chunks.items())


def _parse_dpi(info: dict[Any, Any]) -> tuple[float, float] | None:
    try:
        x_dpi, y_dpi = map(float, info.get("dpi", (0, 0)))
    except (TypeError, ValueError, ZeroDivisionError):  # from a malformed EXIF tag
        return None
    return (x_dpi, y_dpi) if 1 < x_dpi < 2**16 and 1 < y_dpi < 2**16 else None
