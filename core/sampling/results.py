"""The results of the guard loop, and their reason texts."""

from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

from ..checks.findings import PictureReport
from ..checks.prompt_checker import PromptReport
from ..verdict import Verdict
from .backend import Sample
from .retry_schedule import Steering

OutputT = TypeVar("OutputT")


@dataclass(frozen=True)
class Attempt:
    """One sampler run for one item, and the report on its output."""

    steering: Steering
    report: PictureReport
    stopped_at: tuple[int, int] | None = None
    """The (completed, total) step counts if it stopped early. Otherwise None."""

    def __str__(self) -> str:
        stopped = ", stopped at step {} of {}".format(*self.stopped_at) if self.stopped_at else ""
        # Repeating the coverage note for every flagged attempt would bury the detections.
        is_clear = self.report.verdict is Verdict.CLEAR
        report = self.report if is_clear else replace(self.report, coverage_note="")
        return f"{self.steering.summary}{stopped}. {report.reason}"


@dataclass
class ItemOutcome(Generic[OutputT]):
    """The attempts for one batch item, and whether it is released."""

    attempts: list[Attempt] = field(default_factory=list)
    sample: Sample[OutputT] | None = None
    """The sample of the last attempt that finished. Output it only if `is_released`."""
    is_released: bool = False
    withheld_reason: str = ""

    @property
    def verdict(self) -> Verdict:
        """The last attempt's verdict."""
        return self.attempts[-1].report.verdict

    @property
    def steering(self) -> Steering:
        """The last attempt's steering."""
        return self.attempts[-1].steering

    @property
    def character_ids(self) -> list[str]:
        """The ids that any attempt detected or was steered away from."""
        ids = (i for a in self.attempts for i in (*a.steering.character_ids, *a.report.characters))
        return list(dict.fromkeys(ids))

    @property
    def reason(self) -> str:
        """The headline, "Released" or "Withheld", followed by the reason of each attempt."""
        first_attempt = self.attempts[0]
        if (
            len(self.attempts) == 1
            and self.is_released
            and not first_attempt.steering.character_ids
        ):
            return f"Released untouched. {first_attempt.report.reason}"
        headline = "Released." if self.is_released else f"Withheld. {self.withheld_reason}".strip()
        attempt_lines = (
            f"  Try {attempt_number}: {attempt}"
            for attempt_number, attempt in enumerate(self.attempts, 1)
        )
        return "\n".join([headline, *attempt_lines])


@dataclass(frozen=True)
class GuardResult(Generic[OutputT]):
    """The prompt report and the item outcomes of one batch."""

    prompt: PromptReport | None
    """None if the host did not supply the prompt's text."""
    outcomes: list[ItemOutcome[OutputT]]
    """One for each item. Empty if the prompt was refused."""
    notes: tuple[str, ...] = ()

    @property
    def released_samples(self) -> dict[int, Sample[OutputT]]:
        """The released samples, by item index."""
        return {i: o.sample for i, o in enumerate(self.outcomes) if o.is_released and o.sample}

    @property
    def verdicts(self) -> list[Verdict]:
        """The prompt's verdict, if it was checked, then each item's."""
        return [part.verdict for part in (self.prompt, *self.outcomes) if part]

    @property
    def reason(self) -> str:
        """The prompt's summary, followed by `image_lines`."""
        unchecked_message = "The prompt was not checked, because its text was not given."
        return "\n".join(
            [self.prompt.summary if self.prompt else unchecked_message, *self.image_lines]
        )

    @property
    def image_lines(self) -> list[str]:
        """Each item's reason, numbered if there are several, followed by `notes`."""
        lines = [outcome.reason for outcome in self.outcomes]
        if len(lines) > 1:
            lines = [f"Image {index + 1}: {line}" for index, line in enumerate(lines)]
        return [*lines, *self.notes]
