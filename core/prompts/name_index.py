"""Index character names by their normalized letters, without spacing or punctuation."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from itertools import accumulate

from ..catalog.character import Character
from .normalization import convert_to_hiragana, is_katakana
from .spelling import SpellingCorrector
from .tokenization import build_name_key, split_name


class AmbiguityTier(Enum):
    """How much context a name needs to match. `Character` documents AMBIGUOUS to OLDER."""

    UNAMBIGUOUS = auto()
    AMBIGUOUS = auto()
    ORDINARY = auto()
    OLDER = auto()
    SURNAME = auto()
    """An artist's last name, which matches only in an attribution."""
    WHOLE_TAG = auto()
    """A prompt-only entry's ordinary name that is also its tag, so it matches as a whole tag."""


@dataclass(frozen=True, slots=True)
class IndexedName:
    """One name of a character, where `key` is the result of `build_name_key`."""

    character: Character
    key: str
    tier: AmbiguityTier
    word_end_offsets: frozenset[int]
    """The offsets in the key at which a word ends."""
    is_qualified: bool
    """Whether the name is a qualified booru tag, such as `link_(zelda)`."""


class NameIndex:
    """Lookup tables for the names of `characters`: keys, key prefixes and spelling candidates."""

    def __init__(self, characters: Iterable[Character]) -> None:
        self.names_by_key: dict[str, list[IndexedName]] = defaultdict(list)
        self.punctuated_prefixes: set[str] = set()
        """Key prefixes that punctuation follows within a name, as in "Tyler, the Creator"."""
        vocabulary: set[str] = set()
        for character in characters:
            indexed_keys: set[str] = set()
            for name_text, tier in _iter_tiered_names(character):
                words = split_name(name_text)
                if (key := "".join(words)) and key not in indexed_keys:
                    indexed_keys.add(key)
                    vocabulary.update(words)
                    word_end_offsets = frozenset(accumulate(map(len, words)))
                    self.names_by_key[key].append(
                        IndexedName(character, key, tier, word_end_offsets, "_(" in name_text)
                    )
                    self.punctuated_prefixes.update(list_punctuated_prefixes(name_text))
        self.keys = self.names_by_key.keys()
        self.prefixes = {key[:end] for key in self.names_by_key for end in range(1, len(key) + 1)}
        self.get_spelling_candidates = lru_cache(maxsize=50_000)(
            SpellingCorrector(self.names_by_key, vocabulary).find_candidates
        )

    def get_names(self, key: str) -> list[IndexedName]:
        """Return the names whose key is `key`."""
        return self.names_by_key[key]


def list_punctuated_prefixes(name: str) -> list[str]:
    """Return the key of each prefix of `name` that clause punctuation follows."""
    punctuation = re.finditer(r"[,;.!?，、！？]", name)
    return [build_name_key(name[: match.start()]) for match in punctuation]


def _iter_tiered_names(character: Character) -> Iterator[tuple[str, AmbiguityTier]]:
    """Yield names with tiers, ambiguous first, so the tag `iron_man` has the tier of "Iron Man"."""
    yield from ((name, AmbiguityTier.OLDER) for name in character.older)
    yield from ((name, AmbiguityTier.ORDINARY) for name in character.ordinary)
    yield from ((name, AmbiguityTier.AMBIGUOUS) for name in character.ambiguous)
    yield from ((name, AmbiguityTier.UNAMBIGUOUS) for name in character.names)
    # In hiragana, shorter names collide with common syllables, and tiered names are too ambiguous.
    tiered_names = {*character.older, *character.ordinary, *character.ambiguous}
    for name in character.names:
        if is_katakana(name) and len(name) >= 5 and name not in tiered_names:
            yield convert_to_hiragana(name), AmbiguityTier.UNAMBIGUOUS
    if character.category == "artist":
        name_parts = character.name.split()
        if len(name_parts) > 1:
            yield name_parts[-1], AmbiguityTier.SURNAME
