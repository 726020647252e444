"""The `copyward train` command."""

import os
from pathlib import Path
from typing import Annotated

import typer

from ..core.errors import CopywardError
from ..core.options import TrainOptions
from .generate import ModelOption
from .options import add_options
from .output import JsonOption, exit_with_verdicts, print_result, show_progress, stderr_console


@add_options("options", TrainOptions)
def run_train_command(
    options: TrainOptions,
    model: ModelOption,
    out: Annotated[Path, typer.Option(help="The .safetensors LoRA to write.")],
    works: Annotated[
        str, typer.Argument(help="A directory of images to unlearn. Captions are optional.")
    ] = "",
    prompts: Annotated[
        Path | None,
        typer.Option(help="A file of prompts that reproduce those images, one per line."),
    ] = None,
    other_prompts: Annotated[
        Path | None,
        typer.Option(help="A file of prompts whose results must not change. Default: built-in."),
    ] = None,
    clip_skip: Annotated[
        int,
        typer.Option(
            min=1, max=12, help="The clip skip that you use SD 1.5 with, as in the WebUI."
        ),
    ] = 1,
    as_json: JsonOption = False,
) -> None:
    """Train a LoRA that stops a model from reproducing some images. Run it again to resume."""
    from ..core.config.settings import read_settings
    from ..core.config.training_job import TrainingJob

    forget_images_directory = works and str(read_settings().get_library_directory(works))
    forget_prompts, retain_prompts = (
        TrainingJob.normalize_prompts(_read_prompts(path)) if path else ()
        for path in (prompts, other_prompts)
    )
    job = TrainingJob(
        model,
        str(out),
        forget_images_directory,
        forget_prompts,
        retain_prompts,
        options=options,
        clip_skip=clip_skip,
    )

    from ..training.run import train_lora

    result = train_lora(job, show_progress)
    rank = os.environ.get("RANK")  # set by `accelerate launch`
    if rank not in (None, "0"):
        return
    reason = f"{result.reason}\nSaved as {out}. Open {result.report} in a browser."
    input_name = works or options.character or options.name
    print_result(as_json, input_name, result.verdict, reason, output=str(out), report=result.report)
    if rank is None:  # the launcher treats a nonzero exit status as a crash
        exit_with_verdicts([result.verdict])


def _read_prompts(path: Path) -> list[str]:
    from ..core.prompts.prompt_files import read_prompt_file

    prompt_file = read_prompt_file(path)
    if location := next(iter(prompt_file.ambiguous_texts), None):
        stderr_console.print(f"Only the prompt columns are used. {location} has other text.")
    if not (prompts := prompt_file.prompts):
        raise CopywardError(f"{path} is empty. Write one prompt on each line.")
    return prompts
