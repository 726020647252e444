"""Implements `SemanticEncoder` with any open_clip model, such as the CLIP of the RLCP paper."""

from functools import cached_property
from typing import Any

from torch import Tensor

from ..errors import ModelError
from .hub import OPEN_CLIP_FILES, find_missing_files, resolve_model_directory
from .loading import DeviceManager, silence_transformers, wrap_model_errors
from .preprocessing import normalize_pixels, resize_pixels


class OpenClipEncoder:
    """Embeds images with the model's vision tower. Weights load on first use."""

    def __init__(self, model_name_or_path: str, device_manager: DeviceManager) -> None:
        self.model_name_or_path = model_name_or_path
        self._device_manager = device_manager

    @cached_property
    def _vision_model(self) -> Any:
        try:
            import open_clip
        except ImportError as error:
            raise ModelError(
                "`semantic_model` in settings.toml needs the package open_clip_torch, version 3 "
                "or newer. Install it, or remove that setting."
            ) from error
        model_directory = resolve_model_directory(
            self.model_name_or_path, OPEN_CLIP_FILES, allow_patterns=OPEN_CLIP_FILES
        )
        # open_clip would otherwise initialize the weights randomly.
        if find_missing_files(model_directory, OPEN_CLIP_FILES):
            raise ModelError(
                f"{self.model_name_or_path} lacks {' or '.join(OPEN_CLIP_FILES)}. "
                "Choose an open_clip model as `semantic_model` in settings.toml."
            )
        # open_clip may build a transformers text tower.
        with wrap_model_errors("load", self.model_name_or_path), silence_transformers():
            model = open_clip.create_model(f"local-dir:{model_directory}", require_pretrained=True)
        return model.visual.to(self._device_manager.get_dtype()).eval().requires_grad_(False)

    def embed_pixels(self, pixels: Tensor) -> Tensor:
        """Return embeddings of shape (B, D) for `pixels` of shape (B, 3, H, W) in [0, 1]."""
        vision_model = self._vision_model
        with wrap_model_errors("run", self.model_name_or_path):
            device = self._device_manager.prepare_model(vision_model)
            preprocess_config = vision_model.preprocess_cfg
            pixels = resize_pixels(pixels, preprocess_config["size"]).to(device)
            pixels = normalize_pixels(pixels, (preprocess_config["mean"], preprocess_config["std"]))
            embeddings: Tensor = vision_model(pixels.to(next(vision_model.parameters()).dtype))
            return embeddings
