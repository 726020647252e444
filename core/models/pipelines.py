"""Loads a diffusers text-to-image pipeline from a hub id, a directory or a checkpoint file."""

import contextlib
import gc
import logging
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import diffusers
import torch
from safetensors import safe_open

from ..errors import ModelError, summarize_error
from .hub import limit_etag_timeout
from .loading import get_default_device, log_model_load, silence_diffusers

logger = logging.getLogger(__name__)

# Each state dict prefix occurs only in the single-file checkpoints of one model family.
_PIPELINE_CLASSES_BY_KEY_PREFIX = {
    "conditioner.embedders.1.": "StableDiffusionXLPipeline",
    "cond_stage_model.": "StableDiffusionPipeline",
}
_CPU_OFFLOAD_THRESHOLD_BYTES = 15e9


def load_pipeline(model_name_or_path: str, lora_path: Path | None = None) -> Any:
    """Return a pipeline on the default device, with CPU offload if free GPU memory is low.

    Raises:
        ModelError: The model or the LoRA cannot be loaded from safetensors.
    """
    device = get_default_device()
    pipeline = load_pipeline_on_cpu(
        model_name_or_path, torch.float32 if device.type == "cpu" else torch.float16
    )
    pipeline.set_progress_bar_config(disable=True)
    with silence_diffusers():
        if lora_path:
            _load_lora(pipeline, lora_path)
        if device.type == "cuda" and torch.cuda.mem_get_info()[0] < _CPU_OFFLOAD_THRESHOLD_BYTES:
            logger.debug("Enabling CPU offload for %s", model_name_or_path)
            gc.collect()  # frees earlier pipelines, which offload hooks keep in reference cycles
            pipeline.enable_model_cpu_offload()
            return pipeline
        logger.debug("Moving %s to %s", model_name_or_path, device)
        return pipeline.to(device)


def load_pipeline_on_cpu(model_name_or_path: str, dtype: torch.dtype) -> Any:
    """Return a pipeline in `dtype` on the CPU. Raises `ModelError` if it cannot be loaded."""
    path = Path(model_name_or_path).expanduser()
    start_time = time.monotonic()
    with guard_diffusers_loading(model_name_or_path):
        if path.is_file():
            pipeline = _load_single_file(path, dtype)
        else:
            pipeline = diffusers.AutoPipelineForText2Image.from_pretrained(
                str(path) if path.is_dir() else model_name_or_path,
                torch_dtype=dtype,
                use_safetensors=True,
            )
    for component in pipeline.components.values():
        # transformers 4.49 loads only some of such a model's weights in `dtype`.
        if hasattr(component, "text_projection"):
            component.to(dtype)
    log_model_load(model_name_or_path, dtype, start_time)
    return pipeline


@contextlib.contextmanager
def guard_diffusers_loading(model_name_or_path: str) -> Iterator[None]:
    """Reject pickle files, disable remote code, and convert loading errors to `ModelError`."""
    path = Path(model_name_or_path).expanduser()
    if path.suffix.lower() in (".ckpt", ".pt", ".pth", ".bin"):
        raise ModelError(
            f"{path.name} is a pickle file, which can run code. Use a .safetensors file."
        )
    if path.suffix.lower() == ".safetensors" and not path.is_file():
        raise ModelError(f"There is no checkpoint at {path}. Check the path.")
    try:
        with silence_diffusers(), limit_etag_timeout(), warnings.catch_warnings():
            # Only the newest releases accept the new name of `torch_dtype`.
            warnings.simplefilter("ignore", FutureWarning)
            warnings.filterwarnings("ignore", module="huggingface_hub")  # caused by diffusers
            yield
    except ModelError:
        raise
    except Exception as error:  # from huggingface_hub, the file system or diffusers
        raise ModelError(
            f"Could not load {model_name_or_path} ({summarize_error(error)}). Give a hub id, a "
            "diffusers directory or a .safetensors checkpoint. A hub id needs the internet. So "
            "does a checkpoint, for its configuration files, until one of the same model family "
            "has been loaded or `copyward doctor --download` has run."
        ) from error


def _load_single_file(checkpoint_path: Path, dtype: torch.dtype) -> Any:
    pipeline = detect_pipeline_class(checkpoint_path).from_single_file(
        str(checkpoint_path), torch_dtype=dtype
    )
    shapes = read_tensor_shapes(checkpoint_path)
    if "v_pred" in shapes:  # a marker key that the hosts read and diffusers ignores
        pipeline.scheduler = diffusers.EulerDiscreteScheduler.from_config(
            pipeline.scheduler.config,
            prediction_type="v_prediction",
            rescale_betas_zero_snr="ztsnr" in shapes,
            timestep_spacing="trailing",
        )
    return pipeline


def read_tensor_shapes(checkpoint_path: Path) -> dict[str, list[int]]:
    """Return the shape of each tensor in a safetensors file, by key, without loading the data."""
    with safe_open(checkpoint_path, "pt") as file:
        return {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118


def detect_pipeline_class(checkpoint_path: Path) -> Any:
    """Return the pipeline class for a checkpoint. Raises `ModelError` unless it is SD or SDXL."""
    keys = read_tensor_shapes(checkpoint_path)
    for prefix, class_name in _PIPELINE_CLASSES_BY_KEY_PREFIX.items():
        if any(key.startswith(prefix) for key in keys):
            return getattr(diffusers, class_name)
    raise ModelError(
        f"{checkpoint_path.name} is not a whole Stable Diffusion or SDXL checkpoint. It may be a "
        "LoRA, or another architecture. For another architecture, give its diffusers directory "
        "or hub id."
    )


def _load_lora(pipeline: Any, lora_path: Path) -> None:
    if not hasattr(pipeline, "load_lora_weights"):
        raise ModelError(f"{type(pipeline).__name__} takes no LoRA. Run without {lora_path.name}.")
    try:
        pipeline.load_lora_weights(
            str(lora_path.parent), weight_name=lora_path.name, use_safetensors=True
        )
    except Exception as error:
        raise ModelError(
            f"Could not load the LoRA {lora_path} ({summarize_error(error)}). "
            "Give a .safetensors file that was trained for this model."
        ) from error
    if not any(pipeline.get_list_adapters().values()):
        raise ModelError(
            f"No weight in {lora_path.name} matches this model. Give a LoRA trained for it."
        )
