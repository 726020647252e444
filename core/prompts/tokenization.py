"""Split a prompt into words, with the tokens that mark its clauses and choices."""

import re
from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property

from .normalization import SPACED_WORD_PATTERN, UNSPACED_LETTER_PATTERN, normalize_word
from .syntax import PromptSyntax, Span, TokenType

_TOKEN_PATTERN = re.compile(
    rf"""(?P<unspaced>{UNSPACED_LETTER_PATTERN}) | (?P<word>{SPACED_WORD_PATTERN})
    | (?P<clause_break>[,;?，、。；！？] | !(?=\s)
        | (?<=\w\w\w)(?<![Mm]rs|[Cc]pt)(?<![Cc]apt)\.+(?=\s))
    | (?P<newline>\n)""",
    re.VERBOSE,
)
# A boundary needs three preceding letters, so that DiMario and McQueen are not split.
_CAMEL_CASE_BOUNDARY_PATTERN = re.compile(
    r"(?<=[A-Za-z]{2}[a-z])(?=[A-Z])|(?<=[A-Z]{2})(?=[A-Z][a-z]{2})"
)
_MAX_BRACKET_DISTANCE = 40


@dataclass(slots=True)
class Word:
    """A word of a prompt, where `index` is its index in `TokenizedPrompt.words`."""

    index: int
    start: int
    end: int
    raw_text: str
    text: str
    """The result of `normalize_word(raw_text)`."""
    clause_index: int
    """Changes at punctuation, and around each alternative and each file."""
    position: float
    """Distance from the start in words. A letter of an unspaced script is half a word."""
    is_unspaced: bool
    file_span: Span | None
    """The whole LoRA, embedding or wildcard token that the word is in."""


class TokenizedPrompt:
    """A prompt split into words.

    Attributes:
        words: The words of all alternatives, in source order.
        token_stream: The same words, interleaved with clause break and choice tokens.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self.words: list[Word] = []
        self.token_stream: list[Word | TokenType] = []
        self._syntax = PromptSyntax(text)
        self.assignments = sorted(self._syntax.assignments)
        self.variable_name_spans = [
            token.span for token in self._syntax.tokens if token.token_type is TokenType.VARIABLE
        ]
        self._clause_index = 0
        self._position = 0.0
        for token in self._syntax.tokens:
            if token.token_type is TokenType.TEXT:
                self._tokenize_span(token.span, None)
            elif token.token_type is TokenType.FILE:
                # The host removes the token, which may join the text before and after it.
                self._start_clause(TokenType.CHOICE_START, TokenType.CLAUSE_BREAK)
                self._tokenize_span(token.span, token.full_span)
                self._start_clause(
                    TokenType.CLAUSE_BREAK, TokenType.CHOICE_SEPARATOR, TokenType.CHOICE_END
                )
            elif token.token_type is TokenType.VARIABLE or text.endswith("AND", *token.span):
                # AND separates prompts in the WebUI, and is only a word in ComfyUI: TOM AND JERRY.
                self._start_clause()
                self._tokenize_span(token.span, None)
                self._start_clause()
            elif token.token_type is not TokenType.MARKUP:
                self._start_clause(token.token_type)

    def _start_clause(self, *token_types: TokenType) -> None:
        self.token_stream += token_types
        self._clause_index += 1

    def _tokenize_span(self, span: Span, file_span: Span | None) -> None:
        for match in _TOKEN_PATTERN.finditer(self.text, *span):
            group_name, raw_text, start = match.lastgroup, match[0], match.start()
            if group_name == "clause_break":
                self._start_clause(TokenType.CLAUSE_BREAK)
            elif group_name == "newline":
                self._start_clause()
            else:
                for part in (
                    (raw_text,)
                    if raw_text.islower()
                    else _CAMEL_CASE_BOUNDARY_PATTERN.split(raw_text)
                ):
                    self._add_word(part, start, group_name == "unspaced", file_span)
                    start += len(part)

    def _add_word(
        self, raw_text: str, start: int, is_unspaced: bool, file_span: Span | None
    ) -> None:
        self._position += 0.5 if is_unspaced else 1
        index, end = len(self.words), start + len(raw_text)
        word = Word(
            index,
            start,
            end,
            raw_text,
            normalize_word(raw_text),
            self._clause_index,
            self._position,
            is_unspaced,
            file_span,
        )
        self.words.append(word)
        self.token_stream.append(word)

    def get_neighbor(self, word: Word, offset: int) -> Word | None:
        """Return the word `offset` words from `word`, or None if it is outside the clause."""
        index = word.index + offset
        if 0 <= index < len(self.words) and self.words[index].clause_index == word.clause_index:
            return self.words[index]
        return None

    def get_neighbor_text(self, word: Word, offset: int) -> str:
        """Return the normalized text of `get_neighbor(word, offset)`, or "" if there is none."""
        neighbor = self.get_neighbor(word, offset)
        return neighbor.text if neighbor else ""

    def get_text_between(self, left: Word, right: Word) -> str:
        """Return the prompt's text from the end of `left` to the start of `right`."""
        return self.text[left.end : right.start]

    def get_words_near(self, first: Word, last: Word, max_distance: float) -> list[Word]:
        """Return the words from `first` to `last`, extended by `max_distance` words each way."""
        start_index = bisect_left(self._word_positions, first.position - max_distance)
        return self.words[
            start_index : bisect_left(self._word_positions, last.position + max_distance + 0.1)
        ]

    @cached_property
    def _word_positions(self) -> list[float]:
        return [word.position for word in self.words]

    @cached_property
    def _sorted_bracket_pairs(self) -> list[tuple[Span, Span]]:
        """Every paired bracket with its counterpart, in source order."""
        return sorted(
            [
                *self._syntax.bracket_pairs,
                *((closer, opener) for opener, closer in self._syntax.bracket_pairs),
            ]
        )

    @cached_property
    def _assignment_set(self) -> set[Span]:
        return set(self.assignments)

    def find_unbalanced_brackets(self, span: Span) -> list[tuple[Span, Span]]:
        """Return `(bracket, counterpart)` for each bracket in `span` that is paired outside it."""
        start_index, end_index = (
            bisect_left(self._sorted_bracket_pairs, offset, key=lambda pair: pair[0].start)
            for offset in span
        )
        return [
            pair
            for pair in self._sorted_bracket_pairs[start_index:end_index]
            if not span.start <= pair[1].start < span.end
        ]

    def extend_to_brackets(self, span: Span) -> Span:
        """Extend `span` to its brackets' nearby counterparts, as `bat(man` to `bat(man:1.2)`."""
        start, end = span
        for bracket, counterpart in self.find_unbalanced_brackets(span):
            if (
                Span(min(bracket, counterpart).start, max(bracket, counterpart).end)
                in self._assignment_set
            ):
                continue  # the variable's other accesses need it
            if (
                span.start - _MAX_BRACKET_DISTANCE
                <= counterpart.start
                <= span.end + _MAX_BRACKET_DISTANCE
            ):
                start, end = min(start, counterpart.start), max(end, counterpart.end)
        return Span(start, end)


def split_name(name: str) -> list[str]:
    """Return the normalized words of a name or phrase that has no host syntax."""
    tokens = (
        match[0]
        for match in _TOKEN_PATTERN.finditer(name)
        if match.lastgroup in ("word", "unspaced")
    )
    return [
        normalize_word(part)
        for token in tokens
        for part in _CAMEL_CASE_BOUNDARY_PATTERN.split(token)
    ]


def build_name_key(name: str) -> str:
    """Return the normalized words of `name`, joined: `Spider-Man` gives `spiderman`."""
    return "".join(split_name(name))
