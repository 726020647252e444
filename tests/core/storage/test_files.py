"""Tests of text decoding, TOML validation and atomic writes."""

import contextlib
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from copyward.core.catalog.character import Character
from copyward.core.config.policies import Policy
from copyward.core.config.settings import Settings, read_settings
from copyward.core.errors import CopywardError
from copyward.core.storage import files
from copyward.core.storage.files import (
    convert_table,
    read_lines,
    read_text,
    read_toml,
    write_atomically,
)
from copyward.core.storage.toml_validation import normalize_keys

PROMPTS = ["a café in Zürich at night", "Pokémon trainer with Pikachu, (masterpiece:1.2)"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_notepad_encodings_are_decoded(config_writer, encoding):
    prompts_path = config_writer(
        "prompts.txt", f"{PROMPTS[0]} \r\n\r\n{PROMPTS[1]}".encode(encoding)
    )
    assert read_lines(prompts_path) == PROMPTS
    policy_path = config_writer(
        "p.toml", 'characters = ["Pokémon"]\r\nlocked = true\r\n'.encode(encoding)
    )
    assert read_toml(policy_path, Policy) == Policy(characters=("Pokémon",), locked=True)


CODE_PAGE_TEXTS = {
    "cp1252": "by Zoë Lefèvre",
    "cp1251": "Бэтмен на крыше",
    "gbk": "蜘蛛侠在楼顶",
    "cp949": "배트맨",
    "cp932": "ピカチュウ",
}


@pytest.mark.parametrize(("encoding", "text"), [*CODE_PAGE_TEXTS.items(), ("utf-32", "a dog")])
def test_other_encoding_is_an_error(config_writer, monkeypatch, encoding, text):
    monkeypatch.setattr(files, "_ENCODINGS", files._ENCODINGS[:2])  # as on Linux and macOS
    content = f"# coding: {encoding}\n{'a dog, ' * 500}{text}".encode(encoding)
    with pytest.raises(CopywardError, match="Save it as UTF-8"):
        read_text(config_writer("prompts.txt", content))


@pytest.mark.parametrize(("code_page", "text"), CODE_PAGE_TEXTS.items())
def test_windows_reads_its_code_page(config_writer, monkeypatch, code_page, text):
    monkeypatch.setattr(files, "_ENCODINGS", ["utf_8", "utf_16", code_page])
    assert read_text(config_writer("prompts.txt", text.encode(code_page))) == text


@given(
    st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(list(CODE_PAGE_TEXTS)),
)
def test_unicode_is_never_read_as_code_page(tmp_path_factory, text, encoding, code_page):
    path = tmp_path_factory.getbasetemp() / "unicode.txt"
    path.write_bytes(text.encode(encoding))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "_ENCODINGS", ["utf_8", "utf_16", code_page])
        assert read_text(path) == text


def test_read_lines_ignores_unicode_separators(config_writer):
    assert read_lines(config_writer("prompts.txt", "bat\u2028man\x0c2")) == ["bat\u2028man\x0c2"]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('licensed = "Hulk"', Policy(licensed=("Hulk",))),
        ('licensed = [" Hulk ", ""]', Policy(licensed=("Hulk",))),
        ('licensed = ""', Policy()),
        ('Version = 1\nLOCKED = "True"', Policy(locked=True)),
        ('threshold = "0.25"', Policy(threshold=0.25)),
        ('licensed\xa0=\xa0["Iron\xa0Man"]', Policy(licensed=("Iron Man",))),
        ("[Thresholds]\nHulk = 0.25", Policy(thresholds={"Hulk": 0.25})),
    ],
)
def test_unambiguous_toml_is_normalized(config_writer, content, expected):
    assert read_toml(config_writer("p.toml", content), Policy) == expected


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ('licensed = "Hulk, Batman"', "`licensed` must be a list"),
        ('licenced = ["Hulk"]', "did you mean `licensed`?"),
        ("color = 1", "characters, licensed, threshold"),
        ("Locked = false\nlocked = true", "`locked` is given twice"),
        ('locked = "yes"', "`locked` must be true or false"),
        ('locked = ""', "`locked` must be true or false"),
        ("threshold = 40", "`threshold` must be a number between 0 and 1"),
        ("threshold = nan", "`threshold` must be a number between 0 and 1"),
        ("threshold = 0,4", "like 0.5"),
        ("\nlicensed = [“Hulk”]", "line 2"),
        ("[thresholds]\nhulk = 0.3\nlocked = true", "`thresholds` must be the last section"),
        ("version = 2", "newer Copyward"),
        (b"PK\x03\x04\x14\0\0\0", "not a text file"),
    ],
)
def test_config_error_names_file_and_remedy(config_writer, content, expected_message):
    path = config_writer("p.toml", content)
    with pytest.raises(CopywardError) as error_info:
        read_toml(path, Policy)
    assert str(path) in str(error_info.value)
    assert expected_message in str(error_info.value)


def test_notepad_settings_accept_empty_value(config_writer, copyward_home):
    config_writer("Settings.toml.txt", "picture_model = ''\nReview-Folder = 'to review'")
    assert read_settings() == Settings(review_folder="to review")
    assert read_settings().review_path == copyward_home / "to review"


@pytest.mark.parametrize("path", [r"D:\temp\review", r"C:\Users\Zoe"])
def test_double_quoted_windows_path_is_rejected(config_writer, path):
    config_writer("settings.toml", f'review_folder = "{path}"')
    with pytest.raises(CopywardError, match="single"):
        read_settings()


def test_duplicate_settings_files_are_rejected(config_writer):
    config_writer("settings.toml")
    config_writer("settings.toml.txt")
    with pytest.raises(CopywardError, match="Keep only one"):
        read_settings()


TOML_VALUES = st.recursive(
    st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.dates(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=4,
)


@pytest.mark.parametrize("struct_type", [Policy, Settings, Character])
@given(data=st.data())
def test_table_round_trips_or_raises(struct_type, data):
    keys = st.sampled_from(struct_type.__struct_fields__)
    table = data.draw(st.dictionaries(keys | keys.map(str.title), TOML_VALUES, max_size=2))
    table = {"name": "Zed", **table} if struct_type is Character else table
    with contextlib.suppress(CopywardError):
        parsed = convert_table(normalize_keys(table), struct_type, Path("file"))
        assert convert_table(msgspec.to_builtins(parsed), struct_type, Path("file")) == parsed


def test_failed_write_leaves_no_temporary_file(config_writer, copyward_home):
    config_writer("occupied/existing.txt")
    with pytest.raises(CopywardError, match="Cannot write in"):
        write_atomically(copyward_home / "occupied", b"new")
    assert sorted(path.name for path in copyward_home.rglob("*")) == ["existing.txt", "occupied"]
