"""In-memory PNG and JPEG encoding."""

import io
from typing import Any

from PIL import Image


def encode_png(image: Image.Image) -> bytes:
    """Return `image` as PNG bytes."""
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()


def encode_jpeg(image: Image.Image, max_size: int | None = None, **options: Any) -> bytes:
    """Return RGB JPEG bytes without metadata, which can hold a prompt, workflow or location.

    Args:
        image: An image in any mode. It is not modified.
        max_size: If set, the maximum width and height in pixels.
        options: Pillow's JPEG save options.
    """
    rgb_image, buffer = image.convert("RGB"), io.BytesIO()
    rgb_image.info = {}
    if max_size:
        rgb_image.thumbnail((max_size, max_size))
    rgb_image.save(buffer, "JPEG", **options)
    return buffer.getvalue()
