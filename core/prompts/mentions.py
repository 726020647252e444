"""Find word sequences that spell a name, along any path through a prompt's choices.

Paths are not enumerated. They are traversed together, tracking only the prefixes of names.
"""

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple, Protocol

from ..catalog import english
from ..errors import CopywardError
from .name_index import IndexedName
from .spelling import MatchType, SpellingCandidate
from .syntax import TokenType
from .tokenization import TokenizedPrompt, Word

_BASE_STEP_BUDGET = 100_000
_STEP_BUDGET_PER_CHARACTER = 20


class MentionIndex(Protocol):
    """The lookups that `find_mentions` needs. A key is the result of `build_name_key`."""

    @property
    def keys(self) -> Container[str]: ...

    @property
    def prefixes(self) -> Container[str]: ...

    @property
    def punctuated_prefixes(self) -> Container[str]: ...

    @property
    def get_spelling_candidates(self) -> Callable[[str], tuple[SpellingCandidate, ...]]: ...

    def get_names(self, key: str) -> list[IndexedName]: ...


@dataclass(frozen=True, slots=True)
class Mention:
    """An occurrence of a name in a prompt, before disambiguation."""

    name: IndexedName
    words: tuple[Word, ...]
    match_type: MatchType
    is_respaced: bool
    """Whether extra spaces split the name into dictionary words, as in "dead pool"."""

    @property
    def first_word(self) -> Word:
        return self.words[0]

    @property
    def last_word(self) -> Word:
        return self.words[-1]


class _PartialMatch(NamedTuple):
    """The words of a name prefix, with each word's match type and length in the name key."""

    words: tuple[Word, ...] = ()
    match_types: tuple[MatchType, ...] = ()
    lengths: tuple[int, ...] = ()


_PartialMatches = dict[str, _PartialMatch]
"""Partial matches by the prefix of a name key that they spell."""
_EMPTY_MATCH_ITEM = ("", _PartialMatch())


def find_mentions(prompt: TokenizedPrompt, name_index: MentionIndex) -> Iterator[Mention]:
    """Yield every occurrence of an indexed name in `prompt`.

    Raises:
        CopywardError: The search exceeds its step budget, which is linear in the prompt's length.
    """
    partial_matches: _PartialMatches = {}
    # For each open choice: the matches at its start, and those at the ends of its alternatives.
    choice_stack: list[tuple[_PartialMatches, _PartialMatches]] = []
    remaining_steps = _BASE_STEP_BUDGET + _STEP_BUDGET_PER_CHARACTER * len(prompt.text)
    for token in prompt.token_stream:
        remaining_steps -= len(partial_matches)
        if isinstance(token, Word):
            partial_matches, complete_matches = _extend_matches(partial_matches, token, name_index)
            for key, partial_match in complete_matches:
                remaining_steps -= token.end - partial_match.words[0].start
                yield from _build_mentions(prompt, name_index.get_names(key), partial_match)
        elif token is TokenType.CLAUSE_BREAK:
            partial_matches = {
                key: partial_match
                for key, partial_match in partial_matches.items()
                if key in name_index.punctuated_prefixes
                or (len(key) == len(partial_match.words) and key.isascii())
            }
        elif token is TokenType.CHOICE_START:
            choice_stack.append((partial_matches, {}))
        else:
            entry_matches, exit_matches = choice_stack[-1]
            exit_matches.update(partial_matches)
            partial_matches = (
                entry_matches if token is TokenType.CHOICE_SEPARATOR else choice_stack.pop()[1]
            )
        if remaining_steps < 0:
            raise CopywardError(
                "The prompt's alternatives combine in too many ways to be checked for names. "
                "Use fewer of them in a row."
            )


def _extend_matches(
    partial_matches: _PartialMatches, word: Word, name_index: MentionIndex
) -> tuple[_PartialMatches, list[tuple[str, _PartialMatch]]]:
    """Return the partial matches that `word` extends or starts, and those that it completes."""
    next_matches: _PartialMatches = {}
    complete_matches = []
    for text, match_type in name_index.get_spelling_candidates(word.raw_text):
        for prefix, partial_match in (*partial_matches.items(), _EMPTY_MATCH_ITEM):
            if (key := prefix + text) in name_index.prefixes:
                extended = _PartialMatch(
                    (*partial_match.words, word),
                    (*partial_match.match_types, match_type),
                    (*partial_match.lengths, len(text)),
                )
                if key in name_index.keys:
                    complete_matches.append((key, extended))
                if match_type is not MatchType.PLURAL and (
                    key not in next_matches or extended.match_types < next_matches[key].match_types
                ):
                    next_matches[key] = extended
    return next_matches, complete_matches


def _build_mentions(
    prompt: TokenizedPrompt, names: list[IndexedName], partial_match: _PartialMatch
) -> Iterator[Mention]:
    """Yield a mention for each of `names` that the complete match plausibly spells."""
    words, match_type = partial_match.words, max(partial_match.match_types)
    if match_type is MatchType.LOOSE and (
        min(partial_match.match_types) > MatchType.PLURAL or sum(partial_match.lengths) < 7
    ):
        return
    if match_type is not MatchType.EXACT and sum(partial_match.lengths) < 4:
        return
    for name in names:
        separators = [
            prompt.get_text_between(left_word, right_word)
            for (left_word, right_word), offset in zip(
                pairwise(words), accumulate(partial_match.lengths), strict=False
            )
            if offset not in name.word_end_offsets and not left_word.is_unspaced
        ]
        is_split = any(set(separator) & set(" _-'’") for separator in separators)
        if name.character.prompt_only and is_split and max(partial_match.lengths) > 1:
            continue
        has_extra_space = any(" " in separator for separator in separators)
        if has_extra_space and match_type >= MatchType.EMBEDDED and len(name.key) < 8:
            continue
        is_respaced = (
            has_extra_space
            and all(english.is_word(word.text) for word in words)
            and max(partial_match.lengths) > 1
        )
        if has_extra_space and _is_accidental_match(words, name, is_respaced):
            continue
        if name.is_qualified and not {"(", "_"} & set(prompt.get_text_between(words[0], words[-1])):
            continue
        if not _ends_in_compound(prompt, words):
            yield Mention(name, words, match_type, is_respaced)


def _is_accidental_match(words: tuple[Word, ...], name: IndexedName, is_respaced: bool) -> bool:
    """Return whether a spaced match is a coincidence, like "a mini on the road" or "2 b"."""
    function_words = {words[0].text, words[-1].text} & english.FUNCTION_WORDS
    return len(name.key) < 4 or (is_respaced and len(words) == 2 and bool(function_words))


def _ends_in_compound(prompt: TokenizedPrompt, words: tuple[Word, ...]) -> bool:
    """Return whether the last word starts a hyphenated compound, as in "iron man-made lake"."""
    last_word, next_word = words[-1], prompt.get_neighbor(words[-1], 1)
    return (
        len(words) > 1
        and next_word is not None
        and prompt.get_text_between(last_word, next_word) == "-"
        and prompt.get_text_between(words[-2], last_word).isspace()
        and (
            next_word.text in ("made", "eating", "eater")
            or english.is_word(last_word.text + next_word.text)
        )
        and next_word.text != "like"
    )
