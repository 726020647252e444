"""The Name Guard node."""

from typing import Any

from ..core.checks.prompt_checker import check_prompts
from ..core.options import CheckOptions
from .runtime.base_node import SETTINGS_INPUT, WITHHELD, BaseNode, ReportOnlyPrompt, build_widgets


class NameGuardNode(BaseNode):
    """Checks a prompt for protected character names and applies `on_name`."""

    DESCRIPTION = "Refuses or rewrites a prompt that names a protected character."
    OUTPUT_NODE = True
    RETURN_TYPES = ("STRING", "STRING", "STRING")
    RETURN_NAMES = ("prompt", "report", "verdict")
    OUTPUT_TOOLTIPS = (
        "The prompt to use. Connect it to the text encoder and to the sampler.",
        "The names that were found, as text.",
        "clear, flagged or undetermined.",
    )

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        prompt_config = {
            "multiline": True,
            "dynamicPrompts": True,
            "tooltip": "The positive prompt.",
        }
        return {
            "required": {
                "prompt": ("STRING", prompt_config),
                **build_widgets(CheckOptions, "on_name"),
            },
            "optional": SETTINGS_INPUT,
        }

    def run(
        self,
        prompt: str,
        on_name: str,
        settings: CheckOptions | None = None,
    ) -> dict[str, Any]:
        context = self.create_check_context(settings, on_name=on_name)
        [prompt_report] = check_prompts(context, [prompt])
        report = "\n".join([prompt_report.summary, *context.policy.notes])
        prompt_type = ReportOnlyPrompt if context.options.on_name == "report" else str
        outputs = (
            WITHHELD if prompt_report.prompt is None else prompt_type(prompt_report.prompt),
            report,
            prompt_report.verdict.value,
        )
        return self.build_check_result(outputs, report, prompt_report.verdict)
