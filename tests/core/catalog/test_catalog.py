"""Tests of catalog selection and user-defined characters."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from copyward.core.catalog.catalog import load_built_in_catalog, load_catalog, split_terms
from copyward.core.catalog.character import Character
from copyward.core.catalog.name_tables import load_name_tables
from copyward.core.catalog.user_characters import add_character
from copyward.core.checks.context import compute_user_files_signature
from copyward.core.errors import CopywardError
from copyward.core.images.loading import read_image
from copyward.core.storage.image_encoding import encode_png
from copyward.core.storage.slugs import slugify

BUILT_IN_CATALOG = load_built_in_catalog()
PNG_BYTES = encode_png(Image.new("RGB", (8, 8)))


@pytest.mark.parametrize("term", ["spider-man", " SPIDER MAN ", "Spiderman", "スパイダーマン"])
def test_selection_ignores_spelling_variants(term):
    assert BUILT_IN_CATALOG.select_ids([term]) == {"spider-man"}


def test_franchise_or_owner_selects_its_characters():
    assert BUILT_IN_CATALOG.select_ids(["Batman"]) == {"batman"}
    assert BUILT_IN_CATALOG.select_ids(["franchise:Batman"]) > {"batman", "joker"}
    assert BUILT_IN_CATALOG.select_ids(["nintendo"]) == {
        character.id for character in BUILT_IN_CATALOG if character.owner == "Nintendo"
    }


def test_every_listed_label_selects_its_character():
    for character in BUILT_IN_CATALOG:
        for label in (
            character.id,
            character.name,
            f"franchise:{character.franchise}",
            f"owner:{character.owner}",
        ):
            assert character.id in BUILT_IN_CATALOG.select_ids(split_terms(label))


def test_unknown_term_suggests_closest_match():
    with pytest.raises(CopywardError, match="Did you mean “pikachu”"):
        BUILT_IN_CATALOG.select_ids(["hulk", "pikatchu"])


@given(
    st.lists(st.sampled_from([character.name for character in BUILT_IN_CATALOG])),
    st.sampled_from([",", ", ", " ; ", "\r\n", "\t", "，", ",,"]),
)
def test_split_terms_accepts_common_separators(names, separator):
    assert split_terms(separator.join(names) + separator) == tuple(names)


@given(st.text())
def test_slug_is_path_safe_and_idempotent(text):
    assert set(slugify(text)) <= set("abcdefghijklmnopqrstuvwxyz0123456789-")
    assert slugify(slugify(text)) == slugify(text)


def test_image_directory_defines_character(config_writer):
    image_paths = [
        config_writer(f"characters/Captain_Zoë/{name}", PNG_BYTES)
        for name in ("1.png", "2.PNG", "3")
    ]
    for ignored_name in ("Thumbs.db", "1.txt", "._1.png", "character.toml.bak"):
        config_writer(f"characters/Captain_Zoë/{ignored_name}", "ignored")
    config_writer("characters/desktop.ini", "ignored")
    assert load_catalog()["captain-zoe"] == Character(
        name="Captain Zoë", id="captain-zoe", pictures=tuple(map(str, image_paths)), own=True
    )
    assert len(load_catalog()) == len(BUILT_IN_CATALOG) + len(load_name_tables()) + 1


@pytest.mark.parametrize(
    "file", ["Zed.toml", "Zed.TOML.txt", "Zed/character.toml", "Zed/Character.toml.txt"]
)
def test_toml_is_found_standalone_or_nested(config_writer, file):
    config_writer(
        f"characters/{file}", 'name = ""\nAliases = "Zeddy"\ncategory = "Artist"\nown = false'
    )
    assert load_catalog()["zed"] == Character(
        name="Zed", id="zed", aliases=("Zeddy",), category="artist", own=True
    )


@pytest.mark.parametrize(
    ("files", "error_pattern"),
    [
        ({"zed/1.png": PNG_BYTES}, "has 1 image. A character needs from 3"),
        ({"zed.png": PNG_BYTES}, "into a directory"),
        ({"backup.zip": "PK"}, "backup.zip is an archive.* out of .*characters"),
        ({"Acme/brief.docx": "PK", "Acme/zed.toml": ""}, "brief.docx is a document.* of .*Acme"),
        ({"Acme/a.mp4": "", "Acme/Zed/character.toml": ""}, "a.mp4 is a video.* out of .*Acme"),
        ({"zed.toml": "", "Zed/character.toml": ""}, "Two entries"),
        ({"zed/character.toml": "", "zed/character - Copy.toml": ""}, "Keep only one"),
        ({"zed.toml": "pictures = ['a.png']"}, "`pictures` cannot be set here"),
        ({"zed.toml": "category = 'robot'"}, "one of: artist, character, franchise, person"),
        ({"zed/1.png": PNG_BYTES, "zed/a.toml": "category = 'person'"}, "by name only"),
        ({"!!.toml": ""}, "needs a name with letters"),
    ],
)
def test_invalid_entry_raises(config_writer, files, error_pattern):
    for name, content in files.items():
        config_writer(f"characters/{name}", content)
    with pytest.raises(CopywardError, match=error_pattern):
        load_catalog()


def write_entries(config_writer, names):
    """Write `names` below `characters`. A name that ends in a slash gets three images."""
    for name in names:
        for file in [f"{name}{index}.png" for index in range(3)] if name.endswith("/") else [name]:
            config_writer(f"characters/{file}", PNG_BYTES if file.endswith(".png") else "")


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["Acme/Fern/character.toml", "Acme/Zorb/character.toml"], {"Fern": 0, "Zorb": 0}),
        (["Acme/Fern.toml", "Acme/Zorb.toml"], {"Fern": 0, "Zorb": 0}),
        (["Acme/Zorb.toml"], {"Zorb": 0}),
        (["Clients/Acme/Fern/", "Clients/Acme/Zorb/refs/"], {"Fern": 3, "Zorb": 3}),
        (["Acme/characters/Zorb/", "Acme/Fern.toml"], {"Fern": 0, "Zorb": 3}),
        (["Fern/", "Fern/Zorb/character.toml", "Fern/Zorb/"], {"Fern": 3, "Zorb": 3}),
        (["Fern/", "Fern/winter coat/"], {"Fern": 6}),
        (["Fern/", "Fern/WIP/1.png"], {"Fern": 4}),
        (["Fern/character.toml", "Fern/fanart/"], {"Fern": 3}),
        (["Fern/Front views/", "Fern/fern poses 2/", "Fern/2024/"], {"Fern": 9}),
    ],
)
def test_grouped_characters_are_found(config_writer, names, expected):
    write_entries(config_writer, names)
    user_characters = [character for character in load_catalog() if character.own]
    assert {character.name: len(character.pictures) for character in user_characters} == expected
    assert not any(character.aliases for character in user_characters)


def test_ambiguous_group_keeps_both_names(config_writer):
    write_entries(config_writer, ["Zorb/armor/"])
    assert load_catalog()["armor"].names == ("armor", "Zorb")


def test_stray_image_does_not_merge_a_group(config_writer):
    write_entries(config_writer, ["Acme/logo.png", "Acme/Fern/"])
    with pytest.raises(CopywardError, match="Acme has 1 image"):
        load_catalog()


def test_symlink_cycle_terminates(config_writer, copyward_home):
    group_directory = config_writer("characters/Acme/Fern.toml").parent
    (group_directory / "all").symlink_to(copyward_home / "characters")
    assert [character.id for character in load_catalog() if character.own] == ["fern"]


def test_add_rejects_name_in_a_group(config_writer):
    config_writer("characters/Acme/Fern.toml")
    with pytest.raises(CopywardError, match="already have"):
        add_character(Character(name="Fern"))


def test_edit_invalidates_cached_catalog(config_writer):
    path = config_writer("characters/zed.toml")
    original_catalog, original_signature = load_catalog(), compute_user_files_signature()
    assert load_catalog() is original_catalog
    path.write_text('aliases = ["Zeddy"]')
    assert load_catalog()["zed"].aliases == ("Zeddy",)
    assert load_catalog().version != original_catalog.version
    assert compute_user_files_signature() != original_signature
    path.unlink()
    assert "zed" not in load_catalog()


def test_entry_extends_built_in_character(config_writer):
    config_writer(
        "characters/Batman.toml", 'name = "Batsy"\ntags = "bats"\ntranslations.ja = ["蝙蝠"]'
    )
    batman = load_catalog()["batman"]
    assert set(batman.names) == {*BUILT_IN_CATALOG["batman"].names, "Batsy", "bats", "蝙蝠"}
    assert (batman.name, batman.own) == ("Batman", False)


@pytest.mark.parametrize(
    "line",
    [
        'category = "person"',
        'ordinary = ["Batman"]',
        'older = ["Batman"]',
        'other_senses = ["roof"]',
        'owner = "Me"',
        'description = "a teapot"',
        'kind = "Batman"',
    ],
)
def test_overriding_field_creates_separate_entry(config_writer, line):
    config_writer("characters/batman.toml", line)
    assert load_catalog()["batman"] == BUILT_IN_CATALOG["batman"]
    assert load_catalog()["my-batman"].own


@pytest.mark.parametrize(
    ("file", "line", "term"),
    [
        ("marvel.toml", "", "marvel"),
        ("zed.toml", 'name = "Marvel"', "Marvel"),
        ("zed.toml", 'franchise = "Mario"', "Mario"),
        ("batman.toml", 'aliases = ["Mario"]', "Mario"),
    ],
)
def test_entry_preserves_built_in_selection(config_writer, file, line, term):
    config_writer(f"characters/{file}", line)
    built_in_ids = {character.id for character in BUILT_IN_CATALOG}
    assert load_catalog().select_ids([term]) & built_in_ids == BUILT_IN_CATALOG.select_ids([term])


def test_added_character_round_trips_downscaled():
    character = Character(name='Zoë "Z" 狐', description="a fox\\ in\nan apron", aliases=("Z",))
    add_character(character, [Image.new("RGB", (2000, 1000))] * 3)
    [loaded] = [entry for entry in load_catalog() if entry.own]
    assert (loaded.names, loaded.description) == (character.names, character.description)
    assert [read_image(Path(path)).size for path in loaded.pictures] == [(768, 384)] * 3


@pytest.mark.parametrize(
    ("name", "image_count", "error_pattern"),
    [
        ("ZED", 0, "already have"),
        ("?!", 0, "needs a name"),
        ("Ann", 2, "has 2 images"),
        ("Ann" * 100, 0, "Choose another name"),
    ],
)
def test_rejected_character_writes_no_files(config_writer, name, image_count, error_pattern):
    existing_path = config_writer("characters/zed.toml.txt")
    with pytest.raises(CopywardError, match=error_pattern):
        add_character(Character(name=name), [Image.new("RGB", (8, 8))] * image_count)
    assert list(existing_path.parent.iterdir()) == [existing_path]
