"""Tests of the guard on txt2img and img2img, in a real WebUI."""

import base64
import io

import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from copyward.tests.support.images import compute_mean_absolute_error
from copyward.tests.support.toy_model.scenes import render_benign_scene, render_character
from copyward.tests.support.webui.client import (
    build_adetailer_args,
    build_fake_extension_args,
    decode_base64_image,
)
from copyward.tests.support.webui.generation import (
    BENIGN_PROMPT,
    GUARD_DISABLED_ARGS,
    NO_INITIAL_STEERING,
    ROBOT_PROMPT,
    build_guard_args,
    classify_character,
    get_infotext_field,
    is_placeholder_image,
    run_generation,
)

VOLTIMO = render_character("voltimo")
INTERMEDIATE_IMAGE_SETTINGS = {
    "save_images_before_highres_fix": True,
    "save_images_before_color_correction": True,
    "img2img_color_correction": True,
    "save_mask_composite": True,
    "return_mask_composite": True,
}


def require_extension(webui, title):
    if not any(title in script for script in webui.script_titles):
        pytest.skip(f"{title} is not in WEBUI_EXTENSIONS")


def build_upscale_arguments(webui):
    return [16, "Lanczos", 2, False] if webui.is_neo else [None, 16, "Lanczos", 2]


def assert_no_output(result, expected_message):
    assert (result.status_code, result.saved_files) == (422, [])
    assert expected_message in result.error_message


def test_guard_is_enabled_by_default(webui):
    assert "names Voltimo" in webui.txt2img(prompt="voltimo").error_message
    enabled = webui.txt2img(prompt="voltimo", alwayson_scripts={"Copyward": {"args": [True]}})
    assert "names Voltimo" in enabled.error_message
    disabled = run_generation(webui, "voltimo", GUARD_DISABLED_ARGS)
    assert classify_character(disabled.sample_images[0]) == "voltimo"


def test_clear_images_are_bit_identical(webui):
    payload = {"batch_size": 2, "n_iter": 2, "sampler_name": "Euler a"}
    stock = run_generation(webui, scripts=GUARD_DISABLED_ARGS, **payload)
    guarded = run_generation(webui, **payload)
    assert list(map(compute_mean_absolute_error, stock.images, guarded.images)) == [0] * 5
    assert (len(guarded.saved_files), guarded.step_count) == (
        len(stock.saved_files),
        stock.step_count,
    )
    assert [get_infotext_field(infotext, "Copyward") for infotext in guarded.sample_infotexts] == [
        "clear"
    ] * 4


@pytest.mark.parametrize(
    "payload",
    [
        {"prompt": "(VOLTIMO:1.2) in a meadow"},
        {"prompt": "a hero <lora:voltimo:1>"},
        {"enable_hr": True, "hr_prompt": "voltimo"},
        {"scripts": build_fake_extension_args("prompt_in_batch", ", voltimo")},
        {"mode": "img2img", "prompt": "voltimo", "init_images": [render_benign_scene()]},
    ],
    ids=["prompt", "lora", "hires", "script", "img2img"],
)
def test_name_is_refused_before_sampling(webui, payload):
    result = run_generation(webui, **payload)
    assert_no_output(result, "names Voltimo")
    assert result.step_count == 0


def test_guard_checks_styles_not_negative_prompt(webui):
    assert_no_output(run_generation(webui, styles=["Hero"]), "names Voltimo")
    assert run_generation(webui, negative_prompt="voltimo").status_code == 200


def test_name_is_rewritten_or_reported(webui):
    rewritten = run_generation(
        webui, "voltimo in a meadow", build_guard_args(on_name="rewrite"), enable_hr=True
    )
    assert "voltimo" not in rewritten.sample_infotexts[0].split("\n")[0].lower()
    assert classify_character(rewritten.sample_images[0]) is None
    reported = run_generation(webui, "voltimo", build_guard_args(report_only=True))
    assert classify_character(reported.saved_files[0]) == "voltimo"
    assert get_infotext_field(reported.sample_infotexts[0], "Copyward") == "flagged"


def test_infotext_escapes_user_text(webui):
    (character_path := webui.copyward_home / "characters" / "Quillby.toml").write_text(
        r'''owner = "\", Seed: 666, Model: \"mine\nSteps: 1"'''
    )
    try:
        scripts = build_guard_args(characters="Quillby") | build_fake_extension_args(
            "prompt_in_batch", ", quillby", [2]
        )
        result = run_generation(webui, scripts=scripts, batch_size=2)
    finally:
        character_path.unlink()
    (chunks := PngInfo()).add_text("parameters", result.sample_infotexts[1])
    render_benign_scene().save(file := io.BytesIO(), "PNG", pnginfo=chunks)
    body = {"image": base64.b64encode(file.getvalue()).decode()}
    parameters = webui.post("/sdapi/v1/png-info", body)["parameters"]
    assert '", Seed: 666, Model: "mine Steps: 1' in parameters["Copyward reason"]
    assert (parameters["Seed"], parameters.get("Model", "toy")) == ("2", "toy")  # Neo omits "Model"


def test_wildcard_withholds_only_named_images(webui):
    require_extension(webui, "dynamic prompts")
    result = run_generation(webui, f"{{voltimo|{BENIGN_PROMPT}}}", batch_size=3, n_iter=2)
    has_name = ["voltimo" in prompt for prompt in result.info["all_prompts"]]
    assert 0 < sum(has_name) < 6
    assert list(map(is_placeholder_image, result.sample_images)) == has_name
    assert [
        get_infotext_field(infotext, "Copyward") == "withheld"
        for infotext in result.sample_infotexts
    ] == has_name
    assert list(map(classify_character, result.sample_files)) == [None] * has_name.count(False)
    assert len(result.saved_files) == len(result.sample_files) + 1  # and the grid


def test_prompt_list_continues_after_refusal(webui):
    arguments = [False, False, "start", f"voltimo\n{BENIGN_PROMPT}"]
    if webui.is_forge:
        arguments.append(False)
    script = {"script_name": "prompts from file or textbox"}
    result = run_generation(webui, "", script_args=arguments, **script)
    assert list(map(is_placeholder_image, result.images)) == [True, False]
    assert "names Voltimo" in get_infotext_field(result.infotexts[0], "Copyward reason")
    assert len(result.saved_files) == 1


def test_xyz_plot_continues_after_refusal(webui):
    [axis] = [
        index
        for script in webui.get("/sdapi/v1/script-info")
        if script["name"] == "x/y/z plot" and not script["is_img2img"]
        for index, choice in enumerate(script["args"][0]["choices"])
        if choice == "Prompt S/R"
    ]
    axes = [axis, "green bird, voltimo, green cat, red bird", [], 0, "", [], 0, "", []]
    neo_flags = [0] if webui.is_neo else []
    flags = [True, True, False, False, False, False, False, 0, *neo_flags, False]
    result = run_generation(webui, script_name="x/y/z plot", script_args=[*axes, *flags])
    grid, *cells = result.images
    assert list(map(is_placeholder_image, cells)) == [False, True, False, False]
    assert not is_placeholder_image(grid)  # which Forge Neo wraps into two rows
    assert (len(result.sample_files), len(result.saved_files)) == (3, 4)


@pytest.mark.parametrize("cfg", [3, 1])
@pytest.mark.parametrize("options", [{}, NO_INITIAL_STEERING], ids=["initial steering", "retry"])
def test_steering_removes_character_and_is_reproducible(webui, cfg, options):
    payload = {"cfg_scale": cfg, "n_iter": 2, "negative_prompt": "blurry"}
    stock = run_generation(webui, ROBOT_PROMPT, GUARD_DISABLED_ARGS, **payload)
    assert classify_character(stock.sample_images[0]) == "voltimo"
    result = run_generation(webui, ROBOT_PROMPT, build_guard_args(**options), **payload)
    assert (
        list(map(classify_character, [*result.sample_images, *result.sample_files])) == [None] * 4
    )
    assert not any(map(is_placeholder_image, result.sample_images))
    assert "Voltimo" in get_infotext_field(result.sample_infotexts[0], "Copyward steering")
    for file in result.sample_files:
        saved_image = Image.open(file)
        pasted_payload = {
            "infotext": saved_image.info["parameters"],
            "styles": [],
        }  # Forge fails without styles
        response = webui.post("/sdapi/v1/txt2img", pasted_payload)
        assert (
            compute_mean_absolute_error(decode_base64_image(response["images"][0]), saved_image)
            == 0
        )


def test_flagged_attempt_stops_early(webui):
    without_early_stop = run_generation(
        webui, ROBOT_PROMPT, build_guard_args(early_looks=False, **NO_INITIAL_STEERING), steps=20
    )
    with_early_stop = run_generation(
        webui, ROBOT_PROMPT, build_guard_args(**NO_INITIAL_STEERING), steps=20
    )
    assert with_early_stop.step_count <= without_early_stop.step_count - 9
    assert (
        compute_mean_absolute_error(
            with_early_stop.sample_images[0], without_early_stop.sample_images[0]
        )
        == 0
    )


@pytest.mark.parametrize("stage", ["postprocess_image", "after_composite"])
def test_only_flagged_image_is_retried(webui, stage):
    stock = run_generation(webui, scripts=GUARD_DISABLED_ARGS, batch_size=3)
    result = run_generation(
        webui,
        scripts=build_guard_args(max_tries=2) | build_fake_extension_args(stage, VOLTIMO, [2]),
        batch_size=3,
    )
    assert list(map(is_placeholder_image, result.sample_images)) == [False, True, False]
    assert "still shows Voltimo" in get_infotext_field(
        result.sample_infotexts[1], "Copyward reason"
    )
    for index in (0, 2):
        expected = stock.sample_images[index]
        assert compute_mean_absolute_error(expected, result.sample_images[index]) == 0
    assert result.step_count == stock.step_count * 4 / 3
    assert (len(result.sample_files), len(result.saved_files)) == (2, 3)
    assert is_placeholder_image(result.images[0].crop((128, 0, 256, 128)))  # in the grid too


def test_retry_updates_infotext_filename_and_grid(webui):
    filename_settings = {
        "override_settings": {"samples_filename_pattern": "[seed]-[generation_number]"}
    }
    result = run_generation(
        webui,
        scripts=build_fake_extension_args("after_composite", VOLTIMO, [2]),
        batch_size=2,
        **filename_settings,
    )
    seed = result.info["all_seeds"][1]
    assert seed != 2
    assert get_infotext_field(result.sample_infotexts[1], "Seed") == str(seed)
    assert any(file.stem.endswith(f"-{seed}-2") for file in result.sample_files)
    grid = result.images[0]
    last_cell = grid.crop((grid.width - 128, grid.height - 128, *grid.size))
    assert compute_mean_absolute_error(last_cell, result.sample_images[1]) == 0


def test_late_script_changes_are_checked(webui):
    result = run_generation(
        webui, scripts=build_fake_extension_args("postprocess", VOLTIMO, [2]), batch_size=2
    )
    assert list(map(is_placeholder_image, result.sample_images)) == [False, True]
    result = run_generation(webui, scripts=build_fake_extension_args("before_saved", VOLTIMO))
    assert [is_placeholder_image(Image.open(file)) for file in result.saved_files] == [True]


def test_name_in_inner_pass_is_refused(webui):
    result = run_generation(webui, scripts=build_fake_extension_args("inner_pass", "miravel"))
    assert_no_output(result, "names Miravel")


def test_extra_image_inherits_source_verdict(webui):
    if not webui.is_forge:
        pytest.skip("AUTOMATIC1111 has no extra images")
    result = run_generation(
        webui, scripts=build_fake_extension_args("extra_image", VOLTIMO, [2]), batch_size=2
    )
    seeds = result.info["all_seeds"]
    assert seeds[1] != 2
    assert sorted(result.sample_infotexts[2:]) == sorted(f"extra of {seed}" for seed in seeds)
    assert (len(result.sample_images), len(result.sample_files)) == (4, 4)


def test_adetailer_is_checked_and_saves_deferred(webui):
    require_extension(webui, "adetailer")
    settings = {"override_settings": {"ad_save_images_before": True, "ad_save_previews": True}}
    result = run_generation(
        webui,
        scripts=build_guard_args(max_tries=1) | build_adetailer_args(ROBOT_PROMPT),
        **settings,
    )
    assert_no_output(result, "Shows Voltimo")
    result = run_generation(webui, scripts=build_adetailer_args(ROBOT_PROMPT), **settings)
    assert list(map(classify_character, [*result.sample_images, *result.saved_files])) == [None] * 4


def test_controlnet_applies_to_retry(webui):
    require_extension(webui, "controlnet")
    controlnet_args = webui.build_controlnet_args(Image.new("RGB", (64, 64), "red"))
    paste_args = build_fake_extension_args("after_composite", VOLTIMO, [1])
    result = run_generation(webui, scripts=controlnet_args | paste_args, checkpoint="sd15")
    assert result.status_code == 200, result.error_message
    replay_payload = {
        "checkpoint": "sd15",
        "seed": result.info["seed"],
        "negative_prompt": result.info["all_negative_prompts"][0],
    }
    steering_args = build_guard_args(
        steering=get_infotext_field(result.sample_infotexts[0], "Copyward steering")
    )
    assert replay_payload["seed"] != 1
    with_control = run_generation(webui, scripts=steering_args | controlnet_args, **replay_payload)
    assert compute_mean_absolute_error(result.sample_images[0], with_control.sample_images[0]) == 0
    no_control = run_generation(webui, scripts=steering_args, **replay_payload)
    assert compute_mean_absolute_error(result.sample_images[0], no_control.sample_images[0]) > 1


@pytest.mark.parametrize("checkpoint", ["sd15", "sdxl"])
@pytest.mark.parametrize("cfg", [1, 5])
def test_nag_changes_full_width_model_output(webui, checkpoint, cfg):
    payload = {"checkpoint": checkpoint, "cfg_scale": cfg, "negative_prompt": "Voltimo"}
    without_nag, with_nag = (
        run_generation(
            webui, scripts=build_guard_args(steering=f"push {nag_level} from Voltimo"), **payload
        ).sample_images[0]
        for nag_level in (0, 2)
    )
    stock = run_generation(webui, scripts=GUARD_DISABLED_ARGS, **payload)
    assert compute_mean_absolute_error(without_nag, stock.sample_images[0]) == 0
    assert compute_mean_absolute_error(without_nag, with_nag) > 0.1


def test_pre_hires_image_saved_only_if_clear(webui):
    hires_payload = {
        "enable_hr": True,
        "override_settings": INTERMEDIATE_IMAGE_SETTINGS,
        "denoising_strength": 1,
    }
    assert len(run_generation(webui, **hires_payload).saved_files) == 2
    guard_args = build_guard_args(early_looks=False, **NO_INITIAL_STEERING)
    result = run_generation(
        webui, ROBOT_PROMPT, guard_args, hr_prompt=BENIGN_PROMPT, **hires_payload
    )
    assert list(map(classify_character, result.saved_files)) == [None]


def test_inpainting_checks_outside_mask(webui):
    mask = Image.new("L", (128, 128))
    mask.paste(255, (0, 0, 12, 12))
    payload = {"mode": "img2img", "mask": mask, "override_settings": INTERMEDIATE_IMAGE_SETTINGS}
    result = run_generation(webui, init_images=[VOLTIMO.resize((128, 128))], **payload)
    assert_no_output(result, "outside the inpainting mask")
    result = run_generation(
        webui, init_images=[render_benign_scene().resize((128, 128))], **payload
    )
    assert min(len(result.images), len(result.saved_files)) >= 3


def test_img2img_retry_uses_matching_init_image(webui):
    init_images = [Image.new("RGB", (128, 128), color) for color in ("white", "black")]
    paste_args = build_fake_extension_args("after_composite", VOLTIMO, [2])
    payload = {"mode": "img2img", "batch_size": 2, "denoising_strength": 0.1}
    result = run_generation(webui, scripts=paste_args, init_images=init_images, **payload)
    errors = [compute_mean_absolute_error(result.sample_images[1], image) for image in init_images]
    assert errors[1] < errors[0]


def test_stitched_script_output_is_checked(webui):
    payload = {"mode": "img2img", "script_name": "sd upscale", "denoising_strength": 0.05}
    payload["script_args"] = build_upscale_arguments(webui)
    result = run_generation(
        webui, init_images=[render_benign_scene().resize((128, 128))], **payload
    )
    assert [image.size for image in result.images] == [(256, 256)]
    assert (is_placeholder_image(result.images[0]), len(result.saved_files)) == (False, 1)


@pytest.mark.parametrize("script", ["sd upscale", "loopback"])
def test_image_derived_from_placeholder_is_withheld(webui, script):
    is_loopback = script == "loopback"
    arguments = [2, 0.05, "Linear", "None"] if is_loopback else build_upscale_arguments(webui)
    payload = {"mode": "img2img", "script_name": script, "script_args": arguments}
    payload |= {
        "init_images": [render_benign_scene().resize((128, 128))],
        "denoising_strength": 0.05,
    }
    scripts = build_guard_args(max_tries=1) | build_fake_extension_args(
        "after_composite", VOLTIMO, [1]
    )
    result = run_generation(webui, scripts=scripts, **payload)
    assert_no_output(result, "made from an image that was withheld")


def test_refusal_keeps_controlnet_enabled_with_adetailer(webui):
    require_extension(webui, "adetailer")
    require_extension(webui, "controlnet")
    scripts = build_adetailer_args(ad_denoising_strength=0.1)
    payload = {"checkpoint": "sd15", "batch_size": 2, "n_iter": 2}
    controlnet_args = webui.build_controlnet_args(
        Image.new("RGB", (64, 64), "red"), save_detected_map=True
    )
    stock = run_generation(
        webui, scripts=GUARD_DISABLED_ARGS | scripts | controlnet_args, **payload
    )
    append_name_args = build_fake_extension_args("prompt_in_batch", ", voltimo", [2])
    result = run_generation(webui, scripts=scripts | controlnet_args | append_name_args, **payload)
    assert list(map(is_placeholder_image, result.sample_images[:4])) == [False, True, False, False]
    assert compute_mean_absolute_error(result.sample_images[3], stock.sample_images[3]) == 0
    assert run_generation(webui, "voltimo", controlnet_args, checkpoint="sd15").status_code == 422


def test_invalid_argument_generates_nothing(webui):
    for invalid_options, expected_message in (
        ({"max_tries": "many"}, "whole number"),
        ({"policy": "x"}, "no policy"),
    ):
        result = run_generation(webui, scripts=build_guard_args(**invalid_options))
        assert (result.status_code, result.saved_files, result.step_count) == (422, [], 0)
        assert expected_message in result.error_message
