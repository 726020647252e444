"""The CL Scorer, and the sampler with a library, in a real ComfyUI."""

import json
import uuid

import pytest
from PIL import ImageOps

from copyward.core.images.hashing import compute_pixel_hash
from copyward.tests.support.comfy.workflow_builder import WorkflowBuilder, get_report_text
from copyward.tests.support.images import draw_painting, save_paintings

COPIED_IMAGE, UNRELATED_IMAGE = ImageOps.mirror(draw_painting(1)), draw_painting(50)


@pytest.fixture
def reference_directory(comfy):
    return save_paintings(comfy.input_directory / uuid.uuid4().hex, range(2))


def build_scorer_graph(comfy, images, reference_images=(), **inputs):
    """Return the builder, the CL Scorer node, and a Save Image node for its released images."""
    builder = WorkflowBuilder("toy")
    if reference_images:
        inputs["reference_images"] = builder.add_image_batch(comfy, reference_images)
    batch = builder.add_image_batch(comfy, images)
    scorer = builder.graph.add_node("CopywardScorer", images=batch, matches=1, **inputs)
    return builder, scorer, builder.add_save_image(scorer[0])


def test_scorer_filters_batch_and_outputs_metrics(comfy):
    builder, scorer, save_node = build_scorer_graph(
        comfy, [UNRELATED_IMAGE, COPIED_IMAGE], [draw_painting(0), draw_painting(1)]
    )
    comparison = builder.add_save_image(scorer[1])
    score_node, cl_node, matches_node = (
        builder.graph.add_node("PreviewAny", source=scorer[index]) for index in (2, 3, 6)
    )
    result = comfy.run_graph(builder.graph)

    assert "Image 2: Withheld. Copies “reference 2”" in get_report_text(result, scorer)
    assert list(map(compute_pixel_hash, result.load_images(save_node))) == [
        compute_pixel_hash(UNRELATED_IMAGE)
    ]
    assert len(result.load_images(comparison)) == 2
    [unrelated_match], [copy_match] = json.loads(get_report_text(result, matches_node))
    assert (
        float(get_report_text(result, score_node))
        == copy_match["score"]
        > 0.5
        > unrelated_match["score"]
    )
    assert float(get_report_text(result, cl_node)) == copy_match["cl"]


def test_report_names_closest_image(comfy):
    def get_closest_line(images):
        builder, scorer, _ = build_scorer_graph(comfy, images, [draw_painting(0)])
        return get_report_text(comfy.run_graph(builder.graph), scorer).splitlines()[-2]

    lines = {
        get_closest_line([UNRELATED_IMAGE, draw_painting(51)]),
        get_closest_line([draw_painting(51), UNRELATED_IMAGE]),
    }
    assert lines == {"Closest to image 1:", "Closest to image 2:"}


def test_report_only_releases_copy(comfy, reference_directory):
    builder, scorer, save_node = build_scorer_graph(
        comfy, [COPIED_IMAGE], references=f"input/{reference_directory.name}", report_only=True
    )
    result = comfy.run_graph(builder.graph)
    assert "Copies “work 1.png”" in get_report_text(result, scorer)
    assert len(result.load_images(save_node)) == 1


def test_new_reference_applies_on_next_run(comfy, config_file_factory, tmp_path):
    config_file_factory(
        "settings.toml", f"[libraries]\nportfolio = '{save_paintings(tmp_path, [0])}'"
    )
    builder, _, save_node = build_scorer_graph(comfy, [COPIED_IMAGE], references="portfolio")
    assert save_node.id in comfy.run_graph(builder.graph).ui_outputs
    save_paintings(tmp_path, [1])
    assert save_node.id not in comfy.run_graph(builder.graph).ui_outputs


def test_unlisted_reference_directory_is_rejected(comfy, tmp_path):
    save_paintings(comfy.base_directory / "private", [1])
    for path in (str(save_paintings(tmp_path, [1])), "input/../private", "../private"):
        result = comfy.run_graph(
            build_scorer_graph(comfy, [COPIED_IMAGE], references=path)[0].graph
        )
        assert "There is no reference directory called" in result.error.message


def test_scorer_requires_references(comfy):
    builder, _, save_node = build_scorer_graph(comfy, [UNRELATED_IMAGE])
    result = comfy.run_graph(builder.graph)
    assert "nothing to compare with" in result.error.message
    assert save_node.id not in result.ui_outputs


def test_sampler_withholds_copy(comfy, reference_directory):
    prompt, builder = "a green house in the desert", WorkflowBuilder("toy")
    unguarded = builder.add_decode_and_save(builder.add_stock_sampler(prompt, seed=4))
    comfy.run_graph(builder.graph).load_images(unguarded)[0].save(reference_directory / "house.png")

    builder = WorkflowBuilder("toy")
    settings = builder.graph.add_node(
        "CopywardSettings", references=f"input/{reference_directory.name}"
    )[0]
    save_node = builder.add_save_image(
        builder.add_guarded_sampler(prompt, seed=4, settings=settings, new_seed=False)[1]
    )
    result = comfy.run_graph(builder.graph)
    assert "Copies “house.png”" in result.get_refusal()
    assert save_node.id not in result.ui_outputs
