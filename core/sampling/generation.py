"""Guarded generation with a diffusers pipeline, for the CLI and the Python API."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from PIL import Image

from ..checks.context import CheckContext
from ..checks.prompt_checker import PromptReport
from ..options import SamplingOptions
from ..verdict import Verdict, get_worst_verdict
from . import run_guard_loop
from .generation_log import record_generation

if TYPE_CHECKING:
    from .diffusers_backend import GenerationRequest


@dataclass(frozen=True)
class Generated:
    """The result of guarded generation for one prompt and seed."""

    verdict: Verdict
    """The worse of the prompt's verdict and the image's."""
    reason: str
    picture: Image.Image | None = None
    """None if the prompt was refused or the image withheld."""
    characters: tuple[str, ...] = ()
    """The ids that the prompt names, and those detected in the last attempt."""
    seed: int | None = None
    """The last attempt's seed. It differs from the requested seed if a retry changed it."""
    steered_from: tuple[str, ...] = ()
    """The ids that the last attempt was steered away from."""

    @classmethod
    def from_refusal(cls, prompt: PromptReport) -> "Generated":
        """Return the result for a refused prompt."""
        return cls(prompt.verdict, prompt.summary, characters=prompt.characters)


def generate_image(
    context: CheckContext,
    pipeline: Any,
    request: "GenerationRequest",
    sampling: SamplingOptions | None,
) -> Generated:
    """Run the guard loop on `pipeline`, and append the outcome to the generation log.

    Raises:
        ModelError: If the pipeline fails, or images cannot be checked.
    """
    from .diffusers_backend import DiffusersBackend

    backend = DiffusersBackend(pipeline, request, context.progress)
    result = record_generation(context, run_guard_loop(context, backend, request.prompt, sampling))
    assert result.prompt
    if not result.outcomes:
        return Generated.from_refusal(result.prompt)
    last_attempt, released_sample = result.outcomes[0].attempts[-1], result.released_samples.get(0)
    return Generated(
        get_worst_verdict(result.verdicts),
        result.reason,
        released_sample.output if released_sample else None,
        result.prompt.characters + last_attempt.report.characters,
        last_attempt.steering.seed,
        last_attempt.steering.character_ids,
    )
