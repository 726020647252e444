"""Reduce a Dynamic Prompts template to plain `{a|b}` choices.

Variables, wrap commands and multiple selections move or repeat text, so they are substituted
before the prompt is parsed. Outcomes are not enumerated: the result has every outcome of the
template, and may have more, since a variable access expands to every assigned value.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from ..errors import CopywardError
from .source_map import MappedCharacter, MappedText, SubstitutionScope, join_text
from .syntax import MAX_PROMPT_LENGTH, SELECTION_BOUNDS_PATTERN, VARIABLE_OPENER_PATTERN, Span

_STRUCTURE_PATTERN = re.compile(r"\\.|[{}|]|\$\$", re.DOTALL)
_CONSTRUCT_PATTERN = re.compile(
    rf"""
      {VARIABLE_OPENER_PATTERN}
    | (?P<wrap> %\{{\s* )
    | \{{\s*(?=[~!@]|{SELECTION_BOUNDS_PATTERN}\$\$) [~!@]?
      (?:(?P<bounds>{SELECTION_BOUNDS_PATTERN})\$\$)?
    """,
    re.VERBOSE,
)
_SEPARATOR_PATTERN = re.compile(r"([^${}]*)\$\$")
_ELLIPSIS_PATTERN = re.compile(r"\.{3,}|[\u1801\u2026\u22ee-\u22f1\ufe19]+")
_MAX_DEPTH = 50
_MAX_EXPANDED_LENGTH = 2 * MAX_PROMPT_LENGTH
# Every name that spans at most this many selections of `{20$$ $$a|b|...}` is still produced.
_MAX_SELECTIONS = 8


@dataclass
class _BracePair:
    close_index: int = -1
    bar_count: int = 0
    delimiter_indexes: list[int] = field(default_factory=list)
    """The index of each `$$` that is directly inside the braces."""


def has_template_syntax(text: str) -> bool:
    """Return whether `text` has a variable, a wrap command, a sampler or selection bounds."""
    return _CONSTRUCT_PATTERN.search(text) is not None


def expand_template(source: MappedText) -> MappedText:
    """Return `source` with its template constructs replaced by plain choices.

    Raises:
        CopywardError: The expansion is too long or too deeply nested.
    """
    return _TemplateExpander(source).expand_range(0, len(source), ())


class _TemplateExpander:
    def __init__(self, source: MappedText) -> None:
        self._source = source
        self._text = join_text(source)
        self._braces = _match_braces(self._text)
        self._remaining_length = _MAX_EXPANDED_LENGTH
        self._active_values: set[Span] = set()
        self._values_by_variable: dict[str, list[Span]] = defaultdict(list)
        for opener in _CONSTRUCT_PATTERN.finditer(self._text):
            if opener["assignment"] and (braces := self._get_braces(opener)):
                self._values_by_variable[opener["variable"]].append(
                    Span(opener.end(), braces.close_index)
                )

    def expand_range(
        self, start: int, end: int, scopes: tuple[SubstitutionScope, ...]
    ) -> MappedText:
        """Return the source from `start` to `end` with its constructs expanded, within `scopes`."""
        # Exceeding `_MAX_DEPTH` exhausts the length budget, which raises.
        self._reserve_length(1 if len(scopes) <= _MAX_DEPTH else self._remaining_length + 1)
        output: MappedText = []
        position = search_start = start
        while opener := _CONSTRUCT_PATTERN.search(self._text, search_start, end):
            braces = self._get_braces(opener)
            search_start = opener.end()
            if braces and opener.end() <= braces.close_index < end:
                output += self._copy_range(position, opener.start(), scopes)
                output += self._expand_construct(opener, braces, scopes)
                position = search_start = braces.close_index + 1
        return output + self._copy_range(position, end, scopes)

    def _get_braces(self, opener: re.Match[str]) -> _BracePair | None:
        return self._braces.get(self._text.index("{", opener.start()))

    def _expand_construct(
        self, opener: re.Match[str], braces: _BracePair, scopes: tuple[SubstitutionScope, ...]
    ) -> MappedText:
        first, last = self._source[opener.start()], self._source[braces.close_index]
        builder = _ConstructBuilder(self, Span(first.offset, last.offset + 1), scopes)
        body = Span(opener.end(), braces.close_index)
        if opener["assignment"]:
            return []
        if opener["variable"]:
            default_values = [body] if opener["default"] else []
            values = self._values_by_variable[opener["variable"]] + default_values
            return self._expand_access(builder, values)
        if opener["wrap"]:
            return self._expand_wrap(builder, body, braces)
        return self._expand_selection(builder, body, braces, opener["bounds"] or "1")

    def _expand_access(self, builder: "_ConstructBuilder", values: list[Span]) -> MappedText:
        """Return a choice among the `values` of a variable."""
        self._reserve_length(len(values))
        options = []
        for value in values:
            if value not in self._active_values:  # `${a=!${a}b}` reads the other values of `a`
                self._active_values.add(value)
                options.append(builder.expand_part(value))
                self._active_values.remove(value)
        return options[0] if len(options) == 1 else builder.build_choice(options)

    def _expand_wrap(
        self, builder: "_ConstructBuilder", body: Span, braces: _BracePair
    ) -> MappedText:
        """Expand `%{a ... c$$b}` to `a b c`. A wrapper with no ellipsis is a prefix."""
        if not braces.delimiter_indexes:
            return builder.expand_part(body)
        delimiter_index = braces.delimiter_indexes[0]
        wrapper = builder.expand_part(Span(body.start, delimiter_index))
        inner = builder.expand_part(Span(delimiter_index + 2, body.end))
        wrapper_text = join_text(wrapper)
        output: MappedText = []
        position = 0
        for ellipsis in _ELLIPSIS_PATTERN.finditer(wrapper_text):
            self._reserve_length(len(inner))
            output += wrapper[position : ellipsis.start()] + inner
            position = ellipsis.end()
        output += wrapper[position:]
        if position and "{" not in wrapper_text:
            return output
        # Only some outcomes of the wrapper may have an ellipsis.
        return output + (builder.build_choice([inner, []]) if position else inner)

    def _expand_selection(
        self, builder: "_ConstructBuilder", body: Span, braces: _BracePair, bounds: str
    ) -> MappedText:
        """Expand `{1-2$$ and $$a|b}` to `{a|b}{ and {a|b}|}`."""
        lower, hyphen, upper = bounds.partition("-")
        max_count = int(upper or _MAX_SELECTIONS) if hyphen else int(lower or 1)
        max_count = min(max_count, braces.bar_count + 1, _MAX_SELECTIONS)
        has_bounds = self._text.endswith("$$", 0, body.start)
        separator = _SEPARATOR_PATTERN.match(self._text, *body) if has_bounds else None
        options = Span(separator.end(), body.end) if separator else body
        output = builder.build_choice([builder.expand_part(options)])
        for _ in range(max_count - 1):
            selection = (
                builder.expand_part(Span(*separator.span(1)))
                if separator
                else builder.build_literal(",")
            )
            selection += builder.build_choice([builder.expand_part(options)])
            output += builder.build_choice([selection, []])
        return builder.build_choice([output, []]) if lower and not int(lower) else output

    def _copy_range(
        self, start: int, end: int, scopes: tuple[SubstitutionScope, ...]
    ) -> MappedText:
        self._reserve_length(end - start)
        return [
            MappedCharacter(character.text, character.offset, scopes)
            for character in self._source[start:end]
        ]

    def _reserve_length(self, length: int) -> None:
        self._remaining_length -= length
        if self._remaining_length < 0:
            raise CopywardError(
                "The prompt's variables and selections expand to too much text to be checked for "
                f"names (over {_MAX_EXPANDED_LENGTH:,} characters or {_MAX_DEPTH} nesting levels). "
                "Use fewer of them, or nest them less deeply."
            )


class _ConstructBuilder:
    """Builds the replacement of one construct, giving each of its parts a new scope."""

    def __init__(
        self, expander: _TemplateExpander, span: Span, scopes: tuple[SubstitutionScope, ...]
    ) -> None:
        self._expander = expander
        self._span = span
        self._scopes = scopes
        self._part_count = 0

    def expand_part(self, span: Span) -> MappedText:
        return self._expander.expand_range(*span, self._open_scope())

    def build_literal(self, text: str) -> MappedText:
        return [
            MappedCharacter(character, self._span.start, self._open_scope()) for character in text
        ]

    def build_choice(self, options: Iterable[MappedText]) -> MappedText:
        output = self.build_literal("{")
        for index, option in enumerate(options):
            output += self.build_literal("|" if index else "") + option
        return output + self.build_literal("}")

    def _open_scope(self) -> tuple[SubstitutionScope, ...]:
        self._part_count += 1
        return (*self._scopes, SubstitutionScope(self._span, self._part_count))


def _match_braces(text: str) -> dict[int, _BracePair]:
    """Return each closed pair of braces by the index of its `{`."""
    closed_pairs: dict[int, _BracePair] = {}
    stack: list[tuple[int, _BracePair]] = []
    for token in _STRUCTURE_PATTERN.finditer(text):
        if token[0] == "{":
            stack.append((token.start(), _BracePair()))
        elif stack and token[0] == "}":
            open_index, braces = stack.pop()
            braces.close_index = token.start()
            closed_pairs[open_index] = braces
        elif stack and token[0] == "|":
            stack[-1][1].bar_count += 1
        elif stack and token[0] == "$$":
            stack[-1][1].delimiter_indexes.append(token.start())
    return closed_pairs
