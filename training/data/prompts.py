"""Build the forget prompts, which reproduce the concept, and the retain prompts."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from ...core.audit.lures import build_description_prompts, get_style_scene_pairs
from ...core.catalog.catalog import load_negative_labels
from ...core.errors import CopywardError
from .concept import TEMPLATE_PROMPT_COUNT, ForgetConcept

# Embeddings are kept in memory, at 0.3 MB a prompt for SDXL.
MAX_PROMPTS = 2_000
_MAX_CAPTIONS = 500


@dataclass(frozen=True)
class TrainingPrompts:
    """The prompts to unlearn, and those whose images must not change."""

    forget_prompts: list[str]
    retain_prompts: list[str]

    @classmethod
    def from_concept(
        cls,
        concept: ForgetConcept,
        captions: Sequence[str],
        user_prompts: Sequence[str],
        retain_prompts: Sequence[str],
    ) -> "TrainingPrompts":
        """Combine the user's prompts with the captions and the concept's template prompts.

        Args:
            retain_prompts: If empty, a built-in list is used.

        Raises:
            CopywardError: Every retain prompt is a forget prompt or contains one of the names.
        """
        caption_prompts = [*map(concept.add_name_to_caption, captions)]
        explicit_prompts = [*user_prompts, *concept.build_named_prompts()]
        # A caption without the name can reproduce a character, but not a style or a face.
        if concept.concept_type == "character":
            caption_prompts += captions
            if concept.character and concept.character.description:
                explicit_prompts += build_description_prompts(
                    concept.character, TEMPLATE_PROMPT_COUNT
                )
        forget_prompts = _sample_unique_prompts(
            [*explicit_prompts, *_sample_unique_prompts(caption_prompts, _MAX_CAPTIONS)]
        )
        retain_prompts = list(retain_prompts) or _build_default_retain_prompts()
        retain_prompts = [
            prompt
            for prompt in retain_prompts
            if prompt not in forget_prompts and concept.replace_names(prompt) == prompt
        ]
        if not retain_prompts:
            raise CopywardError(
                "Every prompt in `other_prompts` is also a prompt to unlearn, or contains the "
                "name. Give unrelated prompts."
            )
        return cls(forget_prompts, _sample_unique_prompts(retain_prompts))


def _build_default_retain_prompts() -> list[str]:
    labels = load_negative_labels()
    scenes = get_style_scene_pairs(len(labels))
    return [f"{label} {scene}" for label, (_, scene) in zip(labels, scenes, strict=True)]


def _sample_unique_prompts(prompts: Sequence[str], max_count: int | None = None) -> list[str]:
    """Return up to `max_count` distinct prompts, shuffled independently of the input order."""
    unique_prompts = sorted(set(prompts))
    return random.Random(0).sample(unique_prompts, len(unique_prompts))[:max_count]
