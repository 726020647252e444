"""Decide which mentions of prompt-only entries refer to a character or a franchise."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

from ..catalog import english
from ..catalog.character import Character
from .artist_credits import is_explicit_credit
from .disambiguation import MAX_CUE_DISTANCE, PhraseMatcher, is_common_word_title
from .exact_index import ExactNameIndex
from .mentions import Mention
from .name_index import AmbiguityTier, IndexedName
from .spelling import MatchType
from .tags import Qualifier, TagContext
from .tokenization import TokenizedPrompt, Word

_MIN_JOINED_KEY_LENGTH = 8
_TITLE_NOUNS = ("movie", "film", "series", "anime", "manga", "game", "franchise")


class ExactNameResolver:
    """Resolves the mentions that an `ExactNameIndex` finds in one prompt."""

    def __init__(self, prompt: TokenizedPrompt, context: TagContext) -> None:
        self._prompt = prompt
        self._context = context

    def resolve_characters(
        self, mentions: Sequence[Mention], confirmed: Sequence[Mention]
    ) -> list[Mention]:
        """Return the `mentions` that refer to an entry, given the other `confirmed` mentions."""
        plausible = [mention for mention in mentions if self._is_plausible(mention)]
        resolved: list[Mention] = []
        ordinary: list[Mention] = []
        for mention in plausible:
            (resolved if self._is_self_evident(mention) else ordinary).append(mention)
        neighbors_by_index: dict[int, list[Character]] = {}
        for mention in (*confirmed, *resolved) if ordinary else ():
            neighbors = neighbors_by_index.setdefault(mention.first_word.index, [])
            neighbors.append(mention.name.character)
        return resolved + [m for m in ordinary if self._has_context(m, neighbors_by_index)]

    def is_franchise_title(self, mention: Mention) -> bool:
        """Return whether it names the franchise: "from Frozen" does, and "frozen lake" does not."""
        if _is_accidental_join(mention):
            return False
        if mention.name.tier is AmbiguityTier.UNAMBIGUOUS:
            return True
        is_capitalized = mention.first_word.raw_text[0].isupper()
        next_text = self._prompt.get_neighbor_text(mention.last_word, 1)
        follows_from = self._prompt.get_neighbor_text(mention.first_word, -1) == "from"
        return next_text == "series" or (
            is_capitalized and (follows_from or next_text in _TITLE_NOUNS)
        )

    def find_unlisted_characters(
        self, index: ExactNameIndex, resolved: Sequence[Mention]
    ) -> Iterator[Mention]:
        """Yield a mention of the franchise for each `name \\(franchise\\)` of an unknown name."""
        if not self._context.qualifiers:
            return
        names_by_word_index: dict[int, list[IndexedName]] = {}
        for mention in resolved:
            for word in mention.words:
                names_by_word_index.setdefault(word.index, []).append(mention.name)
        for qualifier in self._context.qualifiers:
            franchise = index.franchises_by_qualifier.get(qualifier.key)
            if not franchise or not self._is_character_tag(qualifier, franchise):
                continue
            if not any(
                name.tier is AmbiguityTier.UNAMBIGUOUS
                or name.character.franchise == franchise.name
                or name.character.owner == franchise.owner
                for name in names_by_word_index.get(qualifier.last_name_word.index, ())
            ):
                tier = AmbiguityTier.UNAMBIGUOUS
                name = IndexedName(franchise, qualifier.key, tier, frozenset(), is_qualified=True)
                words = self._context.get_tag_words(qualifier)
                yield Mention(name, words, MatchType.EXACT, is_respaced=False)

    def _is_character_tag(self, qualifier: Qualifier, franchise: Character) -> bool:
        word = qualifier.last_name_word
        if self._context.has_non_character_qualifier(word):
            return False
        # A phrase that ends in a common noun is a thing: `ink tank \(splatoon\)`.
        first_word = self._context.get_tag_words(qualifier)[0]
        is_phrase = first_word is not word
        is_whole_tag = self._context.is_whole_tag((first_word, word))
        if is_phrase and is_whole_tag and english.is_common_word(word.text):
            return False
        # In `angel \(halo\)`, the title is a dictionary word and no qualifier of the franchise.
        is_word_title = english.is_word(qualifier.key) and qualifier.key not in franchise.tags
        if is_word_title and english.is_common_word(word.text):
            return False
        # In "long hair (genshin impact)" and "Ada (halo)", bare parentheses only add emphasis.
        return qualifier.is_tag_syntax or not (
            english.is_word(word.text) or english.is_word(qualifier.key)
        )

    def _is_plausible(self, mention: Mention) -> bool:
        """Return False if the context shows a person, an original character or another sense."""
        if _is_accidental_join(mention):
            return False
        if mention.name.character.category != "character" or mention.name.is_qualified:
            return True
        credit = self._context.find_enclosing_credit(mention.words)
        if mention.name.tier is AmbiguityTier.UNAMBIGUOUS:
            is_whole_credit = credit == (mention.first_word, mention.last_word)
            if len(mention.words) > 1:
                return not credit or is_whole_credit or not is_explicit_credit(self._prompt, credit)
            if credit and is_whole_credit:
                return not is_explicit_credit(self._prompt, credit)
        previous_text = self._prompt.get_neighbor_text(mention.first_word, -1)
        return not (
            credit
            or previous_text in english.HONORIFICS
            or previous_text in english.GIVEN_NAMES
            or self._prompt.get_neighbor_text(mention.last_word, 1) in english.SURNAMES
            or self._context.has_non_character_qualifier(mention.last_word)
            or self._context.follows_original_marker(mention.first_word)
        )

    def _is_self_evident(self, mention: Mention) -> bool:
        if mention.name.tier is not AmbiguityTier.WHOLE_TAG:
            return mention.name.tier is AmbiguityTier.UNAMBIGUOUS
        is_title_case = all(word.raw_text.istitle() for word in mention.words)
        if mention.name.character.own and len(mention.words) > 1 and is_title_case:
            return True
        if mention.name.character.category == "artist":
            span = (mention.first_word, mention.last_word)
            if self._context.find_enclosing_credit(mention.words) == span:
                return True
        return self._context.is_whole_tag(mention.words) and not self._context.declares_original

    def _has_context(
        self, mention: Mention, neighbors_by_index: dict[int, list[Character]]
    ) -> bool:
        """Return whether the franchise, or another of its characters, is named nearby.

        A dictionary word must also be a whole tag or adjoin the franchise's name, so that
        "genshin impact, amber eyes" names no character.
        """
        character = mention.name.character
        if not character.franchise:
            return False
        words = self._prompt.get_words_near(mention.first_word, mention.last_word, MAX_CUE_DISTANCE)
        own_indices = range(mention.first_word.index, mention.last_word.index + 1)
        titles = [
            title
            for title in _build_title_matcher(character.franchise, character.cues).find_matches(
                words
            )
            if title.first_word.index not in own_indices
            and title.last_word.index not in own_indices
        ]
        if any(self._adjoins_title(mention, t.first_word, t.last_word) for t in titles):
            return True
        is_dictionary_phrase = all(english.is_word(word.text) for word in mention.words)
        if is_dictionary_phrase and not self._context.is_whole_tag(mention.words):
            return False
        return any(not _is_common_phrase(t.first_word, t.last_word) for t in titles) or any(
            neighbor.franchise == character.franchise and neighbor.id != character.id
            for word in words
            if word.index not in own_indices
            for neighbor in neighbors_by_index.get(word.index, ())
        )

    def _adjoins_title(self, mention: Mention, first_word: Word, last_word: Word) -> bool:
        """Return True for "Amber from Genshin", `amber \\(genshin\\)` and "Genshin Amber"."""
        get_neighbor, get_text = self._prompt.get_neighbor, self._prompt.get_neighbor_text
        if get_neighbor(mention.last_word, 1) is first_word:
            return "(" in self._prompt.get_text_between(mention.last_word, first_word)
        is_proper_noun = mention.first_word.raw_text.istitle() and not _is_common_phrase(
            first_word, last_word
        )
        if get_neighbor(mention.last_word, 2) is first_word:
            preposition = get_text(mention.last_word, 1)
            return preposition == "from" or (is_proper_noun and preposition in ("in", "of"))
        if get_neighbor(last_word, 1) is mention.first_word:
            return is_proper_noun or (
                get_neighbor(mention.last_word, 1) is None
                and not _is_common_phrase(first_word, last_word)
            )
        return get_neighbor(last_word, 2) is mention.first_word and get_text(last_word, 1) == "s"


@lru_cache(maxsize=1000)
def _build_title_matcher(franchise: str, cues: tuple[str, ...]) -> PhraseMatcher:
    return PhraseMatcher((franchise, *cues), suffixes=())


def _is_common_phrase(first_word: Word, last_word: Word) -> bool:
    """Return whether a title is one dictionary word, such as Fate, and so no evidence alone."""
    return first_word is last_word and is_common_word_title(first_word.text)


def _is_accidental_join(mention: Mention) -> bool:
    """Return whether a name of several words matches one ordinary or short word."""
    key = mention.name.key
    is_joined = len(mention.words) == 1 < len(mention.name.word_end_offsets)
    if key in mention.name.character.tags:  # `robocop`, whose display name is in camel case
        return False
    return is_joined and (len(key) < _MIN_JOINED_KEY_LENGTH or english.is_word(key))
