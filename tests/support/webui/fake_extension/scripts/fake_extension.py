"""Simulates extensions that change a prompt or an image after Copyward has checked it."""

import base64
import importlib.util
import io
import sys
import time
from types import SimpleNamespace

import gradio as gr
from modules import images, processing, script_callbacks, scripts
from PIL import Image
from torchvision.transforms.functional import to_pil_image, to_tensor

IS_FORGE = importlib.util.find_spec("modules_forge") is not None
denoiser_state = SimpleNamespace(step_count=0, delay_seconds=0.0)


class FakeExtension(scripts.Script):
    def title(self):
        return "Fake extension"

    def show(self, is_img2img):
        return scripts.AlwaysVisible

    def ui(self, is_img2img):
        return [
            gr.Textbox("", label="Fake extension stage", visible=False),
            gr.Textbox("", label="Fake extension image", visible=False),
            gr.CheckboxGroup([], value=[], label="Fake extension seeds", visible=False),
        ]

    def process(self, p, stage="", image_or_text="", seeds=()):
        p.fake_extension_args = (stage, image_or_text, seeds)  # for `handle_before_image_saved`

    # Not `seeds`: the host passes the batch's seeds to this hook by that keyword.
    def process_batch(self, p, stage="", text="", selected_seeds=(), **_):
        if stage == "prompt_in_batch":
            for index, seed in enumerate(p.seeds):
                if is_seed_selected(seed, selected_seeds):
                    p.prompts[index] += text

    def post_sample(self, p, ps, stage="", image_or_text="", seeds=()):
        """Save an extra image for each row and return it with the results, like Forge Neo's PiD."""
        if stage == "extra_image":
            for seed in p.seeds:
                image = Image.new("RGB", (64, 64), (seed % 128 * 2, 200, 200))
                vars(p).setdefault("fake_extension_extras", []).append((image, f"extra of {seed}"))
                images.save_image(image, p.outpath_samples, "", seed, "", p=p, suffix="-extra")

    def postprocess_batch_list(self, p, pp, stage="", image_or_text="", seeds=(), **_):
        if stage == "video_frame" and is_seed_selected(p.seeds[0], seeds) and len(pp.images) > 2:
            frame = to_pil_image(pp.images[2])
            pp.images[2] = to_tensor(paste_encoded_image(image_or_text, frame))

    def postprocess_image(self, p, pp, stage="", image_or_text="", seeds=()):
        if stage == "postprocess_image" and is_seed_selected(get_current_seed(p), seeds):
            pp.image = paste_encoded_image(image_or_text, pp.image)
        if stage == "inner_pass" and is_seed_selected(get_current_seed(p), seeds):
            pp.image = run_inner_pass(p, pp.image, prompt=image_or_text)

    def postprocess_image_after_composite(self, p, pp, stage="", image_or_text="", seeds=()):
        if stage in ("after_composite", "extra_image") and is_seed_selected(
            get_current_seed(p), seeds
        ):
            pp.image = paste_encoded_image(image_or_text, pp.image)

    def postprocess(self, p, processed, stage="", image_or_text="", seeds=()):
        for image, infotext in vars(p).pop("fake_extension_extras", ()):
            processed.extra_images.append(image)
            processed.infotexts.append(infotext)
        if stage == "postprocess":
            indices = range(processed.index_of_first_image, len(processed.images))
            for index, seed in zip(indices, processed.all_seeds, strict=False):
                if is_seed_selected(seed, seeds):
                    processed.images[index] = paste_encoded_image(
                        image_or_text, processed.images[index]
                    )


def is_seed_selected(seed, seeds):
    return not seeds or seed in seeds


def get_current_seed(p):
    """Return the seed at `p.batch_index`, or None if another script has dropped that image."""
    return p.seeds[p.batch_index] if p.batch_index < len(p.seeds) else None


def paste_encoded_image(encoded_image, image):
    result = image.copy()
    result.paste(Image.open(io.BytesIO(base64.b64decode(encoded_image))).resize(image.size))
    return result


def run_inner_pass(p, image, prompt):
    """Inpaint `image` like ADetailer: in a nested pass that saves nothing and runs no scripts."""
    inner_p = processing.StableDiffusionProcessingImg2Img(
        init_images=[image],
        mask=Image.new("L", image.size, "white"),
        inpainting_fill=1,
        inpaint_full_res=False,
        denoising_strength=1.0,
        prompt=prompt,
        seed=get_current_seed(p),
        sampler_name=p.sampler_name,
        scheduler=p.scheduler,
        steps=p.steps,
        cfg_scale=p.cfg_scale,
        width=p.width,
        height=p.height,
        outpath_samples=p.outpath_samples,
        outpath_grids=p.outpath_grids,
        do_not_save_samples=True,
        do_not_save_grid=True,
    )
    inner_p.cached_c, inner_p.cached_uc = [None] * 3, [None] * 3
    inner_p._ad_inner = True
    try:
        return processing.process_images(inner_p).images[0]
    finally:
        inner_p.close()


def detect_whole_image(_model, image, *_, **__):
    from adetailer import PredictOutput

    mask = Image.new("L", image.size, "white")
    box = [0, 0, *image.size]
    return PredictOutput(bboxes=[box], masks=[mask], confidences=[1.0], preview=image)


def handle_before_image_saved(params):
    stage, image_or_text, seeds = getattr(params.p, "fake_extension_args", ("", "", ()))
    if stage == "before_saved" and is_seed_selected(get_current_seed(params.p), seeds):
        params.image = paste_encoded_image(image_or_text, params.image)


def count_step(params):
    # A1111 has by now added rows for the negative prompt, and Forge has not.
    denoiser_state.step_count += (params.x if IS_FORGE else params.text_uncond).shape[0]
    time.sleep(denoiser_state.delay_seconds)


def add_routes(_demo, app):
    @app.get("/fake_extension/steps")
    def pop_step_count():
        count, denoiser_state.step_count = denoiser_state.step_count, 0
        return count

    @app.post("/fake_extension/delay")
    def set_step_delay(seconds: float):
        denoiser_state.delay_seconds = seconds


# Some versions of sd-dynamic-prompts register their settings after the host has collected them.
if dynamic_prompts := sys.modules.get("sd_dynamic_prompts.settings"):
    script_callbacks.on_ui_settings(dynamic_prompts.on_ui_settings)
# The toy images have no human faces, so make ADetailer detect the whole image as one.
if detectors := sys.modules.get("adetailer.mediapipe"):
    detectors.mediapipe_face_detection = detect_whole_image
script_callbacks.on_before_image_saved(handle_before_image_saved)
script_callbacks.on_cfg_denoiser(count_step)
script_callbacks.on_app_started(add_routes)
