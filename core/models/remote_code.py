"""Prevents transformers and diffusers from running code from a model directory or the hub.

`trust_remote_code=False` is not enough. transformers downloads compiled kernels by default, and
any that a model's config.json names. Older diffusers imports .py files from a model's directory.
A host's other plugins may rely on this, so it is disabled only while our models load or run.
"""

import contextlib
import importlib
import importlib.util
import os
from collections.abc import Iterator
from typing import Any, NoReturn

from ..errors import ModelError
from .shared_context import shared_contextmanager

_KERNELS_VARIABLE = "USE_HUB_KERNELS"
# For each library, the functions that fetch code, by module.
_CODE_LOADERS = {
    "transformers": {
        "transformers.dynamic_module_utils": "get_cached_module_file",
        "transformers.integrations.hub_kernels": "get_kernel",
    },
    "diffusers": {"diffusers.utils.dynamic_modules_utils": "get_cached_module_file"},
}


@shared_contextmanager
def disable_remote_code(library: str) -> Iterator[None]:
    """Make `library` ("transformers" or "diffusers") raise `ModelError` instead of loading code."""
    with contextlib.ExitStack() as exit_stack:
        for module_name, function_name in _CODE_LOADERS[library].items():
            module = importlib.util.find_spec(module_name) and importlib.import_module(module_name)
            if hasattr(module, function_name):  # older versions have no kernels
                exit_stack.callback(setattr, module, function_name, getattr(module, function_name))
                setattr(module, function_name, _raise_remote_code_error)
        if library == "transformers":
            if (previous_value := os.environ.get(_KERNELS_VARIABLE)) is None:
                exit_stack.callback(os.environ.pop, _KERNELS_VARIABLE, None)
            else:
                exit_stack.callback(os.environ.update, {_KERNELS_VARIABLE: previous_value})
            os.environ[_KERNELS_VARIABLE] = "NO"
        yield


def _raise_remote_code_error(model_name_or_path: object, *args: Any, **kwargs: Any) -> NoReturn:
    raise ModelError(
        f"This model asks to run code from {model_name_or_path}, which Copyward never does. "
        "Use another model."
    )
