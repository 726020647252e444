"""Tests for `rewrite_prompt` and `extract_plain_text`."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from copyward.core.catalog.catalog import load_built_in_catalog
from copyward.core.catalog.character import Character
from copyward.core.prompts import NameMatcher, extract_plain_text, rewrite_prompt

CHARACTERS_BY_ID = {
    character.id: character
    for character in [
        Character(
            id="owl", name="Owlman", kind="night hero", owner="Acme", franchise="Dusk Patrol"
        ),
        Character(id="fen", name="Fenwyck", franchise="Thaw"),
        Character(id="zip", name="Zip", ordinary=("Zip",), cues=("runner",), kind="runner"),
        Character(id="ilse", name="Ilse Varnhagen", category="artist"),
        Character(id="bo", name="Bo Li", category="person"),
    ]
}
MATCHER = NameMatcher(CHARACTERS_BY_ID.values())


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("a quiet  street,, dusk", "a quiet  street,, dusk"),
        ("owlman on a roof", "an original night hero on a roof"),
        ("The Owlman's car", "An original night hero's car"),
        ("a cute owlman", "a cute original night hero"),
        ("a man fighting owlman", "a man fighting an original night hero"),
        ("three owlmen", "three original night heroes"),
        ("Acme's Owlman", "an original night hero"),
        ("a (owlman:1.2), rain", "an (original night hero:1.2), rain"),
        ("[owlman:cat:0.4]", "[an original night hero:cat:0.4]"),
        ("{owl|snow}man waving", "an original night hero waving"),
        (r"1boy, owlman_\(series\), mask", "1boy, an original night hero, mask"),
        ("portrait <lora:OwlmanXL_v2:0.8>, rain", "portrait, rain"),
        ("(embedding:owlman:1.2), rain", "rain"),
        ("owlman in Dusk Patrol, rain, dusk patrol", "an original night hero, rain"),
        ("Fenwyck from Thaw singing", "an original character singing"),
        ("fenwyck in a spring thaw", "an original character in a spring thaw"),
        ("castle, art by Ilse Varnhagen, 4k", "castle, 4k"),
        ("castle by ilse varnhagen and monet", "castle by monet"),
        ("castle, Ilse Varnhagen style", "castle"),
        ("photo of Bo Li", "photo of an original person"),
        ("zip cosplay, zip", "an original runner cosplay"),
    ],
)
def test_rewrite_replaces_names(prompt, expected):
    assert rewrite_prompt(prompt, MATCHER.find_matches(prompt), CHARACTERS_BY_ID) == expected


def test_rewrite_ignores_other_names():
    prompt = "owlman and fenwyck"
    assert (
        rewrite_prompt(prompt, MATCHER.find_matches(prompt)[1:], CHARACTERS_BY_ID)
        == "owlman and an original character"
    )


CATALOG = load_built_in_catalog()
CATALOG_MATCHER = NameMatcher(CATALOG)
PROMPT_FRAGMENTS = [
    "bat",
    "man",
    "spider",
    "the flash",
    "flash",
    "elsa",
    "from Frozen",
    "dc comics",
    "a",
    ",",
]
PROMPT_FRAGMENTS += [
    "hulk",
    "thor",
    "<lora:pikachu:1>",
    "and",
    "a long stretch of words that names nobody",
]
PROMPTS = st.recursive(
    st.sampled_from(PROMPT_FRAGMENTS),
    lambda inner: st.builds(
        str.format,
        st.sampled_from(["{} {}", "{}{}", "({}:1.2) {}", "{} ({})", "{{{}|{}}}", "[{}:{}:0.5]"]),
        inner,
        inner,
    ),
    max_leaves=12,
)


@given(PROMPTS)
def test_rewrite_removes_names_and_balances_brackets(suffix):
    prompt = f"batman, {suffix}"
    matches = [match for match in CATALOG_MATCHER.find_matches(prompt) if not match.is_older_name]
    result = rewrite_prompt(prompt, matches, CATALOG)
    remaining_ids = {
        match.character_id
        for match in CATALOG_MATCHER.find_matches(result)
        if not match.is_older_name
    }
    assert not remaining_ids & {match.character_id for match in matches}
    assert all(
        result.count(opener) == result.count(closer) for opener, closer in ("()", "[]", "{}", "<>")
    )


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("((a red cape:1.2)), [mask]", "a red cape, mask"),
        ("[cat:dog:0.4] {red|blue} [hat|cap]", "cat dog red blue hat cap"),
        (r"long_hair, saber \(weapon\)", "long hair, saber (weapon)"),
        ("<lora:x:1>, embedding:bad_hands, __colours__ sky", "sky"),
        ("sea BREAK sky AND land :1.2", "sea, sky, land"),
        ("1,000 birds, 16:9", "1,000 birds, 16:9"),
    ],
)
def test_plain_text_omits_syntax(prompt, expected):
    assert extract_plain_text(prompt) == expected
