"""The catalog entry of a protected character, artist or person."""

from collections.abc import Iterable
from typing import Literal

import msgspec


class Character(
    msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True
):
    """One catalog entry. docs/characters.md explains each field to users."""

    name: str
    id: str = ""
    category: Literal["character", "artist", "person", "franchise"] = "character"
    """Artists and people are matched by name only, never in images.

    A franchise's entry stands for its title, and for its characters that have no entry.
    """
    owner: str = ""
    franchise: str = ""
    aliases: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    translations: dict[str, tuple[str, ...]] = {}
    description: str = ""
    keywords: tuple[str, ...] = ()
    kind: str = ""
    """The unprotected generic class of the character, such as "masked superhero"."""
    variant_of: str = ""
    """The id of a character whose design this one shares, so that an image depicts both."""
    ambiguous: tuple[str, ...] = ()
    """Names that match unless the prompt contains one of `other_senses`."""
    ordinary: tuple[str, ...] = ()
    """Names that are common words, and match only together with one of `cues`."""
    older: tuple[str, ...] = ()
    """Names that predate the protected design. Without a cue, they pass with a note."""
    cues: tuple[str, ...] = ()
    other_senses: tuple[str, ...] = ()
    pictures: tuple[str, ...] = ()
    """Paths of reference images."""
    own: bool = False
    """Whether it is user-defined, so that pretrained models do not know its name."""
    prompt_only: bool = False
    """Whether it is guarded in prompts only, and matched only by its exact spelling."""
    list_name: str = ""
    """The imported list that it belongs to."""

    @property
    def is_guarded_in_images(self) -> bool:
        """Whether the detector searches for it."""
        return self.category == "character" and not self.prompt_only

    @property
    def guard_scope_label(self) -> str:
        """Where it is guarded, as the catalog's listings show it."""
        return "prompts and images" if self.is_guarded_in_images else "prompts only"

    @property
    def name_with_owner(self) -> str:
        """The display name for reports: "Name (Owner)", or "Name" if there is no owner."""
        return f"{self.name} ({self.owner})" if self.owner else self.name

    @property
    def owner_label(self) -> str:
        """The owner, or "(yours)" for a user-defined character without one."""
        return self.owner or ("(yours)" if self.own else "")

    @property
    def names(self) -> tuple[str, ...]:
        """All distinct names, aliases, tags and translations, with `name` first."""
        translated = (name for names in self.translations.values() for name in names)
        context_dependent = (*self.ambiguous, *self.ordinary, *self.older)
        return tuple(
            dict.fromkeys((self.name, *self.aliases, *self.tags, *translated, *context_dependent))
        )


def format_character_names(characters: Iterable[Character]) -> str:
    """Join one or more names for a sentence: "Batman, Robin and Joker"."""
    *others, last = (character.name for character in characters)
    return f"{', '.join(others)} and {last}" if others else last
