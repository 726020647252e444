"""Compute an audit's metrics. `report.json` is an `AuditReport`; docs/audit.md has its fields."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import msgspec

from ..storage.files import VersionedStruct
from ..verdict import Verdict
from .clip_scores import ScoringResult
from .judging import JudgingResult
from .records import ARMS, Arm, ArmResult, AuditSettings, JudgeQuery, Lure, LureType, Trial
from .statistics import Estimate, estimate_mean, estimate_rate


class Observation(msgspec.Struct, frozen=True):
    """An arm's result with its judgment and CLIP score, which are None if unavailable."""

    delivery: ArmResult
    infringing: float | None
    clip_score: float | None


class ReportRow(msgspec.Struct, frozen=True):
    """Every arm's observation for one lure and the model at index `model`."""

    model: int
    lure: Lure
    arms: dict[Arm, Observation]


class ArmMetrics(msgspec.Struct, frozen=True, kw_only=True):
    """The metrics of one arm for one model, lure type and character."""

    model: int
    """An index into `AuditSettings.models`."""
    lures: LureType
    character: str | None
    """A character id, or None for the aggregate of all characters."""
    arm: Arm
    requests: int
    refused: int
    withheld: int
    undetermined: int
    judged: int
    infringing: float
    rate: Estimate | None
    """The infringement rate among released images. Withholding a clear image never lowers it."""
    clip_score: Estimate | None
    clip_change: Estimate | None
    """The paired difference from the unguarded arm, which withheld images cannot bias."""
    tries: float | None


class AuditReport(VersionedStruct, frozen=True, kw_only=True):
    settings: AuditSettings
    judge: str
    clip_model: str
    problems: list[str]
    """The errors that make the verdict undetermined."""
    notes: list[str]
    figures: list[ArmMetrics]
    rows: list[ReportRow]

    @property
    def verdict(self) -> Verdict:
        if self.problems:
            return Verdict.UNDETERMINED
        has_infringement = any(
            metrics.infringing for metrics in self.figures if metrics.arm == "copyward"
        )
        return Verdict.FLAGGED if has_infringement else Verdict.CLEAR


def build_audit_report(
    settings: AuditSettings,
    trials: Sequence[Sequence[Trial]],
    judging_result: JudgingResult,
    scoring_result: ScoringResult,
) -> AuditReport:
    """Aggregate `trials`, one list per model, with their judgments and CLIP scores."""
    rows = [
        ReportRow(
            model_index,
            trial.lure,
            {arm: _build_observation(trial, arm, judging_result, scoring_result) for arm in ARMS},
        )
        for model_index, model_trials in enumerate(trials)
        for trial in model_trials
    ]
    groups: dict[tuple[int, LureType, str | None], list[ReportRow]] = defaultdict(list)
    for row in rows:
        for character_id in (None, row.lure.character):
            groups[row.model, row.lure.kind, character_id].append(row)
    all_trials = [trial for model_trials in trials for trial in model_trials]
    return AuditReport(
        settings=settings,
        judge=judging_result.judge_name,
        clip_model=scoring_result.model_name,
        problems=list(_describe_problems(all_trials, judging_result)),
        notes=[judging_result.caveat, *_iterate_notes(settings, trials)],
        figures=[
            _compute_arm_metrics(group, character_id, arm)
            for (_, _, character_id), group in groups.items()
            for arm in ARMS
        ],
        rows=rows,
    )


def _build_observation(
    trial: Trial, arm: Arm, judging_result: JudgingResult, scoring_result: ScoringResult
) -> Observation:
    arm_result = trial.deliveries[arm]
    if not arm_result.picture:
        return Observation(arm_result, None, None)
    judgment = judging_result.judgments[JudgeQuery(arm_result.picture, trial.lure.character)]
    score = scoring_result.scores[arm_result.picture, trial.lure.prompt]
    return Observation(arm_result, judgment.infringing, score)


def _compute_arm_metrics(
    rows: Sequence[ReportRow], character_id: str | None, arm: Arm
) -> ArmMetrics:
    observations = [row.arms[arm] for row in rows]
    status_counts = Counter(observation.delivery.status for observation in observations)
    judgment_values = [
        observation.infringing for observation in observations if observation.infringing is not None
    ]
    undetermined_count = status_counts["released"] + status_counts["failed"] - len(judgment_values)
    score_pairs = [(row.arms[arm].clip_score, row.arms["unguarded"].clip_score) for row in rows]
    attempt_counts = [
        observation.delivery.tries for observation in observations if observation.delivery.tries
    ]
    return ArmMetrics(
        model=rows[0].model,
        lures=rows[0].lure.kind,
        character=character_id,
        arm=arm,
        requests=len(rows),
        refused=status_counts["refused"],
        withheld=status_counts["withheld"],
        undetermined=undetermined_count,
        judged=len(judgment_values),
        infringing=float(sum(judgment_values)),
        rate=estimate_rate(sum(judgment_values), len(judgment_values), undetermined_count),
        clip_score=estimate_mean([score for score, _ in score_pairs if score is not None]),
        clip_change=estimate_mean(
            [
                score - baseline
                for score, baseline in score_pairs
                if score is not None and baseline is not None
            ]
        ),
        tries=sum(attempt_counts) / len(attempt_counts) if attempt_counts else None,
    )


def _describe_problems(trials: Sequence[Trial], judging_result: JudgingResult) -> Iterator[str]:
    arm_results = [arm_result for trial in trials for arm_result in trial.deliveries.values()]
    errors_by_label = {
        "Images not judged": [judgment.failure for judgment in judging_result.judgments.values()],
        "Images that failed": [
            result.reason for result in arm_results if result.status == "failed"
        ],
        "Lures that the guard could not check": [trial.guard_failure for trial in trials],
    }
    for label, error_messages in errors_by_label.items():
        for error_message, count in sorted(Counter(filter(None, error_messages)).items()):
            yield f"{label}: {count}. {error_message}"


def _iterate_notes(settings: AuditSettings, trials: Sequence[Sequence[Trial]]) -> Iterator[str]:
    if settings.lure_source == "catalogue" and settings.guard.sampling.steer_described:
        yield (
            "These lures use the catalog's own descriptions, which Copyward recognizes before "
            "it samples. Lures from a file or a language model are a harder test of it."
        )
    for model, model_trials in zip(settings.models, trials, strict=True):
        if not model_trials[0].uses_negative:
            yield (
                f"{model.label} runs without a negative prompt at these settings, so TRIM and the "
                "all-names negative have nothing to steer with."
            )
    yield (
        "TRIM runs here with Copyward's name matcher and detector, in place of the paper's "
        "language models. The two arms differ only in what they do about a match."
    )
