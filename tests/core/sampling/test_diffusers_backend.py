"""Tests that each diffusers model family loads, matches the stock pipeline and can be steered."""

from functools import cache

import pytest
import torch
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker
from safetensors.torch import save_file
from transformers import CLIPConfig

from copyward.core.errors import ModelError
from copyward.core.models.pipelines import load_pipeline
from copyward.core.sampling import PreviewChecker, Steering
from copyward.core.sampling.diffusers_backend import DiffusersBackend, GenerationRequest
from copyward.tests.support import tiny_pipelines
from copyward.tests.support.toy_model import TOY_MODEL_DIRECTORY

PROMPT, SEED, STEP_COUNT, IMAGE_SIZE = "a robot", 7, 3, 16
CFG_BY_FAMILY = {"sdxl": 5.0, "turbo": 0.0, "kandinsky": 4.0, "flux": 3.5}


@pytest.fixture(scope="module")
def pipeline_saver(tmp_path_factory):
    """A function that saves a tiny pipeline of a family once, and returns its directory."""

    @cache
    def save_pipeline(family):
        torch.manual_seed(0)
        model_directory = tmp_path_factory.mktemp(family)
        getattr(tiny_pipelines, f"build_{family}_pipeline")().save_pretrained(model_directory)
        return str(model_directory)

    return save_pipeline


def create_backend(pipeline, cfg=5.0):
    return DiffusersBackend(
        pipeline, GenerationRequest(PROMPT, SEED, "", STEP_COUNT, cfg, IMAGE_SIZE, IMAGE_SIZE)
    )


def sample_pixels(backend, **steering):
    [sample] = backend.sample_batch([0], Steering(SEED, **steering), PreviewChecker())
    assert not sample.error_message
    return sample.output.tobytes()


@pytest.mark.parametrize(("family", "cfg"), CFG_BY_FAMILY.items())
def test_steering_changes_image_and_restores_pipeline(pipeline_saver, family, cfg):
    pipeline = load_pipeline(pipeline_saver(family))
    generator = torch.Generator().manual_seed(SEED)
    arguments = {"width": IMAGE_SIZE, "height": IMAGE_SIZE, "num_inference_steps": STEP_COUNT}
    stock_image = pipeline(
        prompt=PROMPT, guidance_scale=cfg, generator=generator, **arguments
    ).images[0]
    backend = create_backend(pipeline, cfg)
    negative_pixels = sample_pixels(backend, negative_prompt="cat")
    nag_pixels = sample_pixels(backend, negative_prompt="cat", nag_level=1)
    assert sample_pixels(backend) == stock_image.tobytes()
    assert (
        backend.uses_negative
        == (negative_pixels != stock_image.tobytes())
        == (family in ("sdxl", "kandinsky"))
    )
    assert nag_pixels not in (
        negative_pixels,
        sample_pixels(backend, negative_prompt="bird", nag_level=1),
    )


def test_lora_changes_image_and_is_steerable(pipeline_saver, tmp_path):
    lora_path = tiny_pipelines.save_lora(
        tiny_pipelines.build_sdxl_pipeline(), tmp_path / "my style.safetensors"
    )
    lora_backend = create_backend(load_pipeline(pipeline_saver("sdxl"), lora_path))
    assert sample_pixels(lora_backend) != sample_pixels(
        create_backend(load_pipeline(pipeline_saver("sdxl")))
    )
    assert sample_pixels(lora_backend, negative_prompt="cat", nag_level=1) != sample_pixels(
        lora_backend, negative_prompt="cat"
    )
    with pytest.raises(ModelError, match="trained for"):
        load_pipeline(str(TOY_MODEL_DIRECTORY), lora_path)
    with pytest.raises(ModelError, match="takes no LoRA"):
        load_pipeline(pipeline_saver("kandinsky"), lora_path)


def test_invalid_checkpoint_or_lora_raises(pipeline_saver, tmp_path):
    path = tmp_path / "other.safetensors"
    save_file({"weight": torch.zeros(1)}, path)
    with pytest.raises(ModelError, match="not a whole Stable Diffusion"):
        load_pipeline(str(path))
    with pytest.raises(ModelError, match="trained for"):
        load_pipeline(pipeline_saver("sdxl"), path)


def test_safety_checker_blackout_is_an_error():
    pipeline = load_pipeline(str(TOY_MODEL_DIRECTORY))
    checker = StableDiffusionSafetyChecker(CLIPConfig(vision_config=tiny_pipelines.VISION_CONFIG))
    torch.nn.init.constant_(checker.concept_embeds_weights, -2)  # flags every image
    pipeline.safety_checker = checker
    pipeline.feature_extractor = tiny_pipelines.build_image_processor()
    backend = DiffusersBackend(pipeline, GenerationRequest(PROMPT, steps=STEP_COUNT))
    [sample] = backend.sample_batch([0], Steering(SEED), PreviewChecker())
    assert sample.output.getbbox() is None
    assert "safety checker" in sample.error_message


def test_sdxl_float16_emits_no_warning(pipeline_saver, recwarn):
    pipeline = load_pipeline(pipeline_saver("sdxl")).to(torch.float16)
    assert pipeline.vae.config.force_upcast
    recwarn.clear()
    sample_pixels(create_backend(pipeline))
    assert [str(w.message) for w in recwarn if w.category is FutureWarning] == []
