"""Write small random-weight models that ComfyUI's stock loaders accept.

Usage: PYTHONPATH=$COMFYUI_PATH python build_checkpoints.py MODELS_DIRECTORY
"""

# ruff: noqa: E402
from comfy.cli_args import args

args.cpu = True  # the host chooses its device while it is imported

import sys
from pathlib import Path

import torch
from comfy import supported_models
from comfy.cldm.cldm import ControlNet
from model_nodes.random_weights import build_random_taesd, randomize_weights
from safetensors.torch import save_file

COMMON_UNET_CONFIG = {
    "image_size": 32,
    "in_channels": 4,
    "out_channels": 4,
    "use_spatial_transformer": True,
    "legacy": False,
    "dtype": torch.float16,
}
# Two resolution levels, because attention guidance has no effect with one.
SD15 = supported_models.SD15(
    supported_models.SD15.unet_config
    | COMMON_UNET_CONFIG
    | {
        "channel_mult": [1, 1],
        "num_res_blocks": [1, 1],
        "transformer_depth": [1, 1],
        "transformer_depth_middle": 1,
        "transformer_depth_output": [1, 1, 1, 1],
    }
)
# ComfyUI detects SDXL by its transformer depths. Segmind Vega's are the smallest that it accepts.
SDXL = supported_models.Segmind_Vega(
    supported_models.Segmind_Vega.unet_config
    | COMMON_UNET_CONFIG
    | {
        "num_classes": "sequential",
        "channel_mult": [1, 1, 1],
        "num_res_blocks": [2, 2, 2],
        "transformer_depth_middle": -1,
        "transformer_depth_output": [0, 0, 0, 1, 1, 1, 2, 2, 2],
    }
)


def build_checkpoint(model_config):
    """Return a single-file state dict with a UNet, a text encoder and a VAE."""
    unet = randomize_weights(model_config.get_model({}).diffusion_model)
    # Full size: the host builds every layer, and leaves those that the file lacks uninitialized.
    text_encoder = randomize_weights(model_config.clip_target().clip(dtype=torch.float16))
    return (
        model_config.process_unet_state_dict_for_saving(unet.state_dict())
        | model_config.process_clip_state_dict_for_saving(text_encoder.state_dict())
        | model_config.process_vae_state_dict_for_saving(
            build_random_taesd(4, latent_scale=100).state_dict()
        )
    )


def build_controlnet(model_config):
    network = randomize_weights(ControlNet(**model_config.unet_config, hint_channels=3))
    # Compensate for the seven activations of the hint encoder, which each halve the signal.
    network.input_hint_block[-1].weight.data *= 2**7
    return network.state_dict()


def save_weights(weights, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: weight.contiguous() for name, weight in weights.items()}, path)


if __name__ == "__main__":
    models_directory = Path(sys.argv[1])
    save_weights(build_checkpoint(SD15), models_directory / "checkpoints" / "sd15.safetensors")
    save_weights(build_checkpoint(SDXL), models_directory / "checkpoints" / "sdxl.safetensors")
    save_weights(
        build_controlnet(SD15), models_directory / "controlnet" / "sd15_control.safetensors"
    )
