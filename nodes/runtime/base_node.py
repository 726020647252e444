"""The nodes' base class, shared inputs, and widgets built from options classes."""

import contextlib
import uuid
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import folder_paths
from comfy_execution.graph_utils import ExecutionBlocker

from ...core.checks.context import CheckContext, compute_user_files_signature
from ...core.errors import CopywardError
from ...core.options import CheckOptions, describe_options
from ...core.verdict import Verdict
from .host import DEVICE_MANAGER, report_progress
from .reference_directories import UNSET, list_reference_choices, resolve_reference_directory

InputSpecs = dict[str, tuple[Any, dict[str, Any]]]
"""ComfyUI's (type or choices, configuration) pair for each input name."""

SETTINGS_TYPE = "COPYWARD_SETTINGS"
SETTINGS_INPUT: InputSpecs = {
    "settings": (
        SETTINGS_TYPE,
        {"tooltip": "From Copyward Settings. Without it: your default policy, checked locally."},
    )
}
BATCH_INPUT: InputSpecs = {
    "batch_is": (
        ["auto", "pictures", "video"],
        {
            "tooltip": "Images are withheld one by one, and a video as a whole. "
            "auto: a batch is a video when each image continues the last."
        },
    )
}
WITHHELD = ExecutionBlocker(None)
"""Skips the nodes downstream of an output. In a list, the other items keep their indices."""

_WIDGET_TYPES = {bool: "BOOLEAN", int: "INT", float: "FLOAT", str: "STRING"}


class ReportOnlyPrompt(str):
    """A prompt from a Name Guard with `on_name="report"`, which the sampler must not refuse."""


def build_widgets(options_type: type, *names: str) -> InputSpecs:
    """Return widgets for the fields `names` of `options_type`, or for all fields if empty."""
    inputs: InputSpecs = {}
    for name, option in describe_options(options_type, *names).items():
        config = {"default": option.default, "tooltip": option.help}
        if option.limits:
            step = option.step or (0.01 if isinstance(option.default, float) else 1)
            config |= {"min": option.limits[0], "max": option.limits[1], "step": step}
        if name == "seed":  # the front end would otherwise change it, and miss the cache, every run
            config["control_after_generate"] = False
        inputs[name] = (list(option.choices) or _WIDGET_TYPES[type(option.default)], config)
    return inputs


def build_references_widget() -> InputSpecs:
    """Return the `references` input, which chooses a directory of reference images."""
    tooltip = (
        "Images that must not be copied: a directory inside ComfyUI's input directory, or a "
        "library from your settings.toml. With none chosen, the policy's libraries are used."
    )
    return {"references": (list_reference_choices(), {"default": UNSET, "tooltip": tooltip})}


class BaseNode:
    """Base class of the nodes. A subclass defines `INPUT_TYPES` and `run`."""

    CATEGORY = "Copyward"
    FUNCTION = "run"
    HAS_INTERMEDIATE_OUTPUT = True  # the host then sends the report again when the node is cached
    _undetermined_count: ClassVar[int] = 0

    @classmethod
    def IS_CHANGED(cls, **inputs: Any) -> str:
        """Return a cache key that changes with the user's files and after an undetermined check."""
        references = inputs.get("references", "")
        with contextlib.suppress(CopywardError):  # `run` reports the error
            if references is not None:  # None for a linked input, which is not evaluated yet
                signature = compute_user_files_signature(resolve_reference_directory(references))
                return f"{signature}-{BaseNode._undetermined_count}"
        return uuid.uuid4().hex

    @staticmethod
    def create_check_context(settings: CheckOptions | None, **overrides: Any) -> CheckContext:
        """Return a context that uses ComfyUI's progress bar and memory management.

        Args:
            settings: The output of Copyward Settings, or None for the defaults.
            **overrides: `CheckOptions` fields that replace those of `settings`.

        Raises:
            CopywardError: If the configuration is invalid, `references` is unknown, or the review
                directory is inside ComfyUI's output directory.
        """
        options = replace(settings or CheckOptions(), **overrides)
        options = replace(options, references=resolve_reference_directory(options.references))
        context = CheckContext(options, report_progress, DEVICE_MANAGER)
        output_directory = Path(folder_paths.get_output_directory()).resolve()
        if context.settings.review_folder:
            review_directory = context.settings.review_path.resolve()
            if review_directory.is_relative_to(output_directory):
                raise CopywardError(
                    f"The review directory “{review_directory}” is inside ComfyUI's output "
                    "directory, where withheld images could be mistaken for released ones. "
                    "Choose another `review_folder` in settings.toml."
                )
        return context

    @staticmethod
    def build_result(outputs: tuple[Any, ...], report: str) -> dict[str, Any]:
        """Return the result of `run`, with `report` as the text shown on the node."""
        return {"ui": {"text": [report]}, "result": outputs}

    @staticmethod
    def build_check_result(
        outputs: tuple[Any, ...], report: str, verdict: Verdict, *, is_partial: bool = False
    ) -> dict[str, Any]:
        """Return a guard's result, with its status and verdict for the front end and API clients.

        A refusal is a result, because an exception would abort every branch of the workflow. The
        host caches `ui` with the outputs, so it reports a cached refusal again.

        Args:
            outputs: The node's outputs. The first is `WITHHELD` if nothing is released.
            report: The text to show on the node.
            verdict: The worst verdict of the batch.
            is_partial: Whether some images of the batch are withheld.
        """
        if verdict is Verdict.UNDETERMINED:
            BaseNode._undetermined_count += 1
        status = "refused" if outputs[0] is WITHHELD else "partial" if is_partial else "released"
        result = BaseNode.build_result(outputs, report)
        # Lists of strings: the host would count a dictionary as an output file.
        result["ui"] |= {"copyward_status": [status], "copyward_verdict": [verdict.value]}
        return result
