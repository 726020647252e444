"""Runs one guard loop coroutine for each image that the WebUI is generating."""

from dataclasses import dataclass
from typing import Any

from PIL import Image

from ...core.checks.context import CheckContext
from ...core.checks.image_checker import ImageChecker
from ...core.checks.prompt_checker import check_prompts
from ...core.checks.review_store import save_for_review
from ...core.errors import CopywardError
from ...core.images.loading import flatten_alpha
from ...core.options import CheckOptions
from ...core.sampling import GuardResult, Sample
from ...core.sampling.early_stopping import EarlyStop
from ...core.sampling.generation_log import record_generation
from ...core.sampling.guard_loop import (
    BackendRequest,
    GuardCoroutine,
    create_guard_coroutine,
    resume_coroutine,
)
from ...core.verdict import Verdict, get_worst_verdict
from ..messages import (
    CheckImageRequest,
    CheckPreviewRequest,
    CheckPromptRequest,
    ReleaseDecision,
    SamplingAttempt,
    ShouldCheckPreviewRequest,
    StartLoopRequest,
    SubmitFramesRequest,
    WarmUpRequest,
)
from .context import WorkerContext


@dataclass(frozen=True)
class _SingleImageBatch:
    """A `Batch` of one item, because each image in the WebUI can have its own prompt."""

    seed: int
    uses_negative: bool
    mask: Image.Image | None
    item_count: int = 1

    def get_inpaint_mask(self, item: int) -> Image.Image | None:
        return self.mask


@dataclass(frozen=True)
class _SuspendedLoop:
    """A guard loop that is waiting for the WebUI to sample `backend_request`."""

    check_context: CheckContext
    coroutine: GuardCoroutine[GuardResult[None]]
    backend_request: BackendRequest


class GuardLoopManager:
    """Handles the guard requests. Each request class in `messages` documents its result."""

    def __init__(self, context: WorkerContext) -> None:
        self._context = context
        self._suspended_loops: dict[int, _SuspendedLoop] = {}

    def start_loop(self, request: StartLoopRequest) -> SamplingAttempt | ReleaseDecision:
        check_context = self._context.create_check_context(request.check_options)
        mask = request.mask.to_image() if request.mask else None
        batch = _SingleImageBatch(request.seed, request.uses_negative, mask)
        coroutine: GuardCoroutine[GuardResult[None]] = create_guard_coroutine(
            check_context, batch, request.prompt, request.sampling_options
        )
        return self._advance_coroutine(request.loop_id, check_context, coroutine, None)

    def should_check_preview(self, request: ShouldCheckPreviewRequest) -> bool:
        checkers = (
            self._get_loop(loop_id).backend_request.preview_checker for loop_id in request.loop_ids
        )
        return all(checker.needs_preview(request.step, request.step_count) for checker in checkers)

    def check_previews(
        self, request: CheckPreviewRequest
    ) -> bool | list[SamplingAttempt | ReleaseDecision]:
        early_stops, can_display = {}, True
        for loop_id, preview in request.previews.items():
            checker = self._get_loop(loop_id).backend_request.preview_checker
            try:
                can_display &= checker.check_previews(
                    [preview.to_image()], request.step, request.step_count
                )
            except EarlyStop as early_stop:
                early_stops[loop_id], can_display = early_stop, False
        # The batch stops only if all of its loops stop.
        if len(early_stops) < len(request.previews):
            return can_display
        return [
            self._resume_loop(loop_id, early_stop) for loop_id, early_stop in early_stops.items()
        ]

    def submit_frames(self, request: SubmitFramesRequest) -> SamplingAttempt | ReleaseDecision:
        frames = [flatten_alpha(frame.to_image()) for frame in request.frames]
        return self._resume_loop(request.loop_id, [Sample(frames, None)])

    def check_prompt(self, request: CheckPromptRequest) -> str | ReleaseDecision:
        [report] = check_prompts(
            self._context.create_check_context(request.check_options), [request.prompt]
        )
        if report.prompt is None:
            return ReleaseDecision(report.summary, False, report.verdict.value, is_refused=True)
        return report.prompt

    def check_image(self, request: CheckImageRequest) -> ReleaseDecision:
        check_context = self._context.create_check_context(request.check_options)
        image = flatten_alpha(request.image.to_image())
        [report] = ImageChecker(check_context).check_images([image])
        is_released = check_context.can_release(report.verdict)
        notes = [] if is_released else save_for_review(check_context, [image], report.reason)
        return ReleaseDecision(" ".join([report.reason, *notes]), is_released, report.verdict.value)

    def preload_models(self, request: WarmUpRequest) -> None:
        with self._context.device_manager.force_cpu():
            check_context = self._context.create_check_context(CheckOptions())
            check_prompts(check_context, ["a picture"])
            ImageChecker(check_context).load_resources()

    def clear_loops(self) -> None:
        self._suspended_loops.clear()

    def _get_loop(self, loop_id: int) -> _SuspendedLoop:
        if loop_id not in self._suspended_loops:
            raise CopywardError("Copyward's worker was restarted during sampling. Generate again.")
        return self._suspended_loops[loop_id]

    def _resume_loop(self, loop_id: int, value: Any) -> SamplingAttempt | ReleaseDecision:
        suspended_loop = self._get_loop(loop_id)
        del self._suspended_loops[loop_id]
        return self._advance_coroutine(
            loop_id, suspended_loop.check_context, suspended_loop.coroutine, value
        )

    def _advance_coroutine(
        self,
        loop_id: int,
        check_context: CheckContext,
        coroutine: GuardCoroutine[GuardResult[None]],
        value: Any,
    ) -> SamplingAttempt | ReleaseDecision:
        """Send `value` to the coroutine, and return its next attempt or its final decision."""
        output = resume_coroutine(coroutine, value)
        if isinstance(output, BackendRequest):
            self._suspended_loops[loop_id] = _SuspendedLoop(check_context, coroutine, output)
            steering = output.steering
            return SamplingAttempt(
                steering.seed, steering.prompt, steering.negative_prompt, steering.nag_level
            )
        result = record_generation(check_context, output)
        prompt_report, outcomes = result.prompt, result.outcomes
        assert prompt_report
        if not outcomes:
            return ReleaseDecision(
                result.reason, False, prompt_report.verdict.value, is_refused=True
            )
        verdict = get_worst_verdict(result.verdicts)
        is_first_attempt = len(outcomes[0].attempts) == 1
        is_routine = verdict is Verdict.CLEAR and is_first_attempt and not outcomes[0].character_ids
        if is_routine:
            reason = "\n".join(result.notes)
        else:
            reason = "\n".join(result.image_lines) if prompt_report.is_routine else result.reason
        return ReleaseDecision(reason, outcomes[0].is_released, outcomes[0].verdict.value)
