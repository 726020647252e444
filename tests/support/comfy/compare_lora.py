"""Compare an exported LoRA's effect under ComfyUI's LoraLoader and under PEFT, and print JSON.

Usage: PYTHONPATH=$COMFYUI_PATH python compare_lora.py CHECKPOINT EMPTY_DIRECTORY
"""

# ruff: noqa: E402
from comfy.cli_args import args

args.cpu = args.fp32_unet = True  # the host chooses these while it is imported

import json
import logging.handlers
import sys
from pathlib import Path
from types import SimpleNamespace

import folder_paths
import torch
from comfy import sd
from comfy.utils import unet_to_diffusers
from diffusers import UNet2DConditionModel

from copyward.training.export import write_lora
from copyward.training.modeling.lora import ALL_ATTENTION_PATTERN, LoRAAdapter
from nodes import LoraLoader

# The diffusers configurations of the UNets in build_checkpoints.py.
SD15 = {
    "block_out_channels": (320, 320),
    "layers_per_block": 1,
    "down_block_types": ("CrossAttnDownBlock2D",) * 2,
    "up_block_types": ("CrossAttnUpBlock2D",) * 2,
    "cross_attention_dim": 768,
}
SDXL = {
    "block_out_channels": (320, 320, 320),
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    "mid_block_type": "UNetMidBlock2D",
    "transformer_layers_per_block": (1, 1, 2),
    "attention_head_dim": 5,
    "cross_attention_dim": 2048,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}

checkpoint_path, lora_directory = Path(sys.argv[1]), Path(sys.argv[2])
is_xl = checkpoint_path.stem == "sdxl"
torch.manual_seed(0)
torch.set_grad_enabled(False)
patcher, *_ = sd.load_checkpoint_guess_config(
    str(checkpoint_path), output_vae=False, output_clip=False
)
host_keys = unet_to_diffusers(patcher.model.model_config.unet_config)
weights = patcher.model.diffusion_model.state_dict()
unet = UNet2DConditionModel(**(SDXL if is_xl else SD15))
unet.load_state_dict({name: weights[host_keys[name]] for name in unet.state_dict()})

adapter = LoRAAdapter(unet, ALL_ATTENTION_PATTERN, rank=4, alpha=1.5, seed=0)
adapter.load_weights(
    {name: 0.1 * torch.randn_like(weight) for name, weight in adapter.copy_weights().items()}
)
model = SimpleNamespace(is_xl=is_xl, image_size=64, prediction_type="epsilon")
write_lora(lora_directory / "lora.safetensors", adapter, model, "ddpo")

noisy_latents, timestep = torch.randn(1, 4, 8, 8), torch.tensor([500.0])
context = torch.randn(1, 77, unet.config.cross_attention_dim)
added_cond_kwargs = adm_vector = None
if is_xl:
    added_cond_kwargs = {
        "text_embeds": torch.randn(1, 1280),
        "time_ids": torch.tensor([[64.0] * 6]),
    }
    size_embeddings = unet.add_time_proj(added_cond_kwargs["time_ids"].ravel()).reshape(1, -1)
    adm_vector = torch.cat([added_cond_kwargs["text_embeds"], size_embeddings], dim=1)


def predict_with_peft():
    return unet(noisy_latents, timestep, context, added_cond_kwargs=added_cond_kwargs).sample


def predict_with_host():
    return patcher.model.diffusion_model(noisy_latents, timestep, context, adm_vector)


with adapter.disable_adapter():
    peft_base = predict_with_peft()
peft_change, host_base = predict_with_peft() - peft_base, predict_with_host()

logging.getLogger().addHandler(log_handler := logging.handlers.BufferingHandler(10_000))
folder_paths.add_model_folder_path("loras", str(lora_directory))
lora_patcher, _ = LoraLoader().load_lora(patcher, None, "lora.safetensors", 1.0, 0)
warning_messages = [
    record.getMessage() for record in log_handler.buffer if record.levelno >= logging.WARNING
]
lora_patcher.patch_model()
metrics = {
    "warnings": warning_messages,
    "layer_count": len(adapter.layers),
    "patch_count": len(lora_patcher.patches),
    "relative_change": float(peft_change.norm() / peft_base.norm()),
    "relative_error": float(
        (predict_with_host() - host_base - peft_change).norm() / peft_change.norm()
    ),
}
print(json.dumps(metrics))
