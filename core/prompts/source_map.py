"""Map text that was derived from a prompt back to offsets in that prompt."""

from collections.abc import Sequence
from typing import NamedTuple

from .syntax import Span


class SubstitutionScope(NamedTuple):
    """One substitution: the construct in the prompt, and which of its parts was substituted."""

    span: Span
    part_index: int


class MappedCharacter(NamedTuple):
    """One character of derived text, with its origin."""

    text: str
    offset: int
    """The character's offset in the original prompt."""
    scopes: tuple[SubstitutionScope, ...] = ()
    """The substitutions that produced the character, outermost first."""


MappedText = list[MappedCharacter]


def map_prompt(prompt: str) -> MappedText:
    """Return `prompt` with each character mapped to its own offset."""
    return [MappedCharacter(character, offset) for offset, character in enumerate(prompt)]


def join_text(characters: Sequence[MappedCharacter]) -> str:
    """Return the characters as a string, without their source map."""
    return "".join(character.text for character in characters)


def find_source_span(characters: Sequence[MappedCharacter], span: Span) -> Span:
    """Return the span of the prompt that produces `span` of the derived text.

    A span within one substitution maps to its source, such as a variable's value. One that
    crosses the substitution's boundary maps to the whole construct, such as `${name}`.
    """
    first, last = characters[span.start], characters[span.end - 1]
    depth = 0
    for first_scope, last_scope in zip(first.scopes, last.scopes, strict=False):
        if first_scope != last_scope:
            break
        depth += 1
    spans = [
        endpoint.scopes[depth].span
        if depth < len(endpoint.scopes)
        else Span(endpoint.offset, endpoint.offset + 1)
        for endpoint in (first, last)
    ]
    return Span(min(span.start for span in spans), max(span.end for span in spans))
