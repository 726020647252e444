"""Image quality metrics: PSNR, and SSIM (Wang et al., 2004) over 7 x 7 windows."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.ndimage import uniform_filter

from .interface import FloatMap, PixelArray

_SSIM_WINDOW_SIZE = 7
_VALID_WINDOW_CENTERS = np.s_[3:-3, 3:-3]  # of the windows that lie entirely inside the image
_CONTRAST_CONSTANT = (0.03 * 255) ** 2
_LUMINANCE_CONSTANT = (0.01 * 255) ** 2
_STRIP_PIXELS = 2**17  # small enough to stay in the processor's cache
_IDENTICAL_PSNR = 100.0


@dataclass(frozen=True)
class ImageQuality:
    """PSNR in dB, and mean SSIM."""

    psnr: float
    ssim: float

    def __str__(self) -> str:
        return f"PSNR {self.psnr:.1f} dB, SSIM {self.ssim:.2f}"


def measure_quality(
    original: PixelArray, distorted: PixelArray, mask: PixelArray | None = None
) -> ImageQuality:
    """Return the quality of `distorted` relative to `original`, in strips to limit memory.

    Args:
        original: Shape (H, W, 3).
        distorted: Shape (H, W, 3).
        mask: Shape (H, W). Only pixels where it is nonzero are measured.
    """
    height, width, _ = original.shape
    included = np.ones((height, width), bool) if mask is None else mask > 0
    squared_error_sum = ssim_sum = 0.0
    for rows in split_rows(height, width):
        window_rows = slice(rows.start, rows.stop + _SSIM_WINDOW_SIZE - 1)
        original_strip, distorted_strip = (
            original[window_rows].astype(np.float32),
            distorted[window_rows].astype(np.float32),
        )
        squared_errors = (
            np.square(distorted_strip - original_strip)[: rows.stop - rows.start]
            * included[rows, :, None]
        )
        ssim_map = (
            _compute_ssim_map(original_strip, distorted_strip)
            * included[window_rows][_VALID_WINDOW_CENTERS][..., None]
        )
        squared_error_sum += float(squared_errors.sum(dtype=np.float64))
        ssim_sum += float(ssim_map.sum(dtype=np.float64))
    value_count, window_count = (
        3 * int(included.sum()),
        3 * int(included[_VALID_WINDOW_CENTERS].sum()),
    )
    psnr = (
        10 * math.log10(255**2 * value_count / squared_error_sum)
        if squared_error_sum
        else _IDENTICAL_PSNR
    )
    return ImageQuality(psnr, ssim_sum / window_count if window_count else 1.0)


def split_rows(height: int, width: int) -> list[slice]:
    """Return row slices that cover an image in strips of about `_STRIP_PIXELS` pixels."""
    row_count = max(32, _STRIP_PIXELS // width)
    return [slice(top, min(top + row_count, height)) for top in range(0, height, row_count)]


def _compute_ssim_map(original_strip: FloatMap, distorted_strip: FloatMap) -> FloatMap:
    """Return the SSIM of each window, of shape (H - 6, W - 6, 3).

    It uses the sum and the difference of the images, which needs four filters instead of five.
    """

    def compute_local_mean(values: FloatMap) -> FloatMap:
        return np.asarray(
            uniform_filter(values, (_SSIM_WINDOW_SIZE, _SSIM_WINDOW_SIZE, 0))[_VALID_WINDOW_CENTERS]
        )

    total, difference = original_strip + distorted_strip, original_strip - distorted_strip
    total_mean_squared = compute_local_mean(total) ** 2
    difference_mean_squared = compute_local_mean(difference) ** 2
    bessel_correction = _SSIM_WINDOW_SIZE**2 / (_SSIM_WINDOW_SIZE**2 - 1)
    total_variance = (compute_local_mean(total**2) - total_mean_squared) * bessel_correction
    difference_variance = (
        compute_local_mean(difference**2) - difference_mean_squared
    ) * bessel_correction
    luminance = 1 - 2 * difference_mean_squared / (
        total_mean_squared + difference_mean_squared + 2 * _LUMINANCE_CONSTANT
    )
    contrast_structure = 1 - 2 * difference_variance / (
        total_variance + difference_variance + 2 * _CONTRAST_CONSTANT
    )
    return np.asarray(luminance * contrast_structure)
