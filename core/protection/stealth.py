"""Removes "stealth pnginfo": generation settings stored in the low bits of alpha or of RGB.

NovelAI, Forge and extensions of both hosts write a signature, a 32-bit length and the payload,
column by column from the top left. Removal changes a value by at most one level.
"""

import re

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_SIGNATURE_BITS = np.unpackbits(np.frombuffer(b"stealth_", np.uint8))
_LENGTH_OFFSET_BITS, _HEADER_BITS = 8 * len("stealth_rgbinfo"), 8 * len("stealth_rgbinfo") + 32
# Payload bits in opaque alpha. They remain after a crop or an erasure destroys the signature.
_ALPHA_NOISE = re.compile(rb"\xfe\xff{1,8}(?:\xfe{1,8}\xff{1,8}){11}")
_LOW_BIT = [value & 1 for value in range(256)]
# The values 0 and 255 map to themselves.
_HIGH_BIT_AS_LOW_BIT = [value & 0xFE | value >> 7 for value in range(256)]


def remove_stealth_payload(image: Image.Image) -> Image.Image:
    """Return a copy of an RGB or RGBA image without its payload, or `image` if it has none.

    A payload is also found after the image was flipped, rotated or pasted onto a larger canvas.
    """
    bands = list(image.split())
    has_alpha_payload = image.mode == "RGBA" and _has_alpha_payload(bands[3])
    column_count = _count_color_payload_columns(bands[:3])
    if not (has_alpha_payload or column_count):
        return image
    if has_alpha_payload:
        bands[3] = bands[3].point(_HIGH_BIT_AS_LOW_BIT)
    for band in bands[:3] if column_count else ():
        band.paste(band.crop((0, 0, column_count, image.height)).point(_HIGH_BIT_AS_LOW_BIT))
    return Image.merge(image.mode, bands)


def _has_alpha_payload(alpha: Image.Image) -> bool:
    if any(map(_ALPHA_NOISE.search, _serialize_both_axes(alpha))):
        return True
    return _contains_signature(alpha.point(_LOW_BIT), _SIGNATURE_BITS)


def _count_color_payload_columns(bands: list[Image.Image]) -> int:
    """Return how many columns, from the left, may hold a payload: all, if it was moved."""
    red, green, blue = (np.asarray(band) for band in bands)
    codes = (red & 1) << 2 | (green & 1) << 1 | blue & 1
    signature = np.packbits(_SIGNATURE_BITS[:-1].reshape(-1, 3), axis=1)[:, 0] >> 5
    if not _contains_signature(Image.fromarray(codes), signature):
        return 0
    height, width = codes.shape
    first_codes = np.asarray(codes.T.flat[:_HEADER_BITS], np.uint8)
    if not np.array_equal(first_codes[: len(signature)], signature):
        return int(width)
    bits = np.unpackbits(first_codes[:, None], axis=1)[:, 5:].ravel()
    length = int.from_bytes(np.packbits(bits[_LENGTH_OFFSET_BITS:_HEADER_BITS]).tobytes(), "big")
    return int(min((_HEADER_BITS + length) // (3 * height) + 1, width))


def _contains_signature(codes: Image.Image, signature: NDArray[np.uint8]) -> bool:
    patterns = signature.tobytes(), signature[::-1].tobytes()
    return any(pattern in data for data in _serialize_both_axes(codes) for pattern in patterns)


def _serialize_both_axes(band: Image.Image) -> tuple[bytes, bytes]:
    return band.transpose(Image.Transpose.TRANSPOSE).tobytes(), band.tobytes()
