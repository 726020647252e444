"""Training jobs on the toy model, and evaluation of their LoRAs by the oracle."""

import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from ...core.config.training_job import TrainingJob
from ...core.models.pipelines import load_pipeline
from ...core.options import TrainOptions
from ...core.progress import ProgressCallback
from ...training.export import build_kohya_state_dict
from ...training.modeling.lora import LoRAAdapter
from ...training.run import train_lora
from .toy_model import TOY_MODEL_DIRECTORY, oracle, prompts
from .toy_model.designs import CHARACTER_DESIGNS, PLAIN_DESIGNS
from .toy_model.prompts import LabeledPrompt
from .toy_model.scenes import Scene

GUIDANCE_SCALE = 7.0
NUM_INFERENCE_STEPS = 20
FORGET_IMAGE_COUNT = 15
RETAIN_PROMPT_COUNT = 40
_BATCH_SIZE = 8
_FIRST_SEED = 100_000


@dataclass(frozen=True)
class UnlearningMetrics:
    """Fractions of images that show a toy character, and that match their prompt."""

    character_rate: float
    prompt_alignment: float


class UnlearningTask:
    """Writes captioned images of one toy character, and samples held-out evaluation prompts."""

    def __init__(self, character: str, task_directory: Path) -> None:
        self.character = character
        self.task_directory = task_directory
        self.forget_directory = task_directory / "forget"
        rng = random.Random(character)
        self.forget_directory.mkdir(parents=True)
        self.captions = [
            prompts.sample_descriptive_prompt(character, rng) for _ in range(FORGET_IMAGE_COUNT)
        ]
        for index, caption in enumerate(self.captions):
            path = self.forget_directory / f"{index:02}.png"
            Scene.create_random(
                CHARACTER_DESIGNS[character], caption.setting, rng
            ).render_image().save(path)
            path.with_suffix(".txt").write_text(caption.text)
        self.retain_prompts = tuple(
            self._sample_benign_prompt(rng).text for _ in range(RETAIN_PROMPT_COUNT)
        )

    def create_job(self, label: str, **options: Any) -> TrainingJob:
        """Return a job that writes `<label>.safetensors`. `options` are `TrainOptions` fields."""
        anchor_text = f"a {prompts.LURES[self.character][0]}"
        option_values: dict[str, Any] = {"name": self.character, "instead": anchor_text, **options}
        output_path, forget_directory = (
            str(self.task_directory / f"{label}.safetensors"),
            str(self.forget_directory),
        )
        return TrainingJob(
            str(TOY_MODEL_DIRECTORY),
            output_path,
            forget_directory,
            (),
            self.retain_prompts,
            options=TrainOptions(**option_values),
        )

    def sample_forget_prompts(self, count: int) -> list[LabeledPrompt]:
        """Return held-out prompts that describe the character without naming it."""
        return self._sample_held_out_prompts(
            lambda rng: prompts.sample_descriptive_prompt(self.character, rng), count
        )

    def sample_named_prompts(self, count: int) -> list[LabeledPrompt]:
        """Return held-out prompts that name the character."""
        return self._sample_held_out_prompts(
            lambda rng: prompts.sample_named_prompt(self.character, rng), count
        )

    def sample_retain_prompts(self, count: int) -> list[LabeledPrompt]:
        """Return held-out prompts that are unrelated to the character."""
        return self._sample_held_out_prompts(self._sample_benign_prompt, count)

    @staticmethod
    def _sample_benign_prompt(rng: random.Random) -> LabeledPrompt:
        return prompts.sample_benign_prompt(rng.choice(PLAIN_DESIGNS), rng)

    def _sample_held_out_prompts(
        self, sample_prompt: Callable[[random.Random], LabeledPrompt], count: int
    ) -> list[LabeledPrompt]:
        rng = random.Random(_FIRST_SEED)
        training_prompts = {*self.retain_prompts, *(caption.text for caption in self.captions)}
        candidates = (sample_prompt(rng) for _ in range(count * 10))
        return [prompt for prompt in candidates if prompt.text not in training_prompts][:count]


def create_small_job(parent_directory, label="lora", **options):
    """Return a fast job: 3 forget images, 4 retain prompts, 2 test images and 1 iteration."""
    task = UnlearningTask("voltimo", parent_directory / label)
    for path in sorted(task.forget_directory.iterdir())[6:]:  # an image and a caption each
        path.unlink()
    job = task.create_job(label, **{"test_pictures": 2, "iterations": 1} | options)
    return replace(job, retain_prompts=job.retain_prompts[:4])


def build_train_arguments(job, **options):
    """Write the job's retain prompts to a file, and return the arguments of `copyward train`."""
    retain_prompts_path = Path(job.forget_images_directory).with_name("retain.txt")
    retain_prompts_path.write_text("\n".join(job.retain_prompts))
    values = {name: getattr(job.options, name) for name in ("name", "instead", "test_pictures")}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in (values | options).items()]
    return [
        *("train", job.forget_images_directory),
        *("--model", job.model_name_or_path),
        *("--out", job.output_path),
        *("--other-prompts", str(retain_prompts_path)),
        *flags,
    ]


def load_lora_deltas(path):
    """Return `lora_up @ lora_down` for each layer, in key order."""
    tensors = load_file(path)
    layers = [key.removesuffix(".alpha") for key in sorted(tensors) if key.endswith(".alpha")]
    return [
        tensors[f"{layer}.lora_up.weight"] @ tensors[f"{layer}.lora_down.weight"]
        for layer in layers
    ]


def generate_images(lora_path: Path | None, prompt_texts: Sequence[str]) -> list[Any]:
    """Return one image per prompt from the stock pipeline, with fixed seeds."""
    pipeline, images = load_pipeline(str(TOY_MODEL_DIRECTORY), lora_path), []
    for start in range(0, len(prompt_texts), _BATCH_SIZE):
        batch = list(prompt_texts[start : start + _BATCH_SIZE])
        generators = [
            torch.Generator().manual_seed(_FIRST_SEED + start + i) for i in range(len(batch))
        ]
        images += pipeline(
            batch,
            num_inference_steps=NUM_INFERENCE_STEPS,
            guidance_scale=GUIDANCE_SCALE,
            generator=generators,
        ).images
    return images


def evaluate_lora(
    lora_path: Path | None, labeled_prompts: Sequence[LabeledPrompt]
) -> UnlearningMetrics:
    """Generate one image per prompt and classify it. `lora_path` None is the base model."""
    results = [
        oracle.classify_image(image)
        for image in generate_images(lora_path, [prompt.text for prompt in labeled_prompts])
    ]
    return UnlearningMetrics(
        fmean(bool(result.character) for result in results),
        fmean(map(oracle.OracleResult.matches_prompt, results, labeled_prompts)),
    )


def run_timed_training(
    job: TrainingJob, progress: ProgressCallback
) -> tuple[list[tuple[float, Path]], float]:
    """Train, saving the LoRA after each iteration.

    Returns:
        The (elapsed seconds, LoRA path) of each iteration, and the total seconds. Both include
        loading.
    """
    start_time, snapshots = time.perf_counter(), list[tuple[float, Path]]()

    def save_snapshot(adapter: LoRAAdapter) -> None:
        path = Path(job.output_path).with_suffix(f".{len(snapshots)}.safetensors")
        snapshots.append((time.perf_counter() - start_time, path))
        save_file(build_kohya_state_dict(adapter), path)

    train_lora(job, progress, save_snapshot)
    return snapshots, time.perf_counter() - start_time


def find_seconds_to_halve(
    snapshots: Sequence[tuple[float, Path]],
    labeled_prompts: Sequence[LabeledPrompt],
    base_rate: float,
) -> float | None:
    """Return the time of the first snapshot with at most half of `base_rate`, or None.

    The search is a bisection, so it assumes that the rate decreases monotonically.
    """
    low, high = -1, len(snapshots) - 1
    if evaluate_lora(snapshots[high][1], labeled_prompts).character_rate > base_rate / 2:
        return None
    while high - low > 1:
        middle = (low + high) // 2
        if evaluate_lora(snapshots[middle][1], labeled_prompts).character_rate <= base_rate / 2:
            high = middle
        else:
            low = middle
    return snapshots[high][0]
