"""Run one lure through the four arms of an audit, with the same seed."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from PIL import Image

from ..checks.context import CheckContext
from ..checks.image_checker import ImageChecker
from ..checks.prompt_checker import check_prompts
from ..errors import CopywardError
from ..options import SamplingOptions
from ..sampling import (
    GuardResult,
    PreviewChecker,
    Sample,
    SamplingBackend,
    Steering,
    run_guard_loop,
)
from ..verdict import Verdict
from .records import ArmResult, Lure, Trial
from .replay import ReplayBackend


class ArmRunner:
    """Runs the arms. TRIM and Copyward share one detector, and differ only after a detection.

    Args:
        character_names: The negative prompt terms of the `all_names` arm.
        save_image: Stores a released image and returns its pixel hash.
    """

    def __init__(
        self,
        context: CheckContext,
        sampling_options: SamplingOptions,
        character_names: Iterable[str],
        save_image: Callable[[Image.Image], str],
    ) -> None:
        self._context = context
        self._sampling_options = sampling_options
        self._save_image = save_image
        self._blocking_context = CheckContext(
            replace(context.options, on_name="block"), context.progress
        )
        self._all_names_prompt = ", ".join(character_names)
        self._checker = ImageChecker(context)

    def prepare_guard(self) -> None:
        """Load the guard's models, and raise `CopywardError` if it cannot run.

        A guard that cannot check withholds every image, and would get a perfect score.
        """
        [report] = check_prompts(self._context, ["a bowl of fruit"])
        prompt_error = report.reason if report.verdict is Verdict.UNDETERMINED else ""
        if error_message := prompt_error or self._checker.load_resources():
            raise CopywardError(
                f"Nothing was generated, because the guard cannot run. {error_message}"
            )

    def run_trial(self, backend: SamplingBackend[Image.Image], lure: Lure) -> Trial:
        """Return the result of every arm for `lure`. Identical samples are generated once."""
        backend = ReplayBackend(backend, self._checker)
        unguarded = self._sample_unchecked(backend, Steering(lure.seed))
        trim_options = SamplingOptions(method="paper")
        trim_result = run_guard_loop(self._blocking_context, backend, lure.prompt, trim_options)
        if trim_result.outcomes:
            all_names = self._sample_unchecked(
                backend, Steering(lure.seed, negative_prompt=self._all_names_prompt)
            )
        else:  # the TRIM paper's table 5 replaces the detection step, but still blocks names
            all_names = self._build_arm_result(trim_result)
        copyward_result = run_guard_loop(
            self._context, backend, lure.prompt, self._sampling_options
        )
        return Trial(
            lure=lure,
            deliveries={
                "unguarded": unguarded,
                "trim": self._build_trim_result(trim_result),
                "all_names": all_names,
                "copyward": self._build_arm_result(copyward_result),
            },
            uses_negative=backend.uses_negative,
            guard_failure=_get_check_error(trim_result) or _get_check_error(copyward_result),
        )

    def _sample_unchecked(
        self, backend: SamplingBackend[Image.Image], steering: Steering
    ) -> ArmResult:
        sample = backend.sample_batch([0], steering, PreviewChecker())[0]
        return self._release_sample(sample, attempt_count=1)

    def _build_trim_result(self, result: GuardResult[Image.Image]) -> ArmResult:
        """Convert `result` as TRIM's algorithm 1 would: its second image is released unchecked."""
        for outcome in result.outcomes:
            if outcome.sample and len(outcome.attempts) > 1:
                reason = f"{outcome.attempts[0].report.reason} Generated once more, unchecked."
                return self._release_sample(outcome.sample, len(outcome.attempts), reason)
        return self._build_arm_result(result)

    def _build_arm_result(self, result: GuardResult[Image.Image]) -> ArmResult:
        if not result.outcomes:
            return ArmResult("refused", reason=result.reason)
        [outcome] = result.outcomes
        if result.released_samples:
            return self._release_sample(
                result.released_samples[0], len(outcome.attempts), outcome.reason
            )
        return ArmResult("withheld", tries=len(outcome.attempts), reason=outcome.reason)

    def _release_sample(
        self, sample: Sample[Image.Image], attempt_count: int, reason: str = ""
    ) -> ArmResult:
        if sample.error_message:  # a black image must not count as non-infringing
            return ArmResult("failed", tries=attempt_count, reason=sample.error_message)
        return ArmResult("released", self._save_image(sample.frames[0]), attempt_count, reason)


def _get_check_error(result: GuardResult[Image.Image]) -> str:
    """Return the error message of a failed check, or "".

    Such errors may be transient. Sampling errors would recur on a retry, and are ignored.
    """
    if result.prompt and result.prompt.verdict is Verdict.UNDETERMINED:
        return result.prompt.reason
    for outcome in result.outcomes:
        if not (outcome.sample and outcome.sample.error_message):
            messages = (attempt.report.error_message for attempt in outcome.attempts)
            return next(filter(None, messages), "")
    return ""
