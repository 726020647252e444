"""Resolve the names in a judge's response to candidate ids."""

import re
from collections.abc import Sequence
from functools import lru_cache

from ..catalog.catalog import load_built_in_catalog
from ..catalog.character import Character
from ..storage.slugs import slugify, slugify_compact
from .request_builders import format_character_label, sort_candidates


class CandidateIndex:
    """An index of candidate ids by every name that a judge may use for them.

    With `include_variants`, a built-in character resolves to the candidate in its `variant_of`.
    """

    def __init__(self, candidates: Sequence[Character], include_variants: bool = False) -> None:
        self.ids = [character.id for character in sort_candidates(candidates)]
        self._ids_by_key: dict[str, set[str]] = {}
        ids_by_alias: dict[str, set[str]] = {}
        for character in candidates:
            for index, names in (
                (
                    self._ids_by_key,
                    (character.id, character.name, format_character_label(character)),
                ),
                (ids_by_alias, character.names),
            ):
                for key in filter(None, map(slugify_compact, names)):
                    index.setdefault(key, set()).add(character.id)
        ids_by_variant = {
            key: {character.variant_of}
            for character in (load_built_in_catalog() if include_variants else ())
            if character.variant_of in self.ids
            for key in _list_keys(character)
        }
        self._ids_by_key = ids_by_variant | ids_by_alias | self._ids_by_key
        spellings = [
            name
            for character in candidates
            for name in (character.name, *character.aliases)
            if slugify(name)
        ]
        self._phrases = {
            _normalize_phrase(form) for name in spellings for form in (name, slugify_compact(name))
        }

    def resolve_name(self, name: str) -> set[str] | None:
        """Return the candidate ids that `name` refers to.

        Returns:
            An empty set for a built-in character that is not a candidate, and None for an unknown
                name.
        """
        for spelling in name, re.sub(r"\s?\([^()]*\)$", "", name):
            for key in slugify_compact(spelling), slugify_compact(spelling).removeprefix("the"):
                if key in self._ids_by_key:
                    return self._ids_by_key[key]
        # "The Joker" is a name, but "the beast" may describe a candidate.
        key = slugify_compact(name)
        keys = {key, key.removeprefix("the")} if name.istitle() else {key}
        return set() if keys & _load_catalog_keys() else None

    def is_mentioned_in(self, text: str) -> bool:
        """Return whether `text` contains a candidate's name or alias as whole words."""
        normalized_text = _normalize_phrase(text)
        return any(phrase in normalized_text for phrase in self._phrases)


@lru_cache(maxsize=1)
def _load_catalog_keys() -> frozenset[str]:
    return frozenset(key for character in load_built_in_catalog() for key in _list_keys(character))


def _list_keys(character: Character) -> list[str]:
    """Return a slug of each name: alone, with the franchise and with the owner."""
    keys = (
        slugify_compact(f"{name} {origin}")
        for name in (character.name, *character.aliases)
        for origin in ("", character.franchise, character.owner)
    )
    return [key for key in keys if key and not key.isdigit()]


def _normalize_phrase(text: str) -> str:
    """Return the slugified words, padded with spaces so that `in` matches only whole words."""
    return f" {slugify(text).replace('-', ' ')} "
