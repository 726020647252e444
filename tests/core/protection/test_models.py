"""Tests of relevance and PGD on the real surrogate models."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision.models.resnet import Bottleneck

from copyward.core.config.settings import Settings
from copyward.core.errors import ModelError
from copyward.core.images.boxes import crop_and_resize
from copyward.core.models.loading import DefaultDeviceManager, get_gpu_dtype_and_size
from copyward.core.models.preprocessing import IMAGENET_MEAN_STD, images_to_tensor, normalize_pixels
from copyward.core.progress import ignore_progress
from copyward.core.protection.interface import PerturbationBounds
from copyward.core.protection.lrp import ResNetLRP
from copyward.core.protection.surrogate_ensemble import SurrogateEnsemble
from copyward.core.protection.surrogates import ResNetSurrogate, fuse_batch_norms, load_resnet
from copyward.tests.support.images import draw_painting

MODEL_NAMES = Settings().relevance_model, Settings().patch_model
CPU = torch.device("cpu")
IMAGES = {
    "painting": draw_painting(1),
    "black": Image.new("RGB", (64, 64)),
    "white": Image.new("RGB", (64, 64), "white"),
}
BOUNDS = PerturbationBounds(np.full((224, 224), 12, np.float32), 8, 0.4)


def preprocess_image(image):
    return normalize_pixels(images_to_tensor(crop_and_resize(image)[None], CPU), IMAGENET_MEAN_STD)


@pytest.fixture(scope="module")
def resnet():
    return load_resnet(MODEL_NAMES[0])


@pytest.fixture(scope="module")
def lrp():
    return ResNetLRP(fuse_batch_norms(load_resnet(MODEL_NAMES[0])))


@pytest.fixture(scope="module")
def surrogates():
    return SurrogateEnsemble(*MODEL_NAMES, DefaultDeviceManager())


@pytest.mark.parametrize("image", IMAGES.values(), ids=IMAGES)
def test_relevance_sums_to_top_logit(lrp, resnet, image):
    relevance, top_logit = lrp(preprocess_image(image)), resnet(preprocess_image(image)).max()
    assert relevance.isfinite().all()
    assert top_logit > 0
    assert float(relevance.sum()) == pytest.approx(float(top_logit), rel=0.01)


def get_weight_matrix(layer, inputs):
    """Return the matrix [output, input] of a linear layer, without its bias."""
    return torch.autograd.functional.jacobian(layer, inputs).reshape(-1, inputs.numel())


def apply_equation_1(contributions, relevance):
    """Split each output's relevance among the inputs, by `contributions` [output, input]."""
    return relevance @ (contributions / contributions.sum(1, keepdim=True)).nan_to_num()


def apply_z_plus_rule(layer, inputs, relevance):
    weights = get_weight_matrix(layer, inputs).clamp(min=0)
    return apply_equation_1(weights * inputs.ravel(), relevance)


def test_relevance_matches_equation_1():
    torch.manual_seed(0)
    stem, head = nn.Conv2d(3, 16, 3, padding=1), nn.Linear(32 * 2 * 2, 5)
    block = Bottleneck(16, 8, stride=2, downsample=nn.Conv2d(16, 32, 1, stride=2))
    net = fuse_batch_norms(nn.Sequential(stem, nn.ReLU(), block, nn.Flatten(), head).eval())
    pixels = torch.randn(1, 3, 4, 4)

    block_inputs = stem(pixels).relu()
    conv2_inputs = block.conv1(block_inputs).relu()
    conv3_inputs = block.conv2(conv2_inputs).relu()
    branch, shortcut = block.conv3(conv3_inputs).ravel(), block.downsample(block_inputs).ravel()
    features = (branch + shortcut).relu()
    logits = head(features)
    relevance = apply_equation_1(head.weight * features, logits * (logits == logits.max()))
    ratio = relevance / (branch + shortcut)
    relevance = apply_z_plus_rule(block.conv3, conv3_inputs, branch * ratio)
    relevance = apply_z_plus_rule(block.conv2, conv2_inputs, relevance)
    relevance = apply_z_plus_rule(block.conv1, block_inputs, relevance)
    relevance += apply_z_plus_rule(block.downsample, block_inputs, shortcut * ratio)
    relevance = apply_equation_1((get_weight_matrix(stem, pixels) != 0).float(), relevance)
    expected = relevance.reshape(pixels.shape).sum(1)

    assert (ResNetLRP(net)(pixels) - expected).norm() < 1e-3 * expected.norm()


def test_gradient_method_imports_no_lrp():
    script = f"""
import sys, numpy
from copyward.core.models.loading import DefaultDeviceManager
from copyward.core.protection import batch, surrogate_ensemble
ensemble = surrogate_ensemble.SurrogateEnsemble(*{MODEL_NAMES}, DefaultDeviceManager())
ensemble.compute_relevance(numpy.zeros((32, 32, 3), "uint8"), "gradient")
assert not {{"zennit", "copyward.core.protection.lrp"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-Ic", script], check=True)


def test_surrogate_logits_match_stock_resnet(resnet):
    logits, _ = ResNetSurrogate(MODEL_NAMES[0])(
        images_to_tensor(crop_and_resize(draw_painting(1))[None], CPU)
    )
    torch.testing.assert_close(
        logits, resnet(preprocess_image(draw_painting(1))), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("relevance_method", ["lrp", "gradient"])
@pytest.mark.parametrize("left", [10, 170])
def test_relevance_is_concentrated_on_subject(surrogates, relevance_method, left):
    image = Image.new("RGB", (280, 200), "#808080")
    image.paste(draw_painting(3).resize((100, 120)), (left, 40))
    relevance = surrogates.compute_relevance(np.asarray(image), relevance_method)
    assert relevance.shape == (200, 280)
    assert relevance[40:160, left : left + 100].mean() > 1.3 * relevance.mean()


def test_vit_detaches_queries_and_keys(surrogates):
    """The layers are found by name, and transformers has renamed them before."""
    net = surrogates._vit.net
    hooked_layers = [layer for layer in net.modules() if layer._forward_pre_hooks]
    assert len(hooked_layers) == 2 * net.config.num_hidden_layers


class OffloadingDeviceManager:
    """Casts and moves the weights under `inference_mode`, as ComfyUI does in half precision."""

    def get_dtype(self):
        return torch.float16

    def prepare_model(self, model):
        with torch.inference_mode():
            model.double().to(get_gpu_dtype_and_size(model, self.get_dtype())[0])
        return CPU


@pytest.mark.usefixtures("short_pgd")
def test_surrogates_run_under_inference_mode():
    pixels = crop_and_resize(draw_painting(1))
    with torch.inference_mode():
        surrogates = SurrogateEnsemble(*MODEL_NAMES, OffloadingDeviceManager())
        assert all(
            surrogates.compute_relevance(pixels, relevance_method).std() > 0
            for relevance_method in ("lrp", "gradient")
        )
        assert surrogates.compute_perturbation(pixels, BOUNDS, 0, ignore_progress).std() > 1


def test_lrp_is_repeatable_after_offloading(surrogates):
    pixels = crop_and_resize(draw_painting(1))
    expected = surrogates.compute_relevance(pixels, "lrp")
    with torch.inference_mode():
        offloaded = SurrogateEnsemble(*MODEL_NAMES, OffloadingDeviceManager())
        for _ in range(2):
            actual = offloaded.compute_relevance(pixels, "lrp")
            assert np.linalg.norm(actual - expected) < 1e-3 * np.linalg.norm(expected)


def test_cancellation_is_not_wrapped_in_model_error(surrogates):
    def cancel_at_second_step(task, completed_count, total):
        if completed_count == 1:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        surrogates.compute_perturbation(
            crop_and_resize(draw_painting(1)), BOUNDS, 0, cancel_at_second_step
        )


def test_wrong_architecture_is_rejected():
    with pytest.raises(ModelError, match="Could not load facebook/dinov2-small"):
        SurrogateEnsemble(MODEL_NAMES[1], MODEL_NAMES[1], DefaultDeviceManager()).compute_relevance(
            crop_and_resize(draw_painting(1)), "lrp"
        )
