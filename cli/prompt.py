"""The `copyward prompt` command."""

from itertools import chain, repeat
from pathlib import Path
from typing import Annotated

import typer

from ..core.errors import CopywardError
from ..core.options import CheckOptions
from ..core.verdict import Verdict
from .options import SELECTION_OPTION_NAMES, add_options, create_check_context
from .output import (
    JsonOption,
    exit_with_verdicts,
    print_result,
    stderr_console,
    strip_control_characters,
)


@add_options("options", CheckOptions, *SELECTION_OPTION_NAMES, "ask_llm", "on_name")
def run_prompt_command(
    options: CheckOptions,
    texts: Annotated[list[str] | None, typer.Argument(metavar="TEXT...")] = None,
    file: Annotated[Path | None, typer.Option(help="A text file with one prompt per line.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Check whether prompts name or describe a protected character."""
    from ..core.checks.prompt_checker import stream_prompt_reports
    from ..core.prompts.prompt_files import PromptFile, read_prompt_file

    prompt_file = read_prompt_file(file) if file else PromptFile()
    prompts = [*(texts or []), *prompt_file.prompts]
    if not (prompts or prompt_file.ambiguous_texts):
        raise CopywardError("There is no prompt to check. Give one in quotes, or use --file.")
    context = create_check_context(options)
    if unchecked_headings := ", ".join(prompt_file.unchecked_headings):
        stderr_console.print(
            f"These columns of {strip_control_characters(str(file))} are not checked: "
            f"{unchecked_headings}."
        )
    # Only ambiguous texts have a location. They are printed unless their verdict is clear.
    locations = chain(repeat("", len(prompts)), prompt_file.ambiguous_texts)
    inputs = [*prompts, *prompt_file.ambiguous_texts.values()]
    verdicts = set()
    reports = stream_prompt_reports(context, inputs)
    for location, text, report in zip(locations, inputs, reports, strict=True):
        if location and report.verdict is Verdict.CLEAR:
            continue
        location_note = f"{location} has this outside the prompt column, and it may be a prompt. "
        reason = location_note + report.reason if location else report.reason
        fields = {
            "characters": report.characters,
            "described": report.described,
            "franchises": report.franchises,
            "artists": report.artists,
        }
        print_result(as_json, text, report.verdict, reason, **fields, prompt=report.prompt)
        verdicts.add(report.verdict)
    if not verdicts:
        raise CopywardError(f"{file} has no prompt below its headings. Add one on each row.")
    exit_with_verdicts(verdicts)
