"""Decide whether a mention refers to a character, from its ambiguity tier and its context."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from ..catalog import english
from ..catalog.character import Character
from .grammar import MentionGrammar
from .mentions import Mention
from .name_index import AmbiguityTier, NameIndex
from .spelling import MatchType
from .tags import TagContext
from .tokenization import TokenizedPrompt, Word, build_name_key, split_name

# Distances in words. A phrase that clears a name must be much closer than a cue that confirms it.
MAX_CUE_DISTANCE = 20
_MAX_SENSE_DISTANCE = 6
# A near miss of a name this long is no coincidence, even in a prompt for an original character.
_MIN_EVASION_KEY_LENGTH = 9
_MIN_TRAIT_COUNT = 2
_GENERIC_TRAIT_WORDS = {"hair", "eyes", "long", "black", "white"}


class PhraseMatch(NamedTuple):
    """An occurrence of the phrase whose name key is `key`."""

    key: str
    first_word: Word
    last_word: Word


class PhraseMatcher:
    """Matches phrases as whole words within one clause, ignoring spacing."""

    def __init__(self, phrases: Iterable[str], suffixes: Sequence[str] = ("s",)) -> None:
        keys = sorted(set(filter(None, map(build_name_key, phrases))))
        self._key_by_form = {key + suffix: key for suffix in (*suffixes, "") for key in keys}
        self._prefixes = {
            form[:end] for form in self._key_by_form for end in range(1, len(form) + 1)
        }

    def find_matches(self, words: Sequence[Word]) -> Iterator[PhraseMatch]:
        """Yield every occurrence of a phrase in `words`, with or without one of the suffixes."""
        for start_index, first_word in enumerate(words):
            text = ""
            for end_index in range(start_index, len(words)):
                last_word = words[end_index]
                text += last_word.text
                if text not in self._prefixes or last_word.clause_index != first_word.clause_index:
                    break
                if text in self._key_by_form:
                    yield PhraseMatch(self._key_by_form[text], first_word, last_word)


class ContextCues(NamedTuple):
    """Matchers for the phrases that confirm or rule out one character."""

    cues: PhraseMatcher
    common_word_titles: PhraseMatcher
    """Franchise and owner names that are also dictionary words, such as Cars or Blizzard."""
    other_senses: PhraseMatcher

    @classmethod
    def from_character(cls, character: Character, name_index: NameIndex) -> "ContextCues":
        """Build the matchers from the character's cues, owner, franchise and other senses."""
        titles = {character.owner}
        if _is_distinctive_franchise(character, name_index):
            titles.add(character.franchise)
        titles |= {title.removeprefix("The ") for title in titles if title.count(" ") > 1}
        common_word_titles = {title for title in titles if is_common_word_title(title)}
        return cls(
            PhraseMatcher(
                (*character.cues, *titles - common_word_titles), suffixes=("s", "es", "ed", "ing")
            ),
            PhraseMatcher(common_word_titles, suffixes=()),
            PhraseMatcher(character.other_senses),
        )


def _is_distinctive_franchise(character: Character, name_index: NameIndex) -> bool:
    """Return whether the franchise is a cue. "Peter Pan" and "The Flash" only repeat a name."""
    franchise_key = build_name_key(character.franchise)
    tiers = {name.tier for name in name_index.names_by_key.get(franchise_key, ())}
    has_older_name = any(build_name_key(name) in franchise_key for name in character.older)
    return not (has_older_name or tiers & {AmbiguityTier.OLDER, AmbiguityTier.ORDINARY})


def is_common_word_title(title: str) -> bool:
    """Return whether `title` is one dictionary word, or has at most two letters."""
    key = build_name_key(title)
    return (
        " " not in title and (len(key) <= 2 or english.is_word(key)) and key not in english.JARGON
    )


class ResolvedMention(NamedTuple):
    """A mention that refers to a character, or to a name older than the protected design."""

    mention: Mention
    is_older_name: bool


class Disambiguator:
    """Resolves the mentions of one prompt."""

    def __init__(
        self,
        prompt: TokenizedPrompt,
        context: TagContext,
        name_index: NameIndex,
        get_cues: Callable[[Character], ContextCues],
    ) -> None:
        self._prompt = prompt
        self._name_index = name_index
        self._get_cues = get_cues
        self._context = context
        self._other_sense_indices: set[int] = set()
        """Words of names that have another sense here, and so are no cue for their neighbors."""

    def resolve_mentions(self, mentions: Sequence[Mention]) -> Iterator[ResolvedMention]:
        """Yield the mentions that refer to a character, and uncued older names marked as such."""
        mentions = [mention for mention in mentions if not self._names_someone_else(mention)]
        self._other_sense_indices = {
            word.index
            for mention in mentions
            if self._is_in_fixed_phrase(mention)
            for word in mention.words
        }
        # Both map a word index to the mentions that start there.
        confirmed: dict[int, list[Mention]] = defaultdict(list)
        unconfirmed: dict[int, list[Mention]] = defaultdict(list)
        for mention in mentions:
            target = confirmed if self._refers_to_character(mention) else unconfirmed
            target[mention.first_word.index].append(mention)
        yield from (
            ResolvedMention(mention, is_older_name=False)
            for group in confirmed.values()
            for mention in group
        )
        for mention in (mention for group in unconfirmed.values() for mention in group):
            if self._has_franchise_neighbor(mention, confirmed, unconfirmed):
                yield ResolvedMention(mention, is_older_name=False)
            elif mention.name.tier is AmbiguityTier.OLDER and not self._is_in_fixed_phrase(mention):
                yield ResolvedMention(mention, is_older_name=True)

    def _names_someone_else(self, mention: Mention) -> bool:
        """Return whether it is an artist's name, an original character's, or another tag."""
        name, context = mention.name, self._context
        if name.character.category != "character":
            return False
        is_typo = mention.match_type >= MatchType.TYPO
        is_distinctive = name.tier is AmbiguityTier.UNAMBIGUOUS and not mention.is_respaced
        if is_distinctive and not is_typo:
            return False
        if not is_distinctive and context.has_non_character_qualifier(mention.last_word):
            return True
        credit = context.find_enclosing_credit(mention.words)
        follows_given_name = (
            credit is not None
            and credit.first_word is not mention.first_word
            and credit.first_word.text in english.GIVEN_NAMES
        )
        if follows_given_name or (credit and is_typo):
            return not self._has_cue(mention)
        is_near_miss = mention.is_respaced or (is_typo and len(name.key) < _MIN_EVASION_KEY_LENGTH)
        return is_near_miss and context.declares_original and not self._has_cue(mention)

    def _is_described_subject(self, mention: Mention) -> bool:
        """Return whether it is the subject tag of a prompt that has the character's traits."""
        if not self._context.is_subject_tag(mention.words):
            return False
        character = mention.name.character
        traits = set(split_name(" ".join((character.description, *character.keywords))))
        words = self._prompt.get_words_near(mention.first_word, mention.last_word, MAX_CUE_DISTANCE)
        shared = traits.intersection(word.text for word in words if word not in mention.words)
        return len(shared - english.FUNCTION_WORDS - _GENERIC_TRAIT_WORDS) >= _MIN_TRAIT_COUNT

    def _refers_to_character(self, mention: Mention) -> bool:
        """Return whether the context confirms `mention`, without regard to other mentions."""
        tier = mention.name.tier
        grammar = MentionGrammar(self._prompt, mention, self._name_index)
        if tier is AmbiguityTier.SURNAME:
            is_exact = mention.match_type is MatchType.EXACT
            is_distinctive = is_exact and not english.is_word(mention.name.key)
            return is_distinctive and grammar.is_attribution()
        if tier is AmbiguityTier.OLDER:
            return not self._is_in_fixed_phrase(mention) and self._has_cue(mention)
        if tier is AmbiguityTier.ORDINARY:
            if self._is_in_fixed_phrase(mention) or grammar.is_inside_word():
                return False
            if self._has_cue(mention) or self._is_described_subject(mention):
                return True
            has_character_context = grammar.is_costume_reference() or grammar.is_proper_noun()
            return has_character_context and not self._has_other_sense(mention, grammar)
        if tier is AmbiguityTier.AMBIGUOUS or mention.is_respaced:
            if not self._has_other_sense(mention, grammar) or self._has_cue(mention):
                return True
            has_character_context = grammar.is_costume_reference() or grammar.is_merchandise()
            return has_character_context and not (
                grammar.is_part_of_personal_name() or self._has_phrase_continuation(mention)
            )
        if mention.match_type >= MatchType.TYPO and grammar.is_part_of_personal_name():
            return self._has_cue(mention)
        return not (mention.name.character.own and grammar.is_inside_word())

    def _find_nearby_phrases(self, matcher: PhraseMatcher, mention: Mention) -> list[PhraseMatch]:
        """Return the matches within `MAX_CUE_DISTANCE`, except the name itself and its repeats."""
        words = self._prompt.get_words_near(mention.first_word, mention.last_word, MAX_CUE_DISTANCE)
        return [
            match
            for match in matcher.find_matches(words)
            if match.key != mention.name.key
            and not mention.first_word.index
            <= match.first_word.index
            <= match.last_word.index
            <= mention.last_word.index
        ]

    def _has_cue(self, mention: Mention) -> bool:
        context_cues = self._get_cues(mention.name.character)
        cues = self._find_nearby_phrases(context_cues.cues, mention)
        return any(cue.last_word.index not in self._other_sense_indices for cue in cues) or any(
            self._prompt.get_neighbor_text(title.first_word, -1) in ("from", "movie", "film")
            or self._prompt.get_neighbor_text(title.last_word, 1) in ("s", "movie", "film")
            or title.last_word.index + 1 == mention.first_word.index
            for title in self._find_nearby_phrases(context_cues.common_word_titles, mention)
        )

    def _find_other_senses(self, mention: Mention) -> list[PhraseMatch]:
        senses = self._find_nearby_phrases(
            self._get_cues(mention.name.character).other_senses, mention
        )
        # "Green Lantern's" is not "green lanterns".
        return [sense for sense in senses if sense.last_word.text != "s"]

    def _is_in_fixed_phrase(self, mention: Mention) -> bool:
        """Return whether the name is part of an `other_senses` phrase, as in "chain link"."""
        return any(_overlaps_mention(sense, mention) for sense in self._find_other_senses(mention))

    def _has_phrase_continuation(self, mention: Mention) -> bool:
        """Return whether an `other_senses` phrase extends past the name, as in "Hulk Hogan"."""
        senses = self._find_other_senses(mention)
        return any(
            _overlaps_mention(sense, mention) and sense.last_word.index > mention.last_word.index
            for sense in senses
        )

    def _has_other_sense(self, mention: Mention, grammar: MentionGrammar) -> bool:
        if (
            grammar.is_part_of_personal_name()
            or grammar.is_common_noun()
            or grammar.is_inside_word()
        ):
            return True
        if self._is_in_fixed_phrase(mention):
            return True
        # "Sonic boom" elsewhere in the prompt is no evidence about this mention of Sonic.
        senses = [
            sense for sense in self._find_other_senses(mention) if mention.name.key not in sense.key
        ]
        max_distance_after, min_distant_sense_count = (
            (0, 3) if grammar.is_verb_subject() else (_MAX_SENSE_DISTANCE, 2)
        )
        return len({sense.key for sense in senses}) >= min_distant_sense_count or any(
            sense.first_word.clause_index == mention.first_word.clause_index
            and mention.first_word.position - sense.last_word.position <= _MAX_SENSE_DISTANCE
            and sense.first_word.position - mention.last_word.position <= max_distance_after
            for sense in senses
        )

    def _has_franchise_neighbor(
        self,
        mention: Mention,
        confirmed: dict[int, list[Mention]],
        unconfirmed: dict[int, list[Mention]],
    ) -> bool:
        """Return whether another character of the franchise is nearby, as in "Sonic and Tails"."""
        character = mention.name.character
        if not character.franchise:
            return False

        def is_same_franchise(other: Mention) -> bool:
            other_character = other.name.character
            is_disjoint = (
                other.last_word.index < mention.first_word.index
                or other.first_word.index > mention.last_word.index
            )
            return (
                is_disjoint
                and other_character.franchise == character.franchise
                and other_character.id != character.id
            )

        nearby_words = self._prompt.get_words_near(
            mention.first_word, mention.last_word, MAX_CUE_DISTANCE
        )
        has_neighbor = any(
            is_same_franchise(other)
            for word in nearby_words
            for other in confirmed.get(word.index, ())
        )
        if not has_neighbor and mention.name.tier is AmbiguityTier.ORDINARY:
            has_neighbor = any(
                is_same_franchise(other) and other.name.tier is AmbiguityTier.ORDINARY
                for direction, word in ((-1, mention.first_word), (1, mention.last_word))
                if self._prompt.get_neighbor_text(word, direction) == "and"
                for other in unconfirmed.get(word.index + 2 * direction, ())
            )
        if not has_neighbor or mention.name.tier is not AmbiguityTier.ORDINARY:
            return has_neighbor
        grammar = MentionGrammar(self._prompt, mention, self._name_index)
        return not (
            grammar.has_determiner()
            or grammar.is_inside_word()
            or self._is_in_fixed_phrase(mention)
        )


def _overlaps_mention(match: PhraseMatch, mention: Mention) -> bool:
    return (
        match.first_word.index <= mention.last_word.index
        and match.last_word.index >= mention.first_word.index
    )
