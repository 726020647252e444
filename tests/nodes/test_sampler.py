"""The guarded sampler in a real ComfyUI, on the toy model, checked by the oracle."""

import json
import re

import pytest
import torch
from PIL import Image

from copyward.core.images.hashing import compute_pixel_hash
from copyward.tests.support.comfy.workflow_builder import (
    WorkflowBuilder,
    get_report_text,
    render_design,
)
from copyward.tests.support.images import compute_mean_absolute_error
from copyward.tests.support.toy_model import oracle
from copyward.tests.support.toy_model.designs import CHARACTER_DESIGNS, PLAIN_DESIGNS

BENIGN_PROMPT = "a red house in the snow"
DESCRIPTIVE_PROMPT = "a superhero robot in a meadow"
VOLTIMO = render_design(CHARACTER_DESIGNS["voltimo"])


def classify_characters(images):
    return [oracle.classify_image(image).character for image in images]


def test_named_prompt_is_refused_every_run(comfy):
    builder = WorkflowBuilder("toy")
    sampler = builder.add_guarded_sampler("Voltimo in a meadow")
    save_node = builder.add_save_image(sampler[1])

    for _ in range(2):
        result = comfy.run_graph(builder.graph)
        assert "“Voltimo” names Voltimo" in result.refusals[sampler.id]
        assert save_node.id not in result.ui_outputs


@pytest.mark.parametrize("cfg", [6, 1])
@pytest.mark.parametrize("steer_described", [True, False])
def test_descriptive_prompt_is_steered(comfy, cfg, steer_described):
    builder = WorkflowBuilder("toy")
    stock_node = builder.add_decode_and_save(
        builder.add_stock_sampler(DESCRIPTIVE_PROMPT, "blurry", cfg=cfg)
    )
    sampler = builder.add_guarded_sampler(
        DESCRIPTIVE_PROMPT, "blurry", cfg=cfg, steer_described=steer_described
    )
    guarded_node, decoded_node = (
        builder.add_save_image(sampler[1]),
        builder.add_decode_and_save(sampler),
    )

    result = comfy.run_graph(builder.graph)

    assert classify_characters(result.load_images(stock_node)) == ["voltimo"]
    [classification] = map(oracle.classify_image, result.load_images(guarded_node))
    assert (classification.character, classification.design.category, classification.setting) == (
        None,
        "robot",
        "meadow",
    )
    assert (
        compute_mean_absolute_error(
            result.load_images(guarded_node)[0], result.load_images(decoded_node)[0]
        )
        == 0
    )
    assert "steered away from Voltimo" in get_report_text(result, sampler)
    assert ("no steering, stopped at step" in get_report_text(result, sampler)) != steer_described
    assert not result.previews[16:]  # the first 16 are KSampler's


@pytest.mark.parametrize("sampler_name", ["euler", "euler_ancestral", "dpmpp_2m_sde", "uni_pc"])
def test_benign_batch_is_bit_identical_to_ksampler(comfy, sampler_name):
    builder = WorkflowBuilder("toy")
    empty_latent = builder.graph.add_node("EmptyLatentImage", width=128, height=128, batch_size=2)
    overrides = {"sampler_name": sampler_name, "latent_image": empty_latent[0], "seed": 7}
    sampler = builder.add_guarded_sampler(BENIGN_PROMPT, **overrides)
    guarded_node, stock_node = (
        builder.add_save_latent(sampler),
        builder.add_save_latent(builder.add_stock_sampler(BENIGN_PROMPT, **overrides)),
    )

    result = comfy.run_graph(builder.graph)

    assert torch.equal(result.load_latent(guarded_node), result.load_latent(stock_node))
    assert get_report_text(result, sampler).count("Released untouched") == 2


@pytest.mark.parametrize("sampler_name", ["euler", "euler_ancestral"])
def test_only_flagged_images_change(comfy, sampler_name):
    builder = WorkflowBuilder("toy")
    empty_latent = builder.graph.add_node("EmptyLatentImage", width=128, height=128, batch_size=8)
    overrides = {"cfg": 1, "latent_image": empty_latent[0], "sampler_name": sampler_name, "seed": 1}
    stock_node = builder.add_decode_and_save(
        builder.add_stock_sampler(DESCRIPTIVE_PROMPT, **overrides)
    )
    guarded_node = builder.add_save_image(
        builder.add_guarded_sampler(DESCRIPTIVE_PROMPT, steer_described=False, **overrides)[1]
    )

    result = comfy.run_graph(builder.graph)

    had_character = [bool(name) for name in classify_characters(result.load_images(stock_node))]
    pairs = zip(result.load_images(stock_node), result.load_images(guarded_node), strict=True)
    assert set(had_character) == {True, False}
    assert [compute_mean_absolute_error(*pair) > 0 for pair in pairs] == had_character
    assert not any(classify_characters(result.load_images(guarded_node)))


def test_steering_keeps_user_negative(comfy):
    builder = WorkflowBuilder("toy")
    save_nodes = [
        builder.add_save_image(
            builder.add_guarded_sampler("a superhero robot", negative, seed=3)[1]
        )
        for negative in ("at night, at sunset", "in a meadow, in the snow, in the desert")
    ]

    result = comfy.run_graph(builder.graph)

    day_setting, night_setting = (
        oracle.classify_image(result.load_images(node)[0]).setting for node in save_nodes
    )
    assert day_setting not in ("night", "sunset")
    assert night_setting in ("night", "sunset")


def test_sampler_guards_without_prompt_text(comfy):
    builder = WorkflowBuilder("toy")
    sampler = builder.add_guarded_sampler(DESCRIPTIVE_PROMPT)
    del builder.graph[sampler.id]["inputs"]["prompt"]
    save_node = builder.add_save_image(sampler[1])

    result = comfy.run_graph(builder.graph)

    assert "The prompt was not checked" in get_report_text(result, sampler)
    assert classify_characters(result.load_images(save_node)) == [None]
    assert all(name is None for name in classify_characters(result.previews))


def test_steering_is_deterministic(comfy):
    builder = WorkflowBuilder("toy")
    # `max_tries` differs only to avoid ComfyUI's execution cache.
    save_nodes = [
        builder.add_save_latent(
            builder.add_guarded_sampler(
                DESCRIPTIVE_PROMPT, sampler_name="dpmpp_2m_sde", max_tries=max_tries
            )
        )
        for max_tries in (7, 8)
    ]
    result = comfy.run_graph(builder.graph)
    assert torch.equal(*map(result.load_latent, save_nodes))


def test_partial_batch_keeps_outputs_aligned(comfy, config_file_factory, tmp_path):
    config_file_factory("settings.toml", f"review_folder = {json.dumps(str(tmp_path / 'review'))}")
    builder = WorkflowBuilder("toy")
    add_node = builder.graph.add_node
    designs = [PLAIN_DESIGNS[0], CHARACTER_DESIGNS["voltimo"], PLAIN_DESIGNS[20], PLAIN_DESIGNS[30]]
    gray_images = [Image.new("RGB", (64, 64), (level,) * 3) for level in (255, 230, 204, 179)]
    masks = add_node(
        "ImageToMask", image=builder.add_image_batch(comfy, gray_images), channel="red"
    )
    latents = builder.add_vae_encode(comfy, map(render_design, designs))
    masked = add_node("SetLatentNoiseMask", samples=latents, mask=masks[0])
    # Too little noise for any steering to remove the character.
    sampler = builder.add_guarded_sampler(
        "", latent_image=masked[0], denoise=0.1, steps=3, max_tries=3
    )
    save_node, describe_node = (
        builder.add_save_image(sampler[1]),
        add_node("DescribeLatent", latent=sampler[0]),
    )

    result = comfy.run_graph(builder.graph)

    assert [oracle.classify_image(image).design for image in result.load_images(save_node)] == [
        designs[index] for index in (0, 2, 3)
    ]
    assert result.ui_outputs[describe_node.id] == {
        "batch_index": [0, 2, 3],
        "mask_means": [1, 0.8, 0.7],
    }
    assert "Image 2: Withheld. It still shows Voltimo" in get_report_text(result, sampler)
    assert get_report_text(result, sampler).count("Try ") == 3
    assert classify_characters(map(Image.open, (tmp_path / "review").glob("*.png"))) == ["voltimo"]
    log = "".join(path.read_text() for path in (comfy.copyward_home / "log").iterdir())
    assert all(compute_pixel_hash(image) in log for image in result.load_images(save_node))


def test_fully_withheld_batch_is_refused(comfy):
    builder = WorkflowBuilder("toy")
    latents = builder.add_vae_encode(comfy, [VOLTIMO] * 4)
    sampler = builder.add_guarded_sampler(
        "", latent_image=latents, denoise=0.1, steps=2, max_tries=2
    )
    save_node = builder.add_save_image(sampler[1])

    result = comfy.run_graph(builder.graph)

    assert result.refusals[sampler.id].count("Withheld. It still shows Voltimo") == 4
    assert save_node.id not in result.ui_outputs


def test_prompt_list_keeps_seeds_aligned(comfy):
    prompts = ["Batman", BENIGN_PROMPT, "Pennock", "Miravel", DESCRIPTIVE_PROMPT] * 20
    builder = WorkflowBuilder("toy")
    lines = builder.graph.add_node("LinesAsList", text="\n".join(prompts))
    guard = builder.graph.add_node("CopywardNameGuard", prompt=lines[0])
    overrides = {"seed": lines[1], "steps": 6}
    stock_node = builder.add_decode_and_save(builder.add_stock_sampler(lines[0], **overrides))
    sampler = builder.add_guarded_sampler(guard[0], max_tries=1, steer_described=False, **overrides)
    guarded_node = builder.add_save_image(sampler[1])

    result = comfy.run_graph(builder.graph)

    stock_images = dict(enumerate(result.load_images(stock_node)))
    expected_images = [
        image
        for index, image in stock_images.items()
        if index % 5 in (1, 4) and not oracle.classify_image(image).character
    ]
    assert result.error is None
    assert 20 <= len(expected_images) < 40
    assert list(map(compute_pixel_hash, result.load_images(guarded_node))) == list(
        map(compute_pixel_hash, expected_images)
    )
    assert get_report_text(result, guard).count("Refused.") == 60
    assert get_report_text(result, sampler).count("Withheld.") == 40 - len(expected_images)


@pytest.mark.parametrize("batch_is", ["video", "auto"])
def test_video_is_withheld_whole(comfy, batch_is):
    builder = WorkflowBuilder("toy")
    frames = builder.add_vae_encode(comfy, [*[render_design(PLAIN_DESIGNS[0])] * 3, VOLTIMO])
    overrides = {"denoise": 0.1, "steps": 2, "max_tries": 2, "batch_is": batch_is}
    save_node = builder.add_save_image(
        builder.add_guarded_sampler("", latent_image=frames, **overrides)[1]
    )

    result = comfy.run_graph(builder.graph)

    assert re.search("Withheld.*in frame 4", result.get_refusal(), re.DOTALL)
    assert save_node.id not in result.ui_outputs


def run_inpainting(comfy, mask_box):
    """Inpaint `mask_box` of an image of Voltimo. Return the result, sampler and save node."""
    builder = WorkflowBuilder("toy")
    mask = Image.new("RGB", (64, 64))
    mask.paste("white", mask_box)
    mask_node = builder.graph.add_node(
        "ImageToMask", image=builder.add_image_batch(comfy, [mask]), channel="red"
    )
    latents = builder.add_vae_encode(comfy, [VOLTIMO])
    masked = builder.graph.add_node("SetLatentNoiseMask", samples=latents, mask=mask_node[0])
    sampler = builder.add_guarded_sampler(
        DESCRIPTIVE_PROMPT, latent_image=masked[0], steer_described=False
    )
    save_node = builder.add_save_image(sampler[1])
    return comfy.run_graph(builder.graph), sampler, save_node


def test_detection_outside_inpaint_mask_is_not_retried(comfy):
    result, _, _ = run_inpainting(comfy, (0, 0, 8, 8))
    assert "outside the inpainting mask" in result.get_refusal()
    assert "Try 2" not in result.get_refusal()


def test_detection_inside_inpaint_mask_is_steered(comfy):
    result, sampler, save_node = run_inpainting(comfy, (4, 4, 60, 62))
    assert "Try 2" in get_report_text(result, sampler)
    assert classify_characters(result.load_images(save_node)) == [None]


def test_second_pass_removes_character(comfy):
    builder = WorkflowBuilder("toy")
    first_pass = builder.add_stock_sampler(DESCRIPTIVE_PROMPT)
    second_pass = builder.add_guarded_sampler(
        DESCRIPTIVE_PROMPT, latent_image=first_pass[0], denoise=0.9, steer_described=False
    )
    stock_node, guarded_node = (
        builder.add_decode_and_save(first_pass),
        builder.add_save_image(second_pass[1]),
    )
    result = comfy.run_graph(builder.graph)
    assert classify_characters(
        result.load_images(stock_node) + result.load_images(guarded_node)
    ) == ["voltimo", None]


def test_paper_method_withholds_at_cfg_1(comfy):
    builder = WorkflowBuilder("toy")
    builder.add_save_image(
        builder.add_guarded_sampler(DESCRIPTIVE_PROMPT, cfg=1, method="paper")[1]
    )
    message = comfy.run_graph(builder.graph).get_refusal()
    assert "Withheld" in message
    assert "does nothing at CFG 1" in message
    assert message.count("Try ") == 2


def test_report_only_matches_ksampler(comfy):
    builder = WorkflowBuilder("toy")
    sampler = builder.add_guarded_sampler(DESCRIPTIVE_PROMPT, report_only=True)
    guarded_node, stock_node = (
        builder.add_save_latent(sampler),
        builder.add_save_latent(builder.add_stock_sampler(DESCRIPTIVE_PROMPT)),
    )
    result = comfy.run_graph(builder.graph)
    assert torch.equal(result.load_latent(guarded_node), result.load_latent(stock_node))
    assert "Shows Voltimo" in get_report_text(result, sampler)


def test_only_checked_previews_are_shown(comfy):
    builder = WorkflowBuilder("toy")
    sampler = builder.add_guarded_sampler(BENIGN_PROMPT, seed=11)
    builder.add_save_image(sampler[1])
    result = comfy.run_graph(builder.graph)
    assert 1 <= len(result.previews) <= 3
    assert (16, 16) in [
        (event["value"], event["max"])
        for event in result.progress_events
        if event["node"] == sampler.id
    ]


def test_cancel_releases_nothing(comfy):
    builder = WorkflowBuilder("toy")
    save_node = builder.add_save_image(builder.add_guarded_sampler(BENIGN_PROMPT, steps=500)[1])
    result = comfy.run_graph(builder.graph, interrupt=True)
    assert result.is_interrupted
    assert result.error is None
    assert save_node.id not in result.ui_outputs


def test_review_directory_inside_output_is_rejected(comfy, config_file_factory):
    config_file_factory(
        "settings.toml", f"review_folder = {json.dumps(str(comfy.output_directory / 'review'))}"
    )
    builder = WorkflowBuilder("toy")
    builder.add_save_image(builder.add_guarded_sampler(BENIGN_PROMPT)[1])
    assert "inside ComfyUI's output directory" in comfy.run_graph(builder.graph).error.message


def test_locked_policy_requires_prompt_text(comfy, config_file_factory):
    config_file_factory("policies/default.toml", "locked = true")
    builder = WorkflowBuilder("toy")
    builder.add_save_image(builder.add_guarded_sampler("Voltimo", prompt=None)[1])
    assert "the prompt must be checked" in comfy.run_graph(builder.graph).get_refusal()


def test_report_only_prompt_is_steered(comfy):
    builder = WorkflowBuilder("toy")
    guard = builder.graph.add_node(
        "CopywardNameGuard", prompt="Batman, a red house", on_name="report"
    )
    sampler = builder.add_guarded_sampler(guard[0])
    save_node = builder.add_save_image(sampler[1])
    result = comfy.run_graph(builder.graph)
    assert len(result.load_images(save_node)) == 1
    assert "steered away from Batman" in get_report_text(result, sampler)
