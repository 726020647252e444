"""Tests of invariants of the built-in catalog."""

from collections import Counter

import msgspec
import pytest

from copyward.core.catalog.catalog import BUILT_IN_DIRECTORY, load_built_in_catalog
from copyward.core.prompts import NameMatcher
from copyward.core.storage.slugs import slugify

CATALOG = load_built_in_catalog()
MATCHER = NameMatcher(CATALOG)
FIXED_IDS = {
    *("spider-man", "iron-man", "hulk", "super-mario", "batman", "superman"),
    *("captain-america", "wonder-woman", "pikachu", "mickey-mouse", "spongebob", "sonic"),
}


def is_blocked(prompt, character):
    return any(
        match.character_id == character.id and not match.is_older_name
        for match in MATCHER.find_matches(prompt)
    )


def test_catalog_size_and_fixed_ids():
    assert len(CATALOG) >= 200
    assert {character.id for character in CATALOG} >= FIXED_IDS


def test_ids_are_unique():
    files = [msgspec.toml.decode(path.read_bytes()) for path in BUILT_IN_DIRECTORY.glob("*.toml")]
    id_counts = Counter(entry["id"] for file in files for entry in file["character"])
    assert {character_id for character_id, count in id_counts.items() if count > 1} == set()


@pytest.mark.parametrize("field", ["id", "owner", "franchise", "description", "keywords", "kind"])
def test_required_field_is_set(field):
    assert [character.name for character in CATALOG if not getattr(character, field)] == []


def test_ids_are_slugs():
    assert [character.id for character in CATALOG if character.id != slugify(character.id)] == []


def test_names_block_alone_or_with_cue():
    unmatched_names = []
    for character in CATALOG:
        cue_dependent_names = {name.casefold() for name in (*character.ordinary, *character.older)}
        for name in character.names:
            if name.replace("_", " ").casefold() in cue_dependent_names:
                is_matched = any(is_blocked(f"{name}, {cue}", character) for cue in character.cues)
            else:
                is_matched = is_blocked(name, character)
            if not is_matched:
                unmatched_names.append(name)
    assert unmatched_names == []


def test_cue_dependent_names_never_block_alone():
    names = [
        (name.lower(), character)
        for character in CATALOG
        for name in (*character.ordinary, *character.older)
    ]
    assert [name for name, character in names if is_blocked(name, character)] == []


def test_kind_field_matches_no_character():
    assert [
        character.kind
        for character in CATALOG
        if MATCHER.find_matches(f"an original {character.kind}")
    ] == []
