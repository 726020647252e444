"""Adds a small random-weight Wan checkpoint to Forge Neo, built from the host's classes."""

import importlib.util
import json
import shutil
from pathlib import Path

import torch
from modules import paths_internal, sd_models
from safetensors.torch import save_file

TEXT_WIDTH = 64


def update_config(path, **changes):
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps(config))
    return config


def create_random_weights(prefix, module):
    generator = torch.Generator().manual_seed(0)
    weights = {}
    for name, weight in module.state_dict().items():
        if weight.squeeze().ndim > 1:
            weight = torch.randn(weight.shape, generator=generator) / weight[0].numel() ** 0.5
        else:
            weight = torch.full(weight.shape, 0.0 if name.endswith("bias") else 1.0)
        weights[prefix + name] = weight.half()
    return weights


def register_wan():
    from backend import loader
    from backend.diffusion_engine.wan import Wan
    from backend.nn.t5 import IntegratedT5
    from backend.nn.wan import WanModel
    from backend.nn.wan_vae import WanVAE
    from huggingface_guess import model_list

    repository = Path(paths_internal.data_path, "small-Wan")  # the host looks for "Wan" in it
    checkpoint = Path(paths_internal.models_path, "Stable-diffusion", "wan.safetensors")

    class SmallWan(model_list.WAN21_T2V):
        huggingface_repo = str(repository)
        unet_extra_config = {"text_dim": TEXT_WIDTH}  # noqa: RUF012

    model_list.models.insert(0, SmallWan)
    Wan.matched_guesses.append(SmallWan)
    if checkpoint.exists():
        return
    source_directory = Path(loader.HF, model_list.WAN21_T2V.huggingface_repo)
    shutil.copytree(source_directory, repository, dirs_exist_ok=True)
    text_config = update_config(
        repository / "text_encoder/config.json",
        d_model=TEXT_WIDTH,
        d_ff=64,
        num_heads=1,
        num_layers=2,
    )
    vae_config = update_config(repository / "vae/config.json", base_dim=8, num_res_blocks=1)
    denoiser = WanModel(dim=128, ffn_dim=128, text_dim=TEXT_WIDTH, num_heads=1, num_layers=1)
    weights = (
        create_random_weights("model.diffusion_model.", denoiser)
        | create_random_weights("vae.", WanVAE.from_config(vae_config))
        | create_random_weights("text_encoders.umt5xxl.", IntegratedT5(text_config))
    )
    save_file(weights, checkpoint)
    sd_models.list_models()


if importlib.util.find_spec("modules_forge") and importlib.util.find_spec("backend.nn.wan"):
    register_wan()
