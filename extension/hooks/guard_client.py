"""Tracks the guard state of each image, and sends its requests to the worker."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from PIL import Image

from ...core.errors import CopywardError, ModelError
from ...core.progress import ProgressCallback
from ..client import WorkerClient, WorkerError
from ..generation_options import GenerationOptions
from ..messages import (
    CheckImageRequest,
    CheckPromptRequest,
    ReleaseDecision,
    SamplingAttempt,
    SerializedImage,
    StartLoopRequest,
    SubmitFramesRequest,
    WorkerRequest,
)
from .placeholder import INTERRUPTED

T = TypeVar("T")
# After this many worker errors, requests fail immediately instead of waiting for the same error.
_MAX_CONSECUTIVE_ERRORS = 2
_RETRY_PENDING = ReleaseDecision("", verdict="flagged")
_loop_ids = itertools.count()


class GenerationInterruptedError(Exception):
    """Raised by a progress callback to cancel a request when the user clicks Interrupt."""


@dataclass(eq=False)
class GenerationItem:
    """One image or video of a generation, across all of its attempts."""

    index: int
    """Index among all images of the first pass."""
    list_entries: dict[str, str | int]
    """The item's entry in each prompt and seed list of `p`, keyed by attribute name."""
    state: SamplingAttempt | ReleaseDecision = INTERRUPTED
    """The next attempt to sample, or the final decision."""
    loop_id: int = field(default_factory=_loop_ids.__next__)
    approved_prompts: dict[str, str] = field(default_factory=dict)
    """Maps each checked prompt to the prompt to generate from."""

    @property
    def decision(self) -> ReleaseDecision:
        """The final decision or, while a retry is pending, a flagged one with no reason."""
        return self.state if isinstance(self.state, ReleaseDecision) else _RETRY_PENDING

    @property
    def is_released(self) -> bool:
        return isinstance(self.state, ReleaseDecision) and self.state.is_released


class GuardClient:
    """Sends guard requests to the worker. A `CopywardError` withholds the image, never raises."""

    def __init__(
        self, worker: WorkerClient, options: GenerationOptions, progress: ProgressCallback
    ) -> None:
        self.options, self._worker, self._progress = options, worker, progress
        self._worker_errors: list[ModelError] = []

    def send_request(self, request: WorkerRequest[T]) -> T | ReleaseDecision:
        """Return the worker's result, or a withholding decision on an error or interrupt."""
        try:
            if len(self._worker_errors) >= _MAX_CONSECUTIVE_ERRORS:
                raise CopywardError(self._worker_errors[-1])
            result = self._worker.send_request(request, self._progress)
        except GenerationInterruptedError:
            return INTERRUPTED
        except CopywardError as error:
            if isinstance(error, WorkerError):
                self._worker_errors.append(error)
            return ReleaseDecision.withheld_for(str(error))
        if isinstance(request, SubmitFramesRequest):
            self._worker_errors.clear()
        return result

    def start_loop(
        self,
        item: GenerationItem,
        prompt: str,
        negative_prompt: str,
        uses_negative: bool,
        mask: Image.Image | None,
    ) -> None:
        """Start the item's guard loop, and set `item.state` to its first attempt or a refusal.

        `uses_negative` is False if a pass runs at CFG 1. `mask` is the inpainting mask.
        """
        sampling_options = self.options.sampling_options
        pasted_steering = self.options.parse_pasted_steering(negative_prompt)
        if pasted_steering:  # the first attempt then repeats the pasted image's last attempt
            sampling_options = replace(sampling_options, steer_described=False, early_looks=False)
        request = StartLoopRequest(
            item.loop_id,
            prompt,
            int(item.list_entries["all_seeds"]),
            uses_negative,
            SerializedImage.from_image(mask.convert("L")) if mask else None,
            self.options.check_options,
            sampling_options,
        )
        item.state = self.send_request(request)
        if isinstance(item.state, SamplingAttempt):
            item.approved_prompts[prompt] = (
                prompt if item.state.prompt is None else item.state.prompt
            )
            if pasted_steering:
                nag_level, negative_terms = pasted_steering
                item.state = replace(item.state, nag_level=nag_level, negative_terms=negative_terms)

    def approve_prompt(self, item: GenerationItem, prompt: str) -> str:
        """Check an additional prompt, such as that of hires fix, and return the prompt to use.

        A refusal is stored in `item.state`, and `prompt` is then returned unchanged.
        """
        if isinstance(item.state, SamplingAttempt) and prompt not in item.approved_prompts:
            result = self.check_prompt(prompt)
            if isinstance(result, ReleaseDecision):
                item.state = result
            else:
                item.approved_prompts[prompt] = result
        return item.approved_prompts.get(prompt, prompt)

    def check_prompt(self, prompt: str) -> str | ReleaseDecision:
        """Return the prompt to generate from, or the refusal."""
        return self.send_request(CheckPromptRequest(prompt, self.options.check_options))

    def submit_frames(self, item: GenerationItem, frames: Sequence[Image.Image]) -> None:
        """Check the sampled frames, and set `item.state` to the next attempt or the decision."""
        item.state = self.send_request(
            SubmitFramesRequest(item.loop_id, list(map(SerializedImage.from_image, frames)))
        )

    def check_image(self, image: Image.Image) -> ReleaseDecision:
        """Return the decision for an image that belongs to no guard loop."""
        return self.send_request(
            CheckImageRequest(SerializedImage.from_image(image), self.options.check_options)
        )
