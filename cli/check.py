"""The `copyward check` command."""

from pathlib import Path
from typing import Annotated

import typer

from ..core.errors import CopywardError
from ..core.options import CheckOptions
from .options import SELECTION_OPTION_NAMES, add_options, create_check_context
from .output import JsonOption, exit_with_verdicts, print_result, show_progress


@add_options("options", CheckOptions, *SELECTION_OPTION_NAMES, "references", "threshold", "judge")
def run_check_command(
    options: CheckOptions,
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Images or directories.")],
    as_json: JsonOption = False,
) -> None:
    """Check whether images show a protected character, or copy a reference image."""
    from ..core.checks.image_checker import ImageChecker
    from ..core.images.discovery import find_images

    checker = ImageChecker(create_check_context(options))
    image_paths = find_images(paths)
    if (error_message := checker.load_resources()) and not as_json:
        raise CopywardError(f"No image was checked. {error_message}")
    verdicts = []
    for path, report in zip(image_paths, checker.check_files(image_paths), strict=True):
        print_result(as_json, str(path), report.verdict, report.reason, **report.to_row())
        verdicts.append(report.verdict)
        show_progress("Checking files", len(verdicts), len(image_paths))
    exit_with_verdicts(verdicts)
