"""Runs a blocking operation on a background thread, so that the caller can cancel the wait."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

THREAD_NAME = "copyward-background"
POLL_INTERVAL_SECONDS = 0.2

T = TypeVar("T")


def run_cancellable(operation: Callable[[], T], check_cancelled: Callable[[], None]) -> T:
    """Run `operation` on a background thread, and return its result or raise its exception.

    The calling thread polls `check_cancelled`. If that raises, the exception propagates and the
    background thread is abandoned.
    """
    future: Future[T] = Future()

    def run_operation() -> None:
        try:
            future.set_result(operation())
        except BaseException as error:
            future.set_exception(error)

    # Unlike an executor's thread, an abandoned daemon thread does not block the host's exit.
    threading.Thread(target=run_operation, name=THREAD_NAME, daemon=True).start()
    while not wait([future], POLL_INTERVAL_SECONDS).done:
        check_cancelled()
    return future.result()
