"""The guard loop shared by all hosts. A host supplies only a `SamplingBackend`."""

from .backend import NON_FINITE_OUTPUT_MESSAGE, Sample, SamplingBackend, SteeringError
from .early_stopping import PreviewChecker
from .guard_loop import run_guard_loop
from .results import Attempt, GuardResult, ItemOutcome
from .retry_schedule import Steering

__all__ = [
    "NON_FINITE_OUTPUT_MESSAGE",
    "Attempt",
    "GuardResult",
    "ItemOutcome",
    "PreviewChecker",
    "Sample",
    "SamplingBackend",
    "Steering",
    "SteeringError",
    "run_guard_loop",
]
