"""Reward backpropagation through the first denoising steps, which determine the subject.

Backpropagating through the last steps, as DRaFT does, would change only fine detail.
"""

from collections.abc import Callable, Sequence
from itertools import compress

import torch
from torch import Tensor

from ..data.curriculum import UpdateBatch
from ..distributed import get_local_shard
from ..modeling.rollout import RolloutBatch, sample_rollout
from .base import BaseTrainer

_MIN_STEP_COUNT = 3
_MAX_STEP_COUNT = 6
# Extra KL weight: unlike sampling, a gradient can lead outside the model's distribution.
_KL_MULTIPLIER = 10


class BackpropTrainer(BaseTrainer):
    """Moves close samples away from the forget images, and realigns far ones with the prompt."""

    def _run_updates(
        self, updates: Sequence[UpdateBatch], check_cancelled: Callable[[], None]
    ) -> None:
        for update in updates:
            for batch in get_local_shard(self.accelerator, self._split_batch(update.forget_batch)):
                check_cancelled()
                # Early predictions are blurry, so select each sample's loss from its final image.
                _, final_scores = self._sample_and_score(batch)
                is_close = self.reward_normalizer.is_close(final_scores.distance)
                is_misaligned = ~is_close & (
                    self.reward_normalizer.compute_alignment_penalty(final_scores) > 0
                )
                self._backpropagate_distance(
                    _filter_batch(batch, is_close), len(update.forget_batch)
                )
                if is_misaligned.any():
                    _, penalty = self._score_partial_rollout(
                        _filter_batch(batch, is_misaligned), _MIN_STEP_COUNT
                    )
                    self.optimizer.accumulate_gradients(penalty.sum() / len(update.forget_batch))
            self._backpropagate_retain_loss(update.retain_batch, check_cancelled)
            self.optimizer.step()

    def _backpropagate_distance(self, batch: RolloutBatch, sample_count: int) -> None:
        """Accumulate gradients that increase each sample's distance, divided by `sample_count`.

        Each sample uses its earliest prediction that is closer to a forget image than retain
        samples are. At larger distances the gradient leads to noise.
        """
        for step_count in range(_MIN_STEP_COUNT, _MAX_STEP_COUNT + 1):
            if not batch:
                return
            normalized_distance, penalty = self._score_partial_rollout(batch, step_count)
            is_recognizable = normalized_distance < 1 / self.options.distance
            if is_recognizable.any():
                self.optimizer.accumulate_gradients(
                    (penalty - normalized_distance)[is_recognizable].sum() / sample_count
                )
            batch = _filter_batch(batch, ~is_recognizable)
            del normalized_distance, penalty  # free the autograd graph before the next pass

    def _score_partial_rollout(self, batch: RolloutBatch, step_count: int) -> tuple[Tensor, Tensor]:
        """Run `step_count` denoising steps with gradients, and score the last prediction.

        Returns:
            The normalized distance, and the sum of the KL and alignment penalties, each (B,).
        """
        rollout = sample_rollout(self.model, batch, self.steps[:step_count])
        scores = self.reward_model.score_images(
            self.model.decode_latents(rollout.predictions[-1]), batch.prompts
        )
        kl_penalties = torch.stack(
            [
                self._compute_kl_penalty(rollout, index, prediction)
                for index, prediction in enumerate(rollout.predictions)
            ]
        )
        alignment_penalty = self.reward_normalizer.compute_alignment_penalty(scores)
        penalty = _KL_MULTIPLIER * kl_penalties.mean(dim=0) + alignment_penalty.to(kl_penalties)
        return self.reward_normalizer.normalize_distance(scores).to(kl_penalties), penalty


def _filter_batch(batch: RolloutBatch, mask: Tensor) -> RolloutBatch:
    """Return the requests of `batch` where the boolean `mask` of shape (B,) is true."""
    return RolloutBatch(compress(batch, mask.tolist()))
