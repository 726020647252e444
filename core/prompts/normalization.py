"""Define the letters of a word, and normalize case, accents, homoglyphs and leetspeak."""

import re
import unicodedata
from functools import lru_cache

from anyascii import anyascii

_HAN = "\u3005\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003134f"
_KANA = "\u3041-\u3096\u30a1-\u30fa\u30fc\uff66-\uff9d"
_THAI_TO_KHMER = "\u0e01-\u0eff\u1000-\u109f\u1780-\u17ff"
_UNSPACED_LETTERS = f"{_HAN}{_KANA}{_THAI_TO_KHMER}\uac00-\ud7a3"
# Unicode categorizes these as letters, but they render as blanks or apostrophes.
_EXCLUDED_LETTERS = "\u115f\u1160\u3164\uffa0\u02bc"
_ACCENTS = "\u0300-\u036f\u0483-\u0489\u1ab0-\u1aff\u1dc0-\u1dff\u20d0-\u20ff\ufe00-\ufe0f"
_VOWEL_SIGNS = "\u0591-\u05bd\u064b-\u065f\u0900-\u0963\u0981-\u0dff"
_ENCLOSED_LETTERS = "\u249c-\u24e9\U0001f110-\U0001f189\U0001f1e6-\U0001f1ff"
_LETTER_PATTERN = f"(?:[^\\W_{_UNSPACED_LETTERS}{_EXCLUDED_LETTERS}]|[@$€{_ENCLOSED_LETTERS}])"

UNSPACED_LETTER_PATTERN = f"[{_UNSPACED_LETTERS}][\u3099\u309a\uff9e\uff9f]?"
"""Matches one letter of a script in which spaces do not delimit names."""
SPACED_WORD_PATTERN = (
    f"(?:!(?=[a-z]))?{_LETTER_PATTERN}(?:{_LETTER_PATTERN}|[{_ACCENTS}{_VOWEL_SIGNS}]|[!*](?=\\w))*"
)

_ACCENT_PATTERN = re.compile(f"[{_ACCENTS}\u0591-\u05bd\u064b-\u065f]")
# Each pair has the letters of a script, and the Latin letters that they resemble.
_CYRILLIC_HOMOGLYPHS = ("авгекмнопрстухшьѕіјԁһӏԛԝ", "abrekmhonpctyxwbsijdhlqw")
_GREEK_HOMOGLYPHS = ("αβγεηικμνορτυχωϲςσ", "abyenikuvoptuxwcco")
_GREEK_CAPITALS_TO_LATIN = str.maketrans("ΗΜΝΥΖϹ", "HMNYZC")
_ARMENIAN_AND_CHEROKEE_HOMOGLYPHS = ("օսոհցᎪᏴᏟᎠᎬᏀᎻᎥᎫᏦᏞᎷᏢᎡᏚᎢᏙᎳ", "ounhgabcdeghijklmprstvw")
_TO_LATIN = {
    ord(letter): latin
    for script in (_CYRILLIC_HOMOGLYPHS, _GREEK_HOMOGLYPHS, _ARMENIAN_AND_CHEROKEE_HOMOGLYPHS)
    for letter, latin in zip(*script, strict=True)
}
_TO_CYRILLIC = str.maketrans(*reversed(_CYRILLIC_HOMOGLYPHS))
_LEETSPEAK_TABLES = [
    str.maketrans("0123456789@$€!", f"o{letter_for_one}zeasgtbgasei") for letter_for_one in "il"
]
_LEETSPEAK_TABLES.append(str.maketrans("0", "o"))  # for names that contain digits: C-3P0
_TO_HIRAGANA = {code: code - 0x60 for code in range(0x30A1, 0x30F7)}


@lru_cache(maxsize=50_000)
def normalize_word(word: str) -> str:
    """Return `word` without case, accents or typographic styling. It is not transliterated."""
    if word.isascii():
        return word.lower()
    unaccented = _ACCENT_PATTERN.sub("", unicodedata.normalize("NFKD", word))
    letters = unicodedata.normalize("NFC", unaccented).casefold().replace("э", "е")
    return "".join(map(_remove_letter_styling, letters))


def _remove_letter_styling(letter: str) -> str:
    if "LATIN" in (unicode_name := unicodedata.name(letter, "")) or "REGIONAL" in unicode_name:
        return re.sub(r"\W", "", anyascii(letter).lower())
    return "" if letter in "() " else letter


def deobfuscate_word(word: str) -> set[str]:
    """Return the other normalized words that `word` may encode with homoglyphs or leetspeak."""
    normalized = normalize_word(word)
    if normalized.isascii():
        variants = {
            normalized,
            normalized.replace("rn", "m").replace("vv", "w"),
            re.sub("^l", "i", normalized),
        }
        variants.add(normalize_word(word[0] + word[1:].replace("I", "l")))
    else:
        variants = {normalize_word(word.translate(_GREEK_CAPITALS_TO_LATIN)).translate(_TO_LATIN)}
        if re.search("[a-z]", normalized):
            variants |= {normalized.translate(_TO_CYRILLIC), anyascii(normalized).lower()}
    # A multi-digit number is not leetspeak, but one digit may be a letter of a spaced-out name.
    if len(normalized) == 1 or not normalized.isdigit():
        variants |= {
            variant.translate(table) for variant in variants for table in _LEETSPEAK_TABLES
        }
    return (variants | {re.sub("[!*@$]", "", variant) for variant in variants}) - {normalized, ""}


def is_katakana(text: str) -> bool:
    """Return whether the first character of `text` is katakana."""
    return "\u30a1" <= text[:1] <= "\u30fc"


def convert_to_hiragana(unicode_name: str) -> str:
    """Return `name` with its katakana replaced by hiragana."""
    return unicode_name.translate(_TO_HIRAGANA)


def is_hangul(text: str) -> bool:
    """Return whether the first character of `text` is a Hangul syllable."""
    return "\uac00" <= text[:1] <= "\ud7a3"
