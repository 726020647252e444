"""The local log of generations, with one entry for each released or withheld item."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec

from ..checks.context import CheckContext
from ..checks.review_store import save_for_review
from ..images.hashing import compute_pixel_hash
from ..models.identity import get_model_basename
from ..storage.files import FORMAT_VERSION, append_bytes, build_read_error, get_config_directory
from ..storage.listing import list_entries
from ..storage.spreadsheets import encode_csv
from ..verdict import Verdict
from .results import GuardResult, ItemOutcome, OutputT

logger = logging.getLogger(__name__)


class LogEntry(msgspec.Struct, frozen=True, kw_only=True):
    """One line of the log. It contains no prompt and no image, so it can be shared with a client.

    The field names are part of the stored format.
    """

    version: int = FORMAT_VERSION
    time: datetime
    sha256: str
    """The hash of the RGB pixels. Empty if the last attempt did not finish."""
    verdict: Verdict
    released: bool
    characters: tuple[str, ...]
    copies: int
    """The number of copied references. Their names are omitted because they may be confidential."""
    seed: int
    tries: int
    negative: str
    """The terms that steering added to the negative prompt."""
    push: int
    """The NAG level of the last attempt."""
    prompt_rewritten: bool
    policy: str
    guarded: int
    """The number of guarded catalog entries."""
    libraries: int
    """The number of reference libraries that were checked."""
    catalogue: str
    """The catalog's version."""
    detector: str


def get_log_directory() -> Path:
    """Return the directory of the log, which has one JSON Lines file per month."""
    return get_config_directory() / "log"


def record_generation(context: CheckContext, result: GuardResult[OutputT]) -> GuardResult[OutputT]:
    """Log each outcome, save withheld samples for review, and return `result` with notes added.

    Write errors become notes, so that a full disk does not discard a finished image.
    """
    outcomes = result.outcomes
    if not outcomes:
        return result
    now = datetime.now().astimezone().replace(microsecond=0)
    notes = []
    path = get_log_directory() / f"{now:%Y-%m}.jsonl"
    lines = msgspec.json.Encoder().encode_lines(
        [_build_log_entry(context, outcome, now) for outcome in outcomes]
    )
    try:
        append_bytes(path, b"\n" + lines)  # the newline terminates a line truncated by a crash
    except OSError as error:
        logger.debug("Cannot append to %s", path, exc_info=True)
        notes.append(f"This was not logged: cannot write {path} ({error.strerror}).")
    for outcome in outcomes:
        if outcome.sample and not outcome.is_released:
            notes += save_for_review(context, outcome.sample.frames, outcome.reason)
    return replace(result, notes=(*result.notes, *notes))


def _build_log_entry(context: CheckContext, outcome: ItemOutcome[Any], time: datetime) -> LogEntry:
    is_finished = outcome.sample and not outcome.attempts[-1].stopped_at
    return LogEntry(
        time=time,
        sha256=compute_pixel_hash(*outcome.sample.frames) if outcome.sample and is_finished else "",
        verdict=outcome.verdict,
        released=outcome.is_released,
        characters=outcome.attempts[-1].report.characters,
        copies=len(outcome.attempts[-1].report.copies),
        seed=outcome.steering.seed,
        tries=len(outcome.attempts),
        negative=outcome.steering.negative_prompt,
        push=outcome.steering.nag_level,
        prompt_rewritten=outcome.steering.prompt is not None,
        policy=context.policy.name,
        guarded=len(context.policy.thresholds),
        libraries=len(context.library_directories),
        catalogue=context.catalog.version,
        detector=get_model_basename(context.settings.picture_model),
    )


def read_log() -> Iterator[LogEntry | None]:
    """Yield the entries, oldest first, with None for a malformed or truncated line.

    Raises:
        CopywardError: If a log file cannot be read.
    """
    decoder = msgspec.json.Decoder(LogEntry)
    for line in filter(bytes.strip, _read_log_lines()):
        try:
            yield decoder.decode(line)
        except (msgspec.DecodeError, UnicodeDecodeError):
            yield None


def _read_log_lines() -> Iterator[bytes]:
    for path in (path for path in list_entries(get_log_directory()) if path.suffix == ".jsonl"):
        try:
            with path.open("rb") as log_file:
                yield from log_file
        except OSError as error:
            raise build_read_error(path, error) from error


def encode_log_csv(entries: Iterable[LogEntry]) -> bytes:
    """Return `entries` as CSV, with the field names as the header."""
    rows = ([*map(_format_csv_cell, msgspec.to_builtins(entry).values())] for entry in entries)
    return encode_csv([LogEntry.__struct_fields__, *rows])


def _format_csv_cell(value: Any) -> str:
    return " ".join(value) if isinstance(value, list | tuple) else str(value)
