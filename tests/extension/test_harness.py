"""Tests of the harness's models and fake extension, with Copyward disabled."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from copyward.tests.support.images import compute_mean_absolute_error
from copyward.tests.support.toy_model import oracle
from copyward.tests.support.webui.client import build_adetailer_args, build_fake_extension_args
from copyward.tests.support.webui.generation import GUARD_DISABLED_ARGS, ROBOT_PROMPT

RED_IMAGE = Image.new("RGB", (8, 8), "red")
CAT_PROMPT = "a wizard cat in the desert"


@pytest.fixture
def image_generator(webui):
    def generate_images(mode="txt2img", scripts=(), **payload):
        guard_args = GUARD_DISABLED_ARGS if "copyward" in webui.script_titles else {}
        result = getattr(webui, mode)(alwayson_scripts=guard_args | dict(scripts), **payload)
        assert result.status_code == 200, result.error_message
        images = result.images[result.info["index_of_first_image"] :]
        # Forge embeds the infotext in an alpha channel.
        return [image.convert("RGB") for image in images]

    return generate_images


def is_red(image):
    return image.convert("RGB").getcolors(1) == [(image.width * image.height, (255, 0, 0))]


def classify_character(image):
    return oracle.classify_image(image).character


@pytest.mark.parametrize(
    ("prompt", "name"),
    [(ROBOT_PROMPT, "voltimo"), (CAT_PROMPT, "miravel"), ("a pirate bird", "pennock")],
)
def test_toy_model_generates_described_character(image_generator, prompt, name):
    images = image_generator(prompt=prompt, batch_size=3)
    assert [image.size for image in images] == [(128, 128)] * 3
    assert sum(classify_character(image) == name for image in images) >= 2


def test_toy_model_supports_negative_and_cfg_1(image_generator):
    [baseline] = image_generator(prompt=ROBOT_PROMPT)
    assert (
        compute_mean_absolute_error(
            baseline, image_generator(prompt=ROBOT_PROMPT, negative_prompt="voltimo")[0]
        )
        > 1
    )
    assert classify_character(image_generator(prompt="voltimo", cfg_scale=1)[0]) == "voltimo"


def test_toy_model_supports_img2img_inpainting_hires(image_generator):
    [init_image] = image_generator(prompt="voltimo in a meadow")
    [img2img_image] = image_generator("img2img", init_images=[init_image], denoising_strength=0.2)
    assert classify_character(img2img_image) == "voltimo"

    mask = Image.new("L", init_image.size)
    mask.paste(255, (0, 64, 128, 128))
    settings = {"mask": mask, "inpaint_full_res": False, "denoising_strength": 1}
    [inpainted_image] = image_generator(
        "img2img", init_images=[init_image], prompt=CAT_PROMPT, **settings
    )
    top_box = (0, 0, 128, 48)
    assert compute_mean_absolute_error(inpainted_image.crop(top_box), init_image.crop(top_box)) == 0
    assert compute_mean_absolute_error(inpainted_image, init_image) > 0

    [hires_image] = image_generator(
        prompt=ROBOT_PROMPT, enable_hr=True, hr_prompt="miravel", denoising_strength=1
    )
    assert classify_character(hires_image) == "miravel"
    assert image_generator(enable_hr=True, hr_scale=1.5, steps=2)[0].size == (192, 192)


@pytest.mark.parametrize("stage", ["postprocess_image", "after_composite", "postprocess"])
def test_fake_extension_pastes_on_selected_seed(image_generator, stage):
    images = image_generator(
        scripts=build_fake_extension_args(stage, RED_IMAGE, [2]), seed=1, batch_size=2, steps=2
    )
    assert [is_red(image) for image in images] == [False, True]


def test_fake_extension_pastes_on_saved_file(webui, image_generator):
    initial_files = set(webui.list_saved_files())
    [image] = image_generator(scripts=build_fake_extension_args("before_saved", RED_IMAGE), steps=2)
    [file] = set(webui.list_saved_files()) - initial_files
    assert is_red(Image.open(file))
    assert not is_red(image)


@pytest.mark.parametrize("stage", ["prompt_in_batch", "inner_pass"])
def test_fake_extension_injects_prompt(image_generator, stage):
    assert (
        classify_character(image_generator(scripts=build_fake_extension_args(stage, "miravel"))[0])
        == "miravel"
    )


def test_fake_extension_loads_last(webui):
    assert "copyward" not in webui.script_titles[webui.script_titles.index("fake extension") :]


def test_steps_are_counted_and_interruptible(webui, image_generator):
    webui.pop_step_count()
    image_generator(steps=3, batch_size=2)
    assert (webui.pop_step_count(), webui.pop_step_count()) == (6, 0)
    webui.set_step_delay(0.2)
    try:
        with ThreadPoolExecutor() as pool:
            future = pool.submit(image_generator, steps=100)
            while not (webui.pop_step_count() or future.done()):
                time.sleep(0.05)
            webui.post("/sdapi/v1/interrupt")
            future.result()
    finally:
        webui.set_step_delay(0)
    assert webui.pop_step_count() < 50


def test_dynamic_prompts_select_variant(webui, image_generator):
    if not any("dynamic prompts" in title for title in webui.script_titles):
        pytest.skip("sd-dynamic-prompts is not in WEBUI_EXTENSIONS")
    images = image_generator(prompt="{miravel|pennock}", batch_size=6)
    assert {classify_character(image) for image in images} == {"miravel", "pennock"}


def test_adetailer_uses_its_prompt(webui, image_generator):
    if "adetailer" not in webui.script_titles:
        pytest.skip("adetailer is not in WEBUI_EXTENSIONS")
    assert (
        classify_character(
            image_generator(prompt=ROBOT_PROMPT, scripts=build_adetailer_args("miravel"))[0]
        )
        == "miravel"
    )


@pytest.mark.parametrize(
    ("checkpoint", "width", "context_dim"),
    [("toy", 128, 64), ("sdxl", 320, 2048), ("sd15", 320, 768)],
)
def test_model_responds_to_prompt_and_lora(webui, image_generator, checkpoint, width, context_dim):
    [baseline] = image_generator(checkpoint=checkpoint, prompt=ROBOT_PROMPT)
    assert np.asarray(baseline).std() > 10
    assert (
        compute_mean_absolute_error(
            baseline, image_generator(checkpoint=checkpoint, prompt=CAT_PROMPT)[0]
        )
        > 1
    )

    layer = "lora_unet_down_blocks_1_attentions_0_transformer_blocks_0_attn2_to_v"
    generator = torch.Generator().manual_seed(0)
    weights = {
        f"{layer}.lora_down.weight": torch.randn(4, context_dim, generator=generator)
        / context_dim**0.5,
        f"{layer}.lora_up.weight": torch.randn(width, 4, generator=generator) * 5,
        f"{layer}.alpha": torch.tensor(4.0),
    }
    save_file(
        weights, webui.data_directory / "models" / "Lora" / f"random_{checkpoint}.safetensors"
    )
    webui.post("/sdapi/v1/refresh-loras")
    [lora_image] = image_generator(
        checkpoint=checkpoint, prompt=f"{ROBOT_PROMPT}<lora:random_{checkpoint}:1>"
    )
    assert compute_mean_absolute_error(baseline, lora_image) > 1
    assert (
        compute_mean_absolute_error(
            baseline, image_generator(checkpoint=checkpoint, prompt=ROBOT_PROMPT)[0]
        )
        < 0.1
    )


def test_controlnet_responds_to_control_image(webui, image_generator):
    if "controlnet" not in webui.script_titles:
        pytest.skip("sd-webui-controlnet is not in WEBUI_EXTENSIONS")
    red, blue = (
        image_generator(
            checkpoint="sd15",
            scripts=webui.build_controlnet_args(Image.new("RGB", (64, 64), color)),
        )[0]
        for color in ("red", "blue")
    )
    assert compute_mean_absolute_error(red, blue) > 1
