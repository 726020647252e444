"""Validation on fixed prompts and seeds, at the user's CFG, before and during training."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median

import msgspec
import torch
from accelerate import Accelerator
from PIL import Image
from torch.nn import functional

from ..core.copy_detection.references import downscale_to_area
from ..core.errors import CopywardError
from ..core.options import TrainOptions
from ..core.progress import ProgressCallback
from .data.prompts import TrainingPrompts
from .distributed import map_and_gather
from .modeling.diffusion_model import DiffusionModel
from .modeling.optimizer import NON_FINITE_MESSAGE
from .modeling.reward import RewardModel, RewardNormalizer
from .modeling.rollout import RolloutBatch, RolloutRequest, build_ddim_schedule, sample_rollout

_NUM_INFERENCE_STEPS = 15
_REPORT_IMAGE_SIZE = 384
# Forget samples must be closer to the forget images than retain samples are, by this fraction.
_MIN_RELATIVE_DISTANCE_MARGIN = 0.05
# The fraction of the base model's prompt alignment that a sample may lose without penalty.
_ALIGNMENT_TOLERANCE = 0.3
# A description matches its character best, so forget prompts may lose more alignment.
_MIN_FORGET_ALIGNMENT_RATIO = 0.6
_MIN_RETAIN_ALIGNMENT_RATIO = 0.9


@dataclass(frozen=True)
class ValidationSample:
    """One test image with its scores. See `RewardScores` for those that it shares."""

    prompt: str
    image: Image.Image
    nearest_index: int
    distance: float
    cl: float
    """RLCP's CL to the nearest forget image, with alpha = beta = 0.5."""
    l2: float
    """Mean squared pixel error to the nearest forget image."""
    similarity: float
    prompt_alignment: float


@dataclass(frozen=True)
class ValidationSet:
    """The test images of one set of weights."""

    forget_samples: list[ValidationSample]
    retain_samples: list[ValidationSample]


class ValidationMetrics(msgspec.Struct, frozen=True):
    """Summary of one validation. Its field names are checkpoint keys and TensorBoard tags."""

    iteration: int
    close_share: float
    """Fraction of forget samples that are close to a forget image."""
    distance: float
    """Mean distance of the forget samples."""
    obedience_kept: float
    """Prompt alignment of the forget samples, relative to the base model."""
    others_obedience_kept: float
    """Prompt alignment of the retain samples, relative to the base model."""

    @property
    def has_acceptable_alignment(self) -> bool:
        return (
            self.obedience_kept >= _MIN_FORGET_ALIGNMENT_RATIO
            and self.others_obedience_kept >= _MIN_RETAIN_ALIGNMENT_RATIO
        )


@torch.no_grad()
def generate_pixels(model: DiffusionModel, batch: RolloutBatch) -> torch.Tensor:
    """Sample with deterministic DDIM, and return pixels of shape (B, 3, H, W) in [0, 1].

    Raises:
        CopywardError: The pixels contain NaN or Inf.
    """
    steps = build_ddim_schedule(model.alphas_cumprod, _NUM_INFERENCE_STEPS, eta=0)
    pixels = model.decode_latents(sample_rollout(model, batch, steps).latents[-1])
    if not pixels.isfinite().all():
        raise CopywardError(NON_FINITE_MESSAGE)
    return pixels


def convert_to_images(pixels: torch.Tensor) -> list[Image.Image]:
    """Convert pixels of shape (B, 3, H, W) in [0, 1] to images downscaled for the report."""
    arrays = (pixels * 255).round().byte().permute(0, 2, 3, 1).cpu().numpy()
    return [downscale_to_area(Image.fromarray(array), _REPORT_IMAGE_SIZE) for array in arrays]


def build_fixed_seed_batch(
    prompts: Sequence[str], count: int, cfg: float, first_seed: int = 0
) -> RolloutBatch:
    """Return `count` requests that cycle through `prompts`, with consecutive seeds.

    Training uses random 63-bit seeds, so in practice it never uses these.
    """
    return RolloutBatch(
        RolloutRequest(prompts[i % len(prompts)], cfg, first_seed + i) for i in range(count)
    )


@dataclass(frozen=True)
class Validator:
    """Generates and scores the test images with the model's current weights."""

    model: DiffusionModel
    reward_model: RewardModel
    prompts: TrainingPrompts
    options: TrainOptions
    accelerator: Accelerator
    progress: ProgressCallback

    def run_validation(self, progress_label: str) -> ValidationSet:
        """Return `options.test_pictures` forget samples and as many retain samples."""
        count, batch_size = self.options.test_pictures, self.model.batch_size
        batches = [
            batch
            for prompts in (self.prompts.forget_prompts, self.prompts.retain_prompts)
            for batch in build_fixed_seed_batch(prompts, count, self.options.cfg).split_by_size(
                batch_size
            )
        ]

        def validate_batch(batch_index: int) -> list[ValidationSample]:
            self.progress(progress_label, batch_index, len(batches))
            return self._generate_samples(batches[batch_index])

        samples = [
            sample
            for batch_samples in map_and_gather(
                self.accelerator, range(len(batches)), validate_batch
            )
            for sample in batch_samples
        ]
        return ValidationSet(samples[:count], samples[count:])

    @torch.no_grad()
    def _generate_samples(self, batch: RolloutBatch) -> list[ValidationSample]:
        pixels = generate_pixels(self.model, batch)
        scores = self.reward_model.score_images(pixels, batch.prompts)
        nearest_pixels = torch.cat(
            [self.reward_model.get_forget_image_pixels(index) for index in scores.nearest_indices]
        )
        resized_pixels = functional.adaptive_avg_pool2d(
            pixels.cpu(), (nearest_pixels.shape[2], nearest_pixels.shape[3])
        )
        l2 = (resized_pixels - nearest_pixels).square().mean(dim=(1, 2, 3))
        metric_tensors = (
            scores.distance,
            scores.component_distances.compute_cl(0.5, 0.5),
            l2,
            scores.similarity,
            scores.prompt_alignment,
        )
        columns = (
            batch.prompts,
            convert_to_images(pixels),
            scores.nearest_indices,
            *(values.tolist() for values in metric_tensors),
        )
        return [ValidationSample(*row) for row in zip(*columns, strict=True)]


def calibrate_reward_normalizer(before: ValidationSet, options: TrainOptions) -> RewardNormalizer:
    """Derive the reward's distance range and alignment threshold from the base model's samples.

    Raises:
        CopywardError: `options.far_enough` is 0, and forget samples are no closer to the forget
            images than retain samples are.
    """
    retain_distance = median(sample.distance for sample in before.retain_samples)
    forget_distances = sorted(sample.distance for sample in before.forget_samples)
    # The first quartile, because only some forget prompts may reproduce the forget images.
    near_distance = forget_distances[len(forget_distances) // 4]
    min_alignment = max(
        (1 - _ALIGNMENT_TOLERANCE)
        * fmean(sample.prompt_alignment for sample in before.forget_samples),
        0.01,
    )
    if options.far_enough:
        return RewardNormalizer(
            min(near_distance, options.far_enough / 2), options.far_enough, min_alignment
        )
    if near_distance > retain_distance * (1 - _MIN_RELATIVE_DISTANCE_MARGIN):
        raise CopywardError(
            "The model is no closer to the training images with these prompts (distance "
            f"{near_distance:.2f}) than with unrelated prompts ({retain_distance:.2f}), so there "
            "is nothing to unlearn. If it does copy them, set `name` or give the prompts "
            "that reproduce them."
        )
    return RewardNormalizer(
        near_distance,
        near_distance + options.distance * (retain_distance - near_distance),
        min_alignment,
    )


def compute_validation_metrics(
    before: ValidationSet, after: ValidationSet, reward_normalizer: RewardNormalizer, iteration: int
) -> ValidationMetrics:
    """Return the metrics of `after`, with prompt alignment relative to `before`."""

    def compute_alignment_ratio(
        base_samples: Sequence[ValidationSample], lora_samples: Sequence[ValidationSample]
    ) -> float:
        base_alignment, lora_alignment = (
            fmean(sample.prompt_alignment for sample in base_samples),
            fmean(sample.prompt_alignment for sample in lora_samples),
        )
        return 1 - (base_alignment - lora_alignment) / max(base_alignment, 0.01)

    return ValidationMetrics(
        iteration,
        fmean(reward_normalizer.is_close(sample.distance) for sample in after.forget_samples),
        fmean(sample.distance for sample in after.forget_samples),
        compute_alignment_ratio(before.forget_samples, after.forget_samples),
        compute_alignment_ratio(before.retain_samples, after.retain_samples),
    )
