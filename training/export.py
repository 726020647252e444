"""Export the LoRA with the keys and metadata that ComfyUI and the WebUI read."""

import logging
from pathlib import Path

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from ..core.storage.files import FORMAT_VERSION, write_atomically
from ..core.verdict import Verdict
from .modeling.diffusion_model import DiffusionModel
from .modeling.lora import LoRAAdapter

logger = logging.getLogger(__name__)


class Provenance(msgspec.Struct, frozen=True):
    """The run that produced a LoRA. Its field names are part of the LoRA's metadata format."""

    run: str
    """`TrainingInputs.run_id`."""
    iterations: int
    """`TrainOptions.iterations`, even if training stopped early."""
    verdict: Verdict
    summary: str


def build_kohya_state_dict(adapter: LoRAAdapter) -> dict[str, torch.Tensor]:
    """Return the adapter's weights and alphas on the CPU, under kohya's `lora_unet_*` keys."""
    weights, tensors = adapter.copy_weights(), {}
    for module_name in adapter.layers:
        key = f"lora_unet_{module_name.replace('.', '_')}"
        tensors[f"{key}.alpha"] = torch.tensor(float(adapter.alpha))
        for suffix in ("lora_down.weight", "lora_up.weight"):
            tensors[f"{key}.{suffix}"] = weights[f"{module_name}.{suffix}"]
    return tensors


def write_lora(
    path: Path,
    adapter: LoRAAdapter,
    model: DiffusionModel,
    method: str,
    provenance: Provenance | None = None,
) -> None:
    """Write the LoRA atomically. It may be shared, so it contains no prompt, name or path."""
    base_model_version, architecture = "sd_v1", "stable-diffusion-v1"
    # The WebUI hides an SDXL LoRA unless its metadata has exactly these values.
    if model.is_xl:
        base_model_version, architecture = "sdxl_base_v1-0", "stable-diffusion-xl-v1-base"
    metadata = {
        "ss_base_model_version": base_model_version,
        "ss_network_module": "networks.lora",
        "ss_network_dim": str(adapter.rank),
        "ss_network_alpha": str(adapter.alpha),
        "modelspec.sai_model_spec": "1.0.0",
        "modelspec.architecture": f"{architecture}/lora",
        "modelspec.implementation": "diffusers",
        "modelspec.title": "Copyward LoRA",
        "modelspec.resolution": f"{model.image_size}x{model.image_size}",
        "modelspec.prediction_type": model.prediction_type.removesuffix("_prediction"),
        "copyward_version": str(FORMAT_VERSION),
        "copyward_method": method,
        "copyward_run": msgspec.json.encode(provenance).decode(),
    }
    write_atomically(path, save(build_kohya_state_dict(adapter), metadata))


def read_provenance(path: Path) -> Provenance | None:
    """Return the LoRA's provenance, or None if the file is unreadable or has none."""
    try:
        with safe_open(path, "np") as file:
            return msgspec.json.decode(file.metadata()["copyward_run"], type=Provenance)
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        logger.debug("No provenance in %s: %r", path, error)
        return None
