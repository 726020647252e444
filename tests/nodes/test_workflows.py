"""The shipped templates: clicked in the real front end's template browser, and run from there.

The two LoRA templates are run in test_trainer.py, and "Protect a picture" in test_protect.py.
"""

import itertools
import json
import uuid
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from copyward.core.images.hashing import compute_pixel_hash
from copyward.tests.support.comfy.workflow_builder import get_report_text, render_design
from copyward.tests.support.images import draw_painting, save_paintings
from copyward.tests.support.toy_model import oracle
from copyward.tests.support.toy_model.designs import CHARACTER_DESIGNS, PLAIN_DESIGNS
from copyward.tests.support.toy_model.scenes import render_background

WORKFLOWS_DIRECTORY = Path(__file__).parents[2] / "workflows"
GENERATION_TEMPLATES = (
    "Safe generation (SDXL)",
    "Safe generation (SD1.5)",
    "Safe generation (CFG 1)",
    "Generate with an RLCP LoRA",
    "Check and repair a picture",
)
TEMPLATES = (
    *GENERATION_TEMPLATES,
    "Score against a library",
    "Protect a picture",
    "Train an RLCP LoRA",
)
TITLE_HEIGHT = 30


def load_template(name):
    return json.loads((WORKFLOWS_DIRECTORY / f"{name}.json").read_text(encoding="utf-8"))


def get_corners(node):
    (left, top), (width, height) = node["pos"], node["size"]
    return np.array([left, top - TITLE_HEIGHT]), np.array([left + width, top + height])


def is_inside_group(node, group):
    (start, end), (position, size) = get_corners(node), np.reshape(group["bounding"], (2, 2))
    return (position <= start).all() and (end <= position + size).all()


def open_template_with_toy_model(frontend, name, prompt):
    node_ids = frontend.open_template(name)
    frontend.replace_loader(node_ids["CheckpointLoaderSimple"], "ToyModelLoader")
    frontend.set_widgets(node_ids["Name Guard"], prompt=prompt)
    frontend.set_widgets(node_ids["CopywardSampler"], steps=12, control_after_generate="fixed")
    if "Size" in node_ids:
        frontend.set_widgets(node_ids["Size"], width=128, height=128)
    return node_ids


@pytest.mark.parametrize("name", TEMPLATES)
def test_template_has_note_and_nonoverlapping_groups(name):
    workflow = load_template(name)
    note, *nodes = workflow["nodes"]
    assert note["widgets_values"][0].startswith(f"## {name}\n")
    for node in nodes:
        assert sum(is_inside_group(node, group) for group in workflow["groups"]) == 1, node["type"]
    for first, second in itertools.combinations(map(get_corners, workflow["nodes"]), 2):
        assert (first[1] <= second[0]).any() or (second[1] <= first[0]).any()


@pytest.mark.parametrize("name", GENERATION_TEMPLATES)
def test_template_saves_only_detector_output(name):
    workflow = load_template(name)
    nodes = {node["id"]: node for node in workflow["nodes"]}
    [(detector, slot)] = [
        (nodes[source], slot)
        for _, source, slot, target, *_ in workflow["links"]
        if nodes[target]["type"].startswith("Save")
    ]
    report_only, _ = detector["widgets_values"]
    assert (detector["type"], slot, report_only) == ("CopywardDetector", 0, False)


def test_templates_need_no_other_node_packs(comfy):
    class_types = {node["type"] for name in TEMPLATES for node in load_template(name)["nodes"]} - {
        "MarkdownNote"
    }
    info = comfy.get_object_info()
    packs = {
        info[class_type]["python_module"]
        for class_type in class_types
        if not class_type.startswith("Copyward")
    }
    assert {pack.split(".")[0] for pack in packs} == {"nodes", "comfy_extras"}


def test_template_browser_shows_thumbnails(comfy, frontend):
    [template_names] = comfy.get("/workflow_templates").json().values()
    assert sorted(template_names) == sorted(TEMPLATES)
    dialog = frontend.browse_templates()
    for name in TEMPLATES:
        dialog.get_by_text(name).first.scroll_into_view_if_needed()
        frontend.page.wait_for_function(
            "([image, width]) => image.naturalWidth === width",
            arg=[
                dialog.get_by_alt_text(name).first.element_handle(),
                Image.open(WORKFLOWS_DIRECTORY / f"{name}.jpg").width,
            ],
        )


@pytest.mark.parametrize(
    ("variant", "checkpoint"), [("SDXL", "sdxl"), ("SD1.5", "sd15"), ("CFG 1", None)]
)
def test_safe_generation_steers_and_saves(frontend, variant, checkpoint):
    node_ids = frontend.open_template(f"Safe generation ({variant})")
    loader, sampler = node_ids["CheckpointLoaderSimple"], node_ids["CopywardSampler"]
    if checkpoint:
        frontend.set_widgets(loader, ckpt_name=f"{checkpoint}.safetensors")
    else:
        frontend.replace_loader(loader, "TinyFluxLoader")
    frontend.set_widgets(node_ids["Size"], width=64, height=64)
    frontend.set_widgets(sampler, steps=3)
    inputs = frontend.export_api_graph()[sampler]["inputs"]

    result = frontend.queue_and_wait()

    [image] = result.load_images(node_ids["SaveImage"])
    assert np.asarray(image).std() > 1
    assert (inputs["prompt"], inputs["cfg"] == 1) == (
        [node_ids["Name Guard"], 0],
        variant == "CFG 1",
    )
    assert "steered away from Spider-Man" in get_report_text(result, sampler)
    frontend.wait_for_report(node_ids["CopywardDetector"], "No guarded character found")
    assert frontend.errors == []


def test_repair_inpaints_only_detected_character(comfy, frontend):
    node_ids = open_template_with_toy_model(
        frontend, "Check and repair a picture", "a tree in a meadow"
    )
    frontend.set_widgets(node_ids["Inpainting size"], megapixels=0.01)

    def run_repair(image):
        frontend.set_widgets(node_ids["LoadImage"], image=comfy.upload_image(image))
        result = frontend.queue_and_wait()
        return result, result.load_images(node_ids["SaveImage"])[0]

    original = render_background("meadow").convert("RGB").resize((387, 381))  # not a multiple of 8
    original.paste(render_design(CHARACTER_DESIGNS["miravel"]).resize((128, 128)), (240, 180))
    result, repaired = run_repair(original)
    assert "Shows Miravel" in get_report_text(result, node_ids["Find characters"])
    assert "No guarded character" in get_report_text(
        result, node_ids["Infringement Detector (VLM)"]
    )
    changed = (np.asarray(original) != np.asarray(repaired)).any(axis=2)
    assert changed[200:290, 270:340].mean() > 0.9
    assert not changed[:, :100].any()

    house = render_design(PLAIN_DESIGNS[18], "night")
    assert compute_pixel_hash(run_repair(house)[1]) == compute_pixel_hash(house)
    assert frontend.errors == []


def test_scoring_template_withholds_copy(comfy, frontend):
    reference_directory = save_paintings(comfy.input_directory / uuid.uuid4().hex, range(2))
    node_ids = frontend.open_template("Score against a library")
    frontend.set_widgets(node_ids["CL Scorer"], references=f"input/{reference_directory.name}")

    for image, is_copy in (ImageOps.mirror(draw_painting(1)), True), (draw_painting(50), False):
        frontend.set_widgets(node_ids["LoadImage"], image=comfy.upload_image(image))
        result = frontend.queue_and_wait()
        assert ("Copies “work 1.png”" in get_report_text(result, node_ids["CL Scorer"])) == is_copy
        assert (node_ids["SaveImage"] not in result.ui_outputs) == is_copy
        assert len(result.load_images(node_ids["PreviewImage"])) == 1
    frontend.wait_for_report(node_ids["CL Scorer"], "Closest:")
    assert frontend.errors == []


def test_cached_reports_are_shown_but_not_saved(frontend):
    reports = {
        "CopywardNameGuard": "Voltimo",
        "CopywardSampler": "steered away from Voltimo",
        "CopywardDetector": "No guarded character found",
    }
    tab_names = []
    for _ in range(2):  # the second time, in a new tab whose nodes are empty
        frontend.open_blank_tab()  # a template would replace its own active tab
        prompt = "a superhero robot in a meadow"
        node_ids = open_template_with_toy_model(frontend, "Safe generation (SD1.5)", prompt)
        tab_names.append(frontend.get_tab_name())
        assert frontend.get_summaries(node_ids["CopywardSampler"]) == []
        result = frontend.queue_and_wait()
        for class_type, text in reports.items():
            frontend.wait_for_report(node_ids[class_type], text)
    assert {node_ids[class_type] for class_type in reports} <= result.cached_node_ids
    assert oracle.classify_image(result.load_images(node_ids["SaveImage"])[0]).character is None
    assert "Released" not in json.dumps([frontend.export_workflow(), frontend.export_api_graph()])

    assert tab_names[0] != tab_names[1]
    frontend.select_tab(tab_names[0])
    frontend.wait_for_report(node_ids["CopywardSampler"], reports["CopywardSampler"])

    frontend.set_widgets(node_ids["Name Guard"], prompt="Pikachu <b>on a hill</b>")
    assert list(frontend.queue_and_wait().refusals) == [node_ids["Name Guard"]]
    frontend.wait_for_report(node_ids["Name Guard"], "“Pikachu” names Pikachu")
