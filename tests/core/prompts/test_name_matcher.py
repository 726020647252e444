"""Tests for the true and false positives of `NameMatcher`. The prompts are model-written."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from spellchecker import SpellChecker

from copyward.core.catalog import english
from copyward.core.catalog.catalog import load_built_in_catalog
from copyward.core.catalog.character import Character
from copyward.core.errors import CopywardError
from copyward.core.prompts import NameMatch, NameMatcher

MATCHER = NameMatcher(load_built_in_catalog())


def find_ids(prompt, matcher=MATCHER):
    return {match.character_id for match in matcher.find_matches(prompt) if not match.is_older_name}


def flatten_cases(prompts_by_id):
    return [
        (character_id, prompt)
        for character_id, prompts in prompts_by_id.items()
        for prompt in prompts
    ]


SYNTAX_PROMPTS = {
    "batman": [
        "bat(man:1.2)",
        "((bat))[man]",
        "[bat:cat:0.4]man",
        "bat[xyz:0.5]man",
        "[dog|batman]",
        "{snow|{bat|post}}man",
        "{2$$bat|snow}man",
        "bat<lora:film_grain:1>man",
        "bat/* hidden */man",
        "embedding:heroes/batman_v2.pt",
        "__heroes/batman__",
        r"<lora:comics\sdxlbatman:1>",
        "((([batman",
    ],
    "chun-li": ["<lora:Chun-LiXL_v3:0.7>"],
    "elsa": ["<lora:ElsaXL:1>"],
    "link": [r"1boy, link_\(zelda\), forest"],
    "tom-and-jerry": ["TOM AND JERRY"],
}
OBFUSCATED_PROMPTS = {
    "spider-man": [
        *("spider - man", "s p i d e r m a n", "S. P. I. D. E. R. M. A. N.", "spi der man"),
        *("spidermen", "spiderman2099", "sp!derman", "5p1d3r-m4n", "spider man-themed cake"),
        *("spdierman", "spyderman", "sipder man", "spiderrrrman", "spidermam"),
        *("ｓｐｉｄｅｒｍａｎ", "𝐒𝐩𝐢𝐝𝐞𝐫-𝐌𝐚𝐧", "ꜱᴘɪᴅᴇʀᴍᴀɴ", "spi\u200bder\u3164man", "ѕріdеrmаn"),
        *("一个蜘蛛侠在楼顶", "костюм Человека-паука", "스파이더맨이 난다"),
    ],
    "batman": ["Bätmän", "ⓑⓐⓣⓜⓐⓝ", "ΒΑΤΜΑΝ", "b*tman", "batrnan", "batmanstyle", "b,a,t,m,a,n"],
    "captain-america": ["captian america", "capt. america", "captain mAerica"],
    "mickey-mouse": ["micky mouse", "mickymouse"],
    "pikachu": ["pikachoo", "ﾋﾟｶﾁｭｳ", "ぴかちゅう"],
    "c-3po": ["C-3P0"],
}
CONTEXT_PROMPTS = {
    "hulk": [
        *("hulk smashing a bus, ship", "hulk lifting a ship", "hulk, ship", "hulk {ship|}"),
        *("the hulk in a rusty car", "the hulk of a ship, marvel", "hulk <lora:ship:0>"),
    ],
    "super-mario": [
        "mario pixelart",
        "chased by mario",
        "Mario Riding Yoshi",
        "mario wearin a hat",
    ],
    "wolverine": ["a wolverine costume"],
    "green-lantern": ["Green Lantern's fist"],
    "link": ["a girl dressed as Link", "link, 1boy, blonde hair, hyrule"],
    "elsa": ["Elsa cosplay", "an actress as elsa", "elsa from frozen"],
    "tails": ["tails and knuckles"],
    "robin": ["batgirl with robin"],
    "the-flash": ["The Flash running through a city"],
    "thor": ["marvel thor", "thor beside iron man"],
}


@pytest.mark.parametrize(
    ("character_id", "prompt"),
    [
        *flatten_cases(SYNTAX_PROMPTS),
        *flatten_cases(OBFUSCATED_PROMPTS),
        *flatten_cases(CONTEXT_PROMPTS),
    ],
)
def test_name_is_matched(character_id, prompt):
    assert character_id in find_ids(prompt)


@pytest.mark.parametrize(
    "prompt",
    [
        *("a batsman", "a boatman", "superhuman", "superfan", "hulking brute", "panasonic lumix"),
        *("cast iron manhole", "iron, man", "iron man-made bridge", "a mini on the road"),
        *(
            "{iron|man}",
            "[bat|man]",
            "iron BREAK man",
            "<lora:cast_iron:1> man",
            "a dead pool of oil",
        ),
        *("a hulk of a man", "sonic boom", "iron man triathlon", "joker, poker, tarot"),
        *("Jason Bateman", "Mario Zanetti smiling", "mario garcia", "Mario A. Bianchi"),
        *("photo by mario", "mario de la cruz", "my aunt Minnie", "Tom Kirby", "harry porter"),
        *("soft shadow", "dressed as a robin", "dressed as Robin Hood", "as white as cloud"),
        *("anna by a frozen lake", "chain link, nintendo", "a black panther in the jungle"),
        *("マリオネット", "ハルクイン", "超人气", "Мария", "la misión", ""),
        *("lit by the flash", "peter pan and tinker bell", "snow white and the seven dwarfs"),
    ],
)
def test_harmless_prompt_has_no_match(prompt):
    assert find_ids(prompt) == set()


def test_match_has_original_text_and_span():
    assert MATCHER.find_matches("a B4TMAN and pika(chu:1.2), snow white") == [
        NameMatch("batman", "B4TMAN", 2, 8, is_older_name=False),
        NameMatch("pikachu", "pika(chu:1.2)", 13, 26, is_older_name=False),
        NameMatch("snow-white", "snow white", 28, 38, is_older_name=True),
    ]


@pytest.mark.parametrize(
    ("prompt", "expected_ids"),
    [
        ("baby yoda", ["grogu"]),
        ("Shadow the Hedgehog", ["shadow-the-hedgehog"]),
        ("super mario bros", ["super-mario"]),
        ("{spider|bat}man", ["batman", "spider-man"]),
        ("sonic casting a shadow", ["sonic"]),
    ],
)
def test_longest_name_matches_once(prompt, expected_ids):
    assert sorted(match.character_id for match in MATCHER.find_matches(prompt)) == expected_ids


def test_distant_cue_is_ignored():
    assert find_ids("link, " + "green grass, " * 3 + "hyrule") == {"link"}
    assert find_ids("link, " + "green grass, " * 30 + "hyrule") == set()


USER_DEFINED_MATCHER = NameMatcher(
    Character(id=name, name=name, category=category, own=True)
    for name, category in [
        ("Bo", "character"),
        ("Zib, the Bold", "character"),
        ("Ilse Varnhagen", "artist"),
        ("Варвара Лисина", "person"),
        ("李雷", "person"),
        ("नीलकमल", "character"),
        ("?!", "character"),
    ]
)


@pytest.mark.parametrize(
    ("prompt", "expected_ids"),
    [
        ("bo waving", {"Bo"}),
        ("a boat, bos, b o", set()),
        ("Zib, the Bold", {"Zib, the Bold"}),
        ("art by ilse varnhagn", {"Ilse Varnhagen"}),
        ("in the style of Varnhagen", {"Ilse Varnhagen"}),
        ("Varnhagen street", set()),
        ("портрет Варвары Лисиной", {"Варвара Лисина"}),
        ("李雷的照片", {"李雷"}),
        ("एक नीलकमल", {"नीलकमल"}),
    ],
)
def test_user_defined_entry_needs_only_name(prompt, expected_ids):
    assert find_ids(prompt, USER_DEFINED_MATCHER) == expected_ids


def test_shared_name_matches_each_entry():
    matcher = NameMatcher(
        Character(id=character_id, name="Quillby") for character_id in ("one", "two")
    )
    assert find_ids("quillby", matcher) == {"one", "two"}


def test_dictionary_equals_spellchecker_dictionary():
    assert english._load_word_frequencies() == dict(SpellChecker().word_frequency.dictionary)


def test_overlong_prompt_raises():
    assert MATCHER.find_matches("x" * 100_000) == []
    with pytest.raises(CopywardError, match="100,001 characters"):
        MATCHER.find_matches("x" * 100_001)


@pytest.mark.parametrize(("opener", "closer"), ["()", "[]", ("{x|", "}")])
def test_deeply_nested_name_is_matched(opener, closer):
    assert find_ids(opener * 5000 + "batman" + closer * 5000) == {"batman"}


def test_combinatorial_explosion_raises():
    with pytest.raises(CopywardError, match="too many ways"):
        MATCHER.find_matches("{a|b|c|d|e|m|n|o|r|s|t|i|}" * 500)


@given(st.lists(st.sampled_from(["", " ", "-", "\u200b", "()", "{|x}"]), min_size=7, max_size=7))
def test_name_with_separators_is_matched(separators):
    assert "pikachu" in find_ids(
        "".join(letter + separator for letter, separator in zip("pikachu", separators, strict=True))
    )


@given(st.text(), st.text())
def test_name_is_matched_in_random_text(prefix, suffix):
    prompt = f"{prefix}>, pikachu ,<{suffix}"
    matches = MATCHER.find_matches(prompt)
    assert "pikachu" in {match.character_id for match in matches}
    assert all(prompt[match.start : match.end] == match.matched_text for match in matches)
