"""Retries for file operations that a virus scanner, indexer or sync client blocks."""

import time
from collections.abc import Callable
from typing import TypeVar

RETRY_TIMEOUT_SECONDS = 5.0
_INITIAL_DELAY_SECONDS, _MAX_DELAY_SECONDS = 0.01, 0.5
# Python raises PermissionError for ERROR_ACCESS_DENIED, ERROR_SHARING_VIOLATION and
# ERROR_LOCK_VIOLATION, but a plain OSError for these two.
_ERROR_DIR_NOT_EMPTY, _ERROR_USER_MAPPED_FILE = 145, 1224

T = TypeVar("T")


def retry_while_locked(operation: Callable[[], T]) -> T:
    """Return `operation()`, retrying with exponential backoff while its file is locked.

    It retries on every platform, because an SMB share or a WSL mount enforces Windows file locks.

    Raises:
        OSError: Immediately for a non-lock error, otherwise after `RETRY_TIMEOUT_SECONDS`.
    """
    deadline = time.monotonic() + RETRY_TIMEOUT_SECONDS
    delay = _INITIAL_DELAY_SECONDS
    while True:
        try:
            return operation()
        except OSError as error:
            if not _is_lock_error(error) or time.monotonic() >= deadline:
                raise
        time.sleep(delay)
        delay = min(2 * delay, _MAX_DELAY_SECONDS)


def _is_lock_error(error: OSError) -> bool:
    windows_code = getattr(error, "winerror", None)
    return isinstance(error, PermissionError) or windows_code in (
        _ERROR_DIR_NOT_EMPTY,
        _ERROR_USER_MAPPED_FILE,
    )
