"""The callback through which a long operation reports progress and is cancelled."""

from collections.abc import Callable

ProgressCallback = Callable[[str, int, int], None]
"""Called with (task, completed_count, total). It raises to cancel: never catch its exceptions."""


def ignore_progress(task: str, completed_count: int, total: int) -> None:
    """Discard a progress update. This is the default `ProgressCallback`."""
