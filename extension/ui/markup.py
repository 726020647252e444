"""Renders a task's progress and results as HTML, escaping names and reasons."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import PurePath
from urllib.parse import quote

from ..messages import ResultRow
from .background_task import BackgroundTask

VerdictLabels = Mapping[str, str]
"""A panel's display label for each verdict. A missing verdict is shown by its name."""
_VERDICT_ORDER = ("flagged", "undetermined", "clear")
_MAX_TABLE_ROWS = 500
_MAX_CATALOG_ROWS = 300


def get_sort_priority(row: ResultRow) -> int:
    """Return a sort key that orders rows as flagged, undetermined, clear."""
    return _VERDICT_ORDER.index(row.verdict)


def get_verdict_label(row: ResultRow, verdict_labels: VerdictLabels) -> str:
    return verdict_labels.get(row.verdict, row.verdict)


def render_error(reason: str) -> str:
    return f"<p class='error' role='alert'>{escape(reason)}</p>"


def render_status(task: BackgroundTask, verdict_labels: VerdictLabels) -> str:
    """Return the task's progress bar or final status, with the row count of each verdict."""
    counts = Counter(
        get_verdict_label(row, verdict_labels) for row in sorted(task.rows, key=get_sort_priority)
    )
    summary = ", ".join(f"{count} {label}" for label, count in counts.items())
    if not task.finished_event.is_set():
        progress = task.latest_progress
        attributes = ""
        if progress.total_count > 1:
            attributes = f" value='{progress.completed_count}' max='{progress.total_count}'"
        task_label = "Cancelling" if task.is_cancelled else progress.task
        return f"<p>{escape(task_label)}… {summary}</p><progress{attributes}></progress>"
    if task.error_message:
        partial_summary = f"<p>Before that: {summary}.</p>" if summary else ""
        return render_error(task.error_message) + partial_summary
    if task.is_cancelled:
        return f"<p>Cancelled. Before that: {summary}.</p>" if summary else "<p>Cancelled.</p>"
    return f"<p>Done: {summary}.</p>" if summary else "<p>There was nothing to do.</p>"


def render_results(rows: Sequence[ResultRow], verdict_labels: VerdictLabels) -> str:
    """Return a table of up to `_MAX_TABLE_ROWS` rows, flagged first."""
    visible_rows = sorted(rows, key=get_sort_priority)[:_MAX_TABLE_ROWS]
    html = _render_table(_render_cells(row, verdict_labels) for row in visible_rows)
    if omitted_count := len(rows) - len(visible_rows):
        html += f"<p>{omitted_count:,} more are not listed. The copyward command lists all.</p>"
    return html


def render_characters(entries: Sequence[Sequence[str]]) -> str:
    """Return a table of `[name, franchise, owner, id, scope]` entries."""
    if not entries:
        return "<p>No catalog entry matches this name, franchise or owner.</p>"
    headings = ("Name", "Franchise", "Owner", "Id", "Guarded in")
    header = f"<tr><th>{'</th><th>'.join(headings)}</th></tr>"
    table = _render_table((map(escape, entry) for entry in entries[:_MAX_CATALOG_ROWS]), header)
    if len(entries) <= _MAX_CATALOG_ROWS:
        return table
    return f"<p>The first {_MAX_CATALOG_ROWS} of {len(entries):,}. Search to see others.</p>{table}"


def _render_cells(row: ResultRow, verdict_labels: VerdictLabels) -> list[str]:
    label = get_verdict_label(row, verdict_labels)
    verdict = f"<span class='copyward-verdict {row.verdict}'>{label}</span>"
    reason = escape(row.reason)
    if report_path := row.json_fields.get("report"):
        reason += f"\n<a href='file={quote(report_path)}' target='_blank'>Open the full report</a>"
    name = f"<span title='{escape(row.input)}'>{escape(PurePath(row.input).name)}</span>"
    return [name, verdict, reason]


def _render_table(rows: Iterable[Iterable[str]], header: str = "") -> str:
    body = "".join(f"<tr><td>{'</td><td>'.join(cells)}</td></tr>" for cells in rows)
    return f"<div class='copyward-rows'><table>{header}{body}</table></div>" if body else ""
