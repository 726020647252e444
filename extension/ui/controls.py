"""Builds Gradio controls from the options that `core` declares."""

from typing import Any

import gradio as gr

from ...core.options import Option, describe_options

_LABEL_OVERRIDES = {
    "ask_llm": "Ask a language model",
    "cfg": "CFG scale",
    "kl_weight": "KL weight",
    "lora_alpha": "LoRA alpha",
    "on_name": "On a name",
}
_MAX_SLIDER_STEPS = 200  # a wider range gets a number field


def build_controls(options_class: type, *names: str, controls_per_row: int = 2) -> dict[str, Any]:
    """Lay out controls for the options in `names`, or for all. Return them by option name."""
    options = list(describe_options(options_class, *names).values())
    controls: dict[str, Any] = {}
    for start_index in range(0, len(options), controls_per_row):
        with gr.Row():
            controls |= {
                option.name: _build_control(option)
                for option in options[start_index : start_index + controls_per_row]
            }
    return controls


def get_remaining_option_names(options_class: type, *names: str) -> list[str]:
    """Return the option names of `options_class` that are not in `names`."""
    return [name for name in describe_options(options_class) if name not in names]


def _build_control(option: Option) -> Any:
    label = _LABEL_OVERRIDES.get(option.name, option.name.replace("_", " ").capitalize())
    kwargs = {"label": label, "value": option.default, "info": option.help.replace("`", "")}
    if isinstance(option.default, bool):
        return gr.Checkbox(**kwargs)
    if option.choices:
        return gr.Radio(list(option.choices), **kwargs)
    if not option.limits:
        return gr.Textbox(max_lines=1, **kwargs)
    minimum, maximum = option.limits
    is_integer = isinstance(option.default, int)
    step = option.step or (1 if is_integer else 0.01 if maximum <= 1 else 0.05)
    if (maximum - minimum) / step > _MAX_SLIDER_STEPS:
        return gr.Number(precision=0 if is_integer else None, **kwargs)
    return gr.Slider(minimum, maximum, step=step, **kwargs)
