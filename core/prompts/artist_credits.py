"""Find where a prompt credits an artist, from grammar alone and with no list of people."""

from collections.abc import Iterator
from typing import NamedTuple

from ..catalog import english
from .tokenization import TokenizedPrompt, Word

_MAX_NAME_WORD_COUNT = 5


class ArtistCredit(NamedTuple):
    """The words of the name in `artist:NAME`, "by NAME" or "in the style of NAME"."""

    first_word: Word
    last_word: Word


def is_explicit_credit(prompt: TokenizedPrompt, credit: ArtistCredit) -> bool:
    """Return True for `artist:NAME` and "art by NAME", and False for "walks by NAME"."""
    preposition = prompt.words[credit.first_word.index - 1]
    head = prompt.get_neighbor_text(preposition, -1)
    return preposition.text == "artist" or (
        preposition.text == "by" and (not head or head in english.ARTWORK_NOUNS)
    )


def find_artist_credits(prompt: TokenizedPrompt) -> Iterator[ArtistCredit]:
    """Yield the credited names in order. "By A and B" yields both."""
    for word in prompt.words:
        if word.text == "artist" and prompt.text.startswith((":", "："), word.end):
            yield from _read_artist_tag(prompt, word)
        elif word.text in ("by", "of", "artist") and _introduces_credit(prompt, word):
            conjunction: Word | None = word
            while conjunction and (name := _read_personal_name(prompt, conjunction)):
                yield ArtistCredit(name[0], name[-1])
                next_word = prompt.get_neighbor(name[-1], 1)
                conjunction = next_word if next_word and next_word.text == "and" else None


def _read_artist_tag(prompt: TokenizedPrompt, prefix: Word) -> Iterator[ArtistCredit]:
    name = prompt.words[prefix.index + 1 : prefix.index + 2]
    if name and prompt.get_text_between(prefix, name[0]).strip() in (":", "："):
        while len(name) < _MAX_NAME_WORD_COUNT and (word := prompt.get_neighbor(name[-1], 1)):
            if word.text == "artist":
                break
            name.append(word)
        if not name[0].text.isdigit():  # `(artist:1.2)` is a weight
            yield ArtistCredit(name[0], name[-1])


def _introduces_credit(prompt: TokenizedPrompt, preposition: Word) -> bool:
    """Return True for "art by" and "style of", but not for "chased by" or "a cup of"."""
    head = prompt.get_neighbor_text(preposition, -1)
    if preposition.text == "of":
        return head in ("style", "artstyle")
    if preposition.text == "artist":
        return "by" in (head, prompt.get_neighbor_text(preposition, -2))
    if head in english.ARTWORK_NOUNS or head in ("inspired", "detailed", "red", "bed"):
        return True
    return not (head.endswith("ed") or head in english.AGENT_PARTICIPLES)


def _read_personal_name(prompt: TokenizedPrompt, preposition: Word) -> list[Word]:
    """Return the words after `preposition` if they look like a person's name, or else []."""
    words: list[Word] = []
    word = prompt.get_neighbor(preposition, 1)
    while word and len(words) < _MAX_NAME_WORD_COUNT and _can_continue_name(word, words):
        words.append(word)
        word = prompt.get_neighbor(word, 1)
    if words and english.NON_PERSON_WORDS.intersection(w.text for w in (*words, word) if w):
        return []
    if len(words) == 1 and english.is_word(words[0].text):
        # "Painting by Monet" is a credit, and "Paris by Night" is not.
        head = prompt.get_neighbor_text(preposition, -1)
        is_credit = head in english.ARTWORK_NOUNS or not english.is_common_word(words[0].text)
        return words if is_credit and words[0].raw_text.istitle() else []
    return words


def _can_continue_name(word: Word, previous_words: list[Word]) -> bool:
    if word.text in english.FUNCTION_WORDS or word.text in english.JARGON:
        return len(word.text) == 1 and word.raw_text.isupper() and bool(previous_words)
    if not word.text.isalpha() or word.text == "artist":
        return False
    if previous_words and word.text in english.NAME_PARTICLES:
        return True
    follows_given_name = len(previous_words) == 1 and previous_words[0].text in english.GIVEN_NAMES
    return (
        word.raw_text[0].isupper()
        or follows_given_name
        or word.text in english.PERSONAL_NAMES
        or not (english.is_word(word.text) or english.is_compound(word.text))
    )
