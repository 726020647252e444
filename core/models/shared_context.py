"""Makes a temporary change to process-wide state safe for overlapping use by several threads."""

import contextlib
import functools
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager


def shared_contextmanager(
    generator_function: Callable[..., Iterator[None]],
) -> Callable[..., AbstractContextManager[None]]:
    """Like `contextlib.contextmanager`, with a reference count for each tuple of arguments.

    The first caller enters the context, and the last one exits it. Otherwise the thread that exits
    first would undo the change for the other, which would then restore the changed value.
    """
    create_context, lock = contextlib.contextmanager(generator_function), threading.Lock()
    reference_counts: Counter[tuple[str, ...]] = Counter()
    exit_stacks: dict[tuple[str, ...], contextlib.ExitStack] = defaultdict(contextlib.ExitStack)

    @contextlib.contextmanager
    @functools.wraps(generator_function)
    def enter_shared_context(*args: str) -> Iterator[None]:
        with lock:
            if not reference_counts[args]:
                exit_stacks[args].enter_context(create_context(*args))
            reference_counts[args] += 1
        try:
            yield
        finally:
            with lock:
                reference_counts[args] -= 1
                if not reference_counts[args]:
                    exit_stacks[args].close()

    return enter_shared_context
