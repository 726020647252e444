"""Handler that trains a LoRA and saves it in the WebUI's LoRA directory."""

from collections.abc import Iterator
from pathlib import Path

from ...core.config.training_job import TrainingJob, build_lora_file_name, train_in_subprocess
from ..messages import ResultRow, TrainRequest
from .context import WorkerContext


def handle_train(context: WorkerContext, request: TrainRequest) -> Iterator[ResultRow]:
    """Train in a subprocess, and yield one row with the LoRA's verdict and report path."""
    lora_path = Path(request.lora_directory, build_lora_file_name(request.lora_name))
    job = TrainingJob(
        request.checkpoint_path,
        str(lora_path),
        request.forget_images_path.strip()
        and str(context.path_sandbox.resolve_readable_path(request.forget_images_path)),
        TrainingJob.normalize_prompts(request.forget_prompts.splitlines()),
        TrainingJob.normalize_prompts(request.retain_prompts.splitlines()),
        str(context.path_sandbox.output_directory),
        request.options,
        request.clip_skip,
    )
    result = train_in_subprocess(job, context.progress)
    reason = f"{result.reason}\nTo use it, add <lora:{lora_path.stem}:1> to a prompt."
    yield ResultRow(
        lora_path.name,
        result.verdict.value,
        reason,
        {"report": result.report},
        file_path=str(lora_path),
    )
