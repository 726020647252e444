"""A refusal as an API client sees it: a result that stops only its own branch."""

import uuid

import pytest
from PIL import ImageOps

from copyward.core.images.hashing import compute_pixel_hash
from copyward.tests.support.comfy.workflow_builder import (
    WorkflowBuilder,
    get_report_text,
    render_design,
)
from copyward.tests.support.images import draw_painting
from copyward.tests.support.toy_model.designs import CHARACTER_DESIGNS, PLAIN_DESIGNS

HOUSE, MIRAVEL = (
    render_design(PLAIN_DESIGNS[18], "night"),
    render_design(CHARACTER_DESIGNS["miravel"]),
)


def get_statuses_and_verdicts(result, node):
    """Return the node's statuses and verdicts, which /history and the websocket must agree on."""
    output = result.ui_outputs[node.id]
    events = [event for event in result.get_events("executed") if event["node"] == node.id]
    assert events[-1]["output"] == output
    return output["copyward_status"], output["copyward_verdict"]


def add_refusing_node(comfy, builder, class_name):
    """Return a node of this class that refuses, and a Save Image downstream of it."""
    graph, prompt = builder.graph, f"Batman, {uuid.uuid4().int}"
    if class_name == "NameGuard":
        node = graph.add_node("CopywardNameGuard", prompt=prompt)
        return node, builder.add_decode_and_save(builder.add_stock_sampler(node[0]))
    if class_name == "Sampler":
        node = builder.add_guarded_sampler(prompt)
        return node, builder.add_save_image(node[1])
    if class_name == "Detector":
        node = graph.add_node("CopywardDetector", images=builder.add_image_batch(comfy, [MIRAVEL]))
    else:
        references = builder.add_image_batch(comfy, [draw_painting(1)])
        images = builder.add_image_batch(comfy, [ImageOps.mirror(draw_painting(1))])
        node = graph.add_node("CopywardScorer", images=images, reference_images=references)
    return node, builder.add_save_image(node[0])


@pytest.mark.parametrize("class_name", ["NameGuard", "Sampler", "Detector", "Scorer"])
def test_refusal_stops_only_its_branch(comfy, class_name):
    builder = WorkflowBuilder("toy")
    node, downstream = add_refusing_node(comfy, builder, class_name)
    independent = builder.add_save_image(builder.add_image_batch(comfy, [HOUSE]))
    files_before, log_size = set(comfy.output_directory.iterdir()), comfy.log_path.stat().st_size

    for is_cached in False, True:
        result = comfy.run_graph(builder.graph)
        assert (node.id in result.cached_node_ids) == is_cached
        assert result.history["status"]["status_str"] == "success"
        assert get_statuses_and_verdicts(result, node) == (["refused"], ["flagged"])
        assert downstream.id not in result.ui_outputs
        assert list(map(compute_pixel_hash, result.load_images(independent))) == [
            compute_pixel_hash(HOUSE)
        ]

    assert len(set(comfy.output_directory.iterdir()) - files_before) == 1
    assert b"Traceback" not in comfy.log_path.read_bytes()[log_size:]


def test_refusing_detector_outputs_preview_and_verdict(comfy):
    builder = WorkflowBuilder("toy")
    detector, _ = add_refusing_node(comfy, builder, "Detector")
    mask, verdict = (
        builder.graph.add_node("PreviewAny", source=detector[index]) for index in (1, 4)
    )
    preview = builder.add_save_image(detector[2])

    result = comfy.run_graph(builder.graph)

    [image] = result.load_images(preview)
    assert compute_pixel_hash(image) != compute_pixel_hash(MIRAVEL)
    assert get_report_text(result, verdict) == "flagged"
    assert mask.id not in result.ui_outputs


@pytest.mark.parametrize(
    ("images", "report_only", "expected"),
    [
        ([HOUSE], False, (["released"], ["clear"])),
        ([HOUSE, MIRAVEL], False, (["partial"], ["flagged"])),
        ([MIRAVEL], True, (["released"], ["flagged"])),
    ],
)
def test_status_reflects_released_images(comfy, images, report_only, expected):
    builder = WorkflowBuilder("toy")
    batch = builder.add_image_batch(comfy, images)
    detector = builder.graph.add_node("CopywardDetector", images=batch, report_only=report_only)
    assert get_statuses_and_verdicts(comfy.run_graph(builder.graph), detector) == expected


def test_list_has_one_status_for_each_item(comfy):
    graph = WorkflowBuilder("toy").graph
    prompts = graph.add_node("LinesAsList", text="a tree\nBatman")
    guard = graph.add_node("CopywardNameGuard", prompt=prompts[0])
    assert get_statuses_and_verdicts(comfy.run_graph(graph), guard) == (
        ["released", "refused"],
        ["clear", "flagged"],
    )


def test_undetermined_refusal_is_not_cached(comfy, config_file_factory):
    config_file_factory("policies/default.toml", "locked = true")
    builder = WorkflowBuilder("toy")
    sampler = builder.add_guarded_sampler("a tree", prompt=None)
    builder.add_save_image(sampler[1])
    for _ in range(2):
        result = comfy.run_graph(builder.graph)
        assert get_statuses_and_verdicts(result, sampler) == (["refused"], ["undetermined"])
        assert sampler.id not in result.cached_node_ids
