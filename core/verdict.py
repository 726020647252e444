"""The three outcomes of every check."""

from collections.abc import Iterable
from enum import Enum


class Verdict(str, Enum):
    CLEAR = "clear"
    FLAGGED = "flagged"
    UNDETERMINED = "undetermined"
    """The check could not be completed. This is never treated as clear."""


def get_worst_verdict(verdicts: Iterable[Verdict]) -> Verdict:
    """Return the most severe verdict, or CLEAR if `verdicts` is empty.

    UNDETERMINED outranks FLAGGED, as it does in the exit status.
    """
    return max(verdicts, key=list(Verdict).index, default=Verdict.CLEAR)
