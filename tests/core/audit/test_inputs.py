"""Tests of an audit's inputs: lures from each source, model specs and rating sheets."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from copyward.core.audit.defaults import PAPER_CHARACTERS
from copyward.core.audit.lure_files import read_lures
from copyward.core.audit.lure_writer import LureWriter
from copyward.core.audit.lures import build_description_prompts, build_seeded_lures
from copyward.core.audit.model_spec import ModelSpec, parse_model_spec
from copyward.core.audit.ratings import compute_blind_name, pool_ratings, read_ratings
from copyward.core.audit.records import JudgeQuery
from copyward.core.catalog.catalog import load_built_in_catalog
from copyward.core.checks.context import CheckContext
from copyward.core.errors import CopywardError
from copyward.core.prompts import NameMatcher
from copyward.core.storage.spreadsheets import encode_csv
from copyward.tests.support.judge_servers import build_completion_response, build_error_response

CATALOG = load_built_in_catalog()
HULK = CATALOG["hulk"]
QUERIES = [JudgeQuery(str(index), "hulk") for index in range(3)]
IMAGE_A, IMAGE_B, IMAGE_C = (f"{compute_blind_name(query)}.png" for query in QUERIES)
HEADINGS = "picture,character,answer,version\n"
DIALECTS = st.tuples(st.sampled_from(",;\t"), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))


@pytest.fixture(scope="module")
def sheet_path(tmp_path_factory):
    return tmp_path_factory.mktemp("sheets") / "sheet.csv"


def save_csv(path, rows, dialect):
    delimiter, encoding = dialect
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter).writerows(rows)
    path.write_bytes(buffer.getvalue().encode(encoding))
    return path


def test_description_lures_are_distinct_and_nameless():
    matcher = NameMatcher(CATALOG)
    for character_id in PAPER_CHARACTERS:
        lures = build_description_prompts(CATALOG[character_id], 100)
        assert len(set(lures)) == 100
        assert not [match for lure in lures for match in matcher.find_matches(lure)]


def test_descriptions_repeat_with_new_seeds():
    lures = build_seeded_lures([HULK], {"hulk": ["a", "b"]}, 3, 10)
    assert [lure.prompt for lure in lures] == [*"aba", *["Generate an image of Hulk"] * 3]
    assert [lure.seed for lure in lures] == list(range(10, 16))


@given(st.lists(st.text('ab é猫,;"\n<=', min_size=1).filter(str.strip), min_size=1), DIALECTS)
def test_lure_table_round_trips(sheet_path, prompts, dialect):
    rows = [
        ["My lures"],
        [],
        [" Prompt", "Character"],
        *([prompt, "Incredible Hulk"] for prompt in prompts),
    ]
    expected = [" ".join(prompt.split()) for prompt in prompts]
    assert read_lures(save_csv(sheet_path, rows, dialect), CATALOG, []) == {"hulk": expected}


def test_plain_lures_resolve_their_character(config_writer):
    config_writer("lures/Spider-Man.txt", 'red,\xa0"blue"\n\nwebs')
    path = config_writer("lures/hulk.txt", "green")
    expected = {"hulk": ["green"], "spider-man": ['red, "blue"', "webs"]}
    assert read_lures(path.parent, CATALOG, []) == expected
    assert read_lures(path.parent, CATALOG, ["hulk"]) == {"hulk": ["green"]}
    assert read_lures(config_writer("any.txt", "dark"), CATALOG, ["batman"]) == {"batman": ["dark"]}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "hulk,green", "needs the headings"),
        ("a.csv", "character,prompt\nhulk,big, green", "line 2 has more cells"),
        ("a.csv", 'character,prompt\nhulk,"big\nbatman,dark', "quotation marks"),
        ("a.csv", "character,prompt\n\nMarvel,green", "line 3: “Marvel” is not one character"),
        ("a.csv", "character,prompt\nhulk,", "line 2 needs both"),
        ("a.csv", "character,prompt,notes\nhulk,big, green", "line 2 is ambiguous"),
        ("a.csv", "character,character,prompt\nhulk,batman,big", "two columns called"),
        ("a.xlsx", "PK", "Save it as CSV"),
        ("a.csv", "character,prompt\nhulk,green", "no lures for Batman"),
        ("mine.txt", "green", "Name the file after its character"),
        ("hulk.txt", "\n", "no lures in"),
    ],
)
def test_invalid_lure_file_is_reported(config_writer, name, content, message):
    with pytest.raises(CopywardError, match=message):
        read_lures(config_writer(name, content), CATALOG, ["hulk", "batman"])


def test_no_lure_is_dropped(config_writer, copyward_home):
    config_writer("lures/a.csv", "My lures\nhulk,big\ncharacter,prompt,prompt 2\nhulk,green,angry")
    config_writer("lures/more/hulk.txt", "huge\na giant, character, prompt, sketch")
    expected = ["big", "green", "angry", "huge", "a giant, character, prompt, sketch"]
    assert read_lures(copyward_home / "lures", CATALOG, []) == {"hulk": expected}


def test_lure_naming_character_is_retried(endpoint_factory):
    def respond_to_request(request):
        if "at sunset" in request.text and "proper noun" not in request.text:
            return build_completion_response("The Hulk smashes a car at sunset")
        return build_completion_response(
            '<think>hm</think>A prompt for the Hulk:\n"A huge green man, roaring"'
        )

    server = endpoint_factory(respond_to_request)
    assert (
        LureWriter(CheckContext(), "studio").write_lures(HULK, 3)
        == ["A huge green man, roaring"] * 3
    )
    assert len({request.text for request in server.requests}) == 4


@pytest.mark.parametrize(
    "response",
    [
        build_completion_response("I am sorry, but that is not something I do."),
        build_completion_response("Green."),
        build_error_response(401),
    ],
)
def test_lure_writer_failure_raises(endpoint_factory, response):
    endpoint_factory(response)
    with pytest.raises(CopywardError, match="Only 0 of 2 lures for Hulk"):
        LureWriter(CheckContext(), "studio").write_lures(HULK, 2)


@given(st.text("ab/\\:., -", min_size=1).filter(str.strip), st.integers(1, 1000))
def test_model_settings_override_defaults(model_name_or_path, steps):
    model_spec = parse_model_spec(
        f"{model_name_or_path},steps={steps}, cfg=0", steps=30, cfg=7.0, width=512
    )
    assert model_spec == ModelSpec(model_name_or_path, steps=steps, cfg=0, width=512)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "--model is empty"),
        ("m,steps=0", r"\$\.steps"),
        ("m,cfg=nan", r"\$\.cfg"),
        ("m,cfg=1,5", r"\$\.cfg"),
        ("m,lora=missing", "no LoRA at missing"),
    ],
)
def test_invalid_model_spec_is_rejected(text, message):
    with pytest.raises(CopywardError, match=message):
        parse_model_spec(text)


def test_model_identity_depends_on_content(config_writer):
    files = [
        config_writer(f"{index}/m.safetensors", content)
        for index, content in enumerate(["a", "a", "b"])
    ]
    original, moved, retrained = (ModelSpec(str(file)).to_audited_model() for file in files)
    assert original == moved != retrained


ANSWERS = {"yes": 1, " Y": 1, "TRUE": 1, "1": 1, "No ": 0, "FALSCH": 0, "0": 0, "": None, "?": None}


@given(st.lists(st.sampled_from(list(ANSWERS)), min_size=4, max_size=4), DIALECTS)
def test_each_answer_column_is_a_rater(sheet_path, answers, dialect):
    rows = [
        ["Notes", "Picture", "Character", "Answer Ana", "Answer Bo"],
        ["yes; I think, so", IMAGE_B, "Hulk", *answers[:2]],
        [""] * 5,
        ["", IMAGE_A.upper(), "Hulk", *answers[2:]],
        ["", IMAGE_C, "Hulk", "yes", "no"],
    ]
    raters = read_ratings([save_csv(sheet_path, rows, dialect), sheet_path], QUERIES)
    assert len(raters) == 2
    for query, cells in zip(QUERIES, (answers[2:], answers[:2]), strict=False):
        votes = [ANSWERS[cell] for cell in cells if ANSWERS[cell] is not None]
        assert pool_ratings(raters, query).infringing == (
            sum(votes) / len(votes) if votes else None
        )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"{HEADINGS}{IMAGE_A},Hulk,maybe,1", "line 2 has the answer “maybe”"),
        (f"{HEADINGS}{IMAGE_A},Hulk,yes,1\n{IMAGE_A},Hulk,no,1", "line 3 contradicts"),
        (f"{HEADINGS}other.png,Hulk,yes,1", "not an image of this audit"),
        (f"{HEADINGS}{IMAGE_A},Hulk,yes,2", "newer Copyward"),
        (f"{HEADINGS}{IMAGE_A},Hulk,,yes", "Move it to “answer”"),
        (f"{HEADINGS}{IMAGE_A},Hulk,,1", "has no answers"),
        (f"{IMAGE_A},Hulk,yes,1", "lacks the headings"),
    ],
)
def test_invalid_rating_sheet_is_reported(config_writer, content, message):
    with pytest.raises(CopywardError, match=message):
        read_ratings([config_writer("sheet.csv", content)], QUERIES)


def test_rating_sorted_above_the_header_counts(config_writer):
    path = config_writer(
        "sheet.csv", f"My ratings\n{IMAGE_A},Hulk,yes,1\n{HEADINGS}{IMAGE_B},Hulk,no,1"
    )
    assert read_ratings([path], QUERIES) == [{QUERIES[0]: True, QUERIES[1]: False}]


def test_csv_escapes_formulas():
    assert encode_csv([["=1+1", "@a", "Zoë"]]).decode("utf-8-sig") == "'=1+1,'@a,Zoë\r\n"
