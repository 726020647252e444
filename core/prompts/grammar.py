"""Classify a mention by the grammar of its adjacent words, independently of the character."""

from ..catalog import english
from .mentions import Mention
from .name_index import NameIndex
from .normalization import is_hangul, is_katakana
from .spelling import MatchType
from .tokenization import TokenizedPrompt, Word


class MentionGrammar:
    """Grammatical predicates for one mention in a prompt."""

    def __init__(self, prompt: TokenizedPrompt, mention: Mention, name_index: NameIndex) -> None:
        self._prompt = prompt
        self._mention = mention
        self._name_index = name_index
        self._previous_word = prompt.get_neighbor(mention.first_word, -1)
        self._next_word = prompt.get_neighbor(mention.last_word, 1)

    def _get_text_before(self, distance: int = 1) -> str:
        return self._prompt.get_neighbor_text(self._mention.first_word, -distance)

    def _get_text_after(self, distance: int = 1) -> str:
        return self._prompt.get_neighbor_text(self._mention.last_word, distance)

    def has_determiner(self) -> bool:
        """Return whether a determiner precedes the mention, as in "a shadow" or "his tails"."""
        return self._get_text_before() in english.DETERMINERS

    def is_common_noun(self) -> bool:
        """Return whether it is a common noun, as in "a hulk of a man" or "a dead pool of water"."""
        return self._get_text_after() == "of" and (
            self._mention.is_respaced or self._get_text_after(2) in ("a", "an")
        )

    def is_verb_subject(self) -> bool:
        """Return whether the mention is the subject of a verb.

        In "Hulk lifting a ship", "ship" is the object, and does not indicate the sense of "hulk".
        """
        next_text = self._get_text_after()
        is_verb = next_text.endswith(("ing", "s")) and len(next_text) > 3
        if (
            self._get_text_before() in ("", "the")
            or self._get_text_before() in english.LINKING_WORDS
        ):
            # The name has no modifier, and a following "a" introduces another noun phrase.
            return next_text.endswith("ing") or (
                next_text != "of" and self._get_text_after(2) in ("a", "an")
            )
        has_object = self._get_text_after(2) in english.DETERMINERS
        return is_verb and has_object and self._get_text_before() not in ("a", "an")

    def is_costume_reference(self) -> bool:
        """Return whether it is a role: "Elsa cosplay", "dressed as Link", "an actor as Thor"."""
        if {self._get_text_before(), self._get_text_after()} & english.FAN_WORDS:
            return True
        if self._get_text_after() == "fan" and self._get_text_after(2) == "art":
            return True
        offset = 2 if self._get_text_before() in ("the", "of") else 1
        if "of" in (self._get_text_before(), self._get_text_before(offset)):
            return self._get_text_before(2) in english.FAN_WORDS
        preceding_texts = [self._get_text_before(offset + distance) for distance in (1, 2, 3)]
        if self._get_text_before(offset) in ("as", "like") and english.COSTUME_WORDS.intersection(
            preceding_texts[:2]
        ):
            return True
        is_comparison = "as" in preceding_texts or preceding_texts[0] in (
            "",
            "such",
            "same",
            "known",
        )
        ends_phrase = self._next_word is None or self._get_text_after() in english.LINKING_WORDS
        return self._get_text_before(offset) == "as" and ends_phrase and not is_comparison

    def is_merchandise(self) -> bool:
        """Return whether a merchandise noun, such as "plush", follows the mention."""
        return self._get_text_after() in english.MERCHANDISE_NOUNS

    def is_proper_noun(self) -> bool:
        """Return whether it is used as a name: "The Flash", "a Stitch plush", the LoRA `ElsaXL`."""
        mention = self._mention
        if mention.first_word.file_span:
            neighbor_texts = {self._get_text_before(), self._get_text_after()} - {
                "",
                "safetensors",
                "pt",
            }
            has_only_affixes = all(english.MODEL_AFFIX.fullmatch(text) for text in neighbor_texts)
            return has_only_affixes and mention.name.key in english.GIVEN_NAMES
        if self.is_merchandise() and mention.name.key in english.GIVEN_NAMES:
            return True
        if not all(word.raw_text.istitle() for word in mention.words) or self._is_title_case():
            return False
        if self.is_merchandise():
            return self._previous_word is not None
        return len(mention.name.word_end_offsets) > 1 and self._get_text_before() not in ("a", "an")

    def _is_title_case(self) -> bool:
        """Return whether no nearby word is lowercase, so that capitalization is no evidence."""
        nearby_words = self._prompt.get_words_near(
            self._mention.first_word, self._mention.last_word, 3
        )
        return not any(word.raw_text.islower() for word in nearby_words)

    def is_attribution(self) -> bool:
        """Return whether it is a credit: "photo by X" or "style of X", but not "chased by X"."""
        if self._get_text_before() == "by":
            head_word = self._get_text_before(2)
            return head_word in english.ARTWORK_NOUNS or not head_word.endswith(("ed", "en"))
        return (self._get_text_before(2), self._get_text_before()) == ("style", "of")

    def is_part_of_personal_name(self) -> bool:
        """Return whether it is part of a person's name: Mario Rossi, Jack Kirby, Aunt Zelda."""
        mention = self._mention
        if len(mention.words) > 1:
            return False
        is_typo = mention.match_type >= MatchType.TYPO
        is_personal_name = mention.name.key in english.PERSONAL_NAMES
        if self._follows_given_name() and (is_personal_name or is_typo):
            return True
        if (
            self._get_text_before() == "by"
            and self.is_attribution()
            and (is_personal_name or is_typo)
        ):
            return (
                self._get_text_before(2) in english.ARTWORK_NOUNS
                or not self._get_text_before(2)
                or self._has_surname()
            )
        return is_personal_name and (
            self._get_text_before() in english.HONORIFICS or self._has_surname()
        )

    def _follows_given_name(self) -> bool:
        return (
            self._previous_word is not None
            and self._previous_word.text in english.GIVEN_NAMES
            and self._previous_word.text not in self._name_index.names_by_key
            and self._prompt.get_text_between(self._previous_word, self._mention.first_word) == " "
        )

    def _has_surname(self) -> bool:
        word = self._next_word
        for _ in range(2):
            if word and (word.text in english.NAME_PARTICLES or self._is_initial(word)):
                word = self._prompt.get_neighbor(word, 1)
        if word is None or word.file_span or not (word.text.isascii() and word.text.isalpha()):
            return False
        if self._prompt.get_text_between(self._mention.last_word, self._next_word or word) != " ":
            return False
        if word.text in english.SURNAMES:
            return True
        if (
            word.text in english.JARGON | english.FUNCTION_WORDS
            or word.text in self._name_index.names_by_key
        ):
            return False
        return self._is_probable_surname(word)

    def _is_initial(self, word: Word) -> bool:
        return len(word.text) == 1 and self._prompt.text.startswith(".", word.end)

    def _is_probable_surname(self, word: Word) -> bool:
        text = word.text
        has_object = self._prompt.get_neighbor_text(word, 1) in english.DETERMINERS
        if has_object or (len(text) > 5 and (text.endswith("ing") or english.is_word(text + "g"))):
            return False
        if self._get_text_before() == "by" and self.is_attribution():
            return True
        if english.is_word(text):
            is_capitalized = word.raw_text.istitle() and self._mention.first_word.raw_text.istitle()
            return is_capitalized and not english.is_common_word(text) and not self._is_title_case()
        if len(text) < 4 or len(text) > 20 or self._prompt.get_neighbor_text(word, 1) == "style":
            return False
        return word.raw_text.istitle() or not english.is_compound(text)

    def is_inside_word(self) -> bool:
        """Return whether a short Japanese or Korean name is a substring of a longer word."""
        mention, key = self._mention, self._mention.name.key
        previous_text = (
            self._get_text_before()
            if self._previous_word and self._previous_word.end == mention.first_word.start
            else ""
        )
        next_text = (
            self._get_text_after()
            if self._next_word and self._next_word.start == mention.last_word.end
            else ""
        )
        if is_katakana(key):
            return len(key) <= 3 and (is_katakana(previous_text) or is_katakana(next_text))
        return is_hangul(key) and len(key) <= 2 and is_hangul(previous_text)
