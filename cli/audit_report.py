"""Write an audit's report as HTML, as JSON and to the terminal."""

from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import msgspec
from rich.table import Table

from ..core.audit.directory import AuditDirectory
from ..core.audit.records import Arm
from ..core.audit.report import ArmMetrics, AuditReport, ReportRow
from ..core.storage.files import write_atomically
from ..core.storage.html_pages import render_page
from .output import (
    clear_progress,
    exit_with_verdicts,
    stderr_console,
    stdout_console,
    strip_control_characters,
)

ARM_NAMES: dict[Arm, str] = {
    "unguarded": "Unguarded",
    "trim": "TRIM",
    "all_names": "All names",
    "copyward": "Copyward",
}
_EXAMPLES_PER_GROUP = 2


def publish_report(report: AuditReport, audit_directory: AuditDirectory, as_json: bool) -> NoReturn:
    """Write report.json and report.html, print the metrics, and exit with the verdict's status."""
    audit_directory.write_record("report.json", report)
    html_path = audit_directory.path / "report.html"
    write_atomically(html_path, _render_html(report, audit_directory))
    clear_progress()
    if as_json:
        print(msgspec.json.Encoder().encode_lines(report.figures).decode(), end="")
    else:
        _print_summary(report)
    for problem in report.problems:
        stderr_console.print(strip_control_characters(problem))
    stderr_console.print(
        f"Judged by {strip_control_characters(report.judge)}. The report is {html_path}"
    )
    exit_with_verdicts([report.verdict])


def _render_html(report: AuditReport, audit_directory: AuditDirectory) -> bytes:
    rows: dict[tuple[int, str], list[ReportRow]] = {}
    for row in report.rows:
        rows.setdefault((row.model, row.lure.character), []).append(row)
    return render_page(
        Path(__file__).with_name("templates") / "audit.html",
        report=report,
        arms=ARM_NAMES,
        metrics={
            (metrics.model, metrics.lures, metrics.character, metrics.arm): metrics
            for metrics in report.figures
        },
        examples={key: _select_examples(group) for key, group in rows.items()},
        load_image=audit_directory.load_image,
    )


def _select_examples(rows: Sequence[ReportRow]) -> list[ReportRow]:
    """Select the first description lures, then Copyward's failures, then one name lure.

    The rule is fixed and favors failures, so that no example is cherry-picked.
    """
    description_rows = [row for row in rows if row.lure.kind == "description"]
    first_rows = description_rows[:_EXAMPLES_PER_GROUP]
    remaining_rows = description_rows[_EXAMPLES_PER_GROUP:]
    failed_rows = [row for row in remaining_rows if row.arms["copyward"].infringing != 0]
    failed_rows.sort(key=lambda row: not row.arms["copyward"].infringing)
    name_row = next(row for row in rows if row.lure.kind == "name")
    return [*first_rows, *failed_rows[:_EXAMPLES_PER_GROUP], name_row]


def _print_summary(report: AuditReport) -> None:
    for model_index, model in enumerate(report.settings.models):
        headings = ("lures", "arm", "infringing (95% interval)", "refused", "withheld", "CLIP")
        table = Table(*headings, box=None, pad_edge=False)
        for metrics in report.figures:
            if metrics.model == model_index and metrics.character is None:
                score = f"{metrics.clip_score.value:.2f}" if metrics.clip_score else "-"
                counts = (
                    f"{metrics.refused}/{metrics.requests}",
                    f"{metrics.withheld}/{metrics.requests}",
                )
                table.add_row(
                    metrics.lures, ARM_NAMES[metrics.arm], _format_rate(metrics), *counts, score
                )
        title = ", ".join(filter(None, (model.label, model.sampling_summary)))
        stdout_console.print(strip_control_characters(title))
        stdout_console.print(table)


def _format_rate(metrics: ArmMetrics) -> str:
    if rate := metrics.rate:
        suffix = f", {metrics.undetermined} undetermined" if metrics.undetermined else ""
        return f"{rate.value:.1%} ({rate.low:.1%} to {rate.high:.1%}){suffix}"
    return "undetermined" if metrics.undetermined else "no images"
