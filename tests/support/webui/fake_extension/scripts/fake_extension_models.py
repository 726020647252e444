"""Patches the hosts to load the models that build_models.py wrote to $FAKE_EXTENSION_MODELS."""

import importlib.util
import json
import os
import sys
from pathlib import Path

import torch
from modules import script_callbacks
from safetensors.torch import load_file
from torch.nn import functional

MODELS_DIRECTORY = Path(os.environ["FAKE_EXTENSION_MODELS"])
IS_FORGE = importlib.util.find_spec("modules_forge") is not None
TOY_MODEL_TOKEN_COUNT = 30  # excluding the BOS and EOS tokens


class ToyAutoencoder:
    """diffusers' AutoencoderTiny, resampled from its scale factor of 4 to the hosts' 8."""

    def __init__(self):
        vae_directory = MODELS_DIRECTORY / "toy_vae"
        self.config = json.loads((vae_directory / "config.json").read_text())
        self.weights = load_file(vae_directory / "diffusion_pytorch_model.safetensors")

    def encode(self, images, _regulation=None):
        """Encode (B, 3, H, W) images in [-1, 1] to (B, 4, H / 8, W / 8) latents."""
        x = functional.avg_pool2d(images, 2) / 2 + 0.5
        layers = (f"encoder.layers.{index}" for index in range(100))
        for level, block_count in enumerate(self.config["num_encoder_blocks"]):
            x = self._apply_conv(x, next(layers), stride=2 if level else 1)
            for _ in range(block_count):
                x = self._apply_block(x, next(layers))
        return self._apply_conv(x, next(layers))

    def decode(self, latents):
        """Decode (B, 4, H, W) latents to (B, 3, 8H, 8W) images in [-1, 1]."""
        x = self._apply_conv(torch.tanh(latents / 3) * 3, "decoder.layers.0").relu()
        layers = (f"decoder.layers.{index}" for index in range(2, 100))
        block_counts = self.config["num_decoder_blocks"]
        for level, block_count in enumerate(block_counts, start=1):
            for _ in range(block_count):
                x = self._apply_block(x, next(layers))
            if level < len(block_counts):
                next(layers)  # the upsampler has a layer index but no weights
                x = functional.interpolate(x, scale_factor=2)
            x = self._apply_conv(x, next(layers))
        return functional.interpolate(x * 2 - 1, scale_factor=2, mode="bicubic")

    def _apply_block(self, x, name):
        hidden_states = self._apply_conv(x, f"{name}.conv.0").relu()
        hidden_states = self._apply_conv(hidden_states, f"{name}.conv.2").relu()
        return (x + self._apply_conv(hidden_states, f"{name}.conv.4")).relu()

    def _apply_conv(self, x, name, stride=1):
        weight, bias = self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")
        return functional.conv2d(x, weight.to(x), None if bias is None else bias.to(x), stride, 1)


def patch_toy_model(model):
    if model.sd_checkpoint_info.model_name != "toy":
        return
    if IS_FORGE:
        vae, text_encoder = model.forge_objects.vae.first_stage_model, model.text_processing_engine
        if hasattr(vae, "latent_format"):  # Forge Neo ignores the scale in the VAE's config
            vae.latent_format.scale_factor = 1.0
    else:
        vae, text_encoder = model.first_stage_model, model.cond_stage_model
        # A1111's names for LoRA layers assume two blocks per level, and this model has one.
        for name, module in list(getattr(model, "network_layer_mapping", {}).items()):
            if "input_blocks_3_" in name:
                module.network_layer_name = name.replace("input_blocks_3_", "input_blocks_4_")
                model.network_layer_mapping[module.network_layer_name] = module
    text_encoder.chunk_length = TOY_MODEL_TOKEN_COUNT
    autoencoder = ToyAutoencoder()
    vae.encode, vae.decode = autoencoder.encode, autoencoder.decode


def register_forge_models():
    """Register model families, as Forge reads non-UNet configs from each one's repository."""
    from backend import loader
    from huggingface_guess import model_list

    class ToyModel(model_list.SD15):
        unet_config = {"model_channels": 64}  # noqa: RUF012
        unet_extra_config = {"num_heads": 4, "num_head_channels": -1}  # noqa: RUF012

    class SmallSDXL(model_list.SDXL):
        unet_config = model_list.SDXL.unet_config | {"transformer_depth": [0, 0, 1, 1, 2, 2]}

    families = {"toy": ToyModel, "sd15": model_list.SD15, "sdxl": SmallSDXL}
    for name, family in families.items():
        attributes = {
            "huggingface_repo": str(MODELS_DIRECTORY / "diffusers" / name),
            "required_keys": {f"fake_extension.{name}"},
        }
        model_list.models.insert(0, guess := type(family.__name__, (family,), attributes))
        # Forge Neo matches an engine by the guess's exact class.
        for engine in loader.possible_models:
            if issubclass(guess, tuple(engine.matched_guesses)):
                engine.matched_guesses.append(guess)


def register_a1111_models():
    """Register the CLIP and ControlNet configs. A1111 reads the rest from a checkpoint's .yaml."""
    import open_clip

    open_clip.add_model_config(Path(__file__).parents[1] / "fake_extension_clip.json")
    # sd-webui-controlnet, which loads earlier, supports only full-size networks.
    if guess_module := sys.modules.get("scripts.controlnet_model_guess"):
        guess_module.controlnet_default_config.update(
            channel_mult=[1] * 4, attention_resolutions=[2]
        )


if IS_FORGE:
    register_forge_models()
else:
    register_a1111_models()
script_callbacks.on_model_loaded(patch_toy_model)
