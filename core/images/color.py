"""Conversion of images with an ICC profile to sRGB."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))
_PROFILE_MODES = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK", "LAB": "LAB"}
_SRGB_TOLERANCE_LEVELS = 2


def convert_to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Convert `image` from the ICC `profile` to sRGB, in mode RGBA if transparent, else RGB."""
    rgb_image = convert_mode(image, "RGBA" if image.has_transparency_data else "RGB")
    mode = _PROFILE_MODES.get(image.mode, "RGB")
    if not (transform := profile and _build_srgb_transform(profile, mode)):
        return rgb_image
    srgb_image = transform.apply(convert_mode(image if mode != "RGB" else rgb_image, mode))
    if rgb_image.mode == "RGBA":
        srgb_image.putalpha(rgb_image.getchannel("A"))
    return srgb_image


def convert_mode(image: Image.Image, mode: str) -> Image.Image:
    """Return `image` in `mode`. Unlike `Image.convert`, do not copy it if the mode matches."""
    return image if image.mode == mode else image.convert(mode)


@lru_cache(maxsize=8)
def _build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from `profile` to sRGB, or None if the profile is equivalent to sRGB.

    A corrupt profile, or one that does not fit `mode`, also gives None, as image viewers ignore it.
    """
    try:
        transform: ImageCms.ImageCmsTransform = ImageCms.buildTransform(
            io.BytesIO(profile), SRGB, mode, "RGB"
        )
    except ImageCms.PyCMSError:
        return None
    samples = Image.frombytes(mode, (32, 32), np.random.default_rng(0).bytes(4 * 32 * 32))
    difference = np.asarray(transform.apply(samples), int) - np.asarray(samples.convert("RGB"))
    return transform if np.abs(difference).max() > _SRGB_TOLERANCE_LEVELS else None
