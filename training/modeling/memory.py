"""Estimate the memory that training needs, before the model is loaded."""

import math
from pathlib import Path

import diffusers
import psutil
import torch

from ...core.errors import CopywardError
from ...core.models.pipelines import (
    detect_pipeline_class,
    guard_diffusers_loading,
    read_tensor_shapes,
)
from ...core.options import TrainOptions
from .diffusion_model import compute_batch_size, select_vae_dtype
from .tiled_decode import LATENT_TILE_SIZE

_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
_REWARD_MODEL_BYTES = 1.0e9
# Peak number of activation elements per image pixel, from `bench train_memory`.
_UNET_ACTIVATIONS_PER_PIXEL = 500
_VAE_ACTIVATIONS_PER_PIXEL = {"ddpo": 1_000, "backprop": 3_200, "uce": 1_000}


class InsufficientMemoryError(CopywardError):
    """Training does not fit in the device's memory."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"{cause} Close other programs, choose a smaller `size`, or use ddpo rather than "
            "backprop."
        )


def resolve_training_dtype(options: TrainOptions, device: torch.device) -> torch.dtype:
    """Return the dtype for `options.precision`. "auto" is float16 on CUDA, otherwise float32."""
    return _DTYPES.get(options.precision, torch.float16 if device.type == "cuda" else torch.float32)


def require_memory(model_name_or_path: str, options: TrainOptions, device: torch.device) -> bool:
    """Check that training fits on `device`, and return whether it needs tiled VAE decoding.

    Raises:
        InsufficientMemoryError: It does not fit even with tiled decoding.
    """
    parameter_count, native_size = _inspect_unet(model_name_or_path)
    image_size, dtype = options.size or native_size, resolve_training_dtype(options, device)
    batch_size = compute_batch_size(max(image_size, native_size) // 8)

    def estimate_bytes(decode_size: int) -> float:
        unet_bytes = image_size**2 * _UNET_ACTIVATIONS_PER_PIXEL * dtype.itemsize
        vae_bytes = (
            decode_size**2
            * _VAE_ACTIVATIONS_PER_PIXEL[options.method]
            * select_vae_dtype(dtype, device).itemsize
        )
        return (
            parameter_count * dtype.itemsize
            + batch_size * max(unet_bytes, vae_bytes)
            + _REWARD_MODEL_BYTES
        )

    is_cuda = device.type == "cuda"
    free_bytes = (
        torch.cuda.mem_get_info(device.index)[0] if is_cuda else psutil.virtual_memory().available
    )
    if (min_bytes := estimate_bytes(min(image_size, LATENT_TILE_SIZE * 8))) > free_bytes:
        memory_type = "GPU memory" if is_cuda else "memory"
        raise InsufficientMemoryError(
            f"Training needs about {min_bytes / 2**30:.1f} GB of {memory_type}, and "
            f"{free_bytes / 2**30:.1f} GB is free."
        )
    return bool(estimate_bytes(image_size) > free_bytes)


def _inspect_unet(model_name_or_path: str) -> tuple[int, int]:
    """Return the UNet's parameter count and native image size, without loading its weights."""
    path = Path(model_name_or_path).expanduser()
    with guard_diffusers_loading(model_name_or_path):
        if path.is_file():
            image_size = (
                1024 if detect_pipeline_class(path) is diffusers.StableDiffusionXLPipeline else 512
            )
            shapes = read_tensor_shapes(path).items()
            return sum(
                math.prod(shape) for key, shape in shapes if key.startswith("model.diff")
            ), image_size
        unet_class = diffusers.UNet2DConditionModel
        config = unet_class.load_config(
            str(path) if path.is_dir() else model_name_or_path, subfolder="unet"
        )
        with torch.device("meta"):
            return unet_class.from_config(config).num_parameters(), config["sample_size"] * 8
