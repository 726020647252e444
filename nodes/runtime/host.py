"""Adapt ComfyUI's memory management, progress bar and IMAGE format to `core`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from comfy import model_management
from comfy.model_patcher import ModelPatcher
from comfy.utils import ProgressBar
from PIL import Image
from torch import Tensor, nn

from ...core.models.loading import get_gpu_dtype_and_size, get_inference_dtype

_CPU = torch.device("cpu")
_PATCHER_ATTRIBUTE = "copyward_patcher"  # on the model, so that both are freed together


def has_free_memory(device: torch.device, size_bytes: int) -> bool:
    """Return whether ComfyUI can load `size_bytes` onto `device` without evicting a model."""
    if device.type == "cpu":
        return True
    # With these flags, ComfyUI evicts all models at each load, or never loads a model fully.
    if model_management.DISABLE_SMART_MEMORY or model_management.vram_state.name == "NO_VRAM":
        return False
    required_bytes = size_bytes * 1.1 + model_management.minimum_inference_memory()
    return bool(model_management.get_free_memory(device) > required_bytes)


def is_model_loaded(patcher: Any) -> bool:
    """Return whether ComfyUI lists this `ModelPatcher` as loaded, fully or partially."""
    return any(patcher is loaded_patcher for loaded_patcher in model_management.loaded_models())


class ComfyDeviceManager:
    """A `DeviceManager` that registers models with ComfyUI's memory management."""

    def get_dtype(self) -> torch.dtype:
        """Return the inference dtype for ComfyUI's device."""
        return get_inference_dtype(model_management.get_torch_device())

    def prepare_model(self, model: nn.Module) -> torch.device:
        """Move `model` to the GPU if it fits, otherwise to the CPU, and return that device."""
        device: torch.device = model_management.get_torch_device()
        if device.type == "cpu":
            return device
        if _PATCHER_ATTRIBUTE not in vars(model):
            # Wrapped, because the patcher sets `device`, which is read-only in transformers.
            vars(model)[_PATCHER_ATTRIBUTE] = ModelPatcher(nn.ModuleList([model]), device, _CPU)
        patcher = vars(model)[_PATCHER_ATTRIBUTE]
        if is_model_loaded(patcher) and patcher.loaded_size() >= patcher.model_size():
            return device
        dtype, size_bytes = get_gpu_dtype_and_size(model, self.get_dtype())
        if has_free_memory(device, size_bytes):
            model.to(dtype)
            model_management.load_models_gpu([patcher], force_full_load=True)
            return device
        if is_model_loaded(patcher):  # ComfyUI has partially offloaded it
            patcher.detach()
        model.to(_CPU, torch.float32)  # half precision is slow on most CPUs
        return _CPU


DEVICE_MANAGER = ComfyDeviceManager()


def report_progress(task: str, completed_count: int, total_count: int) -> None:
    """Update the node's progress bar, or raise ComfyUI's interrupt exception after Cancel."""
    model_management.throw_exception_if_processing_interrupted()
    if total_count > 1:
        ProgressBar(total_count).update_absolute(completed_count)


def tensor_to_images(images: Tensor) -> list[Image.Image]:
    """Convert a (B, H, W, C) tensor in [0, 1] to the 8-bit RGB images that Save Image would write.

    C is 1, 3 or 4. Alpha is dropped, so transparent pixels are checked by their color.
    """
    rgb = images[..., :3].expand(*images.shape[:-1], 3)
    scaled_frames = ((frame.cpu().float().nan_to_num() * 255).clamp(0, 255) for frame in rgb)
    return [Image.fromarray(frame.to(torch.uint8).numpy()) for frame in scaled_frames]


def tensor_to_images_with_alpha(images: Tensor) -> list[Image.Image]:
    """Convert a (B, H, W, C) tensor like `tensor_to_images`, but to RGBA images if C is 4."""
    pil_images = tensor_to_images(images)
    if images.shape[-1] == 4:
        for image, alpha in zip(pil_images, tensor_to_images(images[..., 3:]), strict=True):
            image.putalpha(alpha.getchannel(0))
    return pil_images


def images_to_tensor(images: Sequence[Image.Image]) -> Tensor:
    """Return an IMAGE (B, H, W, C) in [0, 1], or a MASK (B, H, W) for grayscale images."""
    return torch.from_numpy(np.stack([np.asarray(image) for image in images])) / 255
