"""Load the toy model from its diffusers directory into ComfyUI's UNet and text encoder.

An EmptyLatentImage of 128 x 128 gives its 16 x 16 latents, which decode to 64 px.
"""

import json
import os
from pathlib import Path

import torch
from comfy import latent_formats, model_base, supported_models_base
from comfy.utils import unet_to_diffusers
from safetensors.torch import load_file

from .host_objects import CustomVAE, build_host_clip, create_model_patcher


class ToyLatentFormat(latent_formats.LatentFormat):
    """Unscaled latents. Declares a downscale ratio of 8, as older hosts support no other."""

    # Enough to show shapes in a live preview; the colors are not the image's.
    latent_rgb_factors = ((0.4, 0, 0), (0, 0.4, 0), (0, 0, 0.4), (0.2, 0.2, 0.2))


class ToyModelConfig(supported_models_base.BASE):
    latent_format = ToyLatentFormat
    unet_extra_config = {}  # noqa: RUF012


class ToyAutoencoder(torch.nn.Module):
    """Maps images (B, 3, H, W) in [-1, 1] to latents (B, 4, H / 4, W / 4) and back."""

    def __init__(self, vae_directory):
        # Imported late, so that the plugin loads as it does in a host without diffusers.
        from diffusers import AutoencoderTiny

        super().__init__()
        self.autoencoder = AutoencoderTiny.from_pretrained(vae_directory).float()

    def encode(self, images):
        return self.autoencoder.encoder(images)

    def decode(self, latents):
        return self.autoencoder.decoder(latents)


def load_toy_model():
    """Return the MODEL, CLIP and VAE of the diffusers directory at $TOY_MODEL."""
    model_directory = Path(os.environ["TOY_MODEL"])
    vae = CustomVAE(ToyAutoencoder(model_directory / "vae"))
    vae.downscale_ratio = vae.upscale_ratio = 4
    return _load_denoiser(model_directory), _load_text_encoder(model_directory), vae


def _load_denoiser(model_directory):
    config = json.loads((model_directory / "unet" / "config.json").read_text())
    scheduler_config = json.loads(
        (model_directory / "scheduler" / "scheduler_config.json").read_text()
    )
    widths, layer_count = config["block_out_channels"], config["layers_per_block"]
    depths = [int("CrossAttn" in block) for block in config["down_block_types"]]
    model_config = ToyModelConfig(
        {
            "image_size": config["sample_size"],
            "in_channels": config["in_channels"],
            "out_channels": config["out_channels"],
            "model_channels": widths[0],
            "channel_mult": [width // widths[0] for width in widths],
            "num_res_blocks": [layer_count] * len(widths),
            "use_spatial_transformer": True,
            "transformer_depth": [depth for depth in depths for _ in range(layer_count)],
            "transformer_depth_middle": 1,
            "transformer_depth_output": [depth for depth in depths for _ in range(layer_count + 1)],
            "context_dim": config["cross_attention_dim"],
            "num_heads": config["attention_head_dim"],  # diffusers' misnomer for the head count
            "use_linear_in_transformer": config["use_linear_projection"],
            "legacy": False,
            "dtype": torch.float32,
        }
    )
    # The host's "linear" schedule is diffusers' "scaled_linear".
    model_config.sampling_settings = {
        "linear_start": scheduler_config["beta_start"],
        "linear_end": scheduler_config["beta_end"],
    }
    model = model_base.BaseModel(model_config, model_base.ModelType.V_PREDICTION)
    host_keys = unet_to_diffusers(model_config.unet_config)
    weights = load_file(model_directory / "unet" / "diffusion_pytorch_model.safetensors")
    model.diffusion_model.load_state_dict(
        {host_keys[name]: weight for name, weight in weights.items()}
    )
    return create_model_patcher(model)


def _load_text_encoder(model_directory):
    config = json.loads((model_directory / "text_encoder" / "config.json").read_text())
    clip = build_host_clip(config, model_directory / "tokenizer")
    transformer = clip.cond_stage_model.clip_l.transformer
    # The host's vocabulary has a fixed size, and its projection is not used here.
    embedding = transformer.get_input_embeddings()
    embedding.weight.data = embedding.weight.data[: config["vocab_size"]].clone()
    transformer.text_projection.weight.data.zero_()
    weights = load_file(model_directory / "text_encoder" / "model.safetensors")
    transformer.text_model.load_state_dict(
        {name.removeprefix("text_model."): weight for name, weight in weights.items()}
    )
    return clip
