"""Print results to standard output, and progress, messages and logs to standard error."""

import json
import logging
import os
import re
from collections.abc import Iterable
from typing import Annotated, Any, NoReturn

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.text import Text

from ..core.verdict import Verdict, get_worst_verdict

EXIT_ERROR = 2
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object for each input.")]

stdout_console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
stderr_console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)

_VERDICT_STYLES = {Verdict.CLEAR: "green", Verdict.FLAGGED: "red", Verdict.UNDETERMINED: "yellow"}
_EXIT_CODES = {Verdict.CLEAR: 0, Verdict.FLAGGED: 1, Verdict.UNDETERMINED: EXIT_ERROR}
_announced_tasks: set[str] = set()
# Without a refresh thread or redirection, standard output and the hub's download bars are intact.
_progress = Progress(
    TextColumn("{task.description}", style="dim", markup=False),
    BarColumn(),
    MofNCompleteColumn(),
    console=stderr_console,
    auto_refresh=False,
    transient=True,
    redirect_stdout=False,
    redirect_stderr=False,
)


def print_result(
    as_json: bool, input_name: str, verdict: Verdict, reason: str, label: str = "", /, **fields: Any
) -> None:
    """Print the result for one input, as a JSON line or as text.

    Args:
        label: Replaces the verdict in text output.
        fields: Additional keys for JSON output.
    """
    clear_progress()
    if as_json:
        print(
            json.dumps({"input": input_name, "verdict": verdict, **fields, "reason": reason}),
            flush=True,
        )
        return
    heading = Text.assemble(
        (f"{label or verdict.value:<13}", _VERDICT_STYLES[verdict]),
        strip_control_characters(input_name),
    )
    stdout_console.print(
        heading,
        *(f"{'':<13}{strip_control_characters(line)}" for line in reason.splitlines()),
        sep="\n",
    )


def print_message(message: str) -> None:
    """Print the lines of `message` to standard error, without control characters."""
    stderr_console.print("\n".join(map(strip_control_characters, message.split("\n"))))


def strip_control_characters(text: str) -> str:
    """Replace control characters with spaces, so that no input can inject terminal escapes."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)


def exit_with_verdicts(verdicts: Iterable[Verdict]) -> NoReturn:
    """Exit with the status of the worst verdict: 0 clear, 1 flagged, 2 undetermined."""
    clear_progress()
    raise typer.Exit(_EXIT_CODES[get_worst_verdict(verdicts)])


def show_progress(task: str, completed_count: int, total_count: int) -> None:
    """A `ProgressCallback` that updates a bar in a terminal, or else prints each task once."""
    if total_count <= 1:
        return
    task = strip_control_characters(task)
    if stderr_console.is_interactive:
        [task_id] = _progress.task_ids or [_progress.add_task(task)]
        _progress.update(
            task_id, description=task, completed=completed_count, total=total_count, refresh=True
        )
        if not _progress.live.is_started:
            _progress.start()
            stderr_console.show_cursor()  # a killed process would leave it hidden
    elif task not in _announced_tasks:
        _announced_tasks.add(task)
        stderr_console.print(f"{task}...")


def clear_progress() -> None:
    """Erase the progress bar, if one is shown."""
    if _progress.live.is_started:
        _progress.stop()


class _ConsoleHandler(logging.Handler):
    """Prints records above the progress bar. `RichHandler` would wrap and pad them in a file."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print_message(self.format(record))
        except Exception:
            self.handleError(record)


def configure_logging() -> None:
    """Print Copyward's log records from `COPYWARD_LOG_LEVEL` (default: warning) upward.

    Call this once per process. Other libraries keep their own levels and handlers, because their
    debug records can contain prompts and keys.
    """
    handler = _ConsoleHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    package_logger = logging.getLogger(__name__.rsplit(".", 2)[0])
    package_logger.addHandler(handler)
    package_logger.propagate = False  # a library may add a root handler, which would print twice
    level_name = os.environ.get("COPYWARD_LOG_LEVEL") or "warning"
    try:
        package_logger.setLevel(level_name.strip().upper())
    except ValueError:
        package_logger.setLevel(logging.WARNING)
        package_logger.warning(
            "Ignoring COPYWARD_LOG_LEVEL=%r. Use debug, info, warning or error.", level_name
        )
