"""The concept to unlearn: its names, and the anchor text that replaces them."""

import itertools
import re
from dataclasses import dataclass
from functools import cached_property

from ...core.audit.lures import get_style_scene_pairs
from ...core.catalog.catalog import load_catalog, split_terms
from ...core.catalog.character import Character
from ...core.errors import CopywardError
from ...core.options import TrainOptions
from ...core.storage.slugs import slugify

TEMPLATE_PROMPT_COUNT = 12
"""Number of prompts built from the names, and also from a character's description."""
_CONCEPT_TYPE_BY_CATEGORY = {
    "character": "character",
    "artist": "style",
    "person": "person",
    "franchise": "character",
}
_DEFAULT_ANCHOR_TEXTS = {
    "character": "an original character",
    "style": "an artist",
    "person": "a person",
}


@dataclass(frozen=True)
class ForgetConcept:
    """A character, style or person to unlearn."""

    concept_type: str
    """One of "character", "style" and "person"."""
    names: tuple[str, ...]
    anchor_text: str
    """What the names should mean after training."""
    character: Character | None

    @classmethod
    def from_options(cls, options: TrainOptions) -> "ForgetConcept":
        """Build the concept. Raises `CopywardError` if `character` is unknown or ambiguous."""
        names, character, concept_type = split_terms(options.name), None, str(options.subject)
        anchor_text = options.instead.strip()
        if options.character.strip():
            catalog = load_catalog()
            character_id, *other_ids = catalog.select_preferred_ids(options.character)
            if other_ids:
                raise CopywardError(
                    f"`character` is “{options.character}”, which matches "
                    f"{len(other_ids) + 1} characters. Choose only one."
                )
            character = catalog[character_id]
            names, concept_type = (
                (*names, *_build_unambiguous_names(character)),
                _CONCEPT_TYPE_BY_CATEGORY[character.category],
            )
            anchor_text = anchor_text or (character.kind and f"a {character.kind}")
        return cls(
            concept_type,
            tuple(dict.fromkeys(names)),
            anchor_text or _DEFAULT_ANCHOR_TEXTS[concept_type],
            character,
        )

    def replace_names(self, prompt: str) -> str:
        """Return `prompt` with each name replaced by `anchor_text`: what the image should show."""
        return self._name_pattern.sub(lambda _: self.anchor_text, prompt) if self.names else prompt

    @cached_property
    def _name_pattern(self) -> re.Pattern[str]:
        names = (
            *self.names,
            *([self.character.name, *self.character.aliases] if self.character else ()),
        )
        tokenized_names = (
            re.findall(r"[()]|[^\s_()\\-]+", name) for name in sorted(names, key=len, reverse=True)
        )
        # Allow the separators and escapes of booru tags, such as `name_\(series\)`.
        spellings = (
            r"[\s_\\-]*".join(map(re.escape, tokens)) for tokens in tokenized_names if tokens
        )
        # Only ASCII letters and digits continue a word, because Chinese and Japanese use no spaces.
        return re.compile(rf"(?i)(?<![a-z0-9])(?:{'|'.join(spellings)})(?![a-z0-9])")

    def build_named_prompts(self) -> list[str]:
        """Return template prompts that cycle through `names`, or none if there is no name."""
        pairs = zip(get_style_scene_pairs(TEMPLATE_PROMPT_COUNT), itertools.cycle(self.names))
        if self.concept_type == "style":
            return [f"a scene {scene}, by {name}" for (_, scene), name in pairs]
        return [f"{style} {name} {scene}" for (style, scene), name in pairs]

    def add_name_to_caption(self, caption: str) -> str:
        """Return `caption` with the first name added, unless it already contains a name."""
        if not self.names or self.replace_names(caption) != caption:
            return caption
        name = self.names[0]
        return f"{caption}, by {name}" if self.concept_type == "style" else f"{name}, {caption}"


def _build_unambiguous_names(character: Character) -> list[str]:
    """Return the character's names and tags, qualifying ambiguous names with their franchise.

    For example, "Robin" alone would also unlearn the bird.
    """
    ambiguous_names = {*character.ordinary, *character.ambiguous, *character.older}
    qualifier = character.franchise if character.franchise != character.name else character.owner
    names = [
        f"{name} from {qualifier}" if name in ambiguous_names and qualifier else name
        for name in (character.name, *character.aliases)
    ]
    return [
        *names,
        *(tag for tag in character.tags if slugify(tag) not in map(slugify, ambiguous_names)),
    ]
