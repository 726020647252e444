"""Check that the required packages are installed. Imports only the standard library."""

import os
import platform
import re
import shlex
import sys
from pathlib import Path

from .diagnostics import Diagnostic, DiagnosticStatus
from .requirements import Requirements

_PROJECT_DIRECTORY = Path(__file__).parents[2]
_LISTED_PACKAGES = ("torch", "transformers", "diffusers", "peft")


def diagnose_packages() -> list[Diagnostic]:
    """Return two diagnostics: one for the interpreter, and one for its packages."""
    interpreter = Diagnostic(
        "Python", DiagnosticStatus.OK, f"{platform.python_version()} at {sys.executable}"
    )
    requirements = Requirements(_PROJECT_DIRECTORY)
    versions = {name: requirements.get_installed_version(name) for name in requirements.specifiers}
    if missing := requirements.list_missing():
        command = _format_command(str(_PROJECT_DIRECTORY / "install.py"))
        reason = f"{', '.join(missing)}. To add them, run: {command}"
        return [interpreter, Diagnostic("packages", DiagnosticStatus.MISSING, reason)]
    if outdated := requirements.list_outdated():
        command = _format_command(
            "-m", "pip", "install", *(requirements.minimum_specifiers[name] for name in outdated)
        )
        outdated_versions = ", ".join(f"{name} {versions[name]}" for name in outdated)
        reason = f"Too old: {outdated_versions}. To update, run: {command}"
        return [interpreter, Diagnostic("packages", DiagnosticStatus.ERROR, reason)]
    listed_versions = ", ".join(f"{name} {versions[name]}" for name in _LISTED_PACKAGES)
    unlisted_count = len(requirements.specifiers) - len(_LISTED_PACKAGES)
    return [
        interpreter,
        Diagnostic("packages", DiagnosticStatus.OK, f"{listed_versions} and {unlisted_count} more"),
    ]


def _format_command(*arguments: str) -> str:
    """Return a shell command for this interpreter, quoted so that `>=` is not a redirection."""
    flags = ["-s"] if sys.flags.no_user_site else []
    argv = [sys.executable, *flags, *arguments]
    if os.name != "nt":
        return shlex.join(argv)
    return " ".join(f'"{token}"' if re.search(r"[^\w:\\.-]", token) else token for token in argv)
