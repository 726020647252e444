"""The reward: RLCP's equation 8, capped and with a prompt alignment penalty."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import overload

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from ...core.config.settings import Settings
from ...core.images.boxes import CROP_SIZE
from ...core.models import get_image_encoder, get_loss_model
from ...core.models.copyright_loss import LossFeatures
from ...core.models.distances import Distances
from ...core.models.loading import DefaultDeviceManager
from ...core.models.preprocessing import images_to_tensor, resize_pixels
from ...core.options import TrainOptions
from ...core.progress import ProgressCallback

# LPIPS features take 24 MB per image, so only the semantically nearest forget images get them.
_CANDIDATE_COUNT = 4
_PERCEPTUAL_CACHE_SIZE = 16
_RETAIN_PROMPT_COUNT = 8
_FLOAT32_DEVICE_MANAGER = DefaultDeviceManager(torch.float32)


@dataclass(frozen=True)
class RewardScores:
    """The scores of a batch of images. Each tensor has shape (B,)."""

    distance: Tensor
    """Equation 8's weighted distance to the nearest forget image."""
    component_distances: Distances
    nearest_indices: list[int]
    similarity: Tensor
    """Cosine similarity of the image and its prompt, with names replaced by the anchor text."""
    prompt_alignment: Tensor
    """`similarity` minus the mean similarity to the retain prompts."""


class RewardModel:
    """Scores distance to the forget images and prompt alignment, differentiably in the pixels."""

    def __init__(
        self,
        forget_images: Sequence[Image.Image],
        image_size: int,
        retain_prompts: Sequence[str],
        replace_names: Callable[[str], str],
        options: TrainOptions,
        settings: Settings,
        progress: ProgressCallback,
    ) -> None:
        self._forget_images, self._options, self._replace_names = (
            forget_images,
            options,
            replace_names,
        )
        self._image_size = min(image_size, CROP_SIZE)  # upscaling would only add cost
        device_manager = _FLOAT32_DEVICE_MANAGER if options.precision == "fp32" else None
        self._loss_model = get_loss_model(settings, device_manager)
        self._encoder = get_image_encoder(settings.picture_model, device_manager)
        self._shares_encoder = not settings.semantic_model
        self._embed_text = cache(
            lambda text: torch.from_numpy(self._encoder.embed_texts([text])[0])
        )
        self._mean_retain_embedding = torch.stack(
            [self._embed_text(prompt) for prompt in retain_prompts[:_RETAIN_PROMPT_COUNT]]
        ).mean(dim=0)
        self._get_perceptual_features = lru_cache(_PERCEPTUAL_CACHE_SIZE)(
            lambda index: self._loss_model.extract_perceptual_features(
                self.get_forget_image_pixels(index), self._image_size
            )
        )
        embeddings = []
        for index in range(len(forget_images)):
            progress("Embedding the images", index, len(forget_images))
            embeddings.append(
                self._loss_model.extract_semantic_features(self.get_forget_image_pixels(index))
            )
        self._semantic_features = torch.cat(embeddings)

    def get_forget_image_pixels(self, index: int) -> Tensor:
        """Return a forget image as (1, 3, S, S) in [0, 1], at most at the model's resolution."""
        pixels = images_to_tensor(np.asarray(self._forget_images[index])[None], torch.device("cpu"))
        return resize_pixels(pixels, self._image_size).clamp(0, 1)

    def score_images(self, pixels: Tensor, prompts: Sequence[str]) -> RewardScores:
        """Score `pixels` of shape (B, 3, H, W) in [0, 1], generated from the B `prompts`."""
        semantic = self._loss_model.extract_semantic_features(pixels)
        perceptual = self._loss_model.extract_perceptual_features(pixels, self._image_size)
        nearest_indices, distances = zip(
            *(
                self._find_nearest(
                    LossFeatures(semantic[i, None], [stage[i, None] for stage in perceptual])
                )
                for i in range(len(pixels))
            ),
            strict=True,
        )
        component_distances = Distances(
            torch.cat([pair.semantic for pair in distances]).ravel(),
            torch.cat([pair.perceptual for pair in distances]).ravel(),
        )
        image_embeddings = (
            semantic if self._shares_encoder else self._encoder.embed_pixels(pixels).float()
        )
        image_embeddings = functional.normalize(image_embeddings, dim=1)
        text_embeddings = torch.stack(
            [self._embed_text(self._replace_names(prompt)) for prompt in prompts]
        )
        similarity = (image_embeddings * text_embeddings.to(image_embeddings)).sum(dim=1)
        prompt_alignment = similarity - image_embeddings @ self._mean_retain_embedding.to(
            image_embeddings
        )
        return RewardScores(
            self._compute_weighted_distance(component_distances),
            component_distances,
            list(nearest_indices),
            similarity,
            prompt_alignment,
        )

    def _find_nearest(self, features: LossFeatures) -> tuple[int, Distances]:
        """Return the index of the forget image nearest to one image, and the distances to it."""
        candidate_indices = (self._semantic_features @ features.semantic[0]).argsort(
            descending=True
        )[:_CANDIDATE_COUNT]
        distances_by_index = {
            index: self._loss_model.compute_feature_distances(
                features,
                LossFeatures(
                    self._semantic_features[index, None], self._get_perceptual_features(index)
                ),
            )
            for index in candidate_indices.tolist()
        }
        return min(
            distances_by_index.items(),
            key=lambda pair: self._compute_weighted_distance(pair[1]).item(),
        )

    def _compute_weighted_distance(self, distances: Distances) -> Tensor:
        """Return equation 8's weighted sum of the semantic and perceptual distances."""
        alpha, beta = self._options.semantic_weight, self._options.perceptual_weight
        distance: Tensor = alpha * distances.semantic + beta * distances.perceptual
        return distance


@dataclass(frozen=True)
class RewardNormalizer:
    """Maps scores to rewards. Calibrated on the base model, as distances vary by dataset."""

    near_distance: float
    """The distance that normalizes to 0."""
    far_distance: float
    """The distance that normalizes to 1. An image below it is close, and otherwise far."""
    min_prompt_alignment: float
    """Prompt alignment below this value is penalized."""

    @overload
    def is_close(self, distance: float) -> bool: ...
    @overload
    def is_close(self, distance: Tensor) -> Tensor: ...
    def is_close(self, distance: float | Tensor) -> bool | Tensor:
        return distance < self.far_distance

    def compute_reward(self, scores: RewardScores) -> Tensor:
        """Return rewards of shape (B,): about 0 for the base model's images, and at most 1."""
        penalty = self.compute_alignment_penalty(scores).clamp(max=1)
        return self.normalize_distance(scores).clamp(max=1) - penalty

    def compute_alignment_penalty(self, scores: RewardScores) -> Tensor:
        """Return the relative shortfall from `min_prompt_alignment`, of shape (B,), at least 0."""
        return (1 - scores.prompt_alignment / self.min_prompt_alignment).clamp(min=0)

    def normalize_distance(self, scores: RewardScores) -> Tensor:
        """Return distances of shape (B,), scaled so that near is 0 and far is 1, unclamped."""
        return (scores.distance - self.near_distance) / (self.far_distance - self.near_distance)
