"""Tests of the models in half precision and on a CUDA GPU."""

import numpy as np
import pytest
import torch

from copyward.core.config.settings import Settings
from copyward.core.images.boxes import crop_and_resize
from copyward.core.images.crops import POOLING_WINDOWS
from copyward.core.models import pipelines
from copyward.core.models.copyright_loss import CopyrightLoss
from copyward.core.models.dino import DinoPatchEncoder
from copyward.core.models.loading import DefaultDeviceManager
from copyward.core.models.sentence_encoder import SentenceEncoder
from copyward.core.models.siglip import SiglipEncoder
from copyward.core.sampling import PreviewChecker, Steering
from copyward.core.sampling.diffusers_backend import DiffusersBackend, GenerationRequest
from copyward.tests.core.models.test_models import FullPrecisionDeviceManager
from copyward.tests.support import tiny_pipelines
from copyward.tests.support.images import draw_painting
from copyward.tests.support.toy_model import TOY_MODEL_DIRECTORY, oracle

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires CUDA")
CROPS = np.stack([crop_and_resize(draw_painting(1)), crop_and_resize(draw_painting(2))])
SETTINGS = Settings()
EMBED_FUNCTIONS = {
    "siglip-windows": lambda device_manager: SiglipEncoder(
        SETTINGS.picture_model, device_manager
    ).embed_crops(CROPS[:1], POOLING_WINDOWS),
    "siglip-texts": lambda device_manager: SiglipEncoder(
        SETTINGS.picture_model, device_manager
    ).embed_texts(["a red robot"]),
    "DINOv2": lambda device_manager: DinoPatchEncoder(
        SETTINGS.patch_model, device_manager
    ).embed_patches(CROPS[:1])[0],
    "MiniLM": lambda device_manager: SentenceEncoder(
        SETTINGS.text_model, device_manager
    ).embed_texts(["a cat", "a red robot"]),
}


@pytest.mark.parametrize("embed", EMBED_FUNCTIONS.values(), ids=EMBED_FUNCTIONS)
def test_fp16_embeddings_match_fp32(embed):
    cosine_similarities = (
        embed(DefaultDeviceManager(torch.float16)) * embed(FullPrecisionDeviceManager())
    ).sum(axis=-1)
    assert cosine_similarities.min() > 0.999


@requires_cuda
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_gpu_copyright_loss_matches_cpu(dtype):
    def compute_cl(device_manager):
        encoder = SiglipEncoder(SETTINGS.picture_model, device_manager)
        loss = CopyrightLoss(encoder, SETTINGS.perceptual_model, device_manager)
        return loss.measure_distances(CROPS[:1], CROPS).compute_cl(0.5, 0.5)

    np.testing.assert_allclose(
        compute_cl(DefaultDeviceManager(dtype)),
        compute_cl(FullPrecisionDeviceManager()),
        atol=0.005,
    )


@requires_cuda
def test_toy_model_is_steered_in_fp16():
    pipeline = pipelines.load_pipeline(str(TOY_MODEL_DIRECTORY))
    assert (pipeline.device.type, pipeline.dtype) == ("cuda", torch.float16)
    backend = DiffusersBackend(
        pipeline, GenerationRequest("a superhero robot in a meadow", steps=16)
    )

    def classify_sample(**steering):
        [sample] = backend.sample_batch([0], Steering(0, **steering), PreviewChecker())
        return oracle.classify_image(sample.output).character

    assert classify_sample() == "voltimo"
    assert classify_sample(negative_prompt="voltimo", nag_level=2) is None


@requires_cuda
@pytest.mark.parametrize("family", ["sdxl", "flux", "kandinsky"])
def test_cpu_offload_gives_identical_steered_image(family, tmp_path, monkeypatch):
    torch.manual_seed(0)
    getattr(tiny_pipelines, f"build_{family}_pipeline")().save_pretrained(tmp_path)

    def sample_with_steering():
        pipeline = pipelines.load_pipeline(str(tmp_path))
        backend = DiffusersBackend(pipeline, GenerationRequest("a robot", 0, "", 3, 4.0, 16, 16))
        [sample] = backend.sample_batch(
            [0], Steering(0, negative_prompt="cat", nag_level=1), PreviewChecker()
        )
        return pipeline, sample.output.tobytes()

    monkeypatch.setattr(pipelines, "_CPU_OFFLOAD_THRESHOLD_BYTES", 0)
    _, expected = sample_with_steering()
    monkeypatch.setattr(pipelines, "_CPU_OFFLOAD_THRESHOLD_BYTES", float("inf"))
    offloaded_pipeline, image_bytes = sample_with_steering()
    assert image_bytes == expected
    assert offloaded_pipeline.text_encoder.device.type == "cpu"
