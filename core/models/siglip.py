"""Implements `ImageTextEncoder` with SigLIP, with pooling over any window of an image."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ..images.boxes import CROP_SIZE, FULL_IMAGE_BOXES, Boxes
from .encoder import Embeddings
from .loading import (
    DeviceManager,
    load_model,
    load_tokenizer,
    to_normalized_embeddings,
    wrap_model_errors,
)
from .preprocessing import images_to_tensor, resize_pixels

_TEXT_TOKEN_COUNT = 64  # SigLIP was trained on texts padded to this length, and requires it


class SiglipEncoder:
    """Each tower loads on first use: with texts cached, most runs never need the text tower."""

    def __init__(self, model_name_or_path: str, device_manager: DeviceManager) -> None:
        self.model_name_or_path = model_name_or_path
        self._device_manager = device_manager

    @cached_property
    def _vision_model(self) -> nn.Module:
        return load_model(
            "SiglipVisionModel", self.model_name_or_path, self._device_manager.get_dtype()
        )

    @cached_property
    def _tokenizer_and_text_model(self) -> tuple[Any, nn.Module]:
        model = load_model(
            "SiglipTextModel", self.model_name_or_path, self._device_manager.get_dtype()
        )
        return load_tokenizer(self.model_name_or_path), model

    def load_vision_model(self) -> None:
        """Load the vision tower now, instead of on first use."""
        _ = self._vision_model

    @torch.no_grad()
    def embed_texts(self, texts: Sequence[str]) -> Embeddings:
        """Return L2-normalized embeddings of shape (len(texts), D)."""
        tokenizer, model = self._tokenizer_and_text_model
        with wrap_model_errors("run", self.model_name_or_path):
            tokens = tokenizer(
                [text.lower() for text in texts],
                padding="max_length",
                truncation=True,
                max_length=_TEXT_TOKEN_COUNT,
                return_tensors="pt",
            )
            device = self._device_manager.prepare_model(model)
            return to_normalized_embeddings(model(tokens.input_ids.to(device)).pooler_output)

    @torch.no_grad()
    def embed_crops(self, crops: NDArray[np.uint8], windows: Boxes) -> Embeddings:
        """Return L2-normalized embeddings of shape (B, len(windows), D).

        Args:
            crops: Shape (B, CROP_SIZE, CROP_SIZE, 3).
            windows: Rows of (left, top, right, bottom), as fractions of a crop's size.
        """
        with wrap_model_errors("run", self.model_name_or_path):
            return to_normalized_embeddings(
                self._embed_windows(images_to_tensor(crops, torch.device("cpu")), windows)
            )

    def embed_pixels(self, pixels: Tensor) -> Tensor:
        """Return differentiable embeddings of shape (B, D) for (B, 3, H, W) `pixels` in [0, 1]."""
        with wrap_model_errors("run", self.model_name_or_path):
            return self._embed_windows(resize_pixels(pixels, CROP_SIZE), FULL_IMAGE_BOXES)[:, 0]

    def _embed_windows(self, pixels: Tensor, windows: Boxes) -> Tensor:
        """Return unnormalized embeddings of shape (B, len(windows), D)."""
        model: Any = self._vision_model
        device = self._device_manager.prepare_model(model)
        vision_tower = getattr(model, "vision_model", model)  # transformers 4 nests it
        patches = vision_tower.encoder(
            inputs_embeds=vision_tower.embeddings(pixels.to(device) * 2 - 1)
        )
        patches = vision_tower.post_layernorm(patches.last_hidden_state)
        window_masks = _compute_window_masks(windows, round(patches.shape[1] ** 0.5))
        return _pool_windows(vision_tower.head, patches, torch.tensor(window_masks, device=device))


def _compute_window_masks(windows: Boxes, grid_size: int) -> NDArray[np.bool_]:
    """Return a mask of shape (len(windows), grid_size**2) of the patch centers in each window."""
    y, x = (np.indices((grid_size, grid_size)).reshape(2, -1) + 0.5) / grid_size
    left, top, right, bottom = windows.T[:, :, None]
    return np.asarray((left <= x) & (x < right) & (top <= y) & (y < bottom))


def _pool_windows(head: Any, patches: Tensor, window_masks: Tensor) -> Tensor:
    """Apply SigLIP's attention-pooling head once per window, attending only to its patches.

    Args:
        head: The model's pooling head.
        patches: Shape (B, patch_count, D).
        window_masks: Boolean, of shape (window_count, patch_count).

    Returns:
        Shape (B, window_count, D).
    """
    # Calling head.attention would project a transposed copy, which costs a quarter of the pass.
    attention, hidden_size = head.attention, patches.shape[-1]
    weight, bias = attention.in_proj_weight, attention.in_proj_bias
    probe = nn.functional.linear(head.probe, weight[:hidden_size], bias[:hidden_size])
    keys, values = nn.functional.linear(patches, weight[hidden_size:], bias[hidden_size:]).chunk(
        2, dim=-1
    )
    probes, keys, values = (
        projection.unflatten(-1, (attention.num_heads, -1)).transpose(1, 2)
        for projection in (probe.repeat(len(patches), len(window_masks), 1), keys, values)
    )
    attended = nn.functional.scaled_dot_product_attention(
        probes, keys, values, attn_mask=window_masks
    )
    pooled = attention.out_proj(attended.transpose(1, 2).flatten(2))
    return torch.add(pooled, head.mlp(head.layernorm(pooled)))
