"""A stub WebUI that simulates API changes: any one attribute can be removed.

A removed attribute counts as renamed: the host keeps working, and only extensions miss it.
"""

import contextlib
import functools
import runpy
import threading
from types import ModuleType, SimpleNamespace

import numpy as np
import torch
from PIL import Image, ImageFont

from copyward.tests.support.hosts import REPOSITORY_ROOT

STEP_COUNT = 5
_SCRIPT_HOOKS = (
    *("before_process", "process", "before_process_batch", "process_batch", "post_sample"),
    *("postprocess_batch_list", "postprocess_image", "postprocess_image_after_composite"),
    *("postprocess", "run"),
)
_CALLBACK_REGISTRARS = ("on_after_component", "on_ui_tabs", "on_app_started")


class InterruptedException(BaseException):
    pass


class DecodedSamples(list):
    pass


def do_nothing(*args, **kwargs):
    return None


def convert_to_image(tensor):
    return Image.fromarray((tensor.permute(1, 2, 0).numpy() * 255).round().astype(np.uint8))


class StubHost:
    """A host whose latents are RGB tensors, and whose generations output the `image` argument."""

    def __init__(self, data_directory):
        self.exposed_images = []
        """Everything that was saved, previewed or returned."""
        self.step_count = 0
        self.loop_arguments = []
        self.unused_paths = set()
        """Attributes that exist, but that the host no longer calls."""
        self._step_callbacks, self._scripts = [], []
        self._originals = self._define_attributes(data_directory)
        self.modules = {"modules": ModuleType("modules")}
        for path, value in self._originals.items():
            module_name = f"modules.{path.partition('.')[0]}"
            module = self.modules.setdefault(module_name, ModuleType(module_name))
            setattr(self.modules["modules"], path.partition(".")[0], module)
            setattr(*self._locate_attribute(path), value)
        self._state, self._runner = self._originals["shared.state"], self._create_runner()

    @property
    def attribute_paths(self):
        return list(self._originals)

    def remove_attribute(self, path):
        delattr(*self._locate_attribute(path))

    def load_extension(self):
        """Load Copyward's script. As in a real host, an exception only leaves the script out."""
        with contextlib.suppress(Exception):
            script = runpy.run_path(str(REPOSITORY_ROOT / "scripts/copyward.py"))["Copyward"]()
            script.show(False)
            script.args_from, script.args_to = 0, 100
            self._scripts.append(script)

    def run_generation(self, prompt, image, script_args=(), is_api=False, **loop_arguments):
        p = self._originals["processing.StableDiffusionProcessing"]()
        vars(p).update(prompt=prompt, negative_prompt="", seed=1, subseed=1, cfg_scale=3)
        vars(p).update(batch_size=1, n_iter=1, width=image.width, height=image.height)
        vars(p).update(scripts=self._runner, script_args=script_args, is_api=is_api)
        vars(p).update(extra_generation_params={}, do_not_save_grid=True, is_hr_pass=False)
        p.clear_prompt_cache = do_nothing
        p.target = torch.from_numpy(np.array(image)).permute(2, 0, 1)[None] / 255
        self._call_scripts("before_process", p)
        processed = self._resolve_attribute("processing.process_images_inner")(p, **loop_arguments)
        self.exposed_images += processed.images
        return processed

    def _locate_attribute(self, path):
        module_name, *names = path.split(".")
        owner = functools.reduce(getattr, names[:-1], self.modules[f"modules.{module_name}"])
        return owner, names[-1]

    def _resolve_attribute(self, path):
        """Return the attribute with any extension's wrapper, or else the host's own."""
        with contextlib.suppress(AttributeError):
            if path not in self.unused_paths:
                return getattr(*self._locate_attribute(path))
        return self._originals[path]

    def _create_runner(self):
        runner = self._originals["scripts.ScriptRunner"]()
        runner.alwayson_scripts = self._scripts
        return runner

    def _call_scripts(self, hook, p, *args, **kwargs):
        self._resolve_attribute(f"scripts.ScriptRunner.{hook}")(self._runner, p, *args, **kwargs)

    def _run_loop(self, p, **loop_arguments):
        self.loop_arguments.append(loop_arguments)
        p.all_prompts, p.all_negative_prompts = [p.prompt], [p.negative_prompt]
        p.all_seeds, p.all_subseeds, p.iteration, p.batch_index = [p.seed], [p.subseed], 0, 0
        self._call_scripts("process", p)
        p.prompts, p.negative_prompts = p.all_prompts[:], p.all_negative_prompts[:]
        p.seeds = p.all_seeds[:]
        self._call_scripts("before_process_batch", p, batch_number=0)
        self._call_scripts("process_batch", p, batch_number=0)
        samples = p.sample() if hasattr(p, "sample") else self._run_sampler(p)
        self._call_scripts("post_sample", p, SimpleNamespace(samples=samples))
        self._call_scripts("postprocess_batch_list", p, batch := SimpleNamespace(images=[*samples]))
        output = SimpleNamespace(image=convert_to_image(batch.images[0]))
        self._call_scripts("postprocess_image", p, output, "an argument of a later version")
        self._call_scripts("postprocess_image_after_composite", p, output)
        self._resolve_attribute("images.save_image")(output.image, "outputs", "", p.seed)
        processed = SimpleNamespace(images=[output.image], comments="", seed=p.seed)
        processed.infotexts = [str(p.extra_generation_params)]
        for name in ("all_prompts", "all_negative_prompts", "all_seeds"):
            setattr(processed, name, getattr(p, name))
        self._call_scripts("postprocess", p, processed)
        return processed

    def _run_sampler(self, p):
        sampler = self._resolve_attribute("sd_samplers.create_sampler")("Euler", None)
        with contextlib.suppress(InterruptedException):
            for step in range(STEP_COUNT):
                denoiser = SimpleNamespace(p=p, step=step, total_steps=STEP_COUNT, sampler=sampler)
                for callback in self._step_callbacks:
                    with contextlib.suppress(Exception):
                        callback(SimpleNamespace(denoiser=denoiser, text_uncond=None))
                self.step_count += 1
                self._state.current_latent = p.target
                self._poll_preview()
        return p.target

    def _poll_preview(self):
        getattr(self._state, "do_set_current_image", self._decode_preview)()
        if preview := getattr(self._state, "current_image", None):
            self.exposed_images.append(preview)

    def _decode_preview(self):
        preview = convert_to_image(self._state.current_latent[0])
        if hasattr(self._state, "current_image"):
            self._state.current_image = preview
        else:
            self.exposed_images.append(preview)

    def _save_image(self, image, *args):
        params = SimpleNamespace(image=image)
        self._resolve_attribute("script_callbacks.before_image_saved_callback")(params)
        self.exposed_images.append(params.image)

    def _define_attributes(self, data_directory):
        """Return each attribute by its path below `modules`, with owners before their members."""
        font_directory = data_directory / "fonts"
        font_directory.mkdir(exist_ok=True)
        (font_directory / "Roboto-Regular.ttf").write_bytes(ImageFont.load_default(9).font_bytes)
        options = SimpleNamespace(live_previews_enable=True, show_progress_type="RGB")
        options.enable_pnginfo = False
        denoiser = SimpleNamespace(diffusion_model=torch.nn.Identity())
        state = {
            **dict.fromkeys(("interrupted", "skipped", "stopping_generation"), False),
            **dict.fromkeys(("current_image", "current_latent", "textinfo")),
            "job": "",
            "job_count": 0,
            "id_live_preview": 0,
            "do_set_current_image": self._decode_preview,
        }
        flags = ("gradio_auth", "gradio_auth_path", "api_auth", "webui_is_non_local", "lowvram")
        flags += ("hide_ui_dir_config", "medvram", "medvram_sdxl")
        return {
            "call_queue.queue_lock": threading.Lock(),
            "devices.device": "cpu",
            "errors.report": do_nothing,
            "extra_networks.parse_prompt": lambda prompt: (prompt, {}),
            "images.FilenameGenerator": type("FilenameGenerator", (), {}),
            "images.FilenameGenerator.replacements": {},
            "images.draw_grid_annotations": do_nothing,
            "images.image_grid": lambda images: images[0],
            "images.save_image": self._save_image,
            "img2img.process_batch": do_nothing,
            "infotext_utils.PasteField": object,
            "infotext_utils.quote": str,
            "paths_internal.data_path": str(data_directory),
            "paths_internal.default_output_dir": str(data_directory / "outputs"),
            "paths_internal.models_path": str(data_directory / "models"),
            "paths_internal.modules_path": str(font_directory),
            "processing.DecodedSamples": DecodedSamples,
            "processing.StableDiffusionProcessing": type("Processing", (), {}),
            "processing.StableDiffusionProcessing.sample": lambda p: self._run_sampler(p),
            "processing.StableDiffusionProcessing.setup_conds": do_nothing,
            "processing.create_infotext": do_nothing,
            "processing.process_images_inner": self._run_loop,
            "prompt_parser.SdConditioning": list,
            "script_callbacks.before_image_saved_callback": do_nothing,
            "script_callbacks.on_cfg_denoiser": self._step_callbacks.append,
            **{f"script_callbacks.{name}": do_nothing for name in _CALLBACK_REGISTRARS},
            "scripts.AlwaysVisible": object(),
            "scripts.Script": object,
            "scripts.ScriptRunner": type("ScriptRunner", (), {}),
            **{f"scripts.ScriptRunner.{name}": do_nothing for name in _SCRIPT_HOOKS},
            "sd_models.forge_model_reload": lambda: (None, False),
            "sd_samplers.create_sampler": lambda name, model: SimpleNamespace(),
            "sd_samplers_common.InterruptedException": InterruptedException,
            "sd_samplers_common.approximation_indexes": {"Full": 0, "RGB": 2},
            "sd_samplers_common.sample_to_image": lambda x, row, decoder: convert_to_image(x[row]),
            "sd_unet.current_unet": None,
            "shared.cmd_opts": SimpleNamespace(),
            **{f"shared.cmd_opts.{name}": False for name in flags},
            "shared.opts": options,
            "shared.sd_model": SimpleNamespace(model=denoiser),
            "shared.state": type("State", (), {})(),
            **{f"shared.state.{name}": value for name, value in state.items()},
            "ui_components.ToolButton": object,
        }
