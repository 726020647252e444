"""The `copyward score` command."""

from pathlib import Path
from typing import Annotated

import typer

from ..core.errors import CopywardError, ModelError
from ..core.options import CheckOptions, ScoreOptions
from ..core.verdict import Verdict
from .options import ReportFileOption, add_options, create_check_context, validate_report_path
from .output import (
    JsonOption,
    clear_progress,
    exit_with_verdicts,
    print_result,
    show_progress,
    stderr_console,
    strip_control_characters,
)


@add_options("score_options", ScoreOptions)
@add_options("check_options", CheckOptions, "references", "policy", "threshold")
def run_score_command(
    check_options: CheckOptions,
    score_options: ScoreOptions,
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Images or directories.")],
    report: ReportFileOption = None,
    as_json: JsonOption = False,
) -> None:
    """Find the reference images that images come closest to, and whether they copy one."""
    from ..core.checks.copy_scorer import CopyScorer
    from ..core.images.discovery import find_images
    from ..core.images.loading import read_frames
    from ..core.storage.files import write_atomically
    from .score_report import ScoreReport

    context, image_paths = create_check_context(check_options), find_images(paths)
    if not context.library_directories:
        raise CopywardError("Give the directory of your reference images with --references.")
    if report:
        validate_report_path(report)
    try:
        scorer = CopyScorer(context, score_options)
    except ModelError as error:
        if as_json:
            for path in image_paths:
                print_result(as_json, str(path), Verdict.UNDETERMINED, str(error), matches=[])
        raise
    clear_progress()
    for name, error_message in scorer.checker.read_errors.items():
        stderr_console.print(
            strip_control_characters(f"Unreadable reference {name}: {error_message}")
        )

    score_report = ScoreReport(scorer, score_options, context)
    verdicts: list[Verdict] = []
    for path in image_paths:
        show_progress("Scoring files", len(verdicts), len(image_paths))
        scores = scorer.score_frames(read_frames(path))
        verdicts.append(scores.report.verdict)
        match_lines = [] if as_json else [str(match) for match in scores.matches]
        reason = "\n".join([scores.report.reason, *match_lines])
        match_rows = [match.to_row() for match in scores.matches]
        print_result(as_json, str(path), verdicts[-1], reason, matches=match_rows)
        if report:
            score_report.add_scores(path, scores)
    if report:
        write_atomically(report, score_report.render_html())
        stderr_console.print(f"Open {report} in a browser.")
    exit_with_verdicts(verdicts)
