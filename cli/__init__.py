"""The `copyward` command. Subcommands import slow modules lazily, so that `--help` is fast."""

import sys

import typer

from ..core.errors import CopywardError
from ..core.ipc import format_error_message, wrap_entry_point
from . import audit, characters, check, doctor, generate, log, prompt, protect, score, train
from .output import EXIT_ERROR, clear_progress, configure_logging, print_message, stderr_console

app = typer.Typer(
    help="Generate images without reproducing someone else's characters or artwork.",
    epilog="Exit status: 0 all clear, 1 something flagged, 2 something unchecked or a usage error.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("prompt")(prompt.run_prompt_command)
app.command("check")(check.run_check_command)
app.command("score")(score.run_score_command)
app.command("protect")(protect.run_protect_command)
app.command("generate")(generate.run_generate_command)
app.command("train")(train.run_train_command)
app.command("log")(log.run_log_command)
app.command("doctor")(doctor.run_doctor_command)
app.add_typer(audit.app, name="audit")
app.add_typer(characters.app, name="characters")


def main() -> None:
    """Run the command in `sys.argv`. Any error is printed, and exits with `EXIT_ERROR`."""
    for stream in (sys.stdout, sys.stderr):
        # On Windows, a redirected stream uses a code page that cannot encode most non-Latin names.
        stream.reconfigure(encoding="utf-8", errors="replace")  # type: ignore[union-attr]
    try:
        app(prog_name="copyward")
    except (CopywardError, ImportError, MemoryError) as error:
        print_message(format_error_message(error))
        sys.exit(EXIT_ERROR)
    except Exception:  # Python's default exit status, 1, would mean "flagged"
        stderr_console.print_exception()
        stderr_console.print(
            "This is a bug in Copyward, and the run did not finish. Please report it."
        )
        sys.exit(EXIT_ERROR)
    finally:
        clear_progress()


@wrap_entry_point
def start() -> None:
    """The process's entry point: configure logging, and run the command."""
    configure_logging()
    main()
