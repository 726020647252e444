"""Projected gradient descent (PGD) on the surrogates' features, to compute a perturbation.

The attack is untargeted. With a decoy target, enough of the subject's features remain for a model
to learn it, so the loss drives the projection onto the original features through zero and beyond.
"""

import io
from collections.abc import Callable
from random import Random
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional
from torchvision.transforms.functional import gaussian_blur

from ..models.preprocessing import images_to_tensor
from .interface import FloatMap, PerturbationBounds

PGD_STEP_COUNT = 30
_INITIAL_STEP_SIZE, _FINAL_STEP_SIZE = 0.25, 0.1  # as fractions of each pixel's bound
_MOMENTUM = 0.8
_GRADIENT_BLUR_SIGMA = 0.6  # in pixels; finer detail would not survive resizing
_AUXILIARY_LOSS_WEIGHT = 0.5
_MIN_CROP_FRACTION = 0.7
_NOISE_STD = 0.05
_JPEG_QUALITY_RANGE = (55, 85)

FeatureExtractor = Callable[[Any, Tensor], list[Tensor]]
"""Returns a surrogate's feature vectors for a (1, 3, H, W) image, the main vector first."""


class PGDAttack:
    """PGD with momentum, on a new random augmentation (JPEG, crop, noise) at each step.

    `image` has shape (1, 3, H, W) and values in [0, 1].
    """

    def __init__(
        self,
        image: Tensor,
        bounds: PerturbationBounds,
        seed: int,
        extract_features: FeatureExtractor,
    ) -> None:
        self._image = image
        self._bounds = bounds
        self._extract_features = extract_features
        self._max_deltas = torch.from_numpy(bounds.max_deltas) / 255
        self._rng = Random(seed)
        self._noise_generator = torch.Generator().manual_seed(seed)
        self._perturbation = torch.zeros_like(image)
        self._momentum = torch.zeros_like(image)
        self._original_features: dict[Any, list[Tensor]] = {}

    def run_step(self, model: Any, step_index: int) -> None:
        """Take one step against the surrogate `model`, and project onto the bounds."""
        gradient = gaussian_blur(
            self._compute_gradient(model) * self._max_deltas, [5, 5], [_GRADIENT_BLUR_SIGMA]
        )
        gradient = torch.lerp(gradient.mean(1, keepdim=True), gradient, self._bounds.chroma_weight)
        self._momentum = _MOMENTUM * self._momentum + self._normalize_rms(gradient).clamp(-3, 3)
        step_size = (
            _INITIAL_STEP_SIZE
            + (_FINAL_STEP_SIZE - _INITIAL_STEP_SIZE) * step_index / PGD_STEP_COUNT
        )
        updated = self._perturbation - step_size * self._max_deltas * self._normalize_rms(
            self._momentum
        )
        updated = updated.clamp(-self._max_deltas, self._max_deltas).clamp(
            -self._image, 1 - self._image
        )
        rms_ratio = float(updated.square().mean().sqrt()) * 255 / self._bounds.max_rms
        self._perturbation = updated / max(rms_ratio, 1)

    def get_perturbation(self) -> FloatMap:
        """Return the current perturbation, of shape (H, W, 3), in 8-bit levels."""
        return np.ascontiguousarray(self._perturbation[0].permute(1, 2, 0).numpy() * 255)

    def _compute_gradient(self, model: Any) -> Tensor:
        """Return the gradient of the loss with respect to the image, of shape (1, 3, H, W).

        The loss is the projection of an augmented copy's features onto the original features.
        """
        if model not in self._original_features:
            with torch.no_grad():
                self._original_features[model] = self._extract_features(
                    model, _resize_to_square(self._image, model.image_size)
                )
        perturbed = self._image + self._perturbation
        # Straight-through estimator: JPEG is not differentiable, so use its output's gradient.
        perturbed = (
            self._compress_jpeg(perturbed) if self._rng.random() < 0.5 else perturbed
        ).requires_grad_()
        augmented = _resize_to_square(self._crop_randomly(perturbed), model.image_size)
        augmented = augmented + _NOISE_STD * torch.randn(
            augmented.shape, generator=self._noise_generator
        )
        main_loss, *auxiliary_losses = (
            (current * original).sum() / original.square().sum()
            for current, original in zip(
                self._extract_features(model, augmented),
                self._original_features[model],
                strict=True,
            )
        )
        return torch.autograd.grad(
            main_loss + _AUXILIARY_LOSS_WEIGHT * sum(auxiliary_losses), perturbed
        )[0]

    def _normalize_rms(self, values: Tensor) -> Tensor:
        """Return `values` scaled to a root mean square of 1 over the editable pixels."""
        return values / values[..., self._max_deltas > 0].square().mean().sqrt().clamp(min=1e-20)

    def _crop_randomly(self, image: Tensor) -> Tensor:
        """Return a random crop, from a square to the whole image, since models use either."""
        min_size = min(image.shape[2:])
        for axis, axis_size in enumerate(image.shape[2:], 2):
            length = self._rng.randint(round(min_size * _MIN_CROP_FRACTION), axis_size)
            image = image.narrow(axis, self._rng.randint(0, axis_size - length), length)
        return image

    def _compress_jpeg(self, image: Tensor) -> Tensor:
        """Return a (1, 3, H, W) `image` after JPEG compression at a random quality."""
        buffer = io.BytesIO()
        pixels = (image[0] * 255).round().byte().permute(1, 2, 0).numpy()
        Image.fromarray(pixels).save(
            buffer, "JPEG", quality=self._rng.randint(*_JPEG_QUALITY_RANGE)
        )
        return images_to_tensor(np.asarray(Image.open(buffer))[None], image.device)


def _resize_to_square(image: Tensor, image_size: int) -> Tensor:
    """Return `image` resized to shape (B, 3, image_size, image_size)."""
    resized: Tensor = functional.interpolate(image, image_size, mode="bilinear", antialias=True)
    return resized
