"""`copyward characters import`."""

import pytest

from copyward.core.catalog.catalog import load_catalog
from copyward.core.prompts import NameMatcher, rewrite_prompt

LISTS = {
    "names.txt": "# my list\nZorbla Quix\n\nvexmora \\(my show\\)\n",
    "one-column.csv": 'Name\r\n"Zorbla Quix"\r\n,\r\nvexmora (my show)\r\n',
    "no-heading.csv": "Zorbla Quix,\nvexmora_(my_show),\n",
    "table.csv": "Our cast\nId;CHARACTER;Notes\n1;Zorbla Quix;tall\n2;vexmora_(my_show);\n",
    "markers.txt": "1. Zorbla Quix # lead\n- vexmora (my show)\n",
    "numbers.csv": "name,age,height\nZorbla Quix,17,160\nvexmora_(my_show),4,120\n",
    "tags.csv": 'solo,0,900,"a,b"\nzorbla_quix,4,50,"/zq,zq"\nvexmora_(my_show),4,9,\nblip,1,5,\n',
}


@pytest.fixture
def import_list(cli_runner, tmp_path):
    def run_import(file_name, text, *flags):
        (path := tmp_path / file_name).write_text(text, encoding="utf-8", newline="")
        return cli_runner("characters", "import", path, *flags)

    return run_import


def list_imported_names():
    return [character.name.lower() for character in load_catalog() if character.list_name]


@pytest.mark.parametrize("file_name", LISTS)
def test_each_format_gives_same_names(import_list, cli_runner, file_name):
    assert "now has 2 names" in import_list(file_name, LISTS[file_name], "--name", "Cast").stdout
    assert list_imported_names() == ["zorbla quix", "vexmora (my show)"]
    prompts = ["zorbla quix at sea", r"vexmora \(my show\)", "Batman"]
    rows = cli_runner("prompt", *prompts, "--characters", "Cast", "--json").json_rows
    assert [row["verdict"] for row in rows] == ["flagged", "flagged", "clear"]


def test_second_import_extends_list(import_list):
    import_list("cast.txt", "Zorbla\nVexmora\n")
    import_list("cast.txt", "Vexmora\nQuixley\n")
    assert list_imported_names() == ["zorbla", "vexmora", "quixley"]


def test_table_gives_aliases_and_franchise(import_list, cli_runner):
    import_list("cast.csv", 'name,aliases,series\nZorbla Quix,"Zorby, Lady Quix",My Show\n')
    assert cli_runner("prompt", "Lady Quix", "--characters", "My Show").exit_code == 1


def test_ordinary_word_matches_only_as_tag(import_list, cli_runner):
    import_list("cast.txt", "Pebble\n")
    rows = cli_runner("prompt", "1girl, pebble", "a pebble beach", "--json").json_rows
    assert [row["verdict"] for row in rows] == ["flagged", "clear"]


def test_name_with_series_matches_without_series(import_list, cli_runner):
    import_list("cast.txt", "Vexmora (My Show)\n")
    assert (
        "imported list “cast”" in cli_runner("prompt", "Vexmora", "--json").json_rows[0]["reason"]
    )


def test_tag_of_common_words_passes_in_prose(import_list):
    import_list("tags.csv", "black_cat,4,9,\n")
    matcher = NameMatcher(load_catalog())
    prompts = ["1girl, black cat", "Black Cat on a roof", "a black cat on a roof"]
    assert [bool(matcher.find_matches(prompt)) for prompt in prompts] == [True, True, False]


def test_rewrite_removes_artist_prefix(import_list):
    import_list("artists.txt", "Zorbla\n", "--category", "artist")
    prompt, catalog = "1girl, (artist:zorbla:1.2), smile", load_catalog()
    matches = NameMatcher(catalog).find_matches(prompt)
    assert rewrite_prompt(prompt, matches, catalog) == "1girl, smile"


def test_artist_tags_are_imported_on_request(import_list, cli_runner):
    import_list("tags.csv", LISTS["tags.csv"], "--category", "artist")
    assert list_imported_names() == ["blip"]
    assert cli_runner("prompt", "a lake, artist:blip").exit_code == 1


@pytest.mark.parametrize(
    ("file_name", "text", "expected"),
    [
        ("empty.txt", "\n", "has no character names"),
        ("row.txt", "Zorbla\nAnn, Bo, Cy\n", "line 2 has several names"),
        ("columns.csv", "Zorbla,My Show\n", "line 1 has several names"),
        ("pair.txt", "Zorbla, Vexmora\n", "line 1 has several names"),
        ("series.txt", "Zorbla - My Show\n", "line 1 has several names"),
        ("long.txt", "x" * 201, "line 1 is not a name"),
        ("cast.xlsx", "", "is a workbook"),
    ],
)
def test_invalid_list_adds_nothing(import_list, file_name, text, expected):
    result = import_list(file_name, text)
    assert result.exit_code == 2
    assert expected in " ".join(result.stderr.split())
    assert list_imported_names() == []


@pytest.mark.parametrize(
    "content", ["Zorbla", '{"version": 2}', '{"characters": [{"name": "x", "id": "batman"}]}']
)
def test_unreadable_stored_list_stops_checks(cli_runner, config_writer, content):
    config_writer("lists/cast.json", content)
    result = cli_runner("prompt", "a lake")
    assert result.exit_code == 2
    assert "cast.json" in result.stderr.replace("\n", "")
