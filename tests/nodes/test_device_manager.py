"""Copyward's models under ComfyUI's memory management, on a real GPU."""

import pytest
import torch
from PIL import ImageOps

from copyward.tests.support.comfy.workflow_builder import WorkflowBuilder, get_report_text
from copyward.tests.support.images import draw_painting

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires CUDA")
SCORER_MODEL_CLASSES = ("SiglipVisionModel", "Dinov2Model", "LPIPS")


@pytest.fixture(autouse=True)
def _reset_reserved_vram(comfy):
    yield
    comfy.configure_memory(reserved_vram_gb=0.4)


def compute_copyright_loss(comfy):
    """Run the scorer and return `cl`. Each upload has a unique name, so no run is cached."""
    builder = WorkflowBuilder("toy")
    images, references = (
        builder.add_image_batch(comfy, [image])
        for image in (ImageOps.mirror(draw_painting(1)), draw_painting(1))
    )
    scorer = builder.graph.add_node(
        "CopywardScorer", images=images, reference_images=references, report_only=True
    )
    preview_node = builder.graph.add_node("PreviewAny", source=scorer[3])
    return float(get_report_text(comfy.run_graph(builder.graph), preview_node))


def get_scorer_devices(comfy, **changes):
    devices_by_model = comfy.configure_memory(**changes)
    return {tuple(devices_by_model[name]) for name in SCORER_MODEL_CLASSES}


@pytest.mark.parametrize("evict_fraction", [0.5, 1])
@pytest.mark.parametrize(("reserved_vram_gb", "expected_device"), [(0.4, "cuda"), (10_000, "cpu")])
def test_evicted_models_reload_or_use_cpu(comfy, evict_fraction, reserved_vram_gb, expected_device):
    expected = compute_copyright_loss(comfy)
    assert get_scorer_devices(comfy) == {("cuda",)}
    assert ("cuda",) not in get_scorer_devices(
        comfy, evict_fraction=evict_fraction, reserved_vram_gb=reserved_vram_gb
    )

    assert compute_copyright_loss(comfy) == pytest.approx(expected, abs=0.01)
    assert get_scorer_devices(comfy) == {(expected_device,)}
    assert expected > 0


def test_low_memory_output_matches_ksampler(comfy):
    compute_copyright_loss(comfy)
    comfy.configure_memory(evict_fraction=1, reserved_vram_gb=10_000)
    builder = WorkflowBuilder("toy")
    sampler = builder.add_guarded_sampler("a red house in the snow", seed=1000)
    guarded_node = builder.add_save_latent(sampler)
    stock_node = builder.add_save_latent(
        builder.add_stock_sampler("a red house in the snow", seed=1000)
    )
    result = comfy.run_graph(builder.graph)
    assert torch.equal(result.load_latent(guarded_node), result.load_latent(stock_node))
    assert comfy.configure_memory()["SiglipVisionModel"] == ["cpu"]


@pytest.mark.parametrize("evict_fraction", [0.5, 1])
@pytest.mark.parametrize("reserved_vram_gb", [0.4, 10_000])
def test_protect_has_gradients_after_eviction(comfy, evict_fraction, reserved_vram_gb):
    def compute_protected_psnr():
        builder = WorkflowBuilder("toy")
        protect = builder.graph.add_node(
            "CopywardProtect", images=builder.add_image_batch(comfy, [draw_painting(1)])
        )
        preview_node = builder.graph.add_node("PreviewAny", source=protect[3])
        return float(get_report_text(comfy.run_graph(builder.graph), preview_node))

    expected = compute_protected_psnr()
    comfy.configure_memory(evict_fraction=evict_fraction, reserved_vram_gb=reserved_vram_gb)
    assert compute_protected_psnr() == pytest.approx(expected, abs=1)
