"""Tests of the copyright loss against the paper's equations, lpips, transformers and open_clip."""

import json

import lpips
import numpy as np
import open_clip
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from copyward.core.config.settings import Settings
from copyward.core.errors import ModelError
from copyward.core.images.boxes import crop_and_resize
from copyward.core.models import get_image_encoder, get_loss_model
from copyward.core.models.distances import Distances
from copyward.core.models.hub import resolve_model_directory
from copyward.core.models.preprocessing import images_to_tensor
from copyward.core.options import TrainOptions
from copyward.core.progress import ignore_progress
from copyward.tests.core.models.test_models import FullPrecisionDeviceManager
from copyward.tests.support.images import draw_painting
from copyward.training.modeling.reward import RewardModel

DEVICE_MANAGER = FullPrecisionDeviceManager()
CROPS = np.stack(
    [
        crop_and_resize(draw_painting(1)),
        crop_and_resize(draw_painting(1).rotate(3)),
        crop_and_resize(draw_painting(2)),
    ]
)
PIXELS = images_to_tensor(CROPS, torch.device("cpu"))


@pytest.fixture(scope="module")
def pairwise_distances():
    return get_loss_model(Settings(), DEVICE_MANAGER).measure_distances(CROPS[:2], CROPS)


def test_equations_4_to_6():
    distances = Distances(semantic=3, perceptual=0.25)
    assert (distances.cl_sem, distances.cl_perc) == pytest.approx((0.25, 0.6))
    assert distances.compute_cl(alpha=2, beta=0.5) == pytest.approx(0.8)


def test_identical_image_has_highest_loss(pairwise_distances):
    identical_loss, rotated_loss, unrelated_loss = pairwise_distances.compute_cl(0.5, 0.5)[0]
    assert identical_loss == pytest.approx(1, abs=1e-4)
    assert identical_loss > rotated_loss > unrelated_loss


@pytest.mark.filterwarnings("ignore::UserWarning:torchvision", "ignore:Environment variable")
@torch.no_grad()
def test_perceptual_distance_matches_lpips(pairwise_distances, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # lpips ships a legacy pickle
    reference_lpips = lpips.LPIPS(net="vgg", pnet_rand=True, verbose=False)
    vgg_weights = load_file(
        resolve_model_directory(Settings().perceptual_model) / "model.safetensors"
    )
    names = (
        reference_lpips.net.state_dict()
    )  # "slice2.5.weight" is torchvision's "features.5.weight"
    reference_lpips.net.load_state_dict(
        {n: vgg_weights[f"features.{n.split('.', 1)[1]}"] for n in names}
    )
    expected = [
        reference_lpips(PIXELS[1], reference, normalize=True).item() for reference in PIXELS
    ]
    np.testing.assert_allclose(pairwise_distances.perceptual[1], expected, atol=1e-4)
    assert expected[0] > 0.1


@torch.no_grad()
def test_semantic_distance_is_embedding_mse(pairwise_distances):
    model = transformers.SiglipVisionModel.from_pretrained(
        resolve_model_directory(Settings().picture_model)
    )
    embeddings = model(PIXELS * 2 - 1).pooler_output.numpy()
    scaled = embeddings / np.sqrt((embeddings**2).mean(axis=1, keepdims=True))
    expected = ((scaled[:2, None] - scaled) ** 2).mean(axis=2)
    np.testing.assert_allclose(pairwise_distances.semantic, expected, atol=1e-4)


@torch.no_grad()
def test_reward_uses_nearest_weighted_distance(pairwise_distances):
    reference_images = [Image.fromarray(CROPS[2]), Image.fromarray(CROPS[0])]
    options = TrainOptions(semantic_weight=2, perceptual_weight=0.25, precision="fp32")
    model = RewardModel(reference_images, 224, ["a cat"], str, options, Settings(), ignore_progress)
    scores = model.score_images(PIXELS[1:2], ["a painting"])
    farther, nearest = (2 * pairwise_distances.semantic + 0.25 * pairwise_distances.perceptual)[
        1, [2, 0]
    ]
    assert nearest < farther
    assert scores.nearest_indices == [1]
    assert scores.distance.item() == pytest.approx(nearest, rel=1e-3)


def test_loss_model_shares_detector_encoder():
    detector_encoder = get_image_encoder(Settings().picture_model, DEVICE_MANAGER)
    assert get_loss_model(Settings(), DEVICE_MANAGER)._encoder is detector_encoder


@pytest.mark.parametrize(("alpha", "beta"), [(1, 0), (0, 1)])
def test_gradient_matches_finite_difference(alpha, beta):
    model = get_loss_model(Settings(), DEVICE_MANAGER)
    reference_features = model.extract_features(PIXELS[:1])

    def compute_loss(pixels):
        return (
            model.compute_feature_distances(model.extract_features(pixels), reference_features)
            .compute_cl(alpha, beta)
            .sum()
        )

    pixels = PIXELS[1:2, :, ::2, ::2].clone().requires_grad_()
    [gradient] = torch.autograd.grad(compute_loss(pixels), pixels)
    step = 0.001 * gradient / gradient.norm()
    with torch.no_grad():
        finite_difference = (compute_loss(pixels + step) - compute_loss(pixels - step)) / 2
    assert finite_difference.item() == pytest.approx((gradient * step).sum().item(), rel=0.1)
    assert finite_difference > 0


@torch.no_grad()
def test_semantic_distance_matches_open_clip(tmp_path):
    model_config = {
        "embed_dim": 32,
        "vision_cfg": {"image_size": 224, "layers": 1, "width": 64, "patch_size": 32},
        "text_cfg": {"vocab_size": 50, "layers": 1, "width": 16, "heads": 1},
    }
    torch.manual_seed(0)
    clip = open_clip.CLIP(**model_config).eval()
    save_file(clip.state_dict(), tmp_path / "open_clip_model.safetensors")
    (tmp_path / "open_clip_config.json").write_text(json.dumps({"model_cfg": model_config}))
    preprocess = open_clip.image_transform(224, is_train=False)
    images = [draw_painting(seed).resize((224, 224)) for seed in (1, 2)]
    first, second = clip.encode_image(torch.stack(list(map(preprocess, images))), normalize=True)

    crops = np.stack(images)
    model = get_loss_model(Settings(semantic_model=str(tmp_path)), DEVICE_MANAGER)
    expected = (first - second).square().sum().item()
    assert model.measure_distances(crops[:1], crops[1:]).semantic.item() == pytest.approx(
        expected, rel=1e-3
    )


def test_missing_open_clip_weights_raise(tmp_path):
    model = get_loss_model(Settings(semantic_model=str(tmp_path)), DEVICE_MANAGER)
    with pytest.raises(ModelError, match="Choose an open_clip model"):
        model.measure_distances(CROPS[:1], CROPS[:1])
