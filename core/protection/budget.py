"""Allocates the perturbation budget across pixels, and enforces it on the full-size image."""

from dataclasses import dataclass

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter, minimum_filter

from .interface import FloatMap, PerturbationBounds, PixelArray
from .quality import ImageQuality, measure_quality, split_rows

_SATURATION_CONTRAST = (
    22.0  # the local contrast, in 8-bit levels, at which texture masking saturates
)
_FLAT_REGION_WEIGHT = 0.25
_IRRELEVANT_REGION_WEIGHT = 0.6
_MAX_CHROMA_WEIGHT = 0.4
_SATURATION_CHROMA = (
    4.0  # the mean |channel - gray|, in levels, that gets the maximum chroma weight
)


@dataclass(frozen=True)
class PerturbationBudget:
    """The limits on the visible change to an image."""

    max_pixel_delta: float
    """The L-infinity bound, in 8-bit levels."""
    min_quality: ImageQuality

    @classmethod
    def from_strength(cls, strength: float) -> "PerturbationBudget":
        """Return the budget for `strength` in [0, 1]. Adding 0.5 doubles the amplitude."""
        amplitude = 4 ** (strength - 0.5)
        min_psnr = 27.5 - 20 * float(np.log10(amplitude))
        min_ssim = 0.76 - 0.3 * (strength - 0.5)
        return cls(22 * amplitude, ImageQuality(min_psnr, min_ssim))

    def compute_bounds(
        self, pixels: PixelArray, saliency: FloatMap, editable: FloatMap
    ) -> PerturbationBounds:
        """Return bounds that are largest in salient, textured regions.

        A grayscale image gets a chroma weight of 0, so it stays gray.

        Args:
            pixels: Shape (H, W, 3).
            saliency: Shape (H, W), in [0, 1].
            editable: Shape (H, W), from 0 (must not change) to 1.
        """
        weights = _compute_texture_masking(pixels) * (
            _IRRELEVANT_REGION_WEIGHT + (1 - _IRRELEVANT_REGION_WEIGHT) * saliency
        )
        relative_chroma = np.abs(pixels - pixels.mean(2, keepdims=True)).mean() / _SATURATION_CHROMA
        return PerturbationBounds(
            (self.max_pixel_delta * weights * editable).astype(np.float32),
            255 / 10 ** (self.min_quality.psnr / 20),
            _MAX_CHROMA_WEIGHT * min(float(relative_chroma), 1),
        )

    def apply_perturbation(
        self, original: PixelArray, perturbation: FloatMap, editable: PixelArray
    ) -> tuple[PixelArray, ImageQuality]:
        """Upsample `perturbation` and add it, scaled down as needed to meet `min_quality`.

        Args:
            original: Shape (H, W, 3).
            perturbation: Shape (h, w, 3), in 8-bit levels.
            editable: Shape (H, W), from 0 (must not change) to 255.

        Returns:
            The perturbed pixels, of shape (H, W, 3), and their quality.
        """
        scale = 1.0
        while True:
            perturbed = _add_perturbation(
                original, perturbation * scale, editable, self.max_pixel_delta
            )
            quality = measure_quality(original, perturbed, editable)
            # Both errors grow about as the square of the scale.
            error_ratio = max(
                10 ** ((self.min_quality.psnr - quality.psnr) / 10),
                (1 / max(quality.ssim, 0.01) - 1) / (1 / self.min_quality.ssim - 1),
            )
            if error_ratio <= 1:
                return perturbed, quality
            scale *= 0.97 / error_ratio**0.6


def relevance_to_saliency(relevance: FloatMap) -> FloatMap:
    """Return (H, W) `relevance` scaled to [0, 1], and blurred to remove stride artifacts."""
    smoothed = gaussian_filter(relevance, min(relevance.shape) / 32).clip(0)
    return np.asarray((smoothed / (2 * smoothed.mean() + 1e-20)).clip(0, 1), dtype=np.float32)


def _compute_texture_masking(pixels: PixelArray) -> FloatMap:
    """Return how well texture hides a perturbation: shape (H, W), in [_FLAT_REGION_WEIGHT, 1].

    The minimum filter discounts isolated edges, which hide less than texture and would get a halo.
    """
    values, sigma = pixels.astype(np.float32), (2, 2, 0)
    variance = gaussian_filter(values**2, sigma) - gaussian_filter(values, sigma) ** 2
    contrast = np.sqrt(variance.mean(2).clip(0))
    texture = gaussian_filter(np.sqrt(contrast * minimum_filter(contrast, 7)), 1)
    return np.asarray(
        _FLAT_REGION_WEIGHT
        + (1 - _FLAT_REGION_WEIGHT) * np.sqrt((texture / _SATURATION_CONTRAST).clip(0, 1))
    )


def _add_perturbation(
    original: PixelArray, perturbation: FloatMap, editable: PixelArray, max_delta: float
) -> PixelArray:
    """Return `original` plus the upsampled `perturbation`, computed in strips to limit memory."""
    height, width, _ = original.shape
    channels = [
        Image.fromarray(np.ascontiguousarray(perturbation[..., index])) for index in range(3)
    ]
    perturbed, row_scale = np.empty_like(original), perturbation.shape[0] / height
    for rows in split_rows(height, width):
        size = width, rows.stop - rows.start
        box = (
            0,
            rows.start * row_scale,
            perturbation.shape[1],
            min(rows.stop * row_scale, perturbation.shape[0]),
        )
        delta = np.dstack(
            [
                np.asarray(channel.resize(size, Image.Resampling.LANCZOS, box))
                for channel in channels
            ]
        )
        delta = delta.clip(-max_delta, max_delta) * (editable[rows, :, None] / np.float32(255))
        perturbed[rows] = (original[rows] + delta.round()).clip(0, 255)
    return perturbed
