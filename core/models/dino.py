"""Implements `PatchEncoder` with DINOv2."""

from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .encoder import PATCH_SIZE, Embeddings
from .loading import DeviceManager, load_model, to_normalized_embeddings, wrap_model_errors
from .preprocessing import IMAGENET_MEAN_STD, images_to_tensor, normalize_pixels


class DinoPatchEncoder:
    """Embeds patches with the first two thirds of DINOv2's layers. Weights load on first use."""

    def __init__(self, model_name_or_path: str, device_manager: DeviceManager) -> None:
        self.model_name_or_path = model_name_or_path
        self._device_manager = device_manager

    @cached_property
    def _model(self) -> Any:
        model: Any = load_model(
            "Dinov2Model", self.model_name_or_path, self._device_manager.get_dtype()
        )
        # The last layers encode an object's category, and discard what identifies one drawing.
        del model.encoder.layer[len(model.encoder.layer) * 2 // 3 :]
        return model

    @torch.no_grad()
    def embed_patches(self, crops: Sequence[NDArray[np.uint8]]) -> list[Embeddings]:
        """Return L2-normalized embeddings of shape (rows, columns, D) for each (H, W, 3) crop."""
        model, grids = self._model, []
        with wrap_model_errors("run", self.model_name_or_path):
            device = self._device_manager.prepare_model(model)
            for (height, width, _), batch in groupby(crops, np.shape):
                pixels = normalize_pixels(
                    images_to_tensor(np.stack(list(batch)), device), IMAGENET_MEAN_STD
                )
                patches = model(pixels).last_hidden_state[:, 1:]
                grid = patches.unflatten(1, (height // PATCH_SIZE, width // PATCH_SIZE))
                grids += list(to_normalized_embeddings(grid))
        return grids
