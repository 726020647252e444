"""The `copyward doctor` command."""

import json
from typing import Annotated

import typer
from rich.text import Text

from .output import (
    EXIT_ERROR,
    JsonOption,
    clear_progress,
    show_progress,
    stdout_console,
    strip_control_characters,
)

_STATUS_STYLES = {"ok": "green", "later": "yellow", "missing": "red", "wrong": "red"}


def run_doctor_command(
    download: Annotated[
        bool, typer.Option("--download", help="Download the models now, for use offline.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Report what is installed, missing or misconfigured."""
    from ..core.doctor import DiagnosticStatus, run_diagnostics

    diagnostics = []
    for diagnostic in run_diagnostics(download, show_progress):
        diagnostics.append(diagnostic)
        clear_progress()
        if as_json:
            print(json.dumps(diagnostic.to_row()), flush=True)
        else:
            line = Text(strip_control_characters(str(diagnostic)))
            line.stylize(_STATUS_STYLES[diagnostic.status], 0, len(diagnostic.status))
            stdout_console.print(line)
    if failed_subjects := [diagnostic.subject for diagnostic in diagnostics if diagnostic.is_error]:
        summary = (
            f"Fix the errors above in: {strip_control_characters(', '.join(failed_subjects))}."
        )
    elif any(diagnostic.status is DiagnosticStatus.PENDING for diagnostic in diagnostics):
        summary = "Ready. Models are downloaded when first needed, or now with `doctor --download`."
    else:
        summary = "Ready, also offline."
    if not as_json:
        stdout_console.print(f"\n{summary}")
    raise typer.Exit(EXIT_ERROR if failed_subjects else 0)
