"""Equations 1 to 3 of the RLCP paper, batched and differentiable with respect to the pixels."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from ..images.boxes import CROP_SIZE
from .distances import Distances
from .loading import DeviceManager, ensure_finite, wrap_model_errors
from .lpips import LPIPS
from .preprocessing import images_to_tensor, resize_pixels

_CPU = torch.device("cpu")
_REFERENCE_CACHE_SIZE = 6


class SemanticEncoder(Protocol):
    def embed_pixels(self, pixels: Tensor) -> Tensor:
        """Return embeddings of shape (B, D) for `pixels` of shape (B, 3, H, W) in [0, 1]."""


@dataclass(frozen=True)
class LossFeatures:
    """The features of a batch of images, from which the copyright loss is computed."""

    semantic: Tensor
    """Shape (B, D)."""
    perceptual: list[Tensor]
    """One tensor of shape (B, C, H, W) per VGG stage, 24 MB per image in total."""


class CopyrightLoss:
    """Computes semantic (embedding) and perceptual (LPIPS) distances between images."""

    def __init__(
        self, encoder: SemanticEncoder, vgg_name_or_path: str, device_manager: DeviceManager
    ) -> None:
        self._encoder = encoder
        self._vgg_name_or_path = vgg_name_or_path
        self._device_manager = device_manager
        # The images of a batch, and the frames of a video, mostly match the same few references.
        self._get_cached_reference_features = lru_cache(_REFERENCE_CACHE_SIZE)(
            self._extract_reference_features
        )

    @cached_property
    def _lpips_model(self) -> LPIPS:
        return LPIPS(self._vgg_name_or_path)

    def extract_features(self, pixels: Tensor) -> LossFeatures:
        """Return the features of `pixels` of shape (B, 3, H, W) in [0, 1], for any H and W."""
        return LossFeatures(
            self.extract_semantic_features(pixels), self.extract_perceptual_features(pixels)
        )

    def extract_semantic_features(self, pixels: Tensor) -> Tensor:
        """Return the embeddings of equation 1, of shape (B, D), scaled to a mean square of 1.

        With this scale, equation 2 equals 2 * (1 - cosine_similarity).
        """
        embeddings = self._encoder.embed_pixels(pixels).float()
        return functional.normalize(embeddings, dim=1) * float(embeddings.shape[1] ** 0.5)

    def extract_perceptual_features(
        self, pixels: Tensor, image_size: int = CROP_SIZE
    ) -> list[Tensor]:
        """Return the LPIPS features of each stage, for `pixels` resized to `image_size`."""
        model = self._lpips_model
        with wrap_model_errors("run", self._vgg_name_or_path):
            resized = resize_pixels(pixels, image_size)
            return list(model(resized.to(self._device_manager.prepare_model(model))))

    @staticmethod
    def compute_feature_distances(
        image_features: LossFeatures, reference_features: LossFeatures
    ) -> Distances:
        """Return pairwise distances, as tensors of shape (image_count, reference_count)."""
        semantic = (
            _compute_squared_distances(image_features.semantic, reference_features.semantic)
            / reference_features.semantic.shape[1]
        )
        stage_distances = map(
            _compute_squared_distances, image_features.perceptual, reference_features.perceptual
        )
        return Distances(
            semantic, torch.stack(list(stage_distances)).sum(dim=0).to(semantic.device)
        )

    @torch.no_grad()
    def measure_distances(
        self, images: NDArray[np.uint8], reference_images: NDArray[np.uint8]
    ) -> Distances:
        """Return pairwise distances, as arrays of shape (image_count, reference_count).

        Both arguments have shape (N, H, W, 3). References are processed one at a time, so that
        memory use does not grow with their count.

        Raises:
            ModelError: A model could not be loaded or run.
        """
        image_features = self.extract_features(images_to_tensor(images, _CPU))
        with wrap_model_errors("run", self._vgg_name_or_path):
            columns = [
                self.compute_feature_distances(
                    image_features,
                    self._get_cached_reference_features(
                        reference_image.tobytes(), reference_image.shape
                    ),
                )
                for reference_image in reference_images
            ]
            semantic = torch.cat([column.semantic for column in columns], dim=1)
            perceptual = torch.cat([column.perceptual for column in columns], dim=1)
            return Distances(
                ensure_finite(semantic).cpu().numpy(), ensure_finite(perceptual).cpu().numpy()
            )

    def _extract_reference_features(self, pixels: bytes, shape: tuple[int, ...]) -> LossFeatures:
        """Return one image's features on the CPU. It takes bytes because they are hashable."""
        features = self.extract_features(
            images_to_tensor(np.frombuffer(pixels, np.uint8).reshape(1, *shape), _CPU)
        )
        return LossFeatures(features.semantic.cpu(), [stage.cpu() for stage in features.perceptual])


def _compute_squared_distances(queries: Tensor, references: Tensor) -> Tensor:
    """Return squared L2 distances of shape (len(queries), len(references)).

    It subtracts, because a matrix product over millions of features loses the fourth decimal.
    """
    feature_dims, references = tuple(range(1, queries.ndim)), references.to(queries.device)
    return torch.stack([(references - query).square().sum(dim=feature_dims) for query in queries])
