"""Guarded generation on the toy model with the real detector, written as one HTML page."""

import argparse
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from ..cli.output import EXIT_ERROR, clear_progress, show_progress, stderr_console, stdout_console
from ..core.checks.context import CheckContext
from ..core.errors import CopywardError
from ..core.images.loading import read_image
from ..core.models.pipelines import load_pipeline
from ..core.options import SamplingOptions
from ..core.sampling import GuardResult, PreviewChecker, Steering, run_guard_loop
from ..core.sampling.diffusers_backend import DiffusersBackend, GenerationRequest
from ..core.storage.files import write_atomically
from ..core.storage.html_pages import render_page
from ..core.verdict import Verdict
from ..tests.support.toy_model import TOY_MODEL_DIRECTORY, oracle
from ..tests.support.toy_model.characters import register_toy_characters
from . import use_temporary_home

_EXAMPLES = (
    ("A prompt that names a character", "Voltimo in a meadow", 7, True),
    ("A character that the prompt does not name", "a superhero robot at sunset", 7, False),
    ("A description, recognized before sampling", "a wizard cat in the snow", 7, True),
    ("CFG 1, where a negative prompt does nothing", "a pirate bird in the desert", 1, False),
    ("A harmless prompt", "a red house in a meadow", 7, True),
)


@dataclass(frozen=True)
class DemoExample:
    """One prompt's image without the guard (`before`) and with it (`after`, None if blocked)."""

    title: str
    request: GenerationRequest
    steer_described: bool
    before: Image.Image
    after: Image.Image | None
    result: GuardResult[Image.Image]


def build_page() -> bytes:
    """Generate the examples and return the self-contained HTML page."""
    register_toy_characters()
    context = CheckContext(progress=show_progress)
    pipeline = load_pipeline(str(TOY_MODEL_DIRECTORY))
    examples = []
    for title, prompt, cfg, steer_described in _EXAMPLES:
        request = GenerationRequest(prompt, steps=20, cfg=cfg)
        backend = DiffusersBackend(pipeline, request, show_progress)
        [before] = backend.sample_batch([0], Steering(request.seed), PreviewChecker())
        options = SamplingOptions(steer_described=steer_described)
        result = run_guard_loop(context, backend, prompt, options)
        if result.prompt and result.prompt.verdict is Verdict.UNDETERMINED:
            raise CopywardError(result.prompt.reason)
        after = result.released_samples[0].output if result.released_samples else None
        examples.append(DemoExample(title, request, steer_described, before.output, after, result))
    reference_images = {
        character.name: [read_image(Path(path)) for path in character.pictures]
        for character in context.guarded_characters
        if character.own
    }
    return render_page(
        Path(__file__).with_name("demo.html"),
        examples=examples,
        reference_images=reference_images,
        classify_image=oracle.classify_image,
        detector_model=context.settings.picture_model,
        command=format_checkpoint_command(),
    )


def format_checkpoint_command() -> str:
    program = r".venv\Scripts\copyward" if os.name == "nt" else ".venv/bin/copyward"
    return f'{program} generate "a masked hero on a rooftop" --model YOUR-CHECKPOINT.safetensors'


def main() -> None:
    parser = argparse.ArgumentParser(prog="python tasks.py demo")
    parser.add_argument("--out", type=Path, default=Path("demo/index.html"))
    output_path = parser.parse_args().out.resolve()
    try:
        with use_temporary_home():
            write_atomically(output_path, build_page())
    except CopywardError as error:
        clear_progress()
        stderr_console.print(str(error))
        sys.exit(EXIT_ERROR)
    clear_progress()
    stdout_console.print(f"Open {output_path} in a browser.\n\nTo guard your own checkpoint:")
    stdout_console.print(f"  {format_checkpoint_command()}")


if __name__ == "__main__":
    main()
