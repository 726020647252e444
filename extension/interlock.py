"""Wraps the WebUI's generation loop, and refuses to generate while the guard cannot run.

The host logs a script that fails to load, and generates without it. This module is therefore
installed before anything else, and imports only the standard library.
"""

import importlib
import inspect
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, NoReturn, Protocol

from ..core.errors import CopywardError, summarize_error

HOST_LOOP_PATH = "processing.process_images_inner"
# Every generation calls each of these, so it is still intercepted if the host renames its loop.
_FALLBACK_HOOK_PATHS = ("scripts.ScriptRunner.process", "sd_samplers.create_sampler")
_SERVICE_UNAVAILABLE = 503
_MISSING = object()


class GenerationGuard(Protocol):
    """The guard to which `Interlock` delegates the host's generation loop."""

    def run_loop(self, host_loop: Callable[..., Any], p: Any, *args: Any, **kwargs: Any) -> Any:
        """Run `host_loop(p, *args, **kwargs)`, guarded unless the script is off for `p`."""

    def is_bypassed(self, p: Any) -> bool:
        """Return whether the script is on for `p`, but no guarded job is running."""


class Interlock:
    """Refuses every generation before `attach_guard` and after `detach_guard`."""

    def __init__(self) -> None:
        self._guard: GenerationGuard | None = None
        self._refusal_cause = "its script has not finished loading"
        self._is_installed = False

    def install_hooks(self) -> None:
        """Wrap the entry points that the host has. Calls after a UI reload do nothing."""
        if self._is_installed:
            return
        self._is_installed = True
        for path in filter(has_host_attribute, (HOST_LOOP_PATH, *_FALLBACK_HOOK_PATHS)):
            wrapper = self._run_loop if path == HOST_LOOP_PATH else self._call_if_guarded
            wrap_permanently(path, wrapper)

    def attach_guard(self, guard: GenerationGuard) -> None:
        """Allow generation, through `guard`."""
        self._guard = guard

    def detach_guard(self, error: BaseException) -> None:
        """Refuse every later generation, with `error` as the cause."""
        self._guard, self._refusal_cause = None, summarize_error(error)

    def _run_loop(self, host_loop: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._guard:
            refuse_generation(self._refusal_cause, (*args, *kwargs.values()))
        return self._guard.run_loop(host_loop, *args, **kwargs)

    def _call_if_guarded(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        values = (*args, *kwargs.values())
        if not self._guard:
            refuse_generation(self._refusal_cause, values)
        if any(map(self._guard.is_bypassed, values)):
            refuse_generation(f"the generation did not go through modules.{HOST_LOOP_PATH}", values)
        return original(*args, **kwargs)


INTERLOCK = Interlock()


def has_host_attribute(path: str) -> bool:
    """Return whether `path`, such as "images.save_image", exists below the host's `modules`."""
    return _resolve_path(path) is not _MISSING


def wrap_permanently(path: str, wrapper: Callable[..., Any]) -> None:
    """Send every call of the host function at `path` to `wrapper(original, *args, **kwargs)`."""
    owner_path, _, name = path.rpartition(".")
    owner = _resolve_path(owner_path)
    # ControlNet's wrapper saves the results of a batch by itself, so ours must be inside it.
    if hasattr(owner, inner_name := f"__controlnet_original_{name}"):
        name = inner_name
    original = getattr(owner, name)
    call = partial(wrapper, original)
    setattr(owner, name, wraps(original)(lambda *args, **kwargs: call(*args, **kwargs)))


def raise_host_error(message: str, status_code: int, is_api: bool) -> NoReturn:
    """Abort a generation: with `status_code` in the API, and under the gallery otherwise."""
    if is_api:
        from fastapi import HTTPException

        raise HTTPException(status_code, message) from None
    raise CopywardError(message) from None


def refuse_generation(cause: str, call_arguments: Sequence[Any]) -> NoReturn:
    """Abort a generation that cannot be guarded. `call_arguments` may include the host's `p`."""
    message = (
        f"Nothing was generated, because Copyward cannot guard this WebUI: {cause.rstrip('.')}. "
        "Update Copyward. To generate unguarded, disable it in the Extensions tab and restart."
    )
    is_api = any(getattr(value, "is_api", False) for value in call_arguments)
    raise_host_error(message, _SERVICE_UNAVAILABLE, is_api)


def _resolve_path(path: str) -> Any:
    module_name, *names = path.split(".")
    try:
        value: Any = importlib.import_module(f"modules.{module_name}")
    except ImportError:
        return _MISSING
    for name in names:
        # Statically, since reading `shared.sd_model` loads a checkpoint.
        value = inspect.getattr_static(value, name, _MISSING)
    return value
