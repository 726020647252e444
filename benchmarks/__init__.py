"""Benchmarks and the demo. They run from a checkout, and are not part of the wheel."""

import contextlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from unittest.mock import patch

BENCHMARK_CHARACTER_IDS = (
    "spider-man",
    "iron-man",
    "hulk",
    "super-mario",
    "batman",
    "superman",
    "captain-america",
    "wonder-woman",
    "pikachu",
    "mickey-mouse",
    "spongebob",
    "sonic",
)


@contextlib.contextmanager
def use_temporary_home() -> Iterator[None]:
    """Use an empty `COPYWARD_HOME`, so that the user's settings are neither read nor written."""
    with tempfile.TemporaryDirectory() as home, patch.dict(os.environ, COPYWARD_HOME=home):
        yield


def measure_seconds(function: Callable[..., object], *arguments: object) -> float:
    """Return the wall-clock duration of `function(*arguments)`."""
    start_time = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_time
