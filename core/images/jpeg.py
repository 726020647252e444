"""Distinguishing a JPEG that lacks only its end-of-image (EOI) marker from a truncated one."""

import hashlib
import io
import os
import re
from pathlib import Path

from PIL import Image

from .formats import open_with_pillow

_EOI = b"\xff\xd9"
_START_OF_SCAN = b"\xff\xda"
# Excludes byte stuffing, fill bytes, and the restart and start-of-image markers: none has a length.
_MARKER_PATTERN = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
_RESTART_MARKERS = [bytes((0xFF, code)) for code in range(0xD0, 0xD8)]
_COEFFICIENT_COUNT = 64
_ZERO_FILL = bytes(16)


def restore_end_marker(image: Image.Image, path: Path) -> Image.Image:
    """Return `image`, which was opened from `path`, or reopen it with the EOI that it lacks.

    libjpeg fills in missing blocks silently once it reads EOI. The data is complete only if the
    scans declare every coefficient and the decoded pixels do not depend on the bytes after it.

    Raises:
        OSError: Pixel data is missing.
    """
    with path.open("rb") as file:
        file.seek(-len(_EOI), os.SEEK_END)
        if file.read() == _EOI:
            return image
    content = path.read_bytes()
    if (coefficient_count := _count_coefficients(content)) is None:
        return image
    if content.endswith(_ZERO_FILL):  # an interrupted download into a preallocated file
        content = content.rstrip(b"\0")
    content = content.removesuffix(b"\xff")
    expected_count = _COEFFICIENT_COUNT * len(image.getbands())
    # The restart markers make a decoder that stopped at the end of an interval continue.
    paddings = [
        b"",
        *(fill.join([b"", *_RESTART_MARKERS, b""]) for fill in (b"Z" * 32, b"\xe7" * 32)),
    ]
    if coefficient_count < expected_count or (
        len({_hash_pixels(content + padding + _EOI) for padding in paddings}) > 1
    ):
        raise OSError("image file is truncated")
    return _open_content(content + _EOI)


def _open_content(content: bytes) -> Image.Image:
    return open_with_pillow(io.BytesIO(content), content)


def _count_coefficients(content: bytes) -> int | None:
    """Count the (component, coefficient) pairs coded at full precision. None if EOI is present."""
    coefficients: set[tuple[int, int]] = set()
    offset = 0
    while marker := _MARKER_PATTERN.search(content, offset):
        if marker[0] == _EOI:
            return None
        start = marker.end()
        offset = start + int.from_bytes(content[start : start + 2], "big")
        if marker[0] == _START_OF_SCAN and start + 8 <= offset < len(content):
            *components, first, last, approximation = content[start + 3 : offset]
            if approximation & 0x0F == 0:  # no lower bit is left for a later scan
                coefficients |= {
                    (component, index)
                    for component in components[::2]
                    for index in range(first, last + 1)
                }
    return len(coefficients)


def _hash_pixels(content: bytes) -> bytes:
    with _open_content(content) as image:
        return hashlib.sha256(image.tobytes()).digest()
