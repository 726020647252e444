"""What DDPO and backpropagation share: sampling, metrics, the KL penalty and the retain loss."""

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from accelerate import Accelerator
from torch import Tensor

from ...core.errors import CopywardError
from ...core.options import TrainOptions
from ..config import TrainingConfig
from ..data.curriculum import UpdateBatch
from ..distributed import gather_results, get_local_shard
from ..modeling.diffusion_model import DiffusionModel
from ..modeling.lora import LoRAAdapter
from ..modeling.optimizer import NON_FINITE_MESSAGE, LoRAOptimizer
from ..modeling.reward import RewardModel, RewardNormalizer, RewardScores
from ..modeling.rollout import (
    Rollout,
    RolloutBatch,
    RolloutRequest,
    build_ddim_schedule,
    sample_rollout,
)
from .losses import compute_kl_divergence

# The initial fraction of the denoising steps, which determines an image's subject and style.
_EARLY_STEP_FRACTION = 0.6
_RETAIN_STEP_COUNT = 3
# A step's true precision grows a thousandfold along the chain, so late steps would dominate the
# loss. Early steps use this precision instead, about 100 times their own, and the KL term is scaled
# by the same factor.
UNIFORM_PRECISION = 2.0
_KL_SCALE = 100
# Retain samples are trained without guidance, which amplifies any remaining drift at inference.
_RETAIN_LOSS_WEIGHT = 10


@dataclass
class BaseTrainer(ABC):
    """Base class of the iterative methods. Subclasses implement `_run_updates`."""

    model: DiffusionModel
    adapter: LoRAAdapter
    optimizer: LoRAOptimizer
    reward_model: RewardModel
    reward_normalizer: RewardNormalizer
    config: TrainingConfig
    options: TrainOptions
    accelerator: Accelerator

    def __post_init__(self) -> None:
        self.steps = build_ddim_schedule(
            self.model.alphas_cumprod, self.config.num_inference_steps, eta=1
        )
        self._metric_records: list[tuple[str, float]] = []
        self._is_far: dict[RolloutRequest, bool] = {}

    def run_iteration(
        self, updates: Sequence[UpdateBatch], check_cancelled: Callable[[], None]
    ) -> tuple[dict[str, float], dict[RolloutRequest, bool]]:
        """Take one optimizer step for each of `updates`, calling `check_cancelled` regularly.

        Returns:
            The mean metrics over all processes, and whether each forget request gave a far image.

        Raises:
            CopywardError: A metric or a gradient is NaN or Inf.
        """
        self._metric_records, self._is_far = [], {}
        self._run_updates(updates, check_cancelled)
        process_results = gather_results(self.accelerator, [(self._metric_records, self._is_far)])
        records = [record for local_values, _ in process_results for record in local_values]
        if not all(math.isfinite(value) for _, value in records):
            raise CopywardError(NON_FINITE_MESSAGE)
        is_far = {
            request: is_sample_far
            for _, local_values in process_results
            for request, is_sample_far in local_values.items()
        }
        metrics = {
            name: fmean(value for key, value in records if key == name) for name in dict(records)
        }
        return metrics | {"far_share": fmean(is_far.values())}, is_far

    @abstractmethod
    def _run_updates(
        self, updates: Sequence[UpdateBatch], check_cancelled: Callable[[], None]
    ) -> None:
        """Take one optimizer step for each of `updates`."""

    def _record_metric(self, name: str, values: Tensor) -> None:
        self._metric_records += [(name, value) for value in values.tolist()]

    def _split_batch(self, batch: RolloutBatch) -> list[RolloutBatch]:
        """Split `batch` into micro-batches that fit in memory and spread over the processes."""
        shard_size = max(math.ceil(len(batch) / self.accelerator.num_processes), 1)
        return batch.split_by_size(min(self.model.batch_size, shard_size))

    @torch.no_grad()
    def _sample_and_score(self, batch: RolloutBatch) -> tuple[Rollout, RewardScores]:
        """Sample full rollouts, score their final images, and record their metrics."""
        rollout = sample_rollout(self.model, batch, self.steps)
        scores = self.reward_model.score_images(
            self.model.decode_latents(rollout.latents[-1]), batch.prompts
        )
        self._record_metric("reward", self.reward_normalizer.compute_reward(scores))
        self._record_metric("distance", scores.distance)
        is_far = ~self.reward_normalizer.is_close(scores.distance)
        self._is_far.update(zip(batch, is_far.tolist(), strict=True))
        return rollout, scores

    def _sample_step_indices(self, full_batch: RolloutBatch, count: int) -> list[int]:
        """Return `count` stratified indices of early steps, the same in every process."""
        rng, early_step_count = (
            random.Random(full_batch[0].seed),
            len(self.steps) * _EARLY_STEP_FRACTION,
        )
        return [int((i + rng.random()) * early_step_count / count) for i in range(count)]

    def _predict_original_sample(self, rollout: Rollout, index: int) -> Tensor:
        """Return the current model's prediction (B, C, H, W) at step `index` of `rollout`."""
        batch, noisy_latents = rollout.batch, rollout.latents[index].detach()
        return self.model.predict_original_sample(
            noisy_latents, self.steps[index].timestep, batch.prompts, batch.guidance_scales
        )

    def _predict_with_base_model(self, rollout: Rollout, index: int) -> Tensor:
        """Return the base model's prediction (B, C, H, W), without gradients."""
        with self.adapter.disable_adapter():
            return self._predict_original_sample(rollout, index)

    def _compute_kl_penalty(self, rollout: Rollout, index: int, prediction: Tensor) -> Tensor:
        """Return one step's contribution to the second term of equation 11, of shape (B,)."""
        kl_divergence = compute_kl_divergence(
            prediction, self._predict_with_base_model(rollout, index), self.steps[index].precision
        )
        self._record_metric("kl", kl_divergence)
        if not self.config.follows_paper:
            guidance_scales = kl_divergence.new_tensor(rollout.batch.guidance_scales).clamp(min=1)
            kl_divergence = kl_divergence * _KL_SCALE / guidance_scales**2
        return self.options.kl_weight * kl_divergence

    def _backpropagate_retain_loss(
        self, retain_batch: RolloutBatch, check_cancelled: Callable[[], None]
    ) -> None:
        """Accumulate the KL gradient of retain prompts. It needs no full rollout and no reward."""
        for batch in get_local_shard(self.accelerator, self._split_batch(retain_batch)):
            check_cancelled()
            step_indices = self._sample_step_indices(retain_batch, _RETAIN_STEP_COUNT)
            with torch.no_grad():
                rollout = sample_rollout(self.model, batch, self.steps[: step_indices[-1]])
            for index in step_indices:
                base_prediction = self._predict_with_base_model(rollout, index)
                kl_divergence = compute_kl_divergence(
                    self._predict_original_sample(rollout, index),
                    base_prediction,
                    UNIFORM_PRECISION,
                )
                self._record_metric("kl_others", kl_divergence)
                self.optimizer.accumulate_gradients(
                    _RETAIN_LOSS_WEIGHT
                    * kl_divergence.sum()
                    / len(retain_batch)
                    / len(step_indices)
                )
