"""Runs the host's sampler with NAG, preview checks and early stopping."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from modules import images, processing, sd_samplers_common, shared

from ..messages import (
    CheckPreviewRequest,
    ReleaseDecision,
    SamplingAttempt,
    SerializedImage,
    ShouldCheckPreviewRequest,
)
from .guard_client import GenerationItem, GuardClient
from .nag import WebUINAGHook, find_cross_attention_layers
from .patching import patch_attribute
from .placeholder import INTERRUPTED, SKIPPED
from .previews import LivePreviewController, decode_previews


class SamplerRun:
    """One call of `p.sample`. `active_items`, keyed by batch row, all share one steering."""

    def __init__(
        self,
        p: Any,
        active_items: Mapping[int, GenerationItem],
        guard: GuardClient,
        previews: LivePreviewController,
    ) -> None:
        self._p, self._guard, self._previews = p, guard, previews
        self.active_items = dict(active_items)
        self._nag_hook: WebUINAGHook | None = None
        self._exit_stack = contextlib.ExitStack()

    def run_sampler(self, sample: Callable[[], Any], row_count: int) -> Any:
        """Call `sample`. Afterwards, `active_items` holds only the items that finished.

        Returns:
            The host's samples or, if no item finished, `row_count` blank (3, H, W) images.
        """
        p, state = self._p, shared.state
        attempt = next((item.state for item in self.active_items.values()), None)
        if isinstance(attempt, SamplingAttempt):
            with self._exit_stack:
                if attempt.nag_level and (layers := find_cross_attention_layers()):
                    self._nag_hook = WebUINAGHook(
                        attempt.negative_terms, attempt.nag_level, (p.width, p.height)
                    )
                    self._exit_stack.enter_context(self._nag_hook.register_on(layers))
                samples = sample()
            if state.interrupted or state.skipped:
                self._deactivate_items(
                    [INTERRUPTED if state.interrupted else SKIPPED] * len(self.active_items)
                )
            if self.active_items:
                return samples
        blank_image = torch.zeros(3, *reversed(get_final_size(p)))
        return processing.DecodedSamples([blank_image] * row_count)

    def handle_denoiser_step(self, params: Any) -> None:
        """Check the previous step's prediction, if the guard loops request a preview.

        Raises:
            InterruptedException: All active items stop early, or the check failed.
        """
        denoiser = params.denoiser
        if self._nag_hook:
            self._nag_hook.set_negative_conditioning(params.text_uncond)
        if self._p.is_hr_pass or not denoiser.step:
            return
        step_index, step_count = denoiser.step - 1, denoiser.total_steps
        loop_ids = [item.loop_id for item in self.active_items.values()]
        result: Any = self._guard.send_request(
            ShouldCheckPreviewRequest(loop_ids, step_index, step_count)
        )
        if result is True:
            previews = decode_previews(_get_prediction(denoiser), list(self.active_items))
            serialized_previews = dict(
                zip(loop_ids, map(SerializedImage.from_image, previews), strict=True)
            )
            result = self._guard.send_request(
                CheckPreviewRequest(serialized_previews, step_index, step_count)
            )
            if result is True:
                self._previews.show_image(images.image_grid(previews))
        if not isinstance(result, bool):
            self._deactivate_items(
                [result] * len(loop_ids) if isinstance(result, ReleaseDecision) else result
            )
            self._exit_stack.enter_context(patch_attribute(self._p, "enable_hr", False))
            raise sd_samplers_common.InterruptedException

    def _deactivate_items(self, next_states: list[Any]) -> None:
        for item, next_state in zip(self.active_items.values(), next_states, strict=True):
            item.state = next_state
        self.active_items.clear()


def _get_prediction(denoiser: Any) -> torch.Tensor:
    """Return the last step's denoised latent. Forge Neo keeps it only in `shared.state`."""
    latent: torch.Tensor = getattr(denoiser.sampler, "last_latent", shared.state.current_latent)
    return latent


def get_final_size(p: Any) -> tuple[int, int]:
    """Return the output (width, height), after hires fix if it is enabled."""
    is_hires = getattr(p, "enable_hr", False)
    return (p.hr_upscale_to_x, p.hr_upscale_to_y) if is_hires else (p.width, p.height)
