"""Copyward: generate images without reproducing someone else's characters.

docs/python.md describes the names below. This module is also ComfyUI's entry point. All names are
imported lazily, so that importing the package loads neither torch nor a host.
"""

from typing import TYPE_CHECKING

WEB_DIRECTORY = "web"

__all__ = [
    "CheckOptions",
    "CopywardError",
    "Generated",
    "ModelError",
    "PictureReport",
    "PromptReport",
    "ProtectOptions",
    "Protected",
    "ProtectedFile",
    "SamplingOptions",
    "ScoreOptions",
    "Scores",
    "Verdict",
    "check_picture",
    "check_prompt",
    "generate",
    "protect_files",
    "protect_picture",
    "score_picture",
]

if TYPE_CHECKING:  # a type checker that saw `__getattr__` would accept any misspelled name
    from .core.checks.copy_scorer import Scores
    from .core.checks.findings import PictureReport
    from .core.checks.prompt_checker import PromptReport
    from .core.errors import CopywardError, ModelError
    from .core.options import CheckOptions, ProtectOptions, SamplingOptions, ScoreOptions
    from .core.protection.batch import ProtectedFile
    from .core.protection.protector import Protected
    from .core.sampling.generation import Generated
    from .core.verdict import Verdict
    from .python_api import (
        check_picture,
        check_prompt,
        generate,
        protect_files,
        protect_picture,
        score_picture,
    )
else:

    def __getattr__(name: str) -> object:
        if name in ("NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"):
            from . import nodes

            return getattr(nodes, name)
        if name in __all__:
            from . import python_api

            return getattr(python_api, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
