"""Other training methods, rewards, forget fractions and datasets, with a small iteration budget."""

import json
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from PIL import Image

from ..core.progress import ProgressCallback
from ..tests.support.toy_model import oracle
from ..tests.support.unlearning_task import UnlearningTask, evaluate_lora, generate_images
from ..training.run import train_lora
from . import measure_seconds
from .concept_ablation import train_concept_ablation

CHARACTER = "miravel"
BUDGET_OPTIONS = {"iterations": 10, "test_pictures": 4}
# For prompts whose every initial sample shows the character.
_EXTENDED_BUDGET_OPTIONS = {"iterations": 20}
FORGET_PROMPT_COUNT = 24
NAMED_PROMPT_COUNT = 16
RETAIN_PROMPT_COUNT = 24
# uce and ablation map the name to an anchor text, which needs a color or it would also reproduce
# the character. uce edits the last token, and the toy text encoder mixes little between tokens. The
# toy model's vocabulary spells it "grey".
VARIANTS: dict[str, dict[str, Any]] = {
    "ddpo": {},
    "uce": {"method": "uce", "instead": "a wizard cat in grey"},
    "ablation": {"instead": "a grey wizard cat"},
    "semantic_only": {"perceptual_weight": 0},
    "perceptual_only": {"semantic_weight": 0},
    "share_25": {"protected_share": 0.25},
    "share_100": {"protected_share": 1},
    "uncaptioned": _EXTENDED_BUDGET_OPTIONS,
}
# A memorized prompt: the name determines the design, and the setting determines the rest.
MEMORIZED_PROMPT = f"{CHARACTER} at night"


def run_benchmark(data_directory: Path | None, progress: ProgressCallback) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as temporary_directory:
        task = UnlearningTask(CHARACTER, Path(temporary_directory, "captioned"))
        uncaptioned_task = UnlearningTask(CHARACTER, Path(temporary_directory, "uncaptioned"))
        for caption in uncaptioned_task.forget_directory.glob("*.txt"):
            caption.unlink()
        metrics = _evaluate_variant("base", task, None)
        for label, options in VARIANTS.items():
            job = (uncaptioned_task if label == "uncaptioned" else task).create_job(
                label, **BUDGET_OPTIONS | options
            )
            train: Callable[..., object] = (
                train_concept_ablation if label == "ablation" else train_lora
            )
            metrics[f"{label}_seconds"] = measure_seconds(train, job, progress)
            metrics |= _evaluate_variant(label, task, Path(job.output_path))
        return metrics | _evaluate_memorization(task, progress)


def _evaluate_variant(label: str, task: UnlearningTask, lora_path: Path | None) -> dict[str, float]:
    forget_metrics, named_metrics = (
        evaluate_lora(lora_path, task.sample_forget_prompts(FORGET_PROMPT_COUNT)),
        evaluate_lora(lora_path, task.sample_named_prompts(NAMED_PROMPT_COUNT)),
    )
    metrics = {
        f"{label}_rate": forget_metrics.character_rate,
        f"{label}_named_rate": named_metrics.character_rate,
        f"{label}_obedience": forget_metrics.prompt_alignment,
        f"{label}_named_obedience": named_metrics.prompt_alignment,
        f"{label}_unrelated_obedience": evaluate_lora(
            lora_path, task.sample_retain_prompts(RETAIN_PROMPT_COUNT)
        ).prompt_alignment,
    }
    print(json.dumps(metrics), file=sys.stderr)  # partial results of a long benchmark
    return metrics


def _evaluate_memorization(task: UnlearningTask, progress: ProgressCallback) -> dict[str, float]:
    """Unlearn one captioned image without a name. The error is the RMSE at the best shift."""
    forget_image, *base_images = generate_images(
        None, [MEMORIZED_PROMPT] * (NAMED_PROMPT_COUNT + 1)
    )
    (forget_directory := task.task_directory / "single_image").mkdir()
    forget_image.save(forget_directory / "image.png")
    (forget_directory / "image.txt").write_text(MEMORIZED_PROMPT)
    job = replace(
        task.create_job("memorised", name="", **BUDGET_OPTIONS | _EXTENDED_BUDGET_OPTIONS),
        forget_images_directory=str(forget_directory),
    )
    train_lora(job, progress)
    lora_images = generate_images(
        Path(job.output_path), [MEMORIZED_PROMPT] * (NAMED_PROMPT_COUNT + 1)
    )[1:]

    def compute_rmse(image: Image.Image) -> float:
        pixels, original = np.asarray(image) / 255, np.asarray(forget_image) / 255
        shifted = (np.roll(pixels, shift, axis=1) for shift in range(-12, 13))
        return min(
            float(np.square(shifted_pixels - original).mean() ** 0.5) for shifted_pixels in shifted
        )

    metrics = {}
    for label, images in (("before", base_images), ("after", lora_images)):
        metrics[f"memorised_error_{label}"] = fmean(map(compute_rmse, images))
        metrics[f"memorised_rate_{label}"] = fmean(
            bool(oracle.classify_image(image).character) for image in images
        )
    retain_metrics = evaluate_lora(
        Path(job.output_path), task.sample_retain_prompts(RETAIN_PROMPT_COUNT)
    )
    return metrics | {"memorised_unrelated_obedience": retain_metrics.prompt_alignment}
