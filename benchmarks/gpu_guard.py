"""The guard's time and memory overhead on a GPU, with a random-weight SDXL."""

from pathlib import Path
from statistics import median

from ..core.checks.context import CheckContext
from ..core.errors import CopywardError
from ..core.models.pipelines import load_pipeline
from ..core.options import CheckOptions
from ..core.progress import ProgressCallback
from ..core.sampling import PreviewChecker, Steering, run_guard_loop
from ..core.sampling.diffusers_backend import DiffusersBackend, GenerationRequest
from ..tests.support.random_sdxl import save_temporary_sdxl
from . import measure_seconds
from .gpu_memory import get_gpu_memory_gb, limit_gpu_memory, read_and_reset_peak_memory_gb
from .overhead import BENIGN_PROMPT, STEP_COUNT

_REPEAT_COUNT = 5
_SMALL_GPU_GB = 8


def run_benchmark(data_directory: Path | None, progress: ProgressCallback) -> dict[str, float]:
    gpu_memory_gb = get_gpu_memory_gb()
    with save_temporary_sdxl() as model_path:
        with limit_gpu_memory(gpu_memory_gb):
            metrics = _measure_overhead(_create_backend(model_path, progress))
        with limit_gpu_memory(_SMALL_GPU_GB):
            backend = _create_backend(model_path, progress)
            _generate_guarded(backend)
            _generate_steered(backend)
            return metrics | {"small_card_peak_gb": read_and_reset_peak_memory_gb()}


def _measure_overhead(backend: DiffusersBackend) -> dict[str, float]:
    metrics = {}
    for name, generate in {
        "stock": _generate_stock,
        "guarded": _generate_guarded,
        "steered": _generate_steered,
    }.items():
        # Stock runs first, because the guard's models stay loaded.
        generate(backend)
        metrics[f"{name}_peak_gb"] = read_and_reset_peak_memory_gb()
    # Alternate the two, so that clock speed drift affects both.
    timings = [
        [measure_seconds(generate, backend) for generate in (_generate_stock, _generate_guarded)]
        for _ in range(_REPEAT_COUNT)
    ]
    return metrics | {
        "stock_seconds": median(stock for stock, _ in timings),
        "guard_adds_seconds": median(guarded - stock for stock, guarded in timings),
        "steered_seconds": measure_seconds(_generate_steered, backend),
    }


def _create_backend(model_path: str, progress: ProgressCallback) -> DiffusersBackend:
    return DiffusersBackend(
        load_pipeline(model_path), GenerationRequest(BENIGN_PROMPT, steps=STEP_COUNT), progress
    )


def _generate_stock(backend: DiffusersBackend) -> None:
    backend.sample_batch([0], Steering(0), PreviewChecker())


def _generate_steered(backend: DiffusersBackend) -> None:
    backend.sample_batch([0], Steering(0, negative_prompt="a robot", nag_level=1), PreviewChecker())


def _generate_guarded(backend: DiffusersBackend) -> None:
    # A high threshold, so that noise is not flagged by chance.
    context = CheckContext(CheckOptions(threshold=0.99))
    result = run_guard_loop(context, backend, BENIGN_PROMPT)
    attempts = result.outcomes[0].attempts if result.released_samples else []
    if [attempt.steering for attempt in attempts] != [Steering(0)]:
        raise CopywardError(
            f"The image was not released on the first, unsteered attempt. {result.reason}"
        )
