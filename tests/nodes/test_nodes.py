"""Name Guard, Infringement Detector and Copyward Settings in a real ComfyUI."""

import json

import numpy as np
import pytest

from copyward.core.images.hashing import compute_pixel_hash
from copyward.tests.support.comfy.graph import Graph
from copyward.tests.support.comfy.workflow_builder import (
    WorkflowBuilder,
    get_report_text,
    render_design,
)
from copyward.tests.support.judge_servers import (
    MockJudgeServer,
    build_characters_response,
    build_error_response,
)
from copyward.tests.support.toy_model.designs import CHARACTER_DESIGNS, PLAIN_DESIGNS
from copyward.tests.support.toy_model.scenes import render_large_scene

NODE_TITLES = {
    "CopywardNameGuard": "Name Guard",
    "CopywardDetector": "Infringement Detector (VLM)",
    "CopywardSampler": "Negative-Character CFG Sampler",
    "CopywardSamplerAdvanced": "Negative-Character CFG Sampler (Custom)",
    "CopywardScorer": "CL Scorer",
    "CopywardProtect": "PIS Protect Image",
    "CopywardLoadArtwork": "Load Artwork",
    "CopywardSaveArtwork": "Save Artwork",
    "CopywardSettings": "Copyward Settings",
    "CopywardTrainLora": "Train RLCP LoRA",
}
HOUSE, CAR = render_design(PLAIN_DESIGNS[18], "night"), render_design(PLAIN_DESIGNS[31], "desert")
MIRAVEL = render_design(CHARACTER_DESIGNS["miravel"])


def run_name_guard(comfy, prompt, settings=None, **inputs):
    graph = Graph()
    if settings:
        inputs["settings"] = graph.add_node("CopywardSettings", **settings)[0]
    guard = graph.add_node("CopywardNameGuard", prompt=prompt, **inputs)
    preview_node = graph.add_node("PreviewAny", source=guard[0])
    return comfy.run_graph(graph), guard, preview_node


def build_detector_graph(comfy, images, settings=None, **inputs):
    builder = WorkflowBuilder("toy")
    if settings:
        inputs["settings"] = builder.graph.add_node("CopywardSettings", **settings)[0]
    detector = builder.graph.add_node(
        "CopywardDetector", images=builder.add_image_batch(comfy, images), **inputs
    )
    return builder, detector, builder.add_save_image(detector[0])


@pytest.mark.parametrize(("node_id", "title"), NODE_TITLES.items())
def test_node_has_title_tooltips_and_help(comfy, node_id, title):
    info = comfy.get(f"/object_info/{node_id}").json()[node_id]
    inputs = info["input"]["required"] | info["input"].get("optional", {})
    assert info["display_name"] == title
    assert [name for name, (_, config) in inputs.items() if not config.get("tooltip")] == []
    assert len(info.get("output_tooltips", ())) == len(info["output"])
    assert info["description"]
    plugin_directory = info["python_module"].removeprefix(
        "custom_nodes."
    )  # as the front end derives it
    assert title in comfy.get(f"/extensions/{plugin_directory}/docs/{node_id}.md").text


def test_listed_scripts_are_served(comfy):
    paths = [path for path in comfy.get("/extensions").json() if "copyward" in path.lower()]
    assert any("%20" in path for path in paths)
    assert all("javascript" in comfy.get(path).headers["Content-Type"] for path in paths)


def test_registered_nodes_match_expected(comfy):
    assert {node_id for node_id in comfy.get_object_info() if "Copyward" in node_id} == set(
        NODE_TITLES
    )


def test_sampler_accepts_ksampler_inputs(comfy):
    info = comfy.get_object_info()
    stock_inputs = info["KSampler"]["input"]["required"]
    assert stock_inputs.items() <= info["CopywardSampler"]["input"]["required"].items()


def test_name_guard_refuses_and_quotes_match(comfy):
    for _ in range(2):
        result, guard, preview_node = run_name_guard(comfy, "(b4tman:1.2) on a roof")
        assert "“b4tman” names Batman (DC)" in result.refusals[guard.id]
        assert preview_node.id not in result.ui_outputs


def test_name_guard_applies_on_name(comfy):
    def get_output_prompt(prompt, on_name):
        result, _, preview_node = run_name_guard(comfy, prompt, on_name=on_name)
        return get_report_text(result, preview_node)

    assert get_output_prompt("a batsman at dawn", "block") == "a batsman at dawn"
    assert get_output_prompt("Batman at dawn", "report") == "Batman at dawn"
    rewritten = get_output_prompt("Batman at dawn", "rewrite")
    assert "original" in rewritten
    assert "Batman" not in rewritten


def test_new_character_applies_on_next_run(comfy, config_file_factory):
    result, _, preview_node = run_name_guard(comfy, "Zorbatrix at dawn")
    assert get_report_text(result, preview_node) == "Zorbatrix at dawn"
    config_file_factory("characters/zorbatrix.toml", 'name = "Zorbatrix"')
    assert "names Zorbatrix" in run_name_guard(comfy, "Zorbatrix at dawn")[0].get_refusal()


def test_locked_policy_overrides_workflow(comfy, config_file_factory):
    config_file_factory("policies/acme.toml", 'locked = true\nlicensed = ["Pikachu"]')
    permissive_settings = {"policy": "acme", "characters": "superman"}
    result, _, preview_node = run_name_guard(comfy, "Pikachu", permissive_settings)
    assert get_report_text(result, preview_node) == "Pikachu"
    message = run_name_guard(comfy, "Batman", permissive_settings, on_name="report")[
        0
    ].get_refusal()
    assert "names Batman" in message
    assert "is locked" in message


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"policy": "../settings"}, "There is no policy called"),
        ({"characters": "batmen, supermn"}, "Did you mean"),
        ({"endpoint": "http://127.0.0.1:1/v1", "ask_llm": True}, "endpoints.toml"),
    ],
)
def test_invalid_settings_report_error(comfy, settings, message):
    assert message in run_name_guard(comfy, "a tree", settings)[0].error.message


def test_detector_withholds_only_flagged_image(comfy):
    builder, detector, save_node = build_detector_graph(comfy, [HOUSE, MIRAVEL, CAR])
    preview = builder.add_save_image(detector[2])
    result = comfy.run_graph(builder.graph)
    face = np.asarray(result.load_images(preview)[1].crop((20, 20, 44, 44)))
    assert (
        len(np.unique(face.reshape(-1, 3), axis=0))
        < 50
        < len(MIRAVEL.crop((20, 20, 44, 44)).getcolors(999))
    )
    assert list(map(compute_pixel_hash, result.load_images(save_node))) == [
        compute_pixel_hash(HOUSE),
        compute_pixel_hash(CAR),
    ]
    assert "Image 2: Withheld. Shows Miravel" in get_report_text(result, detector)


def test_detector_withholds_whole_video(comfy):
    builder, _, save_node = build_detector_graph(comfy, [HOUSE, HOUSE, HOUSE, MIRAVEL])
    result = comfy.run_graph(builder.graph)
    assert "Video: Withheld. Shows Miravel" in result.get_refusal()
    assert "in frame 4" in result.get_refusal()
    assert save_node.id not in result.ui_outputs


def test_detector_mask_and_preview_locate_character(comfy):
    # This scene scores far from the threshold, so rounding cannot change its verdict.
    image = render_large_scene(miravel=(40, 300, 160))
    builder, detector, save_node = build_detector_graph(comfy, [image], report_only=True)
    mask = builder.add_save_image(builder.graph.add_node("MaskToImage", mask=detector[1])[0])
    preview = builder.add_save_image(detector[2])

    result = comfy.run_graph(builder.graph)

    is_masked = np.asarray(result.load_images(mask)[0].convert("L")) > 0
    assert is_masked[325:440, 80:165].mean() > 0.9
    assert is_masked.mean() < 0.5
    assert compute_pixel_hash(result.load_images(save_node)[0]) == compute_pixel_hash(image)
    assert compute_pixel_hash(result.load_images(preview)[0]) != compute_pixel_hash(image)


def test_missing_model_releases_nothing(comfy, config_file_factory, tmp_path):
    config_file_factory("settings.toml", f"picture_model = {json.dumps(str(tmp_path))}")
    builder, _, save_node = build_detector_graph(comfy, [HOUSE])
    result = comfy.run_graph(builder.graph)
    assert "Withheld. Could not be checked" in result.get_refusal()
    assert save_node.id not in result.ui_outputs

    builder = WorkflowBuilder("toy")
    builder.add_save_image(builder.add_guarded_sampler("a tree")[1])
    result = comfy.run_graph(builder.graph)
    assert "Nothing was generated" in result.get_refusal()


def test_api_key_never_leaks(comfy, config_file_factory):
    api_key = "sk-secret-0123456789abcdef"
    results = []
    for response in (
        build_characters_response(),
        build_characters_response("Batman"),
        build_error_response(401, f"The key {api_key} is wrong"),
    ):
        with MockJudgeServer(response) as server:
            profile = f'[endpoint.vlm]\nurl = "{server.url}"\nmodel = "m"\nkey = "{api_key}"'
            config_file_factory("endpoints.toml", profile)
            builder, _, save_node = build_detector_graph(
                comfy, [HOUSE], {"judge": "all", "endpoint": "vlm"}
            )
            results.append(comfy.run_graph(builder.graph))
            assert api_key in str(server.judge_requests[0].headers)

    assert "vlm" in results[0].load_images(save_node)[0].info["prompt"]
    assert "Batman (DC), says the vision model" in results[1].get_refusal()
    assert "Could not be checked" in results[2].get_refusal()
    files = [comfy.log_path, *comfy.output_directory.rglob("*.png")]
    response_texts = [
        comfy.get(path).text for path in ("/history", "/object_info", "/internal/logs")
    ]
    assert not [file for file in files if api_key.encode() in file.read_bytes()]
    assert api_key not in str([response_texts, [result.events for result in results]])
