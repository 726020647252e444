"""Rewrite a prompt without protected names, preserving its syntax and grammar."""

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from ..catalog import english
from ..catalog.character import Character
from ..errors import CopywardError
from .disambiguation import PhraseMatcher, is_common_word_title
from .name_matcher import NameMatch, NameMatcher
from .preprocessing import ends_in_comment
from .syntax import VARIABLE_OPENER_PATTERN, Span
from .tokenization import TokenizedPrompt, Word, build_name_key

_DELETION_MARKER = "\0"
"""Marks deleted text until `_remove_deletion_markers` repairs the punctuation around it."""
_MARKER_RUN_PATTERN = rf"{_DELETION_MARKER}(?:[ ,]{{0,9}}{_DELETION_MARKER})*"
_EMPTY_BRACKETS_PATTERN = re.compile(
    rf"(?:\\\(|[(\[{{]) {{0,9}}{_MARKER_RUN_PATTERN} {{0,9}}(?::[-\d. ]{{1,20}})?(?:\\\)|[)\]}}])"
)
# Dynamic Prompts treats a variable with an empty value as undefined, but accepts an empty choice.
_EMPTY_VALUE_PATTERN = re.compile(
    rf"(?P<opener>{VARIABLE_OPENER_PATTERN})[ ,]{{0,9}}{_MARKER_RUN_PATTERN}[ ,]{{0,9}}(?=\}})"
)
_PADDED_MARKER_PATTERN = re.compile(
    rf"(?P<left>[ ,]{{0,9}}){_MARKER_RUN_PATTERN}(?P<right>[ ,]{{0,9}})"
)
_QUALIFIER_PATTERN = re.compile(r"[_ ]?\\\([\w :'-]{1,40}\\\)|_\([\w:'-]{1,40}\)")
_ATTRIBUTION_PREFIX_PATTERN = re.compile(
    r"\b(?:(?:in (?:the )?)?(?:art ?)?style of|(?:(?:art|artwork|inspired|\w+ed|drawn) )?by|and) $"
    r"|\bartist[:：] ?$",
    re.IGNORECASE,
)
_FRANCHISE_PREFIX_PATTERN = re.compile(
    r"\b(?:in the style of|from|in|of) (?:the )?(?:movie |film |game )?$", re.I
)
_STYLE_SUFFIX_PATTERN = re.compile(r"(?:['’]s)?[ -](?:art ?)?style\b", re.IGNORECASE)
_MAX_PREFIX_LENGTH = 40
_MAX_REWRITE_PASSES = 5


class CharacterLookup(Protocol):
    """A mapping from character id to `Character`, such as `Catalog`."""

    def __getitem__(self, character_id: str, /) -> Character: ...


class _Edit(NamedTuple):
    """A replacement of the range from `start` to `end` by `text`."""

    start: int
    end: int
    text: str


def rewrite_prompt(prompt: str, matches: Sequence[NameMatch], characters: CharacterLookup) -> str:
    """Replace each match with a generic description, and remove its franchise's title.

    Returns:
        A prompt that names none of the matched characters.

    Raises:
        CopywardError: A name remains after `_MAX_REWRITE_PASSES` passes, or the result is too long
            to check.
    """
    if not matches:
        return prompt
    characters_by_id = {match.character_id: characters[match.character_id] for match in matches}
    matcher = NameMatcher(characters_by_id.values())
    text = _Rewriter(prompt, characters_by_id, insert_replacements=True).rewrite_matches(matches)
    # A replacement can create a match: "speedster" is a cue for a "flash" that had none before.
    for _ in range(_MAX_REWRITE_PASSES):
        remaining_matches = [
            match for match in matcher.find_matches(text) if not match.is_older_name
        ]
        if not remaining_matches:
            return text
        text = _Rewriter(text, characters_by_id, insert_replacements=False).rewrite_matches(
            remaining_matches
        )
    raise CopywardError(
        f"The prompt cannot be rewritten without “{remaining_matches[0].matched_text}”. Remove it."
    )


class _Rewriter:
    """One rewrite pass. Without `insert_replacements`, matches are only deleted."""

    def __init__(
        self, text: str, characters_by_id: dict[str, Character], *, insert_replacements: bool
    ) -> None:
        self._prompt = TokenizedPrompt(text)
        self._text = text
        self._characters_by_id = characters_by_id
        self._insert_replacements = insert_replacements
        self._word_starts = [word.start for word in self._prompt.words]
        self._unrenamed_variables: dict[str, list[Span]] = {}
        for span in self._prompt.variable_name_spans:
            self._unrenamed_variables.setdefault(text[slice(*span)], []).append(span)

    def rewrite_matches(self, matches: Sequence[NameMatch]) -> str:
        edits = [edit for match in matches for edit in self._build_match_edits(match)]
        edited_word_indexes = {
            word.index for edit in edits for word in self._get_words_in_range(edit.start, edit.end)
        }
        edits += self._build_franchise_edits(edited_word_indexes)
        parts, position = [], 0
        for start, end, text in sorted(edits, key=lambda edit: (edit.start, -edit.end)):
            if end > position:
                is_overlapping, start = start < position, max(start, position)
                syntax = self._extract_required_syntax(Span(start, end))
                parts += [
                    self._text[position:start],
                    _DELETION_MARKER if is_overlapping else text,
                    syntax,
                ]
                position = end
        return _remove_deletion_markers("".join(parts) + self._text[position:])

    def _extract_required_syntax(self, span: Span) -> str:
        """Return the assignments, brackets and comment-ending newline to keep from `span`."""
        first_index, end_index = (
            bisect_left(self._prompt.assignments, (offset,)) for offset in span
        )
        assignments = [
            assignment
            for assignment in self._prompt.assignments[first_index:end_index]
            if assignment.end <= span.end
        ]
        brackets = [bracket for bracket, _ in self._prompt.find_unbalanced_brackets(span)]
        syntax = "".join(self._text[slice(*part)] for part in sorted(assignments + brackets))
        has_newline = "\n" in self._text[slice(*span)]
        ends_comment = has_newline and ends_in_comment(self._text[: span.start])
        return f"\n{syntax}" if ends_comment else syntax

    def _get_words_in_range(self, start: int, end: int) -> list[Word]:
        return self._prompt.words[
            bisect_left(self._word_starts, start) : bisect_left(self._word_starts, end)
        ]

    def _build_match_edits(self, match: NameMatch) -> Iterator[_Edit]:
        """Yield the edits that rename a variable, delete a file token or replace a name."""
        character = self._characters_by_id[match.character_id]
        qualifier = _QUALIFIER_PATTERN.match(self._text, match.end)
        start = self._skip_assignment(match.start, match.end)
        end = qualifier.end() if qualifier else match.end
        words = self._get_words_in_range(start, match.end)
        if variable_name := self._find_variable_name(match):
            # The offset makes the new name unique. A later match in this name yields no edit.
            spans = self._unrenamed_variables.pop(variable_name, [])
            yield from (_Edit(*span, f"variable_{spans[0].start}") for span in spans)
        elif words and words[0].file_span and match.end <= words[0].file_span.end:
            yield _Edit(*words[0].file_span, _DELETION_MARKER)
        elif not self._insert_replacements:
            yield _Edit(start, end, _DELETION_MARKER)
        elif character.category == "artist":
            yield self._build_attribution_edit(start, end)
        else:
            yield from self._build_replacement_edits(character, words, start, end)

    def _skip_assignment(self, start: int, end: int) -> int:
        """Return the end of the assignment that the span starts in and leaves, or else `start`."""
        index = bisect_left(self._prompt.assignments, (start,)) - 1
        assignment_end = self._prompt.assignments[index].end if index >= 0 else 0
        return assignment_end if start < assignment_end < end else start

    def _find_variable_name(self, match: NameMatch) -> str:
        """Return the variable name that contains the match, or ""."""
        spans = self._prompt.variable_name_spans
        index = bisect_left(spans, (match.start + 1,)) - 1
        is_inside = index >= 0 and match.end <= spans[index].end
        return self._text[slice(*spans[index])] if is_inside else ""

    def _find_prefix_start(self, pattern: re.Pattern[str], start: int) -> int:
        """Return the start of a match of `pattern` that ends at `start`, or else `start`."""
        prefix_match = pattern.search(self._text, max(0, start - _MAX_PREFIX_LENGTH), start)
        return prefix_match.start() if prefix_match else start

    def _build_attribution_edit(self, start: int, end: int) -> _Edit:
        """Return the edit that deletes an artist's name with its "art by" or "style"."""
        if self._text.startswith(" and ", end):  # another artist shares the prefix
            return _Edit(start, end + len(" and"), _DELETION_MARKER)
        style_match = _STYLE_SUFFIX_PATTERN.match(self._text, end)
        return _Edit(
            self._find_prefix_start(_ATTRIBUTION_PREFIX_PATTERN, start),
            style_match.end() if style_match else end,
            _DELETION_MARKER,
        )

    def _build_replacement_edits(
        self, character: Character, words: list[Word], start: int, end: int
    ) -> Iterator[_Edit]:
        """Yield the edits that replace a name with "an original <kind>" and adjust its article."""
        noun = character.kind or ("person" if character.category == "person" else "character")
        is_plural = _is_plural(words, character)
        text = f"original {english.pluralize_noun(noun) if is_plural else noun}"
        previous_word = None
        if words:  # a tag's arguments are not tokenized into words
            first_word = self._extend_to_owner_prefix(words[0], character)
            start = min(start, first_word.start)
            neighbor = self._prompt.get_neighbor(first_word, -1)
            previous_word = neighbor or self._find_word_before_access(first_word, start)
        if previous_word and self._skip_assignment(previous_word.start, end) != previous_word.start:
            previous_word = None  # it is in a variable's value, which is substituted elsewhere
        if previous_word and previous_word.text in ("a", "an", "the") and not is_plural:
            article = "An" if previous_word.raw_text.istitle() else "an"
            yield _Edit(previous_word.start, previous_word.end, article)
        elif not is_plural and self._needs_article(previous_word):
            text = f"an {text}"
        space_before = " " if self._text[start - 1 : start].isalnum() else ""
        space_after = " " if self._text[end : end + 1].isalnum() else ""
        yield _Edit(start, end, space_before + text + space_after)

    def _find_word_before_access(self, first_word: Word, start: int) -> Word | None:
        """Return the "a" of `a ${x}man`, which is in another clause than the variable's name."""
        if first_word.index and self._text.startswith("${", start):
            word = self._prompt.words[first_word.index - 1]
            if self._text[word.end : start] == " ":
                return word
        return None

    def _extend_to_owner_prefix(self, first_word: Word, character: Character) -> Word:
        """Return the first word of "Disney's Elsa" or "Star Wars Yoda", given that of the name."""
        owner_matcher = PhraseMatcher((character.owner, character.franchise))
        preceding_words = [
            word
            for word in self._prompt.get_words_near(first_word, first_word, 8)
            if word.index < first_word.index
        ]
        for owner_match in owner_matcher.find_matches(preceding_words):
            if (
                owner_match.last_word.index + 1 == first_word.index
                and owner_match.last_word.clause_index == first_word.clause_index
            ):
                return owner_match.first_word
        return first_word

    def _needs_article(self, previous_word: Word | None) -> bool:
        """Return True after words like "with" or "fighting", but not "a cute" or "a flying"."""
        if previous_word is None or previous_word.text in english.LINKING_WORDS:
            return True
        is_verb = re.search(r"\w\w(?:ing|[^su]s)$", previous_word.text) is not None
        subject = self._prompt.get_neighbor_text(previous_word, -1)
        return is_verb and subject != "" and subject not in english.DETERMINERS

    def _build_franchise_edits(self, edited_word_indexes: set[int]) -> Iterator[_Edit]:
        """Yield the edits that delete franchise titles outside `edited_word_indexes`."""
        characters = self._characters_by_id.values()
        titles = {character.franchise for character in characters} - {""}
        # The cues of a prompt-only character are the other titles of its franchise.
        titles.update(cue for c in characters if c.prompt_only and not c.own for cue in c.cues)
        for title in sorted(titles):
            forms = (title, title.removeprefix("The ")) if title.count(" ") > 1 else (title,)
            title_matcher = PhraseMatcher(forms, suffixes=())
            for _, first_word, last_word in title_matcher.find_matches(self._prompt.words):
                if edited_word_indexes.intersection(range(first_word.index, last_word.index + 1)):
                    continue
                start = self._find_prefix_start(_FRANCHISE_PREFIX_PATTERN, first_word.start)
                # "From Frozen" is the film, and "in frozen water" is not.
                ends_clause = self._prompt.get_neighbor(last_word, 1) is None
                is_delimited = (
                    start < first_word.start or self._prompt.get_neighbor(first_word, -1) is None
                )
                is_capitalized = first_word.raw_text.istitle() and start < first_word.start
                if (
                    not is_common_word_title(title)
                    or is_capitalized
                    or (is_delimited and ends_clause)
                ):
                    yield _Edit(*(first_word.file_span or (start, last_word.end)), _DELETION_MARKER)


def _is_plural(words: list[Word], character: Character) -> bool:
    """Return whether `words` spell the plural of one of the character's names."""
    normalized_text = "".join(word.text for word in words)
    keys = {build_name_key(name) for name in character.names}
    if normalized_text in keys:
        return False
    return not keys.isdisjoint(english.list_singular_forms(normalized_text))


def _remove_deletion_markers(text: str) -> str:
    """Remove each deletion marker, with the brackets that it leaves empty and any extra comma."""
    for _ in range(4):  # more deeply nested brackets remain, empty and harmless
        text = _EMPTY_BRACKETS_PATTERN.sub(_DELETION_MARKER, text)
    text = _EMPTY_VALUE_PATTERN.sub(r"\g<opener>{}", text)

    def choose_separator(marker_match: re.Match[str]) -> str:
        start, end = marker_match.span()
        previous_character, next_character = text[start - 1 : start], text[end : end + 1]
        if previous_character in "([{|\n" or next_character in ")]}|:.\n":
            return ""
        return ", " if "," in marker_match[0] else " "

    return _PADDED_MARKER_PATTERN.sub(choose_separator, text)
