"""Tolerant EXIF reading: corrupt tags are ignored and the others still apply."""

import contextlib
from typing import Any

from PIL import ExifTags, Image

_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_ORIENTATION_INFO_KEYS = ("exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp")


def read_exif(image: Image.Image) -> dict[int, Any]:
    """Return the readable tags of IFD0 and the Exif IFD."""
    if image.format == "PNG":  # `getexif` decodes it, and a decoding error must not be suppressed
        image.load()
    tags: dict[int, Any] = {}
    with contextlib.suppress(Exception):  # Pillow raises many types for a corrupt block
        exif = image.getexif()
        for tag in list(exif):
            with contextlib.suppress(Exception):
                tags[tag] = exif[tag]
        tags = exif.get_ifd(ExifTags.IFD.Exif) | tags
    return tags


def apply_orientation(image: Image.Image) -> Image.Image:
    """Return an upright copy, without the metadata that would rotate it again.

    `ImageOps.exif_transpose` also serializes the EXIF block, which fails on any malformed tag.
    """
    image.load()
    # Photoshop stores its pixels upright, regardless of the orientation tag.
    orientation = 1 if image.format == "PSD" else read_exif(image).get(ExifTags.Base.Orientation, 1)
    method = _TRANSPOSITIONS.get(orientation)
    result = image.copy() if method is None else image.transpose(method)
    result.info = {
        key: value for key, value in image.info.items() if key not in _ORIENTATION_INFO_KEYS
    }
    return result
