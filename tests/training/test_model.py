"""The trainer's model, rollouts and LoRA export, compared with the stock diffusers pipelines."""

import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler
from safetensors import safe_open

from copyward.core.errors import ModelError
from copyward.core.models.pipelines import load_pipeline, load_pipeline_on_cpu
from copyward.core.options import TrainOptions
from copyward.core.progress import ignore_progress
from copyward.tests.support import tiny_pipelines
from copyward.tests.support.toy_model import TOY_MODEL_DIRECTORY
from copyward.training.export import write_lora
from copyward.training.modeling import diffusion_model as model_module
from copyward.training.modeling.diffusion_model import DiffusionModel
from copyward.training.modeling.lora import ALL_ATTENTION_PATTERN, LoRAAdapter
from copyward.training.modeling.rollout import (
    RolloutBatch,
    RolloutRequest,
    build_ddim_schedule,
    sample_rollout,
)
from copyward.training.modeling.tiled_decode import LATENT_TILE_SIZE, decode_in_tiles

PROMPT = "a red house"
CPU = torch.device("cpu")


@pytest.fixture(params=["v-prediction SD", "epsilon SDXL"])
def model_path(request, tmp_path):
    if request.param == "v-prediction SD":
        return str(TOY_MODEL_DIRECTORY)
    torch.manual_seed(0)
    tiny_pipelines.build_sdxl_pipeline().save_pretrained(tmp_path / "sdxl")
    return str(tmp_path / "sdxl")


def load_model(model_path):
    return DiffusionModel(
        load_pipeline_on_cpu(model_path, torch.float32),
        [PROMPT],
        str,
        TrainOptions(),
        CPU,
        ignore_progress,
    )


def inject_random_lora(model):
    adapter = LoRAAdapter(model.unet, ALL_ATTENTION_PATTERN, rank=4, alpha=1.5, seed=0)
    torch.manual_seed(0)
    weight_std = 0.6 if model.is_xl else 0.1  # larger weights make the toy model unstable
    adapter.load_weights(
        {
            name: weight_std * torch.randn_like(weight)
            for name, weight in adapter.copy_weights().items()
        }
    )
    return adapter


@torch.no_grad()
def generate_with_rollout(model):
    rollout = sample_rollout(
        model,
        RolloutBatch([RolloutRequest(PROMPT, 3, 7)]),
        build_ddim_schedule(model.alphas_cumprod, 5, eta=0),
    )
    return model.decode_latents(rollout.latents[-1]).permute(0, 2, 3, 1).numpy()


def compute_mean_absolute_error(first, second):
    return np.abs(first - second).mean()


def generate_with_pipeline(model_path, lora_path=None):
    pipeline = load_pipeline(model_path, lora_path).to(CPU, torch.float32)
    pipeline.scheduler = DDIMScheduler.from_config(
        pipeline.scheduler.config, timestep_spacing="trailing", clip_sample=False
    )
    arguments = {"num_inference_steps": 5, "guidance_scale": 3, "negative_prompt": ""}
    generator = torch.Generator().manual_seed(7)
    return pipeline(PROMPT, generator=generator, output_type="np", **arguments).images


@pytest.mark.parametrize("clip_skip", [1, 2])
def test_clip_skip_selects_normalized_hidden_state(clip_skip):
    pipeline = load_pipeline_on_cpu(str(TOY_MODEL_DIRECTORY), torch.float32)
    encoder = pipeline.text_encoder
    tokens = pipeline.tokenizer(PROMPT, padding="max_length", return_tensors="pt").input_ids
    hidden_state = encoder(tokens, output_hidden_states=True).hidden_states[-clip_skip]
    expected = getattr(encoder, "text_model", encoder).final_layer_norm(hidden_state)[0]
    model = DiffusionModel(
        pipeline, [PROMPT], str, TrainOptions(), CPU, ignore_progress, clip_skip=clip_skip
    )
    torch.testing.assert_close(model.get_prompt_embeds(PROMPT), expected)


def test_rollout_matches_stock_pipeline(model_path, tmp_path):
    model = load_model(model_path)
    adapter = inject_random_lora(model)
    write_lora(lora_path := tmp_path / "lora.safetensors", adapter, model, "ddpo")
    with adapter.disable_adapter():
        base_pixels = generate_with_rollout(model)
    tolerance = compute_mean_absolute_error(generate_with_rollout(model), base_pixels) / 10
    assert compute_mean_absolute_error(base_pixels, generate_with_pipeline(model_path)) < tolerance
    assert (
        compute_mean_absolute_error(
            generate_with_rollout(model), generate_with_pipeline(model_path, lora_path)
        )
        < tolerance
    )
    with safe_open(lora_path, "pt") as lora_file:
        metadata = lora_file.metadata()
    assert metadata["ss_base_model_version"] == ("sdxl_base_v1-0" if model.is_xl else "sd_v1")
    assert (metadata["ss_network_alpha"], metadata["copyward_method"]) == ("1.5", "ddpo")


def test_gradient_checkpointing_preserves_gradient(model_path, monkeypatch):
    def compute_gradient():
        model = load_model(model_path)
        adapter = inject_random_lora(model)
        rollout = sample_rollout(
            model,
            RolloutBatch([RolloutRequest(PROMPT, 2, 7)]),
            build_ddim_schedule(model.alphas_cumprod, 10, 1)[:3],
        )
        # The KL term also disables the adapter between the forward and the backward pass.
        with adapter.disable_adapter():
            model.predict_original_sample(rollout.latents[0], 999, [PROMPT], [1])
        model.decode_latents(rollout.predictions[-1]).square().mean().backward()
        return model.unet.is_gradient_checkpointing, torch.cat(
            [weight.grad.ravel() for weight in adapter.parameters]
        )

    _, expected_gradient = compute_gradient()
    monkeypatch.setattr(model_module, "_GRADIENT_CHECKPOINTING_THRESHOLD", 0)
    is_checkpointing, checkpointed_gradient = compute_gradient()
    assert is_checkpointing
    assert expected_gradient.any()
    assert torch.allclose(expected_gradient, checkpointed_gradient, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("latent_size", [64, 73, 128, 150])
def test_tiled_decode_matches_output_and_gradient(latent_size):
    latents = torch.randn(2, 4, latent_size, latent_size, requires_grad=True)
    tile_sizes = []

    def decode_latents(tile):
        tile_sizes.append(tile.shape[-1])
        return torch.nn.functional.pixel_shuffle(tile.tanh(), 2)

    tiled = decode_in_tiles(decode_latents, latents)
    assert max(tile_sizes) <= LATENT_TILE_SIZE
    untiled = decode_latents(latents)
    torch.testing.assert_close(tiled, untiled)
    gradients = (torch.autograd.grad(pixels.square().sum(), latents) for pixels in (tiled, untiled))
    torch.testing.assert_close(*gradients)


def test_fp16_output_matches_fp32(model_path):
    fp16_model = DiffusionModel(
        load_pipeline_on_cpu(model_path, torch.float16),
        [PROMPT],
        str,
        TrainOptions(),
        CPU,
        ignore_progress,
    )
    assert (
        compute_mean_absolute_error(
            generate_with_rollout(fp16_model), generate_with_rollout(load_model(model_path))
        )
        < 0.02
    )


def test_unsupported_pipeline_raises():
    with pytest.raises(ModelError, match="Training needs Stable"):
        DiffusionModel(
            tiny_pipelines.build_flux_pipeline(), [], str, TrainOptions(), CPU, ignore_progress
        )
