"""The `copyward protect` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..core.errors import CopywardError, ModelError
from ..core.options import PaperOptions, ProtectOptions
from .options import ReportFileOption, add_options, validate_report_path
from .output import JsonOption, exit_with_verdicts, print_result, show_progress, stderr_console

if TYPE_CHECKING:
    from ..core.protection.batch import ProtectedFile

_LEAVE_ALONE_HELP = (
    "A mask, white where nothing may change. Or a directory of masks, each named like its image."
)
_SUBSTITUTES_HELP = "Paper's method: a directory of images to use instead of the built-in ones."


@add_options("paper_options", PaperOptions)
@add_options("options", ProtectOptions)
def run_protect_command(
    options: ProtectOptions,
    paper_options: PaperOptions,
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Images or directories.")],
    out: Annotated[Path, typer.Option(help="The directory for the protected images.")],
    leave_alone: Annotated[Path | None, typer.Option(help=_LEAVE_ALONE_HELP)] = None,
    png: Annotated[bool, typer.Option("--png", help="Save JPEG images as PNG too.")] = False,
    substitutes: Annotated[Path | None, typer.Option(help=_SUBSTITUTES_HELP)] = None,
    report: ReportFileOption = None,
    as_json: JsonOption = False,
) -> None:
    """Make copies of your images that image classifiers misread. Run it again to resume."""
    from ..core.protection.batch import BatchProtector, ProtectedFile
    from ..core.protection.protector import Protector
    from ..core.protection.report import get_default_report_path, render_report
    from ..core.storage.files import write_atomically

    if options.method != "paper" and (substitutes or paper_options != PaperOptions()):
        raise CopywardError(
            f"--method {options.method} does not use the paper's options. Add --method paper."
        )
    report = report or get_default_report_path(out)
    validate_report_path(report)
    results: list[ProtectedFile] = []

    def show_image_progress(task: str, completed_count: int, total_count: int) -> None:
        show_progress(
            f"Image {len(results) + 1} of {len(planned_outputs)}: step",
            completed_count,
            total_count,
        )

    protector = Protector(
        options,
        paper_options,
        substitutes,
        show_image_progress if stderr_console.is_interactive else show_progress,
    )
    batch_protector = BatchProtector(out, protector, leave_alone, png)
    planned_outputs = batch_protector.plan_outputs(paths)
    try:
        for source_path, relative_output_path in planned_outputs:
            results.append(batch_protector.protect_file(source_path, relative_output_path))
            _print_protected_file(results[-1], as_json)
    except ModelError as error:
        if as_json:
            for source_path, _ in planned_outputs[len(results) :]:
                _print_protected_file(ProtectedFile(source_path, None, None, str(error)), as_json)
        raise
    write_atomically(report, render_report(results))
    stderr_console.print(f"Open {report} in a browser to compare before and after.")
    exit_with_verdicts(result.verdict for result in results)


def _print_protected_file(result: "ProtectedFile", as_json: bool) -> None:
    label = "protected" if result.output else "not done"
    print_result(
        as_json, str(result.source), result.verdict, result.reason, label, **result.to_dict()
    )
