"""Map a prompt word to the name words that it may be an obfuscation, plural or typo of."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

from rapidfuzz import process
from rapidfuzz.distance import OSA

from ..catalog import english
from .normalization import deobfuscate_word, normalize_word

_MAX_WORD_LENGTH = 48
_PHONETIC_RULES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        ("ph", "f"),
        ("ck|q|c(?![hei])", "k"),
        ("z", "s"),
        ("ie$|ee|e?y", "i"),
        ("oo|(?:ew|ou)$", "u"),
        (r"(.)\1+", r"\1"),
    ]
]
_ROMAJI_PATTERN = re.compile(r"(?:(?:[kgnhbpmr]y|[sc]h|ts|kk|tt|[kgsztdnhfbpmyrwj])?[aiueo])+")
_KEYBOARD_ROWS = "qwertyuiop asdfghjkl zxcvbnm"
# Applied to normalized words, where й is и. Names that end in о, е, и or у do not decline.
_RUSSIAN_NOMINATIVE_PATTERN = re.compile("(?:ыи|ии|ая|ое|[аяь])$|(?<=[бвгджзклмнпрстфхцчшщ])$")
_RUSSIAN_CASE_ENDINGS = (
    "а я у ю е ы и ом ем ои еи ью ов ев ам ами ах ого его ому ему ым им ую ых ые"
)


class MatchType(IntEnum):
    """How closely a prompt word matches a name word. Lower values are closer."""

    EXACT = 0
    PLURAL = 1
    """Valid only for the last word of a name."""
    EMBEDDED = 2
    """Concatenated with other text, as in `batmanxl`."""
    TYPO = 3
    LOOSE = 4
    """Too distant to match alone: another word of the name must be spelled correctly."""


class SpellingCandidate(NamedTuple):
    """A normalized word that a prompt word may represent."""

    text: str
    match_type: MatchType


class SpellingCorrector:
    """Finds spelling candidates among the name keys `keys` and their individual `words`.

    A word counts as a typo only if it is neither a dictionary word nor a personal name, and is
    within a small edit distance of a name word.
    """

    def __init__(self, keys: Iterable[str], words: Iterable[str]) -> None:
        self._name_keys = frozenset(keys)
        self._vocabulary = self._name_keys.union(words)
        self._words_by_initial: dict[str, list[str]] = defaultdict(list)
        self._words_by_initial_typo: dict[str, list[str]] = defaultdict(list)
        self._words_by_inflection: dict[str, list[str]] = defaultdict(list)
        for word in sorted(self._vocabulary):
            if len(word) >= 3 and word[0] < "\u0530":  # Latin, Greek and Cyrillic
                self._words_by_initial[word[0]].append(word)
                for misspelling in word[1:], word[1] + word[0] + word[2:]:
                    self._words_by_initial_typo[misspelling].append(word)
            stem, is_declinable = _RUSSIAN_NOMINATIVE_PATTERN.subn("", word, count=1)
            if is_declinable and len(stem) >= 3:
                for ending in _RUSSIAN_CASE_ENDINGS.split():
                    self._words_by_inflection[stem + ending].append(word)
        self._long_keys = sorted(key for key in self._name_keys if len(key) >= 9 and key.isascii())

    def find_candidates(self, raw_text: str) -> tuple[SpellingCandidate, ...]:
        """Return each word that `raw_text` may represent, with its closest match type."""
        best_match_types: dict[str, MatchType] = {}
        for text, match_type in self._iter_candidates(raw_text):
            if text:
                best_match_types[text] = min(match_type, best_match_types.get(text, match_type))
        return tuple(SpellingCandidate(*item) for item in best_match_types.items())

    def _iter_candidates(self, raw_text: str) -> Iterator[tuple[str, MatchType]]:
        normalized = normalize_word(raw_text)
        if normalized in english.ABBREVIATIONS:
            yield english.ABBREVIATIONS[normalized], MatchType.LOOSE
        spellings = [normalized]
        if len(normalized) <= 2 or not english.is_word(normalized):
            spellings += sorted(deobfuscate_word(raw_text))
        for text in spellings:
            yield text, MatchType.EXACT
            yield from ((word, MatchType.EXACT) for word in self._words_by_inflection.get(text, ()))
            yield from ((word, MatchType.PLURAL) for word in english.list_singular_forms(text))
        if len(normalized) < 3 or any(text in self._name_keys for text in spellings):
            return
        if any(english.is_word(text) or text in english.PERSONAL_NAMES for text in spellings):
            if not english.is_common_word(normalized):
                yield from ((word, MatchType.LOOSE) for word in self._find_homophones(normalized))
            return
        # An accented word is probably not English: "misión" is not a typo of Minion.
        is_accented = re.search("[À-ž]", raw_text) is not None
        for text in spellings:
            text = re.sub(r"(.)\1{2,}", r"\1\1", text)
            if len(text) <= _MAX_WORD_LENGTH:
                yield from ((word, MatchType.EMBEDDED) for word in self._find_embedded_words(text))
                if not is_accented:
                    yield from self._find_corrections(text)

    def _find_embedded_words(self, text: str) -> Iterator[str]:
        if not text.isalpha():
            yield from (
                letter_run
                for letter_run in re.findall(r"[^\W\d]{3,}", text)
                if letter_run in self._vocabulary
            )
        for split_index in range(1, len(text)):
            for word, remainder in (
                (text[:split_index], text[split_index:]),
                (text[split_index:], text[:split_index]),
            ):
                if word not in self._vocabulary or (len(word) < 3 and not remainder[0].isalpha()):
                    continue
                # Short names occur by coincidence inside longer words: Panasonic, Marioneta.
                is_distinctive = len(word) >= 6 and word in self._name_keys and len(remainder) >= 3
                if english.MODEL_AFFIX.fullmatch(remainder) or (
                    is_distinctive and self._is_plausible_affix(remainder)
                ):
                    yield word

    def _is_plausible_affix(self, text: str) -> bool:
        text = english.MODEL_AFFIX.sub("", text) if not english.is_word(text) else text
        return english.is_common_word(text) or text in self._name_keys or text == "esque"

    def _find_homophones(self, text: str) -> list[str]:
        homophones = (
            word
            for word in self._find_similar_words(text, 2)
            if _build_phonetic_key(word) == _build_phonetic_key(text)
        )
        return [word for word in homophones if len(word) >= 5 or text.startswith(word)]

    def _find_similar_words(self, text: str, max_distance: int) -> list[str]:
        """Return the name words within `max_distance` edits that have the same initial.

        The first letter is rarely mistyped, and changing it turns a short word into another word.
        """
        return _find_within_distance(text, self._words_by_initial.get(text[0], []), max_distance)

    def _find_corrections(self, text: str) -> Iterator[tuple[str, MatchType]]:
        yield from ((word, MatchType.LOOSE) for word in self._words_by_initial_typo.get(text, ()))
        for word in (
            *self._find_similar_words(text, 3),
            *_find_within_distance(text, self._long_keys, 1),
        ):
            distance = OSA.distance(text, word)
            if not text.isascii():  # Without a dictionary, only a long word is safe to correct.
                if distance == 1 and len(word) >= 8:
                    yield word, MatchType.TYPO
            elif _is_other_japanese_name(text, word, distance):
                if distance == 1:
                    yield word, MatchType.LOOSE
            elif _is_likely_typo(text, word) or (
                distance <= _get_max_typo_distance(word) and not english.is_compound(text)
            ):
                yield word, MatchType.TYPO
            elif distance == 1:
                yield word, MatchType.LOOSE


def _is_other_japanese_name(text: str, word: str, distance: int) -> bool:
    """Return whether `text` is a short romanized name of its own, as Naruko is beside Naruto."""
    if len(word) > 6 or not _ROMAJI_PATTERN.fullmatch(text):
        return False
    return distance > 1 or _build_phonetic_key(text) != _build_phonetic_key(word)


def _get_max_typo_distance(word: str) -> int:
    if len(word) >= 11:
        return 2
    return 1 if len(word) >= 6 else 0


def _find_within_distance(text: str, words: list[str], max_distance: int) -> list[str]:
    matches = process.extract(
        text, words, scorer=OSA.distance, score_cutoff=max_distance, limit=None
    )
    return [word for word, _, _ in matches]


@lru_cache(maxsize=10_000)
def _build_phonetic_key(text: str) -> str:
    for pattern, replacement in _PHONETIC_RULES:
        text = pattern.sub(replacement, text)
    return text


def _collapse_repeats(text: str) -> str:
    return re.sub(r"(.)\1+", r"\1", text)


def _is_likely_typo(raw_text: str, word: str) -> bool:
    """Return whether `raw_text` is a phonetic spelling or a keyboard error of `word`.

    A keyboard error is a doubled, omitted, transposed or adjacent key.
    """
    if len(word) < 4 or (len(word) < 6 and len(raw_text) < len(word)):
        return False
    if _build_phonetic_key(raw_text) == _build_phonetic_key(word) or _collapse_repeats(
        raw_text
    ) == _collapse_repeats(word):
        return True
    if OSA.distance(raw_text, word) != 1:
        return False
    if len(raw_text) != len(word):
        return 8 <= len(raw_text) < len(word)
    mismatches = [
        actual + expected
        for actual, expected in zip(raw_text, word, strict=True)
        if actual != expected
    ]
    is_adjacent_key = mismatches[0] in _KEYBOARD_ROWS or mismatches[0][::-1] in _KEYBOARD_ROWS
    return len(mismatches) == 2 or (len(word) >= 6 and is_adjacent_key)
