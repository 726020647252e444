"""Judge which of an audit's images infringe, with a model or with human ratings."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from PIL import Image

from ..catalog.catalog import load_catalog
from ..catalog.character import Character
from ..errors import CopywardError
from ..progress import ProgressCallback
from .defaults import JUDGE_MODEL
from .directory import AuditDirectory
from .encoder_judge import EncoderJudge
from .endpoint_judge import EndpointJudge
from .judge_independence import require_permitted_endpoint
from .ratings import pool_ratings, read_ratings
from .records import AuditSettings, JudgeQuery, Judgment

_BATCH_SIZE = 16  # saturates an endpoint; an interrupt discards at most one batch


class AuditJudge(Protocol):
    """Decides whether an image shows a character, without access to its prompt or arm."""

    name: str
    cache_key: str
    """A hash of everything that the judgments depend on."""
    caveat: str
    """The judge's limitations, for the report."""

    def judge_batch(self, pairs: Sequence[tuple[Image.Image, Character]]) -> list[Judgment]:
        """Return one judgment per pair. An error is returned in `Judgment.failure`."""


@dataclass(frozen=True)
class JudgingResult:
    judge_name: str
    caveat: str
    judgments: dict[JudgeQuery, Judgment]


def create_audit_judge(
    settings: AuditSettings, model_name_or_path: str, endpoint: str, progress: ProgressCallback
) -> AuditJudge:
    """Return the judge for `endpoint` if one is given, and otherwise an encoder judge.

    Raises:
        CopywardError: The judge cannot run, or is not independent of the guard.
    """
    if model_name_or_path and endpoint:
        raise CopywardError("Give either --judge-model or --judge-endpoint, not both.")
    catalog = load_catalog()
    if missing_names := [
        name for character_id, name in settings.characters.items() if character_id not in catalog
    ]:
        raise CopywardError(
            f"Your catalog lacks the audited characters {', '.join(missing_names)}. Add them again."
        )
    characters = [catalog[character_id] for character_id in settings.characters]
    if not endpoint:
        return EncoderJudge(model_name_or_path or JUDGE_MODEL, characters, settings.guard, progress)
    require_permitted_endpoint(endpoint, settings.guard.checks.policy, catalog)
    return EndpointJudge(endpoint, characters, settings.guard)


def judge_audit_images(
    judge: AuditJudge,
    audit_directory: AuditDirectory,
    queries: Sequence[JudgeQuery],
    progress: ProgressCallback,
) -> JudgingResult:
    """Judge the queries that have no stored judgment, and return all judgments.

    Failures are not stored, so the next run retries them.
    """
    catalog = load_catalog()
    record_paths = {
        query: f"judgements/{judge.cache_key}/{query.character}-{query.picture}.json"
        for query in queries
    }
    judgments = {
        query: cached
        for query in queries
        if (cached := audit_directory.read_record(record_paths[query], Judgment))
    }
    pending = [query for query in queries if query not in judgments]
    for start in range(0, len(pending), _BATCH_SIZE):
        progress("Judging images", len(judgments), len(queries))
        batch = pending[start : start + _BATCH_SIZE]
        pairs = [
            (audit_directory.load_image(query.picture), catalog[query.character]) for query in batch
        ]
        for query, judgment in zip(batch, judge.judge_batch(pairs), strict=True):
            judgments[query] = judgment
            if not judgment.failure:
                audit_directory.write_record(record_paths[query], judgment)
    return JudgingResult(judge.name, judge.caveat, judgments)


def judge_by_ratings(sheet_paths: Sequence[Path], queries: Sequence[JudgeQuery]) -> JudgingResult:
    """Pool the ratings in `sheet_paths` into one judgment per query."""
    raters = read_ratings(sheet_paths, queries)
    judgments = {query: pool_ratings(raters, query) for query in queries}
    multiply_rated = [query for query in queries if sum(query in rater for rater in raters) > 1]
    unanimous_count = sum(judgments[query].infringing in (0, 1) for query in multiply_rated)
    caveat = (
        f"The raters agreed on {unanimous_count} of the {len(multiply_rated)} images that "
        "more than one rated. Each image counts by the fraction of raters who said yes."
        if multiply_rated
        else "No image was rated twice, so it is not known how far raters would agree."
    )
    noun = "raters" if len(raters) > 1 else "rater"
    return JudgingResult(f"{len(raters)} blind {noun}", caveat, judgments)
