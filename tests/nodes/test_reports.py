"""The reports on the nodes in the real front end, on the classic canvas and in Nodes 2.0."""

import json
import uuid
from dataclasses import dataclass
from pathlib import Path

import pytest
from PIL import ImageOps

from copyward.tests.support.comfy.graph import Graph, Node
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
RENDERERS = ["classic", "nodes2"]


@pytest.fixture(scope="module", autouse=True, params=RENDERERS)
def renderer(request, module_frontend):
    module_frontend.set_renderer(request.param)
    yield request.param
    module_frontend.set_renderer("classic")  # the setting is stored on the shared server


@pytest.fixture(autouse=True)
def check_page(comfy, frontend, renderer):
    yield
    comfy.post("/interrupt")  # a failed test can leave a run at its barrier
    assert frontend.errors == []
    vue_boxes = frontend.page.locator(".lg-node .copyward-report")
    assert (vue_boxes.count() > 0) == (renderer == "nodes2")


def open_tab(frontend, graph):
    """Open the graph in a new tab, and return the tab's name."""
    name = uuid.uuid4().hex[:4]
    frontend.load_api_graph(graph, name)
    return name


@dataclass
class BarrierWorkflow:
    """A Name Guard whose prompt arrives only when the test releases the barrier before it."""

    tab_name: str
    barrier: Node
    guard: Node
    barrier_path: Path

    def release_barrier(self, error_message=""):
        temporary_path = self.barrier_path.with_suffix(".tmp")
        temporary_path.write_text(error_message)
        temporary_path.replace(self.barrier_path)


def open_barrier_workflow(comfy, frontend, prompt):
    graph, path = Graph(), comfy.input_directory / uuid.uuid4().hex
    barrier = graph.add_node("Barrier", text=prompt, name=path.name)
    guard = graph.add_node("CopywardNameGuard", prompt=barrier[0])
    return BarrierWorkflow(open_tab(frontend, graph), barrier, guard, path)


def start_refused_run_after_clear_run(frontend, workflow):
    """Return the prompt id of the second run, which waits at the barrier."""
    workflow.release_barrier()
    frontend.queue_and_wait()
    frontend.wait_for_summaries(workflow.guard, "Clear")
    workflow.barrier_path.unlink()
    frontend.set_widgets(workflow.barrier, text="Batman")
    prompt_id = frontend.queue_prompt()
    frontend.wait_for_summaries(workflow.guard, "Running. Previous run: Clear")
    return prompt_id


def test_corrected_prompt_replaces_refusal(frontend):
    graph = Graph()
    guard = graph.add_node("CopywardNameGuard", prompt="a tree")
    downstream = graph.add_node("CopywardNameGuard", prompt=guard[0])
    tab_name = open_tab(frontend, graph)
    frontend.queue_and_wait()
    frontend.wait_for_summaries(guard, "Clear")

    frontend.set_widgets(guard, prompt="Batman")
    frontend.wait_for_summaries(downstream, "Before your edit: Clear")
    frontend.queue_and_wait()

    frontend.page.get_by_text(f"Refused by Name Guard in “{tab_name}”").first.wait_for()
    [summary] = frontend.wait_for_summaries(guard, "Refused")
    assert "“Batman” names Batman" in summary["text"]
    [summary] = frontend.wait_for_summaries(downstream, "Skipped")
    assert "“Name Guard” refused" in summary["text"]
    assert "error" not in frontend.page.locator("body").inner_text().lower()

    for prompt, heading in ("a tree", "Clear"), ("Batman", "Refused"), ("Batman", "Refused"):
        frontend.set_widgets(guard, prompt=prompt)
        result = frontend.queue_and_wait()
        frontend.wait_for_summaries(guard, heading)
    assert guard.id in result.cached_node_ids


def test_user_text_is_not_markup(frontend):
    graph = Graph()
    guard = graph.add_node("CopywardNameGuard", prompt="Batman, <b>a hill</b>", on_name="rewrite")
    open_tab(frontend, graph)
    frontend.queue_and_wait()
    [summary] = frontend.wait_for_summaries(guard, "Flagged, but passed on")
    assert "<b>a hill</b>" in summary["text"]


def test_each_subgraph_instance_has_report(comfy, frontend):
    graph = Graph()
    house, miravel = (
        graph.add_node("LoadImage", image=comfy.upload_image(image)) for image in (HOUSE, MIRAVEL)
    )
    detector = graph.add_node("CopywardDetector", images=house[0])
    open_tab(frontend, graph)
    inner = frontend.convert_to_subgraph(detector, "Inner")
    first_instance = frontend.convert_to_subgraph(inner, "Outer")
    second_instance = frontend.add_instance(first_instance, miravel)

    frontend.queue_and_wait()

    frontend.wait_for_summaries(first_instance, "Clear")
    [summary] = frontend.wait_for_summaries(second_instance, "Refused")
    assert "Infringement Detector" in summary["label"]
    assert "Miravel" not in json.dumps([frontend.export_workflow(), frontend.export_api_graph()])
    frontend.fit_view()
    frontend.get_report_box(second_instance).wait_for_element_state("visible")

    [inner] = frontend.open_subgraph(first_instance)
    [detector] = frontend.open_subgraph(inner)
    refused, clear = frontend.wait_for_summaries(detector, "Refused", "Clear")
    assert "Withheld. Shows Miravel" in refused["text"]
    assert refused["label"] == f"Outer #{second_instance} › Inner #{inner}"
    assert clear["label"] == f"Outer #{first_instance} › Inner #{inner}"
    frontend.get_report_box(detector).wait_for_element_state("visible")


def test_report_goes_to_queuing_tab(comfy, frontend):
    other_workflow = open_barrier_workflow(comfy, frontend, "a hill")
    workflow = open_barrier_workflow(comfy, frontend, "a tree")
    assert other_workflow.guard == workflow.guard
    prompt_id = start_refused_run_after_clear_run(frontend, workflow)

    frontend.select_tab(other_workflow.tab_name)
    workflow.release_barrier()
    frontend.wait_for_run(prompt_id)

    frontend.page.get_by_text(f"Refused by Name Guard in “{workflow.tab_name}”").first.wait_for()
    assert frontend.get_summaries(other_workflow.guard) == []
    other_workflow.release_barrier()
    frontend.queue_and_wait()
    frontend.wait_for_summaries(other_workflow.guard, "Clear")
    frontend.select_tab(workflow.tab_name)
    frontend.wait_for_summaries(workflow.guard, "Refused")
    frontend.fit_view()
    assert frontend.get_report_box(workflow.guard).evaluate("box => box.clientHeight") < 150


def test_stopped_run_clears_old_report(comfy, frontend):
    workflow = open_barrier_workflow(comfy, frontend, "a tree")
    prompt_id = start_refused_run_after_clear_run(frontend, workflow)

    comfy.post("/interrupt", json={"prompt_id": prompt_id})
    [summary] = frontend.wait_for_summaries(workflow.guard, "No result")
    assert "was cancelled" in summary["text"]

    workflow.release_barrier("Out of memory")
    assert frontend.queue_and_wait().error.node_id == workflow.barrier.id
    frontend.wait_for_report(workflow.guard, "The run failed before this node")


def test_errors_replace_report(frontend):
    from copyward.tests.support.comfy.client import InvalidGraphError

    graph = Graph()
    settings = graph.add_node("CopywardSettings", characters="batmen, supermn")
    guard = graph.add_node("CopywardNameGuard", prompt="a tree", settings=settings[0])
    open_tab(frontend, graph)
    frontend.queue_and_wait()
    [summary] = frontend.wait_for_summaries(settings, "Error")
    assert "Did you mean" in summary["text"]

    frontend.set_widgets(settings, characters="batman")
    frontend.queue_and_wait()
    frontend.wait_for_summaries(guard, "Clear")

    frontend.set_widgets(guard, on_name="unknown")
    with pytest.raises(InvalidGraphError):
        frontend.queue_prompt()
    frontend.wait_for_report(guard, "ComfyUI did not start the run")


def test_report_survives_page_reload(comfy, frontend):
    workflow = open_barrier_workflow(comfy, frontend, "Batman")
    prompt_id = frontend.queue_prompt()
    frontend.wait_for_summaries(workflow.guard, "Running")

    frontend.page.goto(f"{comfy.url}/api/prompt")  # unloads the front end, in the same browser tab
    workflow.release_barrier()
    frontend.wait_for_run(prompt_id)
    frontend.load_page()

    frontend.wait_for_summaries(workflow.guard, "Refused")


def test_copy_is_shown_as_refusal(comfy, frontend):
    builder = WorkflowBuilder("toy")
    images = builder.add_image_batch(comfy, [ImageOps.mirror(draw_painting(1))])
    references = builder.add_image_batch(comfy, [draw_painting(1)])
    scorer = builder.graph.add_node("CopywardScorer", images=images, reference_images=references)
    open_tab(frontend, builder.graph)
    frontend.queue_and_wait()
    [summary] = frontend.wait_for_summaries(scorer, "Refused")
    assert summary["level"] == "blocked"
    assert "Copies “reference 1”" in summary["text"]

    frontend.set_widgets(scorer, report_only=True)
    frontend.queue_and_wait()
    [summary] = frontend.wait_for_summaries(scorer, "Flagged, but passed on")
    assert summary["level"] == "warning"


def test_preview_does_not_clip_report(frontend, renderer):
    builder = WorkflowBuilder("toy")
    batch = builder.graph.add_node("RepeatLatentBatch", samples=builder.empty_latent[0], amount=2)
    seed = RENDERERS.index(renderer)  # a cached run would send no preview
    sampler = builder.add_guarded_sampler("a red house", latent_image=batch[0], steps=6, seed=seed)
    builder.add_save_image(sampler[1])
    open_tab(frontend, builder.graph)
    frontend.fit_view()

    result = frontend.queue_and_wait()

    frontend.wait_for_report(sampler, get_report_text(result, sampler))
    has_preview = "id => app.nodePreviewImages[id]?.length > 0"
    assert frontend.page.evaluate(has_preview, sampler.id)
    frontend.fit_view()
    frontend.page.wait_for_function(
        "box => box.clientHeight > 80 && box.clientHeight >= box.scrollHeight",
        arg=frontend.get_report_box(sampler),
    )
