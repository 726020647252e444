"""Converts images to tensors, and normalizes and resizes them."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

IMAGENET_MEAN_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def images_to_tensor(images: NDArray[np.uint8], device: torch.device) -> Tensor:
    """Return `images` of shape (B, H, W, 3) as a float tensor of shape (B, 3, H, W) in [0, 1]."""
    return torch.tensor(images, device=device).permute(0, 3, 1, 2) / 255


def normalize_pixels(pixels: Tensor, mean_std: Sequence[Sequence[float]]) -> Tensor:
    """Return `pixels` of shape (B, 3, H, W), standardized by per-channel (mean, std)."""
    mean, std = pixels.new_tensor(mean_std)[..., None, None]
    return torch.div(pixels - mean, std)


def resize_pixels(pixels: Tensor, size: int | Sequence[int]) -> Tensor:
    """Return `pixels` of shape (B, C, H, W) resized to `size`, in float32.

    The aspect ratio is not preserved, so nothing is cropped. Older versions of torch do not
    support antialiased bicubic interpolation on MPS.
    """
    resized: Tensor = functional.interpolate(pixels.float(), size, mode="bicubic", antialias=True)
    return resized
