"""Recognize the conventions of booru-style prompts: whole tags, qualifiers and `original`."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from ..catalog import english
from .artist_credits import ArtistCredit, find_artist_credits
from .tokenization import TokenizedPrompt, Word, build_name_key

_QUALIFIER_PATTERN = re.compile(r"(?P<opener>[ _]{0,3}\\?\()(?P<text>[^()\\,\n]{1,60})\\?\)")
_SUBJECT_COUNT_PATTERN = re.compile(r"\d(?:girl|boy|other)s?|solo")
_MAX_TAG_NAME_WORD_COUNT = 4
_MAX_QUALIFIER_OFFSET = 130  # characters of earlier qualifiers, which keeps matching linear


class Qualifier(NamedTuple):
    """The parenthesized suffix of a tag, as in `link \\(zelda\\)` or `link_(zelda)`."""

    key: str
    """The name key of its text."""
    last_name_word: Word
    """The word before the tag's first qualifier."""
    start: int
    end: int
    is_tag_syntax: bool
    """Whether it is escaped or follows an underscore. Bare parentheses may only add emphasis."""


class TagContext:
    """The tags and artist credits of one prompt, computed on first use."""

    def __init__(self, prompt: TokenizedPrompt) -> None:
        self._prompt = prompt

    @cached_property
    def artist_credits(self) -> list[ArtistCredit]:
        """Every credited name."""
        return list(find_artist_credits(self._prompt))

    @cached_property
    def _credits_by_word_index(self) -> dict[int, ArtistCredit]:
        return {
            index: credit
            for credit in self.artist_credits
            for index in range(credit.first_word.index, credit.last_word.index + 1)
        }

    def find_enclosing_credit(self, words: Sequence[Word]) -> ArtistCredit | None:
        """Return the credited name that contains all of `words`, if there is one."""
        credit = self._credits_by_word_index.get(words[0].index)
        return credit if credit and words[-1].index <= credit.last_word.index else None

    @cached_property
    def qualifiers(self) -> list[Qualifier]:
        """Every qualifier that follows a word or another qualifier."""
        if "(" not in self._prompt.text:
            return []
        word_by_end = {word.end: word for word in self._prompt.words}
        qualifiers = []
        for match in _QUALIFIER_PATTERN.finditer(self._prompt.text):
            word = word_by_end.get(match.start())
            if word and match.start() - word.end <= _MAX_QUALIFIER_OFFSET:
                word_by_end[match.end()] = word
                is_tag_syntax = match["opener"].strip() != "("
                key = build_name_key(match["text"])
                qualifiers.append(Qualifier(key, word, *match.span(), is_tag_syntax))
        return qualifiers

    @cached_property
    def _non_character_word_indices(self) -> set[int]:
        return {
            qualifier.last_name_word.index
            for qualifier in self.qualifiers
            if qualifier.key in english.NON_CHARACTER_QUALIFIERS
        }

    def has_non_character_qualifier(self, last_word: Word) -> bool:
        """Return whether a qualifier such as `(food)` follows `last_word`."""
        return last_word.index in self._non_character_word_indices

    @cached_property
    def declares_original(self) -> bool:
        """Whether the prompt has the tag `original`, "OC" or "original character"."""
        get_text = self._prompt.get_neighbor_text
        # In "OC render", OC abbreviates Octane.
        return any(
            (word.text == "oc" and not get_text(word, 1).startswith("render"))
            or (word.text == "original" and get_text(word, 1) in ("", "character"))
            for word in self._prompt.words
        )

    def follows_original_marker(self, word: Word) -> bool:
        """Return whether `word` names the user's character, as in "my OC Miki"."""
        previous_texts = [self._prompt.get_neighbor_text(word, offset) for offset in (-1, -2)]
        return self.declares_original and bool(
            {"oc", "original", "named", "called"}.intersection(previous_texts)
        )

    def is_whole_tag(self, words: Sequence[Word]) -> bool:
        """Return whether `words` fill their clause, apart from any qualifier."""
        next_word = self._prompt.get_neighbor(words[-1], 1)
        return self._prompt.get_neighbor(words[0], -1) is None and (
            next_word is None or "(" in self._prompt.get_text_between(words[-1], next_word)
        )

    def is_subject_tag(self, words: Sequence[Word]) -> bool:
        """Return whether `words` are the tag after `1girl` or `1boy`, which names the character."""
        index = words[0].index
        return (
            index > 0
            and self.is_whole_tag(words)
            and _SUBJECT_COUNT_PATTERN.fullmatch(self._prompt.words[index - 1].text) is not None
            and not self.declares_original
        )

    def get_tag_words(self, qualifier: Qualifier) -> tuple[Word, ...]:
        """Return the words of the tag's name and of `qualifier`, without other qualifiers."""
        words = self._prompt.words
        first_word = qualifier.last_name_word
        uses_underscores = self._prompt.text.startswith("_", first_word.end)
        is_invented = not english.is_word(first_word.text)
        for _ in range(_MAX_TAG_NAME_WORD_COUNT - 1):
            word = self._prompt.get_neighbor(first_word, -1)
            if word is None or word.text in english.FUNCTION_WORDS:
                break
            # The adjectives in `smiling young zorbla \(fate\)` are not part of the name.
            is_separate = uses_underscores or (is_invented and english.is_common_word(word.text))
            if is_separate and " " in self._prompt.get_text_between(word, first_word):
                break
            first_word = word
        start_index, end_index = (
            bisect_left(words, offset, key=lambda word: word.start)
            for offset in (qualifier.start, qualifier.end)
        )
        name_words = words[first_word.index : qualifier.last_name_word.index + 1]
        return (*name_words, *words[start_index:end_index])
