"""Temporary patches of host functions, used because the host only logs errors in its own hooks."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

_MISSING = object()


@contextlib.contextmanager
def patch_attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set `owner.<name>` to `value`. On exit, restore it, or delete it if it was not its own."""
    previous_value = vars(owner).get(name, _MISSING)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if previous_value is not _MISSING:
            setattr(owner, name, previous_value)
        elif name in vars(owner):
            delattr(owner, name)


def wrap_function(
    owner: Any, name: str, handler: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """Return a context that sends calls of `owner.<name>` to `handler(original, ...)`.

    Calls from other threads, such as that of the Save button, go to the original.
    """
    original, thread_id = getattr(owner, name), threading.get_ident()

    @functools.wraps(original)
    def dispatch_call(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread_id:
            return original(*args, **kwargs)
        return handler(original, *args, **kwargs)

    return patch_attribute(owner, name, dispatch_call)
