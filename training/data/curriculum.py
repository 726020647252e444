"""Select the prompts and guidance scales of each iteration.

A group has nonzero advantages only if it has both close and far images. Guidance reduces diversity,
so the scale is lowered when all are close and raised when all are far. A scale below 1 blends in
the anchor prompt, for prompts that always give the same image.
"""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import msgspec

from ..config import TrainingConfig
from ..modeling.rollout import RolloutBatch, RolloutRequest
from .prompts import TrainingPrompts

PromptGroup = tuple[str, float]
"""A prompt and its guidance scale."""

# Fractions of far samples at which the guidance scale is raised and lowered.
_RAISE_GUIDANCE_THRESHOLD = 0.7
_LOWER_GUIDANCE_THRESHOLD = 0.1


@dataclass(frozen=True)
class UpdateBatch:
    """The requests of one optimizer step."""

    forget_batch: RolloutBatch
    retain_batch: RolloutBatch


class Curriculum(msgspec.Struct):
    """The adaptive sampling state. Its field names are part of the checkpoint format."""

    guidance: float = 1.0
    """Guidance scale of newly sampled prompts. An iteration's first group is unguided."""
    unfinished: list[PromptGroup] = []
    """Queue of groups to retry. Every second group is taken from it."""

    def sample_updates(
        self,
        config: TrainingConfig,
        prompts: TrainingPrompts,
        forget_fraction: float,
        rng: random.Random,
    ) -> list[UpdateBatch]:
        """Return one iteration's batches, consuming groups from `unfinished`.

        Args:
            forget_fraction: The fraction of each update's samples that use forget prompts.
        """
        samples_per_update = config.samples_per_iteration // config.updates_per_iteration
        forget_count = max(round(samples_per_update * forget_fraction), min(config.group_size, 2))

        def select_group(index: int) -> PromptGroup:
            if index % 2 and self.unfinished and not config.guidance_scale:
                return self.unfinished.pop(0)
            guidance_scale = config.guidance_scale or (self.guidance if index else 1)
            return rng.choice(prompts.forget_prompts), guidance_scale

        def build_batch(groups: Sequence[PromptGroup]) -> RolloutBatch:
            return RolloutBatch(
                RolloutRequest(prompt, guidance_scale, rng.getrandbits(63))
                for prompt, guidance_scale in groups
            )

        updates = []
        for index in range(config.updates_per_iteration):
            groups = [
                select_group(index + i) for i in range(max(forget_count // config.group_size, 1))
            ]
            forget_groups = [groups[i * len(groups) // forget_count] for i in range(forget_count)]
            retain_prompts = rng.choices(
                prompts.retain_prompts, k=samples_per_update - forget_count
            )
            # Retain the empty prompt too, because guidance amplifies any change to it.
            if retain_prompts and index % 2 == 0:
                retain_prompts[0] = ""
            updates.append(
                UpdateBatch(
                    build_batch(forget_groups),
                    build_batch([(prompt, 1) for prompt in retain_prompts]),
                )
            )
        return updates

    def update_guidance(self, is_far: Mapping[RolloutRequest, bool], cfg: float) -> None:
        """Queue the groups to retry, and adapt `guidance` between 1 and `cfg`."""
        outcomes_by_group: dict[PromptGroup, list[bool]] = {}
        for request in sorted(is_far):
            outcomes_by_group.setdefault((request.prompt, request.guidance_scale), []).append(
                is_far[request]
            )
        for (prompt, guidance_scale), group_is_far in outcomes_by_group.items():
            if not all(group_is_far):
                self._enqueue_group(
                    prompt,
                    guidance_scale if any(group_is_far) else _lower_guidance_scale(guidance_scale),
                )
            elif guidance_scale < self.guidance:
                self._enqueue_group(prompt, self.guidance)
        current_scale_outcomes = [
            is_sample_far
            for request, is_sample_far in is_far.items()
            if request.guidance_scale == self.guidance
        ]
        if current_scale_outcomes and fmean(current_scale_outcomes) > _RAISE_GUIDANCE_THRESHOLD:
            self.guidance = min(self.guidance * 3, cfg)
        elif current_scale_outcomes and fmean(current_scale_outcomes) < _LOWER_GUIDANCE_THRESHOLD:
            self.guidance = max(self.guidance / 3, 1)

    def _enqueue_group(self, prompt: str, guidance_scale: float) -> None:
        self.unfinished = list(dict.fromkeys([*self.unfinished, (prompt, guidance_scale)]))


def _lower_guidance_scale(guidance_scale: float) -> float:
    return max(guidance_scale / 3, 1) if guidance_scale > 1 else max(guidance_scale * 0.6, 0.35)
