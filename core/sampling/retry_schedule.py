"""The retry schedule: steering stages in increasing order of how much they change the image."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..catalog.character import Character, format_character_names
from ..options import SamplingOptions
from ..prompts.descriptions import remove_traits

_SEED_STRIDE = 1_000_003  # not 1, because the user's next image is likely to use seed + 1
_STRENGTH_LABELS = ("by name", "by name and traits", "by name and traits, harder")


@dataclass(frozen=True)
class Steering:
    """The changes that a backend applies to the user's request for one attempt."""

    seed: int
    character_ids: tuple[str, ...] = ()
    """The ids of the characters to steer away from."""
    negative_prompt: str = ""
    """The terms to add to the user's negative prompt."""
    nag_level: int = 0
    """The strength of NAG away from `negative_prompt`, which needs no CFG. 0 disables it."""
    prompt: str | None = None
    """A replacement for the positive prompt, or None to keep it."""
    summary: str = "no steering"


@dataclass(frozen=True)
class RetryStage:
    """One stage of the retry schedule, independent of the characters."""

    strength: int
    """0 uses only the name as the negative prompt, as in the paper. 1 and 2 add the traits."""
    nag_level: int
    seed_offset: int = 0
    rewrite_prompt: bool = False
    is_noop: bool = False
    """Whether the stage has no effect: the paper's method at CFG 1."""

    def build_steering(
        self, characters: Sequence[Character], seed: int, prompt: str | None
    ) -> Steering:
        """Return this stage's steering away from `characters`, for the user's seed and prompt."""
        seed = (seed + self.seed_offset * _SEED_STRIDE) % 2**64
        if not characters:
            return Steering(seed, summary=f"on seed {seed}")
        traits = [keyword for c in characters for keyword in c.keywords] if self.strength else []
        names = format_character_names(characters)
        summary = f"steered away from {names} {_STRENGTH_LABELS[self.strength]}"
        if self.is_noop:
            summary = f"{names} as the negative, which does nothing at CFG 1"
        if self.seed_offset:
            summary += f", on seed {seed}"
        rewritten_prompt = (
            remove_traits(prompt, characters) if self.rewrite_prompt and prompt else None
        )
        if rewritten_prompt:
            summary += f", with the prompt rewritten as “{rewritten_prompt}”"
        negative_prompt = ", ".join([*(c.name for c in characters), *traits])
        return Steering(
            seed,
            tuple(c.id for c in characters),
            negative_prompt,
            self.nag_level,
            rewritten_prompt,
            summary,
        )


def build_retry_schedule(
    options: SamplingOptions, max_attempts: int, uses_negative: bool, has_prompt: bool
) -> list[RetryStage]:
    """Return at most `max_attempts` stages.

    The seed and the prompt determine the composition, so the stages that change them come last.
    """
    if options.method == "paper":
        return [RetryStage(0, 0, is_noop=not uses_negative)][:max_attempts]
    # Without CFG the negative prompt has no effect, so even the first stage needs NAG.
    min_nag_level = 0 if uses_negative else 1
    stages = [
        RetryStage(strength, strength + min_nag_level) for strength in range(len(_STRENGTH_LABELS))
    ]
    middle_stage = stages[1]
    if options.new_seed:
        stages += [
            RetryStage(middle_stage.strength, middle_stage.nag_level, seed_offset=seed_offset)
            for seed_offset in range(1, max_attempts + 1)
        ]
    if options.rewrite_prompt and has_prompt and max_attempts > 1:
        return [
            *stages[: max_attempts - 1],
            RetryStage(middle_stage.strength, middle_stage.nag_level, rewrite_prompt=True),
        ]
    return stages[:max_attempts]
