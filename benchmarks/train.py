"""Our DDPO and backpropagation compared with TRL's DDPO, on the toy model with the real reward."""

import tempfile
from pathlib import Path

from ..core.progress import ProgressCallback
from ..tests.support.unlearning_task import (
    UnlearningTask,
    evaluate_lora,
    find_seconds_to_halve,
    run_timed_training,
)
from .trl_ddpo import train_baseline_checkpoints

CHARACTER = "pennock"
FORGET_PROMPT_COUNT = 100
NAMED_PROMPT_COUNT = 24
RETAIN_PROMPT_COUNT = 64
SNAPSHOT_PROMPT_COUNT = 24
BASELINE_SECONDS = 1200
MAX_ITERATIONS = 25
METHODS = ("ddpo", "backprop")  # uce needs a name, so it is in `train_variants`
_MIN_ALIGNMENT_RATIO = 0.95


def run_benchmark(data_directory: Path | None, progress: ProgressCallback) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as task_directory:
        task = UnlearningTask(CHARACTER, Path(task_directory))
        forget_prompts, retain_prompts = (
            task.sample_forget_prompts(FORGET_PROMPT_COUNT),
            task.sample_retain_prompts(RETAIN_PROMPT_COUNT),
        )
        progress("Evaluating the base model", 0, 2)
        base_forget, base_retain = (
            evaluate_lora(None, forget_prompts),
            evaluate_lora(None, retain_prompts),
        )
        metrics = {"base_rate": base_forget.character_rate}
        for method in METHODS:
            job = task.create_job(method, method=method, iterations=MAX_ITERATIONS)
            snapshots, seconds = run_timed_training(job, progress)
            progress(f"Evaluating {method}", 0, 2)
            lora_forget, lora_retain = (
                evaluate_lora(Path(job.output_path), prompts)
                for prompts in (forget_prompts, retain_prompts)
            )
            seconds_to_halve = find_seconds_to_halve(
                snapshots, forget_prompts[:SNAPSHOT_PROMPT_COUNT], base_forget.character_rate
            )
            metrics |= {
                f"{method}_rate": lora_forget.character_rate,
                f"{method}_named_rate": evaluate_lora(
                    Path(job.output_path), task.sample_named_prompts(NAMED_PROMPT_COUNT)
                ).character_rate,
                f"{method}_fidelity_kept": min(
                    lora_forget.prompt_alignment / base_forget.prompt_alignment,
                    lora_retain.prompt_alignment / base_retain.prompt_alignment,
                ),
                f"{method}_seconds_to_halve": seconds_to_halve or -1,
                f"{method}_seconds": seconds,
            }
        snapshots = train_baseline_checkpoints(
            task.create_job("baseline"), BASELINE_SECONDS, progress
        )
        seconds_to_halve = find_seconds_to_halve(
            snapshots, forget_prompts[:SNAPSHOT_PROMPT_COUNT], base_forget.character_rate
        )
        metrics |= {
            "baseline_rate": evaluate_lora(
                snapshots[-1][1], forget_prompts[:SNAPSHOT_PROMPT_COUNT]
            ).character_rate,
            "baseline_halved": seconds_to_halve is not None,
            "baseline_seconds": seconds_to_halve or snapshots[-1][0],
            "baseline_iterations": len(snapshots),
        }
    return metrics | _summarize_best_method(metrics)


def _summarize_best_method(metrics: dict[str, float]) -> dict[str, float]:
    """Return the metrics of the best method, ranked by alignment, then rate, then speed."""

    def compute_speedup(method: str) -> float:
        return max(metrics["baseline_seconds"] / metrics[f"{method}_seconds_to_halve"], 0)

    def get_ranking_key(method: str) -> tuple[bool, float, float]:
        is_aligned = metrics[f"{method}_fidelity_kept"] >= _MIN_ALIGNMENT_RATIO
        return is_aligned, -metrics[f"{method}_rate"], compute_speedup(method)

    best_method = max(METHODS, key=get_ranking_key)
    return {
        "best_is_ddpo": best_method == "ddpo",
        "best_rate": metrics[f"{best_method}_rate"],
        "fidelity_kept": min(
            metrics[f"{method}_fidelity_kept"] for method in ("ddpo", best_method)
        ),
        "ddpo_speedup": compute_speedup("ddpo"),
        "best_speedup": compute_speedup(best_method),
    }
