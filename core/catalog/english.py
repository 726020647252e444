"""English word lists, word frequencies and noun inflection for name matching."""

import gzip
import re
from collections.abc import Mapping
from functools import cache
from importlib import resources
from pathlib import Path

import msgspec

_WORD_LISTS = {
    name: frozenset(words.split())
    for name, words in msgspec.toml.decode(
        Path(__file__).with_name("english.toml").read_bytes(), type=dict[str, str]
    ).items()
}
DETERMINERS = _WORD_LISTS["determiners"]
LINKING_WORDS = _WORD_LISTS["linking_words"]
FUNCTION_WORDS = DETERMINERS | LINKING_WORDS
GIVEN_NAMES = _WORD_LISTS["given_names"]
SURNAMES = _WORD_LISTS["surnames"]
PERSONAL_NAMES = GIVEN_NAMES | SURNAMES
NAME_PARTICLES = _WORD_LISTS["name_particles"]
HONORIFICS = _WORD_LISTS["titles"]
ARTWORK_NOUNS = _WORD_LISTS["works"]
FAN_WORDS = _WORD_LISTS["fan_words"]
MERCHANDISE_NOUNS = _WORD_LISTS["merchandise"]
COSTUME_WORDS = _WORD_LISTS["dressing_up"]
JARGON = _WORD_LISTS["jargon"]
NON_CHARACTER_QUALIFIERS = _WORD_LISTS["non_character_qualifiers"]
AGENT_PARTICIPLES = _WORD_LISTS["agent_participles"]
NON_PERSON_WORDS = _WORD_LISTS["non_person_words"]

ABBREVIATIONS = {
    **dict.fromkeys(("cap", "capt", "cpt"), "captain"),
    **dict.fromkeys(("doc", "dr"), "doctor"),
    "n": "and",
}

MODEL_AFFIX = re.compile(r"(?:sd|xl|pony|pdxl|flux|illustrious|lora|locon|v?\d)+")
"""Matches the affixes around a character's name in a LoRA or embedding name."""

# Occurrences in the dictionary's corpus, where "the" has 76 million and "boatman" 600.
_MIN_COMMON_WORD_COUNT = 500


@cache
def _load_word_frequencies() -> Mapping[str, int]:
    """Load pyspellchecker's word counts directly, since its loader is four times slower."""
    compressed = (resources.files("spellchecker") / "resources/en.json.gz").read_bytes()
    return msgspec.json.decode(gzip.decompress(compressed), type=dict[str, int])


def is_word(text: str) -> bool:
    """Return whether lowercase `text` is in the dictionary or in `JARGON`."""
    return text in _load_word_frequencies() or text in JARGON


def is_common_word(text: str) -> bool:
    """Return whether lowercase `text` is a frequent dictionary word or is in `JARGON`."""
    return _load_word_frequencies().get(text, 0) >= _MIN_COMMON_WORD_COUNT or text in JARGON


def is_compound(text: str) -> bool:
    """Return whether `text` is two concatenated words, such as "superfan" or "pixelart"."""
    return any(is_word(text[:index]) and is_word(text[index:]) for index in range(3, len(text) - 2))


def list_singular_forms(text: str) -> list[str]:
    """Return the candidate singular forms of `text`, or [] if it has no plural ending."""
    if text.endswith("men"):
        return [text[:-3] + "man"]
    if not text.endswith("s") or text.endswith("ss"):
        return []
    if text.endswith("ies"):
        return [text[:-1], text[:-3] + "y"]
    return [text[:-1], text[:-2]] if re.search("(?:[sxzo]|[cs]h)es$", text) else [text[:-1]]


def pluralize_noun(noun: str) -> str:
    """Return the plural of a non-empty lowercase noun."""
    if re.search("(?<!hu)man$", noun):
        return noun[:-3] + "men"
    if noun.endswith("mouse"):
        return noun[:-5] + "mice"
    if re.search("[^aeiou]y$", noun):
        return noun[:-1] + "ies"
    if re.search("(?:ss|[xz]|[cs]h|hero)$", noun):
        return noun + "es"
    return noun if noun[-1] == "s" else noun + "s"
