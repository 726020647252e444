"""Match names in a prompt: find mentions, disambiguate them and select the longest."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ..catalog.character import Character
from .disambiguation import ContextCues, Disambiguator, ResolvedMention
from .exact_index import ExactNameIndex
from .exact_names import ExactNameResolver
from .mentions import Mention, find_mentions
from .name_index import NameIndex
from .preprocessing import derive_texts
from .source_map import find_source_span, join_text
from .syntax import Span, validate_prompt_length
from .tags import TagContext
from .tokenization import TokenizedPrompt


@dataclass(frozen=True)
class NameMatch:
    """A span of a prompt that names a character.

    For an unlisted character of a known franchise, `character_id` is the franchise's.
    """

    character_id: str
    matched_text: str
    """The original text, `prompt[start:end]`."""
    start: int
    end: int
    is_older_name: bool = False
    """Whether the name predates the protected design and has no cue for that design nearby."""


@dataclass(frozen=True)
class PromptScan:
    """Everything that a prompt names, in prompt order."""

    matches: list[NameMatch]
    franchise_ids: list[str]
    """The franchises whose titles it has, outside any match."""
    artist_names: list[str]
    """The text of each credited name, outside any match."""


class NameMatcher:
    """Finds the names of `characters` in prompts.

    Build it from the whole catalog and filter the matches, so that the longest name has priority.
    """

    def __init__(self, characters: Iterable[Character]) -> None:
        fuzzy: list[Character] = []
        exact: list[Character] = []
        for character in characters:
            is_exact = character.prompt_only or character.category == "franchise"
            (exact if is_exact else fuzzy).append(character)
        self._name_index = NameIndex(fuzzy)
        self._exact_index = ExactNameIndex(exact)
        self._cues_by_id: dict[str, ContextCues] = {}

    def find_matches(self, prompt: str) -> list[NameMatch]:
        """Return the character matches of `scan_prompt`."""
        return self.scan_prompt(prompt).matches

    def scan_prompt(self, prompt: str) -> PromptScan:
        """Find characters, franchises and artists. A name that two characters share matches both.

        Raises:
            CopywardError: The prompt is too long, or too complex to check in linear time.
        """
        validate_prompt_length(prompt)
        tokenized = TokenizedPrompt(prompt)
        context = TagContext(tokenized)
        resolved, titles = self._resolve_mentions(tokenized, context)
        matches = set(map(_get_span_entry, resolved))
        for derived_text in derive_texts(prompt):
            derived = TokenizedPrompt(join_text(derived_text))
            for mention in self._resolve_mentions(derived, TagContext(derived))[0]:
                span, is_older_name, character_id = _get_span_entry(mention)
                matches.add((find_source_span(derived_text, span), is_older_name, character_id))
        spans = sorted(
            (tokenized.extend_to_brackets(span), is_older_name, character_id)
            for span, is_older_name, character_id in matches
        )
        matched_indices = {word.index for mention, _ in resolved for word in mention.words}
        return PromptScan(
            [
                NameMatch(character_id, prompt[start:end], start, end, is_older_name)
                for (start, end), is_older_name, character_id in _merge_overlapping_spans(spans)
            ],
            [t.name.character.id for t in titles if t.first_word.index not in matched_indices],
            [
                prompt[first_word.start : last_word.end]
                for first_word, last_word in context.artist_credits
                if not {first_word.index, last_word.index} <= matched_indices
            ],
        )

    def _resolve_mentions(
        self, prompt: TokenizedPrompt, context: TagContext
    ) -> tuple[list[ResolvedMention], list[Mention]]:
        """Return the mentions of characters, and those of franchise titles."""
        resolved: list[ResolvedMention] = []
        if mentions := list(find_mentions(prompt, self._name_index)):
            disambiguator = Disambiguator(prompt, context, self._name_index, self._get_context_cues)
            resolved += disambiguator.resolve_mentions(mentions)
        resolver = ExactNameResolver(prompt, context)
        titles, names = [], []
        for mention in find_mentions(prompt, self._exact_index):
            if mention.name.character.category != "franchise":
                names.append(mention)
            elif resolver.is_franchise_title(mention):
                titles.append(mention)
        confirmed = [mention for mention, is_older_name in resolved if not is_older_name]
        exact = resolver.resolve_characters(names, confirmed)
        exact += resolver.find_unlisted_characters(self._exact_index, confirmed + exact)
        resolved += (ResolvedMention(mention, is_older_name=False) for mention in exact)
        return list(_select_best_mentions(resolved)), titles

    def _get_context_cues(self, character: Character) -> ContextCues:
        if character.id not in self._cues_by_id:
            self._cues_by_id[character.id] = ContextCues.from_character(character, self._name_index)
        return self._cues_by_id[character.id]


def _get_span_entry(resolved: ResolvedMention) -> tuple[Span, bool, str]:
    mention, is_older_name = resolved
    span = Span(mention.first_word.start, mention.last_word.end)
    return span, is_older_name, mention.name.character.id


def _select_best_mentions(resolved_mentions: list[ResolvedMention]) -> Iterator[ResolvedMention]:
    """Drop each mention that is inside a longer one, or whose words match another name better."""
    best_match_types: dict[tuple[int, ...], int] = defaultdict(lambda: 99)
    contained_paths: set[tuple[int, ...]] = set()
    paths = [tuple(word.index for word in mention.words) for mention, _ in resolved_mentions]
    for path, (mention, _) in zip(paths, resolved_mentions, strict=True):
        best_match_types[path] = min(best_match_types[path], mention.match_type)
        for length in range(1, len(path)):
            contained_paths.update(
                path[start : start + length] for start in range(len(path) - length + 1)
            )
    for path, resolved in zip(paths, resolved_mentions, strict=True):
        if path not in contained_paths and resolved.mention.match_type == best_match_types[path]:
            yield resolved


def _merge_overlapping_spans(spans: list[tuple[Span, bool, str]]) -> list[tuple[Span, bool, str]]:
    """Merge the overlapping sorted spans of each character, as in "Super Mario Bros"."""
    merged: list[tuple[Span, bool, str]] = []
    last_index_by_id: dict[str, int] = {}
    for span, is_older_name, character_id in spans:
        if (
            character_id in last_index_by_id
            and span.start < merged[last_index_by_id[character_id]][0].end
        ):
            (start, end), was_older_name, _ = merged[last_index_by_id[character_id]]
            merged_span = Span(start, max(end, span.end))
            merged[last_index_by_id[character_id]] = (
                merged_span,
                is_older_name and was_older_name,
                character_id,
            )
        else:
            last_index_by_id[character_id] = len(merged)
            merged.append((span, is_older_name, character_id))
    return merged
