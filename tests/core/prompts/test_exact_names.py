"""Prompt-only characters, tag qualifiers, franchises and artists. The prompts are model-written."""

import cProfile
import pstats

import pytest
from hypothesis import given
from hypothesis import strategies as st

from copyward.core.catalog.catalog import load_stock_catalog
from copyward.core.catalog.character import Character
from copyward.core.catalog.name_tables import load_name_tables
from copyward.core.prompts import NameMatcher, rewrite_prompt
from copyward.core.prompts.exact_index import ExactNameIndex
from copyward.core.prompts.tokenization import build_name_key

CATALOG = load_stock_catalog()
MATCHER = NameMatcher(CATALOG)


def find_names(prompt):
    matches = MATCHER.find_matches(prompt)
    return [CATALOG[match.character_id].name for match in matches if not match.is_older_name]


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("1girl, hakurei reimu, solo", "Reimu Hakurei"),
        ("hakurei_reimu", "Reimu Hakurei"),
        ("Reimu Hakurei sweeping a shrine", "Reimu Hakurei"),
        ("<lora:HakureiReimu:0.8>", "Reimu Hakurei"),
        ("{hakurei|x} {y|reimu}", "Reimu Hakurei"),
        ("c1rn0 on ice", "Cirno"),
        ("my OC standing next to Charizard", "Charizard"),
        (r"rem \(re:zero\), maid", "Rem"),
        ("rem_(re:zero)", "Rem"),
        ("Rem from Re:Zero", "Rem"),
        ("genshin impact, 1girl, amber, hair ribbon", "Amber"),
        ("1girl, chen, cat ears", "Chen"),
        (r"1girl, zorbla \(blue archive\), halo", "Blue Archive"),
        (r"zorbla \(swimsuit\) \(blue archive\)", "Blue Archive"),
        ("a photo of zorbla_(fate) at dusk", "Fate"),
        ("zorbla (genshin impact)", "Genshin Impact"),
        (r"iron man \(marvel\)", "Iron Man"),
        (r"pikachu \(food\)", "Pikachu"),
        ("art by Batman Xyzzy", "Batman"),
        ("original, 1boy, spyderman", "Spider-Man"),
        ("1boy, link, green tunic, pointed ears", "Link"),
        ("original, 1girl, makima", "Makima"),
        ("a cute pikachi, oc rendering", "Pikachu"),
        ("a girl walks by Cirno", "Cirno"),
        ("a girl walks by Ada Quix and Cirno", "Cirno"),
        ("in the style of Cirno", "Cirno"),
        ("a boy sitting by Reimu Hakurei Shrine", "Reimu Hakurei"),
        ("Genshin Impact Amber gliding", "Amber"),
        ("Amber in Genshin Impact", "Amber"),
        (r"zorbla  \(blue archive\)", "Blue Archive"),
    ],
)
def test_name_is_matched(prompt, expected):
    assert set(find_names(prompt)) == {expected}


@pytest.mark.parametrize(
    "prompt",
    [
        "rem sleep, a diagram",
        "genshin impact, amber eyes",
        "amber, a fly in resin",
        "portrait of Jason Chen",
        "1girl, original, chen",
        "cirnu, hakurei reima",
        "a cruel (fate)",
        "long hair (genshin impact)",
        r"ink tank \(splatoon\)",
        r"zorbla \(food\)",
        r"garfield \(place\), street",
        "my OC Mikki, a florist",
        "Naruka, a baker",
        "original, bat girl, fangs",
        "drawing by Peter Parkar",
        "etching by Thomas Garfield Reed",
        "1boy, link, chain, padlock",
        "1girl, shadow, black hair, red eyes",
        "fox, many tails, sonic boom",
        r"1girl, angel \(halo\), lake_(frozen)",
        "genshin impact amber eyes",
        "art by Cirno",
        "my OC Cirno",
        "a blue oak on a hill",
    ],
)
def test_innocent_prompt_passes(prompt):
    assert find_names(prompt) == []


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("a castle from Elden Ring", ["Elden Ring"]),
        ("an ice palace from Frozen", ["Frozen"]),
        ("frozen lake, cars", []),
        (r"rem \(re:zero\)", []),
    ],
)
def test_franchise_titles(prompt, expected):
    assert [CATALOG[i].name for i in MATCHER.scan_prompt(prompt).franchise_ids] == expected


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("1girl, artist:zorbla, smile", ["zorbla"]),
        ("(artist:zorbla_quix:1.2)", ["zorbla_quix"]),
        ("a lake by Ada Example and Bo van Quix, 4k", ["Ada Example", "Bo van Quix"]),
        ("in the style of jane quixley", ["jane quixley"]),
        ("oil painting by Monet", ["Monet"]),
        ("a hut by the sea, lit by candles, Paris by Night", []),
        ("in the style of Art Nouveau, style of anime", []),
        ("(artist:1.2), surrounded by Zorblas", []),
        ("a garden by Claude Monet, woman in red by Bo Quix", ["Claude Monet", "Bo Quix"]),
        ("a lake by the artist Ada Example", ["Ada Example"]),
        ("artist:zorbla artist：quix", ["zorbla", "quix"]),
        ("a hut by Mount Fuji, in the style of Ancient Egypt, eaten by Zorblas", []),
    ],
)
def test_artist_credits(prompt, expected):
    assert MATCHER.scan_prompt(prompt).artist_names == expected


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        (r"1girl, rem \(re:zero\), smile", "1girl, an original maid, smile"),
        (r"1girl, zorbla \(blue archive\), smile", "1girl, an original character, smile"),
        (r"smiling with young zorbla \(fate\)", "smiling with young original character"),
        ("Cirno from Touhou eating ice", "an original ice fairy eating ice"),
    ],
)
def test_rewrite_replaces_whole_tag(prompt, expected):
    assert rewrite_prompt(prompt, MATCHER.find_matches(prompt), CATALOG) == expected


def test_every_tag_matches_its_franchise():
    missed = [
        tag
        for entry in load_name_tables()
        if entry.category == "character"
        for tag in entry.tags
        if entry.franchise
        not in {CATALOG[m.character_id].franchise for m in MATCHER.find_matches(f"solo, {tag}")}
    ]
    assert missed == []


def test_table_ids_are_unique_and_cannot_be_user_defined():
    ids = [entry.id for entry in load_name_tables()]
    assert len(set(ids)) == len(ids) > 4000
    assert all("." in entry_id for entry_id in ids)


@given(st.text("abAB1 _-():'/&.,!*@é蜘", min_size=1, max_size=12))
def test_fast_key_equals_name_key(name):
    assert set(ExactNameIndex([Character(name=name)]).keys) == {build_name_key(name)}


@given(
    st.lists(
        st.sampled_from(
            ["rem", "by", "Ada", "artist:", "(", ")", r"\(", r"\)", "fate", "_", ",", " ", "and"]
        )
    )
)
def test_matches_are_spans_of_prompt(parts):
    prompt = "".join(parts)
    scan = MATCHER.scan_prompt(prompt)
    assert all(prompt[m.start : m.end] == m.matched_text != "" for m in scan.matches)
    assert all(name in prompt for name in scan.artist_names)


@pytest.mark.parametrize("unit", ["amber, ", r"x \(fate\) ", "by Ada Quix and ", r"\(fate\)"])
def test_work_is_linear_in_prompt_length(unit):
    def count_calls(repeat_count):
        profile = cProfile.Profile()
        profile.runcall(MATCHER.scan_prompt, "a" + unit * repeat_count)
        return pstats.Stats(profile).total_calls

    assert count_calls(1000) < 15 * count_calls(100)
