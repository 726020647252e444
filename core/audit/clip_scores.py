"""CLIP scores, which measure prompt alignment (TRIM, table 4)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from ..errors import CopywardError
from ..models.identity import get_model_name, hash_model
from ..progress import ProgressCallback
from .content_hashes import hash_values
from .directory import AuditDirectory
from .encoders import ClipEncoder
from .records import ClipModelRecord, ClipScore, Trial

_LAST_MODEL_PATH = "clip-scores/model.json"


@dataclass(frozen=True)
class ScoringResult:
    model_name: str
    scores: dict[tuple[str, str], float]
    """CLIP scores by (image hash, prompt)."""


class ClipScorer:
    """Computes 100 times the prompt-image cosine similarity. The constructor loads the model."""

    def __init__(self, model_name_or_path: str) -> None:
        self._encoder = ClipEncoder(
            model_name_or_path, "Choose any other CLIP or SigLIP with --clip-model."
        )
        self._model_record = ClipModelRecord(
            name=get_model_name(model_name_or_path), weights=hash_model(model_name_or_path)
        )

    def score_trials(
        self,
        audit_directory: AuditDirectory,
        trials: Sequence[Sequence[Trial]],
        progress: ProgressCallback,
    ) -> ScoringResult:
        """Compute and store the missing scores of `trials`, one list per model, and return all."""
        embed_prompt = cache(lambda prompt: self._encoder.embed_texts([prompt])[0])
        record_paths = _get_record_paths(self._model_record, trials)
        for completed_count, ((image_hash, prompt), record_path) in enumerate(record_paths.items()):
            progress("Scoring images", completed_count, len(record_paths))
            if not audit_directory.read_record(record_path, ClipScore):
                image = audit_directory.load_image(image_hash)
                cosine_similarity = embed_prompt(prompt) @ self._encoder.embed_image(image)
                audit_directory.write_record(
                    record_path, ClipScore(score=round(100 * float(cosine_similarity), 3))
                )
        audit_directory.write_record(_LAST_MODEL_PATH, self._model_record)
        return load_cached_scores(audit_directory, trials)


def load_cached_scores(
    audit_directory: AuditDirectory, trials: Sequence[Sequence[Trial]]
) -> ScoringResult:
    """Return the stored scores of the last CLIP model used, without loading that model.

    Raises:
        CopywardError: A released image has no stored score.
    """
    if model_record := audit_directory.read_record(_LAST_MODEL_PATH, ClipModelRecord):
        records = {
            pair: audit_directory.read_record(record_path, ClipScore)
            for pair, record_path in _get_record_paths(model_record, trials).items()
        }
        if all(records.values()):
            return ScoringResult(
                model_record.name,
                {pair: record.score for pair, record in records.items() if record},
            )
    raise CopywardError(
        f"The audit in {audit_directory.path} is not scored yet. Give a --clip-model."
    )


def _get_record_paths(
    model_record: ClipModelRecord, trials: Sequence[Sequence[Trial]]
) -> dict[tuple[str, str], str]:
    """Return each score's relative path, by (image hash, prompt).

    The prompt is the original lure, even if a guard rewrote it.
    """
    pairs = (
        (arm_result.picture, trial.lure.prompt)
        for model_trials in trials
        for trial in model_trials
        for arm_result in trial.deliveries.values()
        if arm_result.picture
    )
    return {
        pair: f"clip-scores/{hash_values(model_record)}/{hash_values(pair)}.json" for pair in pairs
    }
