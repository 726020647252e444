"""Cancel and Unload Models. The samplers, the trainer and Protect test Cancel in their files."""

import uuid

import pytest

from copyward.tests.support.comfy.client import WEBSOCKET_TIMEOUT_SECONDS
from copyward.tests.support.comfy.workflow_builder import WorkflowBuilder, get_report_text
from copyward.tests.support.images import draw_painting, save_paintings
from copyward.tests.support.judge_servers import ENDLESS_RESPONSE, MockJudgeServer

pytestmark = pytest.mark.usefixtures("uncached_encoder")

COPYWARD_MODEL_CLASSES = {
    "SiglipVisionModel",
    "BertModel",
    "Dinov2Model",
    "LPIPS",
    "ResNetSurrogate",
}
IMAGE_COUNT = 200


def run_until_cancelled(comfy, builder, node):
    """Cancel the run, assert that `node` output nothing, and return its progress fraction."""
    save_node = builder.add_save_image(node[0])
    result = comfy.run_graph(builder.graph, interrupt=True)
    [event] = result.get_events("execution_interrupted")
    assert (event["node_id"], result.error) == (node.id, None)
    assert save_node.id not in result.ui_outputs
    return result.progress_events[-1]["value"] / result.progress_events[-1]["max"]


@pytest.mark.parametrize("class_type", ["CopywardDetector", "CopywardScorer"])
def test_cancel_stops_batch_check(comfy, class_type):
    builder = WorkflowBuilder("toy")
    batch = builder.graph.add_node("EmptyImage", width=64, height=64, batch_size=IMAGE_COUNT)
    extra_inputs = (
        {"reference_images": builder.add_image_batch(comfy, [draw_painting(0)])}
        if "Scorer" in class_type
        else {}
    )
    node = builder.graph.add_node(class_type, images=batch[0], **extra_inputs)
    assert run_until_cancelled(comfy, builder, node) < 0.5


def test_cancel_stops_library_indexing(comfy):
    references = save_paintings(
        comfy.input_directory / uuid.uuid4().hex, range(100, 100 + IMAGE_COUNT)
    )
    builder = WorkflowBuilder("toy")
    images = builder.add_image_batch(comfy, [draw_painting(0)])
    scorer = builder.graph.add_node(
        "CopywardScorer", images=images, references=f"input/{references.name}"
    )
    assert run_until_cancelled(comfy, builder, scorer) < 0.5


@pytest.mark.parametrize("class_type", ["CopywardNameGuard", "CopywardDetector"])
def test_cancel_interrupts_hanging_endpoint(comfy, config_file_factory, class_type):
    def cancel_and_hang(request):
        comfy.post("/interrupt")
        return ENDLESS_RESPONSE

    builder = WorkflowBuilder("toy")
    settings = builder.graph.add_node(
        "CopywardSettings", endpoint="slow", judge="all", ask_llm=True
    )
    inputs = (
        {"prompt": "a tree"}
        if "Name" in class_type
        else {"images": builder.add_image_batch(comfy, [draw_painting(0)])}
    )
    node = builder.graph.add_node(class_type, settings=settings[0], **inputs)
    with MockJudgeServer(cancel_and_hang) as server:
        profile = f'url = "{server.url}"\nmodel = "m"\ntimeout = {2 * WEBSOCKET_TIMEOUT_SECONDS}'
        config_file_factory("endpoints.toml", f"[endpoint.slow]\n{profile}")
        result = comfy.run_graph(builder.graph)
    assert [event["node_id"] for event in result.get_events("execution_interrupted")] == [node.id]


def test_unload_frees_models_and_they_reload(comfy):
    def add_detector(builder):
        return builder.graph.add_node(
            "CopywardDetector", images=builder.add_image_batch(comfy, [draw_painting(1)])
        )

    builder = WorkflowBuilder("toy")
    detector, references = add_detector(builder), builder.add_image_batch(comfy, [draw_painting(1)])
    builder.graph.add_node("CopywardNameGuard", prompt="a lighthouse that is asked for only here")
    builder.graph.add_node("CopywardScorer", images=references, reference_images=references)
    builder.add_save_image(
        builder.graph.add_node("CopywardProtect", images=references, method="paper")[0]
    )
    expected = get_report_text(comfy.run_graph(builder.graph), detector)
    assert set(comfy.get_memory_usage()["networks"]) >= COPYWARD_MODEL_CLASSES

    comfy.unload_models()

    assert COPYWARD_MODEL_CLASSES & set(comfy.get_memory_usage()["networks"]) == set()
    builder = WorkflowBuilder("toy")
    detector = add_detector(builder)
    assert get_report_text(comfy.run_graph(builder.graph), detector) == expected
