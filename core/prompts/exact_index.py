"""Index the thousands of prompt-only entries by exact spelling, with little work at start-up."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from itertools import accumulate
from typing import Any

from ..catalog import english
from ..catalog.character import Character
from .name_index import AmbiguityTier, IndexedName, list_punctuated_prefixes
from .normalization import deobfuscate_word, normalize_word
from .spelling import MatchType, SpellingCandidate
from .tokenization import build_name_key, split_name

# For a plain ASCII name, `bytes.translate` gives `build_name_key` twenty times faster.
_LOWERCASE = bytes(range(256)).lower()
_SEPARATORS = b" _-():'/&"


class _KeyPrefixes:
    """The set of all prefixes of `keys`, which is searched and never built."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._sorted_keys = [*sorted(keys), "\U0010ffff"]

    def __contains__(self, prefix: Any) -> bool:
        return self._sorted_keys[bisect_left(self._sorted_keys, prefix)].startswith(prefix)


class ExactNameIndex:
    """A `MentionIndex` with no typo correction.

    Among so many names, almost any invented word is one edit away from one of them.
    """

    def __init__(self, characters: Iterable[Character]) -> None:
        self._spellings_by_key: dict[str, list[tuple[Character, str]]] = defaultdict(list)
        self.franchises_by_qualifier: dict[str, Character] = {}
        self.punctuated_prefixes: set[str] = set()
        for character in characters:
            names = {character.name, *character.aliases, *character.ordinary}
            if character.category == "franchise":
                self._add_qualifiers(character, names)
            else:
                names.update(character.tags)
            for name in names:
                key = name.encode().translate(_LOWERCASE, _SEPARATORS).decode()
                if not (key.isascii() and key.isalnum()):
                    key = build_name_key(name)
                    self.punctuated_prefixes.update(list_punctuated_prefixes(name))
                self._spellings_by_key[key].append((character, name))
        self.keys = self._spellings_by_key.keys()
        self.prefixes = _KeyPrefixes(self.keys)
        self.get_spelling_candidates = lru_cache(maxsize=50_000)(self._find_spellings)
        self._names_by_key: dict[str, list[IndexedName]] = {}

    def _add_qualifiers(self, franchise: Character, titles: Iterable[str]) -> None:
        """Index a franchise's qualifiers, which take precedence over any franchise's titles."""
        for qualifier in franchise.tags:
            self.franchises_by_qualifier[build_name_key(qualifier)] = franchise
        for title in titles:
            self.franchises_by_qualifier.setdefault(build_name_key(title), franchise)

    def get_names(self, key: str) -> list[IndexedName]:
        """Return one name for each entry that has a spelling with `key`."""
        if key not in self._names_by_key:
            spellings_by_id: dict[str, tuple[Character, list[str]]] = {}
            for character, name in self._spellings_by_key[key]:
                spellings_by_id.setdefault(character.id, (character, []))[1].append(name)
            entries = spellings_by_id.values()
            self._names_by_key[key] = [_build_indexed_name(key, *entry) for entry in entries]
        return self._names_by_key[key]

    @staticmethod
    def _find_spellings(raw_text: str) -> tuple[SpellingCandidate, ...]:
        texts = [normalize_word(raw_text)]
        # `deobfuscate_word` also reads "rn" as "m", which would turn plain names into others.
        if not (raw_text.isascii() and raw_text.isalpha()) and not english.is_word(texts[0]):
            texts += sorted(text for text in deobfuscate_word(raw_text) if len(text) > 4)
        return tuple(SpellingCandidate(text, MatchType.EXACT) for text in texts if text)


def _build_indexed_name(key: str, character: Character, spellings: list[str]) -> IndexedName:
    if not any(name in character.ordinary for name in spellings):
        tier = AmbiguityTier.UNAMBIGUOUS
    elif character.category != "franchise" and any(name in character.tags for name in spellings):
        tier = AmbiguityTier.WHOLE_TAG
    else:
        tier = AmbiguityTier.ORDINARY
    word_end_offsets = frozenset(
        offset for name in spellings for offset in accumulate(map(len, split_name(name)))
    )
    is_qualified = all("(" in name for name in spellings)
    return IndexedName(character, key, tier, word_end_offsets, is_qualified)
