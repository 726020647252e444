"""Tests for templates, comments and tags, with the `dynamicprompts` library as the oracle."""

import itertools
import re

import pytest
from dynamicprompts.generators import CombinatorialPromptGenerator
from hypothesis import given
from hypothesis import strategies as st

from copyward.core.catalog.catalog import load_built_in_catalog
from copyward.core.errors import CopywardError
from copyward.core.prompts import NameMatcher, extract_plain_text, rewrite_prompt, unwrap_tags

CATALOG = load_built_in_catalog()
MATCHER = NameMatcher(CATALOG)
REPLACEMENT_TEXT = f"an original {CATALOG['batman'].kind}"
NAME_PATTERNS = {
    "batman": r"\bbatman\b",
    "wonder-woman": r"\bwonder\s+woman\b",
    "spider-man": r"\bspider-man\b",
}


def find_ids(prompt):
    return {match.character_id for match in MATCHER.find_matches(prompt) if not match.is_older_name}


def rewrite_names(prompt):
    return rewrite_prompt(prompt, MATCHER.find_matches(prompt), CATALOG)


def generate_outcomes(template):
    return list(CombinatorialPromptGenerator().generate(template, 300))


def find_oracle_ids(template):
    outcomes = ", ".join(generate_outcomes(template))
    return {
        character_id
        for character_id, pattern in NAME_PATTERNS.items()
        if re.search(pattern, outcomes)
    }


@pytest.mark.parametrize(
    "template",
    [
        "wonder {4::dog | 1.5::woman}",
        "{ .5::bat|dog}man",
        "bat{!man|dog}",
        "{bat|sad :[|dog}man",
        "${x=!{bat|post}} a drawing of ${x}man",
        "${x}man ${x=bat}",
        "${x:bat}man",
        "${x=bat}${x?=post}${ x }man",
        "${x=bat}${x=!${x}man}${x}",
        "${x=${y}man}${y=bat}${x}",
        "bat${x=dog}man",
        "{2$$ $$woman|dog|wonder}",
        "{1-3$$-$$2::man|spider}",
        "bat{0-1$$dog|fox}man",
        "%{wonder ... at dusk$$woman}",
        "%{bat$$man}",
        "wonder # a note, with {a|brace\nwoman",
        "{wonder # a|note\n|dog} woman",
        "a #ff0000 {wonder}// a note, here\nwoman",
    ],
)
def test_template_outcome_is_flagged(template):
    expected = find_oracle_ids(template)
    assert expected
    assert find_ids(template) == expected
    assert find_oracle_ids(rewrite_names(template)) == set()


@pytest.mark.parametrize(
    "prompt",
    [
        "wonder // a note, here\nwoman",
        "wonder #note, here\r\nwoman",
        "wonder\n# one\n// two\n/* three,\nfour */ woman",
        "#ff0000 cape, wonder // a note\nwoman",
        "http://example.org wonder # a note\nwoman",
        "a dog # wonder woman",
        "<note:one: Wonder Woman at dusk>",
        "<lora:grain:0.5, wonder woman, dusk>",
        "<lora:grain:0.5:{wonder|dog} (woman:1.2)>",
        "<wonder:woman>",
        "<note:one: wonder> woman",
        "<lora:{wonder|dog}_woman:1>",
        "${wonder_woman=a dog} ${wonder_woman}",
        "__~heroes/wonder_woman__",
    ],
)
def test_name_in_host_syntax_is_flagged(prompt):
    assert find_ids(prompt) == {"wonder-woman"}
    assert find_ids(rewrite_names(prompt)) == set()


@pytest.mark.parametrize(
    "prompt",
    [
        "{2::iron | 1::man}",
        "{2$$iron|man}",
        "{2$$ and $$iron|man}",
        "${x=gate} iron ${x} man",
        "${x=bat}, ${y=snow}, ${y}man",
        "iron, # a note\nman",
        "iron #1 man",
        "<lora:cast_iron:0.8:0.5> man",
        "<lora:grain:1:lbw=MIDD>, 100% wool, $5",
    ],
)
def test_harmless_syntax_is_clear(prompt):
    assert find_ids(prompt) == set()


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("{ 2::batman | 1::dog }", "{ 2::HERO | 1::dog }"),
        ("{2$$ and $$batman|dog}", "{2$$ and $$HERO|dog}"),
        ("${x=batman on a roof} ${x}, rain", "${x=HERO on a roof} ${x}, rain"),
        ("${x={bat|post}} a ${x}man, ${x}", "${x={bat|post}} HERO, ${x}"),
        ("${x=bat}man, ${x}", "${x=bat}HERO, ${x}"),
        ("bat${x=dog}man, ${x}", "HERO${x=dog}, ${x}"),
        ("${batman=a dog} ${batman}", "${variable_2=a dog} ${variable_2}"),
        ("${x=<lora:batman:1>}${x} rain", "${x={}}${x} rain"),
        ("%{a photo, ..., rain$$batman}", "%{a photo, ..., rain$$HERO}"),
        ("bat # a note\nman, rain", "HERO, rain"),
        ("# bat\nman, rain", "# HERO\n, rain"),
        ("<lora:grain:0.5, batman, rain>", "<lora:grain:0.5, HERO, rain>"),
    ],
)
def test_rewrite_preserves_syntax(prompt, expected):
    assert rewrite_names(prompt) == expected.replace("HERO", REPLACEMENT_TEXT)


def test_description_text_includes_tag_arguments():
    prompt = "${x=red cape} {2::mask | 1::hood} <lora:grain:1> <note:one: on a roof>"
    assert extract_plain_text(unwrap_tags(prompt)) == "red cape mask hood note:one: on a roof"


@pytest.mark.parametrize(
    "prompt",
    [
        "${v0=ab}"
        + "".join(f"${{v{index + 1}=${{v{index}}}${{v{index}}}}}" for index in range(30))
        + "${v30}",
        "${x:" * 200 + "dog" + "}" * 200,
    ],
    ids=["exponential", "nested"],
)
def test_oversized_expansion_is_refused(prompt):
    with pytest.raises(CopywardError, match="too much text"):
        MATCHER.find_matches(prompt)


# Each format has its argument T among its outcomes. ID is replaced by a unique variable name.
EXACT_FORMATS = ["{T|dog}", "{ 3::dog | 0.5::T}", "{!T|fox}", "${ID:T}", "${ID}", "%{...$$T}"]
OTHER_FORMATS = ["{1-2$$ $$T|dog}", "{0-1$$dog|fox}T", "{T}/* a, |b */", "%{T$${}}", "${ID!}"]


@st.composite
def generate_templates(draw, fragment_lists, formats):
    """Return a template that joins the fragments, each nested in up to two constructs."""
    variable_names = (f"v{index}" for index in itertools.count())
    assignments, parts = [], []
    for text in draw(st.sampled_from(fragment_lists)):
        drawn_formats = draw(st.lists(st.sampled_from(formats), max_size=2))
        for format_string in drawn_formats if text.isalpha() else []:
            name = next(variable_names)
            if format_string in ("${ID}", "${ID!}"):
                operator = "=!" if "!" in format_string else "="
                assignments.append(f"${{{name}{operator}{text}}}")
                text = f"${{{name}}}"
            else:
                text = format_string.replace("ID", name).replace("T", text)
        parts.append(text)
    sections = [f"{', '.join(assignments)}, ", f"a view of {''.join(parts)}, rain, "]
    return "".join(draw(st.permutations(sections)))


NAMED_FRAGMENTS = [
    ("bat", "man"),
    ("batman",),
    ("wonder", " ", "woman"),
    ("wonder", " # a note, {here|\n", "woman"),
    ("spi", "der", "-", "man"),
]
HARMLESS_FRAGMENTS = [("bat", " cave ", "man"), ("wonder", ", ", "woman"), ("snow", "man")]


@given(generate_templates(NAMED_FRAGMENTS, EXACT_FORMATS + OTHER_FORMATS))
def test_every_oracle_name_is_flagged_and_rewritten(template):
    assert find_ids(template) >= find_oracle_ids(template) != set()
    outcomes = generate_outcomes(rewrite_names(template))
    assert all("rain" in outcome and not find_ids(outcome) for outcome in outcomes)


@given(generate_templates(HARMLESS_FRAGMENTS, EXACT_FORMATS))
def test_template_without_oracle_name_is_clear(template):
    assert find_ids(template) == find_oracle_ids(template) == set()


TOKENS = [*"{}|#<>:\n ()[]", "${", "%{", "$$", "x=", "2", "//", "/*", "*/", "...", "bat", "man"]


@given(st.lists(st.sampled_from([*TOKENS, "${x}", "batman"]), max_size=16).map("".join))
def test_malformed_syntax_is_rewritten(fragment):
    assert find_ids(rewrite_names(f"{fragment}, batman")) == set()
