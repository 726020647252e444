"""The Train RLCP LoRA node."""

import uuid
from pathlib import Path
from typing import Any

import folder_paths
from comfy import model_management
from server import PromptServer

from ..core.config.training_job import TrainingJob, build_lora_file_name, train_in_subprocess
from ..core.errors import CopywardError
from ..core.options import TrainOptions, describe_options
from .runtime.base_node import BaseNode, build_widgets
from .runtime.host import report_progress
from .runtime.reference_directories import (
    UNSET,
    list_reference_choices,
    resolve_reference_directory,
)

_BASIC_OPTIONS = (
    "character",
    "name",
    "subject",
    "instead",
    "method",
    "iterations",
    "distance",
    "cfg",
)


class _WildcardType(str):
    """An output type that passes ComfyUI's link validation against any list of choices."""

    def __ne__(self, other: object) -> bool:
        return False


class TrainerNode(BaseNode):
    """Runs a `TrainingJob` in a subprocess and outputs the LoRA's file name."""

    DESCRIPTION = "Trains a LoRA that keeps a checkpoint from reproducing images or a character."
    OUTPUT_NODE = True
    RETURN_TYPES = (_WildcardType("*"), "STRING")
    RETURN_NAMES = ("lora_name", "report")
    OUTPUT_TOOLTIPS = ("The file in models/loras, for Load LoRA.", "A summary of the training.")

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        forget_images_tooltip = (
            "The images to unlearn, with or without captions: a directory inside ComfyUI's "
            "input directory, or a library from your settings.toml."
        )
        prompts_config = {"multiline": True, "default": "", "advanced": True}
        advanced_names = [
            name for name in describe_options(TrainOptions) if name not in _BASIC_OPTIONS
        ]
        advanced_widgets = {
            name: (input_type, config | {"advanced": True})
            for name, (input_type, config) in build_widgets(TrainOptions, *advanced_names).items()
        }
        return {
            "required": {
                "checkpoint": (list(_list_models()), {"tooltip": "An SD 1.5 or SDXL model."}),
                "works": (
                    list_reference_choices(),
                    {"default": UNSET, "tooltip": forget_images_tooltip},
                ),
                "save_as": (
                    "STRING",
                    {"default": "stay-away", "tooltip": "The LoRA's name in models/loras."},
                ),
                **build_widgets(TrainOptions, *_BASIC_OPTIONS),
                **advanced_widgets,
                "prompts": (
                    "STRING",
                    prompts_config
                    | {"tooltip": "More prompts that produce the images, one per line."},
                ),
                "other_prompts": (
                    "STRING",
                    prompts_config
                    | {
                        "tooltip": "Prompts whose results must not change, one per line. "
                        "If empty, built-in prompts are used."
                    },
                ),
            },
            "hidden": {"node_id": "UNIQUE_ID"},
        }

    @classmethod
    def VALIDATE_INPUTS(cls, works: str) -> bool:
        """Accept any `works`, so that `run` reports a missing directory with its remedy."""
        return True

    @classmethod
    def IS_CHANGED(cls, **inputs: Any) -> str:
        """Return a cache key that also changes when `works` is edited or the LoRA is deleted."""
        try:
            lora_exists = _get_lora_path(inputs.get("save_as") or "").exists()
        except CopywardError:  # `save_as` is invalid, or linked and not evaluated yet
            return uuid.uuid4().hex
        return f"{super().IS_CHANGED(references=inputs.get('works'))}-{lora_exists}"

    def run(
        self,
        checkpoint: str,
        works: str,
        save_as: str,
        prompts: str,
        other_prompts: str,
        node_id: str,
        **options: Any,
    ) -> dict[str, Any]:
        lora_path = _get_lora_path(save_as)
        model_paths = _list_models()
        if checkpoint not in model_paths:  # ComfyUI does not validate linked inputs
            raise CopywardError(
                f"There is no model called “{checkpoint}”. Choose another `checkpoint`."
            )
        job = TrainingJob(
            model_paths[checkpoint],
            str(lora_path),
            resolve_reference_directory(works),
            TrainingJob.normalize_prompts(prompts.splitlines()),
            TrainingJob.normalize_prompts(other_prompts.splitlines()),
            folder_paths.get_output_directory(),
            TrainOptions(**options),
        )
        current_task = ""

        def report_task_progress(task: str, completed_count: int, total_count: int) -> None:
            nonlocal current_task
            report_progress(task, completed_count, total_count)
            if current_task != task:
                current_task = task
                PromptServer.instance.send_progress_text(task, node_id)

        if not lora_path.exists():  # otherwise the job is already complete, or will be rejected
            model_management.unload_all_models()
            model_management.soft_empty_cache()
        try:
            result = train_in_subprocess(job, report_task_progress)
        finally:
            PromptServer.instance.send_progress_text("", node_id)
        report = f"{result.reason}\nSaved as {lora_path.name}. The full report is {result.report}"
        return self.build_result((lora_path.name, report), report)


def _get_lora_path(save_as: str) -> Path:
    return Path(folder_paths.get_folder_paths("loras")[0], build_lora_file_name(save_as))


def _list_models() -> dict[str, str]:
    """Return the path of each checkpoint file and diffusers directory, by its widget value."""
    model_paths = {
        name: folder_paths.get_full_path("checkpoints", name)
        for name in folder_paths.get_filename_list("checkpoints")
    }
    for root in folder_paths.get_folder_paths("diffusers"):
        index_paths = sorted(Path(root).glob("*/model_index.json"))
        model_paths |= {
            f"diffusers/{index_path.parent.name}": str(index_path.parent)
            for index_path in index_paths
        }
    return model_paths
