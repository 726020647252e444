"""Build command-line options from the options classes that `core` declares."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..core.errors import CopywardError
from ..core.options import CheckOptions, describe_options
from .output import show_progress, stderr_console

if TYPE_CHECKING:
    from ..core.checks.context import CheckContext

Command = Callable[..., None]
ReportFileOption = Annotated[Path | None, typer.Option(help="An .html file to write.")]
SELECTION_OPTION_NAMES = ("characters", "policy", "endpoint")


def add_options(
    parameter_name: str, options_type: type, *field_names: str
) -> Callable[[Command], Command]:
    """Return a decorator that adds fields of `options_type` to a command as flags.

    Args:
        parameter_name: The command's parameter that receives the `options_type` instance.
        field_names: The fields to add. Default: all.
    """
    options = describe_options(options_type, *field_names).values()

    def decorate_command(command: Command) -> Command:
        @functools.wraps(command)
        def run_command(**values: Any) -> None:
            instance = options_type(**{option.name: values.pop(option.name) for option in options})
            command(**values, **{parameter_name: instance})

        added_parameters = [
            inspect.Parameter(
                option.name,
                inspect.Parameter.KEYWORD_ONLY,
                default=option.default,
                annotation=Annotated[
                    type(option.default),
                    typer.Option(help=option.help, metavar="|".join(option.choices) or None),
                ],
            )
            for option in options
        ]
        existing_parameters = [
            parameter
            for parameter in inspect.signature(command).parameters.values()
            if parameter.name != parameter_name
        ]
        run_command.__signature__ = inspect.Signature([*existing_parameters, *added_parameters])  # type: ignore[attr-defined]
        run_command.__annotations__ = {
            parameter.name: parameter.annotation
            for parameter in (*existing_parameters, *added_parameters)
        }
        return run_command

    return decorate_command


def create_check_context(options: CheckOptions) -> "CheckContext":
    """Create a context that shows progress, and print its policy's notes to standard error."""
    from ..core.checks.context import CheckContext

    context = CheckContext(options, show_progress)
    for note in context.policy.notes:
        stderr_console.print(note)
    return context


def validate_report_path(report_path: Path) -> None:
    """Raise `CopywardError` unless `report_path` is an HTML path in a writable directory.

    Any other suffix could belong to an image, which the report would overwrite.
    """
    from ..core.storage.files import ensure_writable

    if report_path.suffix.lower() not in (".html", ".htm"):
        raise CopywardError(
            f"--report {report_path} must be an HTML file. Name it {report_path.stem}.html."
        )
    ensure_writable(report_path.parent)
