"""Training time of a random-weight SDXL on a GPU, and the smallest GPU that it fits on."""

import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

from ..core.config.training_job import TrainingJob
from ..core.progress import ProgressCallback
from ..tests.support.random_sdxl import save_temporary_sdxl
from ..tests.support.unlearning_task import UnlearningTask
from ..training.modeling.memory import InsufficientMemoryError
from ..training.run import train_lora
from ..training.validation import ValidationMetrics
from .gpu_memory import get_gpu_memory_gb, limit_gpu_memory, read_and_reset_peak_memory_gb

_GPU_SIZES_GB = (8, 12, 16, 24)
# `far_enough` is unreachable, so every sample is trained on. The second iteration is guided.
_TRAIN_OPTIONS = {"iterations": 2, "test_pictures": 2, "far_enough": 5}


def run_benchmark(data_directory: Path | None, progress: ProgressCallback) -> dict[str, float]:
    gpu_memory_gb, metrics = get_gpu_memory_gb(), dict[str, float]()
    gpu_sizes_gb = [size_gb for size_gb in _GPU_SIZES_GB if size_gb <= gpu_memory_gb]
    with save_temporary_sdxl() as model_path, tempfile.TemporaryDirectory() as task_directory:
        task = UnlearningTask("voltimo", Path(task_directory))
        for method in ("ddpo", "backprop"):
            job = replace(
                task.create_job(method, method=method, **_TRAIN_OPTIONS),
                model_name_or_path=model_path,
            )
            method_metrics = _train_on_smallest_gpu(gpu_sizes_gb, job, progress)
            metrics |= {f"{method}_{name}": value for name, value in method_metrics.items()}
    return metrics


def _train_on_smallest_gpu(
    gpu_sizes_gb: list[int], job: TrainingJob, progress: ProgressCallback
) -> dict[str, float]:
    for size_gb in gpu_sizes_gb:
        try:
            with limit_gpu_memory(size_gb), tempfile.TemporaryDirectory() as records_directory:
                metrics = _time_iterations(
                    replace(job, records_directory=records_directory), progress
                )
                return {
                    "smallest_card_gb": size_gb,
                    "peak_gb": read_and_reset_peak_memory_gb(),
                    **metrics,
                }
        except InsufficientMemoryError:
            continue
    return {"smallest_card_gb": float("nan")}


def _time_iterations(job: TrainingJob, progress: ProgressCallback) -> dict[str, float]:
    """Run the whole job, with validation and report, and return each iteration's duration."""
    start_times: list[float] = []
    end_times: list[float] = []
    # Random weights follow no prompt, so disable the alignment check.
    with patch.object(ValidationMetrics, "has_acceptable_alignment", True):
        train_lora(
            job,
            progress,
            on_iteration_start=lambda: start_times.append(time.perf_counter()),
            on_iteration_end=lambda _: end_times.append(time.perf_counter()),
        )
    unguided_seconds, guided_seconds = (
        end - start for start, end in zip(start_times, end_times, strict=True)
    )
    return {"first_iteration_seconds": unguided_seconds, "second_iteration_seconds": guided_seconds}
