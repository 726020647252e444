"""Tests of encoder and NAG numerics against the libraries and the papers' equations."""

import diffusers
import numpy as np
import pytest
import torch
import transformers

from copyward.core.config.settings import Settings
from copyward.core.errors import ModelError
from copyward.core.images.boxes import FULL_IMAGE_BOXES
from copyward.core.models.hub import resolve_model_directory
from copyward.core.models.loading import load_model, to_normalized_embeddings
from copyward.core.models.sentence_encoder import SentenceEncoder
from copyward.core.models.siglip import SiglipEncoder
from copyward.core.nag import NAGConfig
from copyward.core.sampling.diffusers_backend import _predict_denoised_latents
from copyward.tests.support.toy_model.scenes import render_large_scene


class FullPrecisionDeviceManager:
    """A `DeviceManager` that keeps models on the CPU in float32."""

    def get_dtype(self):
        return torch.float32

    def prepare_model(self, model):
        return torch.device("cpu")


def to_unit_array(vector):
    return (vector / vector.norm()).numpy()


@torch.no_grad()
def test_siglip_pooling_matches_transformers():
    model_name_or_path = Settings().picture_model
    crop = np.array(render_large_scene(pennock=(260, 40, 200)).resize((224, 224)))
    window = np.array([[7, 1, 12, 4]]) / 14  # not square, so that swapped axes fail
    encoder = SiglipEncoder(model_name_or_path, FullPrecisionDeviceManager())
    full_embedding, window_embedding = encoder.embed_crops(
        crop[None], np.concatenate([FULL_IMAGE_BOXES, window])
    )[0]

    model_directory = resolve_model_directory(model_name_or_path)
    model = transformers.SiglipVisionModel.from_pretrained(model_directory)
    output = model(
        **transformers.AutoImageProcessor.from_pretrained(model_directory)(
            crop, return_tensors="pt"
        )
    )
    np.testing.assert_allclose(full_embedding, to_unit_array(output.pooler_output[0]), atol=1e-4)
    patches = output.last_hidden_state.reshape(14, 14, -1)[1:4, 7:12].flatten(0, 1)
    head = getattr(model, "vision_model", model).head
    np.testing.assert_allclose(window_embedding, to_unit_array(head(patches[None])[0]), atol=1e-4)


def test_sentence_embedding_is_independent_of_batch():
    encoder = SentenceEncoder(Settings().text_model, FullPrecisionDeviceManager())
    batched = encoder.embed_texts(["a cat", "a very long sentence " * 200])
    np.testing.assert_allclose(batched[0], encoder.embed_texts(["a cat"])[0], atol=1e-5)


def test_load_model_rejects_wrong_architecture():
    with pytest.raises(ModelError, match=r"lacks weights that SiglipVisionModel|Could not load"):
        load_model("SiglipVisionModel", Settings().text_model, torch.float32)


def test_nan_embedding_raises():
    with pytest.raises(FloatingPointError, match="not finite"):
        to_normalized_embeddings(torch.tensor([[1.0, torch.nan]]))


def compute_reference_nag(positive, negative, phi, tau, alpha):
    """Evaluate the equations of Chen et al., 2025, for one vector."""
    extrapolated = positive + phi * (positive - negative)
    ratio = np.linalg.norm(extrapolated, 1) / np.linalg.norm(positive, 1)
    return alpha * min(ratio, tau) / ratio * extrapolated + (1 - alpha) * positive


@pytest.mark.parametrize("nag_config", [NAGConfig.for_attention(2), NAGConfig.for_prediction(3)])
def test_nag_matches_paper_equations(nag_config):
    rng = np.random.default_rng(0)
    positive = rng.normal(size=(12, 32))
    # The distance increases by row, so that only some rows have their norm clipped.
    negative = positive + rng.normal(size=(12, 32)) * np.geomspace(0.01, 5, 12)[:, None]
    hyperparameters = nag_config.scale, nag_config.max_norm_ratio, nag_config.blend_weight
    expected = np.array(
        [
            compute_reference_nag(*pair, *hyperparameters)
            for pair in zip(positive, negative, strict=True)
        ]
    )
    tensors = torch.tensor(positive), torch.tensor(negative)
    np.testing.assert_allclose(nag_config.apply_guidance(*tensors), expected, atol=1e-5)
    np.testing.assert_allclose(
        nag_config.apply_guidance(*(tensor.T for tensor in tensors), 0), expected.T, atol=1e-5
    )
    np.testing.assert_array_equal(tensors[0], positive)


def test_nag_handles_fp16_and_zeros():
    positive = torch.tensor([[200.0] * 1280, [0.0] * 1280], dtype=torch.float16)
    guided = NAGConfig.for_attention(2).apply_guidance(positive, -positive)
    torch.testing.assert_close(guided, positive * 1.75)


@pytest.mark.parametrize("prediction_type", ["epsilon", "v_prediction"])
@pytest.mark.parametrize(
    ("scheduler_name", "options"),
    [
        ("EulerDiscreteScheduler", {"timestep_spacing": "leading", "steps_offset": 1}),
        ("EulerDiscreteScheduler", {"use_karras_sigmas": True}),
        ("EulerAncestralDiscreteScheduler", {"timestep_spacing": "trailing"}),
        ("LMSDiscreteScheduler", {}),
        ("DDIMScheduler", {"clip_sample": False}),
        ("DDPMScheduler", {"clip_sample": False}),
    ],
)
def test_denoised_prediction_matches_scheduler(scheduler_name, options, prediction_type):
    betas = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
    scheduler = getattr(diffusers, scheduler_name)(
        **betas, **options, prediction_type=prediction_type
    )
    scheduler.set_timesteps(8)
    noise = torch.randn(9, 1, 4, 8, 8, generator=torch.Generator().manual_seed(0))
    latent = noise[8] * scheduler.init_noise_sigma
    for timestep, model_output in zip(scheduler.timesteps, noise, strict=False):
        scheduler.scale_model_input(latent, timestep)
        actual = _predict_denoised_latents(scheduler, model_output, timestep, latent)
        step_output = scheduler.step(model_output, timestep, latent)
        assert (actual - step_output.pred_original_sample).norm() < 0.01 * actual.norm()
        latent = step_output.prev_sample
