"""Random-weight transformers of the host's own classes. Both have 16-channel latents."""

import dataclasses

import torch
from comfy import sd, supported_models
from comfy.ldm.flux.model import FluxParams
from comfy.ldm.wan.vae import WanVAE

from .host_objects import CustomVAE, build_host_clip, create_model_patcher
from .random_weights import build_random_taesd, randomize_weights

HIDDEN_SIZE, LATENT_CHANNELS = 64, 16


def build_tiny_flux():
    """Return the MODEL, CLIP and VAE of a small Flux."""
    unet_config = {
        "in_channels": LATENT_CHANNELS,
        "out_channels": LATENT_CHANNELS,
        "vec_in_dim": HIDDEN_SIZE,
        "context_in_dim": HIDDEN_SIZE,
        "hidden_size": HIDDEN_SIZE,
        "mlp_ratio": 2,
        "num_heads": 2,
        "depth": 2,
        "depth_single_blocks": 2,
        "axes_dim": [8, 12, 12],
        "theta": 10_000,
        "patch_size": 2,
        "qkv_bias": True,
    }
    # Newer hosts require this field, and older ones reject it.
    if any(field.name == "txt_ids_dims" for field in dataclasses.fields(FluxParams)):
        unet_config["txt_ids_dims"] = []
    vae = sd.VAE(sd=build_random_taesd(LATENT_CHANNELS, latent_scale=4).state_dict())
    return _build_denoiser(supported_models.Flux, unet_config), _build_text_encoder(), vae


def build_tiny_wan():
    """Return the MODEL, CLIP and VAE of a small Wan. n latent frames decode to 4n - 3 frames."""
    unet_config = {
        "dim": HIDDEN_SIZE,
        "ffn_dim": 2 * HIDDEN_SIZE,
        "text_dim": HIDDEN_SIZE,
        "num_heads": 2,
        "num_layers": 2,
    }
    autoencoder = WanVAE(dim=8, z_dim=LATENT_CHANNELS, temperal_downsample=[False, True, True])
    vae = CustomVAE(randomize_weights(autoencoder))
    vae.latent_dim, vae.latent_channels = 3, LATENT_CHANNELS
    vae.upscale_ratio = (lambda latent_frames: 4 * latent_frames - 3, 8, 8)
    vae.downscale_ratio = (lambda frames: (frames + 3) // 4, 8, 8)
    return _build_denoiser(supported_models.WAN21_T2V, unet_config), _build_text_encoder(), vae


def _build_denoiser(config_class, unet_config):
    model = config_class(
        config_class.unet_config | unet_config | {"dtype": torch.float32}
    ).get_model({})
    randomize_weights(model.diffusion_model)
    return create_model_patcher(model)


def _build_text_encoder():
    clip = build_host_clip(
        {
            "hidden_size": HIDDEN_SIZE,
            "intermediate_size": 2 * HIDDEN_SIZE,
            "hidden_act": "quick_gelu",
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "max_position_embeddings": 77,
            "bos_token_id": 49406,
            "eos_token_id": 49407,
        }
    )
    randomize_weights(clip.cond_stage_model)
    return clip
