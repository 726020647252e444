"""Defines the always-on script, and registers the tab, routes and callbacks with the host."""

from functools import cache, partial
from typing import Any

import gradio as gr
from modules import script_callbacks, scripts
from modules.infotext_utils import PasteField
from modules.ui_components import ToolButton

from ..core.options import CheckOptions, SamplingOptions, describe_options
from ..install import get_libraries_directory
from .api import add_routes
from .client import WorkerClient
from .generation_options import SCRIPT_ARGUMENT_NAMES, STEERING_KEY, read_infotext_option
from .hooks.generation_hook import SCRIPT_TITLE, GenerationHook
from .ui import SEND_BUTTONS, build_send_javascript, build_tab
from .ui.controls import build_controls, get_remaining_option_names
from .webui import WebUI, build_worker_config, build_worker_environment

_BASIC_OPTION_NAMES = ("characters", "references", "policy", "threshold", "on_name", "report_only")


class GuardScript(scripts.Script):  # type: ignore[misc]
    """Declares only the controls. `GenerationHook` guards, as the host ignores script errors."""

    def title(self) -> str:
        return SCRIPT_TITLE

    def show(self, is_img2img: bool) -> Any:
        return scripts.AlwaysVisible

    def ui(self, is_img2img: bool) -> list[Any]:
        tab = "img2img" if is_img2img else "txt2img"
        with gr.Group(elem_id=f"{tab}_copyward"):
            # The host saves defaults in ui-config.json by label, so these labels are stored keys.
            controls = {
                "enabled": gr.Checkbox(True, label="Copyward: check every prompt and picture")
            }
            with gr.Accordion("Copyward options", open=False):
                controls |= build_controls(CheckOptions, *_BASIC_OPTION_NAMES)
                with gr.Accordion("Trying again", open=False):
                    controls |= build_controls(SamplingOptions)
                    controls["steering"] = gr.Textbox(
                        label="Pasted steering",
                        info="Filled in when you paste a steered image's parameters. It applies "
                        "while its terms are in the negative prompt.",
                        max_lines=1,
                    )
                with gr.Accordion("Second opinion", open=False):
                    controls |= build_controls(
                        CheckOptions,
                        *get_remaining_option_names(CheckOptions, *_BASIC_OPTION_NAMES),
                    )
        # Pasted infotext is untrusted: it may set `SamplingOptions`, but never `CheckOptions`.
        self.infotext_fields = [
            PasteField(controls["steering"], lambda infotext: infotext.get(STEERING_KEY, "")),
            *(
                PasteField(controls[name], partial(read_infotext_option, name))
                for name in describe_options(SamplingOptions)
            ),
        ]
        controls["steering"].do_not_save_to_config = True
        return [controls[name] for name in SCRIPT_ARGUMENT_NAMES]


@cache
def _initialize_once() -> tuple[WorkerClient, GenerationHook]:
    """Create the worker client and install the hooks, once across UI reloads."""
    worker = WorkerClient(
        build_worker_config(), get_libraries_directory(), environment=build_worker_environment()
    )
    generation_hook = GenerationHook(worker)
    generation_hook.install_hooks()
    return worker, generation_hook


def register_extension() -> GenerationHook:
    """Add the tab, the routes and the callbacks. Returns the guard for the interlock."""
    (worker, generation_hook), host = _initialize_once(), WebUI()
    script_callbacks.on_cfg_denoiser(generation_hook.handle_denoiser_step)
    script_callbacks.on_after_component(_add_send_buttons)
    script_callbacks.on_ui_tabs(lambda: [(build_tab(host, worker), SCRIPT_TITLE, "copyward")])
    script_callbacks.on_app_started(lambda demo, app: add_routes(app, host, worker))
    return generation_hook


def _add_send_buttons(component: Any, **kwargs: Any) -> None:
    """Add the `SEND_BUTTONS` after the host's "Send to extras" button."""
    tab, _, element_name = (kwargs.get("elem_id") or "").partition("_")
    if element_name == "send_to_extras" and tab in ("txt2img", "img2img", "extras"):
        for panel_name, (symbol, tooltip) in SEND_BUTTONS.items():
            button = ToolButton(
                symbol, elem_id=f"{tab}_send_to_copyward_{panel_name}", tooltip=tooltip
            )
            button.click(None, _js=build_send_javascript(tab, panel_name))
