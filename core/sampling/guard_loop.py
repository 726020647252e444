"""The guard loop: TRIM's Algorithm 1, with a check after every retry and a bound on attempts."""

import logging
from collections import abc
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Generic, NamedTuple, TypeVar

from PIL import Image

from ..catalog.character import format_character_names
from ..checks.context import CheckContext
from ..checks.findings import PictureReport, merge_frame_reports
from ..checks.image_checker import ImageChecker
from ..checks.prompt_checker import check_prompts
from ..errors import ModelError, RefusedError
from ..options import SamplingOptions
from ..verdict import Verdict
from .backend import Batch, Sample, SamplingBackend, SteeringError
from .early_stopping import EarlyStop, PreviewChecker
from .results import Attempt, GuardResult, ItemOutcome, OutputT
from .retry_schedule import RetryStage, Steering, build_retry_schedule

logger = logging.getLogger(__name__)

T = TypeVar("T")


class BackendRequest(NamedTuple):
    """The arguments of `SamplingBackend.sample_batch`."""

    item_indices: Sequence[int]
    steering: Steering
    preview_checker: PreviewChecker


GuardCoroutine = abc.Generator[BackendRequest, Sequence[Sample[Any]], T]
"""Yields requests. Send it each request's samples, or throw `EarlyStop` or `SteeringError`."""


def run_guard_loop(
    context: CheckContext,
    backend: SamplingBackend[OutputT],
    prompt: str | None,
    options: SamplingOptions | None = None,
) -> GuardResult[OutputT]:
    """Check `prompt`, then sample, check and retry each item of `backend` with stronger steering.

    An item is released only if its final pixels are `clear`, unless `report_only` is set. `prompt`
    is None if the host cannot supply its text.

    Raises:
        ModelError: Before any sampling, if images cannot be checked.
        RefusedError: If `prompt` is None and the policy is locked.
    """
    coroutine: GuardCoroutine[GuardResult[OutputT]] = create_guard_coroutine(
        context, backend, prompt, options
    )
    request_or_result = resume_coroutine(coroutine)
    while isinstance(request_or_result, BackendRequest):
        try:
            response: Sequence[Sample[OutputT]] | Exception = backend.sample_batch(
                *request_or_result
            )
        except (EarlyStop, SteeringError) as exception:
            response = exception.with_traceback(None)  # its frames retain the sampler's tensors
        request_or_result = resume_coroutine(coroutine, response)
    return request_or_result


def resume_coroutine(coroutine: GuardCoroutine[T], response: Any = None) -> BackendRequest | T:
    """Send `response`, or throw it if it is an exception. Return the next request or the result."""
    try:
        if isinstance(response, Exception):
            return coroutine.throw(response)
        return coroutine.send(response)
    except StopIteration as stop_iteration:
        result: T = stop_iteration.value
        return result


def create_guard_coroutine(
    context: CheckContext, batch: Batch, prompt: str | None, options: SamplingOptions | None = None
) -> GuardCoroutine[GuardResult[OutputT]]:
    """Return `run_guard_loop` as a coroutine, for a host that drives sampling itself."""
    if prompt is None and context.policy.locked:
        raise RefusedError(
            "Refused. Your policy is locked, so the prompt must be checked. "
            "Connect the prompt's text to the sampler."
        )
    report = None if prompt is None else check_prompts(context, [prompt])[0]
    if report and report.prompt is None:
        return GuardResult(report, [], context.policy.notes)
    checker = ImageChecker(context)
    error_message = checker.get_blocking_error()
    if error_message and not context.can_release(Verdict.UNDETERMINED):
        raise ModelError(f"Nothing was generated, because it could not be checked. {error_message}")
    checked_prompt = report.prompt if report else None
    options = options or SamplingOptions()
    loop: _GuardLoop[OutputT] = _GuardLoop(
        context, checker, batch, checked_prompt, checked_prompt != prompt, options
    )
    outcomes = yield from loop.run_attempts(
        (*report.characters, *report.described) if report else ()
    )
    return GuardResult(report, outcomes, context.policy.notes)


class _GuardLoop(Generic[OutputT]):
    """The retry state of one batch."""

    def __init__(
        self,
        context: CheckContext,
        checker: ImageChecker,
        batch: Batch,
        prompt: str | None,
        is_rewritten: bool,
        options: SamplingOptions,
    ) -> None:
        self._context, self._checker, self._batch = context, checker, batch
        self._prompt, self._is_rewritten, self._options = prompt, is_rewritten, options
        self._should_escalate = options.method == "escalate" and not context.options.report_only
        self._outcomes: list[ItemOutcome[OutputT]] = [
            ItemOutcome() for _ in range(batch.item_count)
        ]

    def run_attempts(
        self, prompt_character_ids: Sequence[str]
    ) -> GuardCoroutine[list[ItemOutcome[OutputT]]]:
        """Sample until every item is released or withheld, and return the outcomes.

        `prompt_character_ids` are the ids that the prompt names or describes.
        """
        item_indices = list(range(self._batch.item_count))
        prompt_character_ids = [
            i for i in prompt_character_ids if self._context.catalog[i].category == "character"
        ]
        stages = yield from self._run_first_attempt(item_indices, prompt_character_ids)
        while item_indices := [
            item_index for item_index in item_indices if self._needs_retry(item_index, bool(stages))
        ]:
            stage = stages.pop(0)
            groups: dict[Steering, list[int]] = {}
            for item_index in item_indices:
                steering = self._build_retry_steering(stage, self._outcomes[item_index])
                groups.setdefault(steering, []).append(item_index)
            for steering, group in groups.items():
                try:
                    yield from self._run_attempt(
                        group, steering, self._create_preview_checker(bool(stages))
                    )
                except SteeringError as error:
                    for item_index in group:
                        self._outcomes[item_index].withheld_reason = str(error)
                        item_indices.remove(item_index)
        return self._outcomes

    def _run_first_attempt(
        self, item_indices: Sequence[int], prompt_character_ids: Sequence[str]
    ) -> GuardCoroutine[list[RetryStage]]:
        """Run the first attempt, and return the retry stages that remain."""
        # Inpainting never stops early: only the final image shows if a match is outside the mask.
        has_no_mask = self._batch.get_inpaint_mask(0) is None
        if prompt_character_ids and self._should_escalate and self._options.steer_described:
            first_stage, *stages = self._build_schedule(self._options.max_tries)
            try:
                preview_checker = self._create_preview_checker(has_no_mask and bool(stages))
                yield from self._run_attempt(
                    item_indices,
                    self._build_steering(first_stage, prompt_character_ids),
                    preview_checker,
                )
                return stages
            except SteeringError as error:  # an unsteered sample may still be clear
                logger.debug("The first attempt is not steered: %s", error)
        stages = self._build_schedule(self._options.max_tries - 1)
        # Previews are not checked for copies, so none is displayed when there is a library.
        can_display = not prompt_character_ids and not self._context.library_directories
        preview_checker = self._create_preview_checker(has_no_mask and bool(stages), can_display)
        yield from self._run_attempt(item_indices, Steering(self._batch.seed), preview_checker)
        return stages

    def _needs_retry(self, item_index: int, has_stages: bool) -> bool:
        """Return whether to retry the item. If not, mark its outcome as released or withheld."""
        outcome = self._outcomes[item_index]
        if self._context.can_release(outcome.verdict):
            outcome.is_released = True
        elif outcome.verdict is Verdict.UNDETERMINED:
            outcome.withheld_reason = "It could not be checked."
        elif outside_names := self._describe_match_outside_mask(item_index):
            outcome.withheld_reason = (
                f"The match with {outside_names} lies outside the inpainting mask, where sampling "
                "changes nothing. Widen the mask."
            )
        elif _has_only_copies(outcome.attempts[-1]):
            if not (self._should_escalate and self._options.new_seed):
                outcome.withheld_reason = "It copies a reference image. Try another seed."
            elif not has_stages:
                outcome.withheld_reason = (
                    "It still copies a reference image. Change the prompt, or the image that it "
                    "starts from."
                )
        elif not has_stages:
            names = format_character_names(
                finding.character for finding in outcome.attempts[-1].report.findings
            )
            is_noop = self._options.method == "paper" and not self._batch.uses_negative
            remedy = "Use the method “escalate”." if is_noop else "Describe a more original design."
            outcome.withheld_reason = f"It still shows {names}. {remedy}"
        return not (outcome.is_released or outcome.withheld_reason)

    def _build_schedule(self, max_attempts: int) -> list[RetryStage]:
        return build_retry_schedule(
            self._options, max_attempts, self._batch.uses_negative, bool(self._prompt)
        )

    def _build_retry_steering(self, stage: RetryStage, outcome: ItemOutcome[OutputT]) -> Steering:
        """Return the steering for the item's next attempt.

        A copy changes the seed: a reference has no name to steer away from, and the seed determines
        the composition.
        """
        if any(map(_has_only_copies, outcome.attempts)):
            stage = replace(stage, seed_offset=len(outcome.attempts))
        return self._build_steering(stage, outcome.character_ids)

    def _build_steering(self, stage: RetryStage, character_ids: Sequence[str]) -> Steering:
        characters = [self._context.catalog[i] for i in character_ids]
        return stage.build_steering(characters, self._batch.seed, self._prompt)

    def _create_preview_checker(self, can_stop: bool, can_display: bool = False) -> PreviewChecker:
        """Return a preview checker. Pass `can_stop=False` for the last attempt.

        An item is only withheld after a full check, never on a preview.
        """
        checks_previews = can_stop and self._should_escalate and self._options.early_looks
        return PreviewChecker(self._checker if checks_previews else None, can_display)

    def _run_attempt(
        self, item_indices: Sequence[int], steering: Steering, preview_checker: PreviewChecker
    ) -> GuardCoroutine[None]:
        """Request and check one sample per item, and append the attempt to each outcome."""
        if self._is_rewritten and steering.prompt is None:
            steering = replace(steering, prompt=self._prompt)
        logger.debug(
            "Sampling items %s: attempt=%d, seed=%d, nag_level=%d",
            item_indices,
            len(self._outcomes[item_indices[0]].attempts) + 1,
            steering.seed,
            steering.nag_level,
        )
        try:
            samples = yield BackendRequest(item_indices, steering, preview_checker)
        except EarlyStop as stop:
            for item_index, report in zip(item_indices, stop.reports, strict=True):
                self._outcomes[item_index].attempts.append(
                    Attempt(steering, report, stop.stopped_at)
                )
            return
        reports = iter(
            self._checker.check_images([frame for sample in samples for frame in sample.frames])
        )
        for item_index, sample in zip(item_indices, samples, strict=True):
            report = merge_frame_reports([next(reports) for _ in sample.frames])
            if sample.error_message:
                report = PictureReport(error_message=sample.error_message)
            self._outcomes[item_index].attempts.append(Attempt(steering, report))
            self._outcomes[item_index].sample = sample

    def _describe_match_outside_mask(self, item_index: int) -> str:
        """Return the names, if any, that still match with the inpainted region grayed out."""
        outcome = self._outcomes[item_index]
        mask = self._batch.get_inpaint_mask(item_index)
        if mask is None or outcome.sample is None or len(outcome.attempts) > 1:
            return ""
        report = outcome.attempts[-1].report
        frame_indices = (report.findings or report.copies)[0].frames or (0,)
        frame = outcome.sample.frames[frame_indices[0]]
        masked_frame = Image.composite(
            Image.new("RGB", frame.size, "gray"), frame, mask.resize(frame.size)
        )
        [masked_report] = self._checker.check_images([masked_frame])
        outside_characters = [
            f.character for f in report.findings if f.character.id in masked_report.characters
        ]
        if outside_characters:
            return format_character_names(outside_characters)
        return f"“{masked_report.copies[0].name}”" if report.copies and masked_report.copies else ""


def _has_only_copies(attempt: Attempt) -> bool:
    return bool(attempt.report.copies and not attempt.report.findings)
