"""Denoising diffusion policy optimization (DDPO; RLCP, section 4.2).

By default each action is replaced by its expectation given the final latents, which equals those
latents. This removes the sampling noise, which is most of the gradient's variance.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...core.errors import CopywardError
from ..data.curriculum import UpdateBatch
from ..distributed import gather_results, get_local_shard
from ..modeling.rollout import Rollout, RolloutBatch
from .base import UNIFORM_PRECISION, BaseTrainer
from .losses import (
    compute_clipped_policy_loss,
    compute_log_probability,
    compute_per_prompt_advantages,
)

_TRAINED_STEP_COUNT = 4
# Zero-sum advantages move predictions beyond the far images, and guidance turns that overshoot into
# artifacts. This bonus moves them back. It applies only to unguided samples, or guidance would
# compound.
_IMITATION_WEIGHT = 0.5


class DDPOTrainer(BaseTrainer):
    """Samples all of an iteration's rollouts, then takes clipped policy gradient steps."""

    def _run_updates(
        self, updates: Sequence[UpdateBatch], check_cancelled: Callable[[], None]
    ) -> None:
        rollouts_by_update = [
            self._collect_rollouts(update.forget_batch, check_cancelled) for update in updates
        ]
        for update, local_rollouts in zip(updates, rollouts_by_update, strict=True):
            for rollout, advantages in local_rollouts:
                self._backpropagate_policy_loss(
                    rollout, advantages, update.forget_batch, update is updates[0], check_cancelled
                )
            self._backpropagate_retain_loss(update.retain_batch, check_cancelled)
            self.optimizer.step()

    def _collect_rollouts(
        self, full_batch: RolloutBatch, check_cancelled: Callable[[], None]
    ) -> list[tuple[Rollout, Tensor]]:
        """Return this process's rollouts, each with advantages (B,) computed over all processes."""
        batches, rollouts, local_rewards = self._split_batch(full_batch), [], []
        for batch in get_local_shard(self.accelerator, batches):
            check_cancelled()
            rollout, scores = self._sample_and_score(batch)
            rollouts.append(rollout)
            local_rewards.append(self.reward_normalizer.compute_reward(scores).cpu())
        all_rewards = torch.cat(gather_results(self.accelerator, local_rewards))
        groups = [(request.prompt, request.guidance_scale) for request in full_batch]
        advantages = compute_per_prompt_advantages(all_rewards, groups, self.config.follows_paper)
        if not self.config.follows_paper:
            is_unguided = torch.tensor(full_batch.guidance_scales) <= 1
            advantages += _IMITATION_WEIGHT * all_rewards.clamp(min=0) ** 2 * is_unguided
        batch_advantages = advantages.to(self.model.device).split([len(batch) for batch in batches])
        return list(zip(rollouts, get_local_shard(self.accelerator, batch_advantages), strict=True))

    def _backpropagate_policy_loss(
        self,
        rollout: Rollout,
        advantages: Tensor,
        full_batch: RolloutBatch,
        is_first_update: bool,
        check_cancelled: Callable[[], None],
    ) -> None:
        """Accumulate the gradient of equation 11 for one rollout.

        The micro-batch is the same as in sampling, so that its rounding errors are too.

        Raises:
            CopywardError: A ratio is clipped in the first update, before the weights have changed.
        """
        step_indices = self._sample_step_indices(full_batch, _TRAINED_STEP_COUNT)
        if self.config.follows_paper:
            step_indices = list(range(len(self.steps) - 1))
        for index in step_indices:
            check_cancelled()
            prediction = self._predict_original_sample(rollout, index)
            ratio = self._compute_probability_ratio(rollout, index, prediction)
            is_clipped = (ratio - 1).abs() > self.config.clip_range
            if is_first_update and is_clipped.any():
                raise CopywardError(
                    "The model is not deterministic: repeating a step changes its probability "
                    f"ratio by more than the clip range ({self.config.clip_range}). Set `preset` "
                    "to default, or `precision` to fp32."
                )
            self._record_metric("clipped_share", is_clipped.float())
            policy_loss = compute_clipped_policy_loss(ratio, advantages, self.config.clip_range)
            total_loss = (policy_loss + self._compute_kl_penalty(rollout, index, prediction)).sum()
            self.optimizer.accumulate_gradients(total_loss / len(full_batch) / len(step_indices))

    def _compute_probability_ratio(
        self, rollout: Rollout, index: int, prediction: Tensor
    ) -> Tensor:
        """Return the action's probability under the current policy over the sampling one, (B,)."""
        precision: Tensor | float
        if self.config.follows_paper:
            step = self.steps[index]
            action = step.infer_action(*rollout.latents[index : index + 2])
            precision = step.precision
        else:
            action = rollout.latents[-1]
            # Guidance scales the gradient, so a change in it would invalidate Adam's moments.
            guidance_scales = action.new_tensor(rollout.batch.guidance_scales).clamp(min=1)
            precision = UNIFORM_PRECISION / guidance_scales
        log_probability = compute_log_probability(action, prediction, precision)
        old_log_probability = compute_log_probability(action, rollout.predictions[index], precision)
        return (log_probability - old_log_probability).exp()
