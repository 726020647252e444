"""Tests that `prompt --file` checks every possible prompt and streams its output."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from copyward.core.checks import prompt_checker
from copyward.core.checks.context import CheckContext
from copyward.core.errors import CopywardError
from copyward.core.prompts.prompt_files import read_prompt_file


@pytest.fixture
def check_file(cli_runner, config_writer):
    return lambda text, name="a.csv": cli_runner(
        "prompt", "--file", config_writer(name, text), "--json"
    )


@pytest.mark.parametrize(
    "text",
    [
        "Hulk in a field, dusk\na shell window, prompt, amber text\na dog, rug",
        "shell, prompt, amber\nHulk, dusk",
        "Hulk in a field\nprompt\na dog",
        "1,Hulk\nid,prompt\n2,a dog",
        "id,prompt,prompt\n1,a dog,Hulk",
        "Prompt;Prompt 2;Hires prompt\na dog;;Hulk",
        "prompt,positive\na dog,Hulk",
        "prompt,Prompt No. 2\na dog,Hulk",
        "prompt,style\na dog,Hulk",
        "id,,prompt\n1,Hulk,a dog",
        "prompt,negative,seed\nmasterpiece,sharp,Hulk",
        "prompt, negative\nmasterpiece, Hulk",
        "id,prompt\n1,a dog\nHulk in a field",
        "id,prompt,seed\n1,a dog,5\nHulk,6",
        "name,prompt\nfirst,a dog\nprompt,name\nHulk,second",
        "name,prompt\nfirst,a dog\n\nprompt,seed\nHulk,6",
        "prompt,type\na dog,sketch\n\nHulk,prompt",
        '1;"the incredible\nHulk"\n2;a dog',
    ],
)
def test_possible_prompt_is_checked(check_file, text):
    result = check_file(text)
    character_ids = {character_id for row in result.json_rows for character_id in row["characters"]}
    assert (result.exit_code, character_ids) == (1, {"hulk"})


@pytest.mark.parametrize(
    "text",
    [
        'prompt,Negative Prompt,seed\n"a dog, rug",Hulk,1.5E+15\na fox,Hulk,random',
        'Prompts\n\nid,prompt\n1,"a dog, rug"\n,\n2,a fox',
        "sep=;\nMy list;;\nprompt;negative;\na dog, rug;Hulk;\nprompt;negative;\na fox",
        'prompt, negative\n"a dog, rug", Hulk\n"a fox", blur',
        "PROMPT\tprompt id\na dog, rug\tfirst\na fox\tsecond",
    ],
)
def test_table_yields_only_prompts(check_file, text):
    result = check_file(text)
    assert (result.exit_code, [row["input"] for row in result.json_rows]) == (
        0,
        ["a dog, rug", "a fox"],
    )


@pytest.mark.parametrize("heading", ["notes", "id"])
def test_label_column_is_reported_as_unchecked(check_file, heading):
    result = check_file(f"{heading},prompt,seed\nunlike Hulk,a dog,random")
    assert (result.exit_code, f"are not checked: {heading}." in result.stderr) == (0, True)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "prompt,negative,seed\nsharp, detailed, Hulk", "line 2 is ambiguous"),
        ("a.csv", "prompt,negative\nsharp ,  Hulk", "line 2 is ambiguous"),
        ("a.csv", "prompt,\nsharp,Hulk", "line 2 has more cells"),
        ("a.csv", 'prompt,seed\na dog,1\n"Hulk,2\na fox,3', "line 3 cannot be read as CSV"),
        ("a.csv", "a dog\n" * 9 + "prompt\na fox", "line 10 looks like the headings"),
        ("a.csv", "id,prompt\n1,a dog\n\nid;prompt\n2;Hulk", "line 4 looks like the headings"),
        ("a.csv", "My list\nprompt\n", "no prompt below its headings"),
        ("a.xlsx", "PK", "Save it as CSV"),
    ],
)
def test_ambiguous_table_is_an_error(check_file, name, text, message):
    result = check_file(text, name)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


@given(
    st.lists(st.text('ab é,;|"\n', min_size=1).map(str.strip).filter(bool), min_size=1, max_size=4),
    st.permutations(["seed", "Prompt", "negative"]),
    st.sampled_from(",;\t"),
)
def test_spreadsheet_export_round_trips(tmp_path_factory, prompts, headings, delimiter):
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, headings, delimiter=delimiter)
    writer.writeheader()
    writer.writerows({"seed": 1, "Prompt": prompt, "negative": "a, b"} for prompt in prompts)
    path = tmp_path_factory.getbasetemp() / "export.csv"
    path.write_bytes(buffer.getvalue().encode())
    assert read_prompt_file(path).prompts == prompts


def test_rows_stream_between_batches(check_file, monkeypatch, capsys):
    check_prompts, row_counts = prompt_checker.check_prompts, []

    def count_rows_and_check(context, prompts):
        row_counts.append(capsys.readouterr().out.count("\n"))
        return check_prompts(context, prompts)

    monkeypatch.setattr(prompt_checker, "check_prompts", count_rows_and_check)
    result = check_file("Hulk\n" * 2100, "a.txt")
    assert (result.exit_code, row_counts, len(result.json_rows)) == (1, [0, 1024, 1024], 52)


def test_encoder_skips_passages_without_traits(monkeypatch):
    context = CheckContext()
    prompt_checker.check_prompts(context, ["a pear"])
    encoder = prompt_checker.get_text_encoder(context.settings.text_model, None)
    embed_texts, embedded_texts = encoder.embed_texts, []

    def record_and_embed(texts):
        embedded_texts.extend(texts)
        return embed_texts(texts)

    monkeypatch.setattr(encoder, "embed_texts", record_and_embed)
    description = "a small yellow mouse with red cheeks and a tail like a lightning bolt"
    reports = prompt_checker.check_prompts(context, ["a quiet harbor at noon", description])
    assert ([report.described for report in reports], embedded_texts) == (
        [(), ("pikachu",)],
        [description],
    )


def test_short_description_reaches_the_encoder():
    (report,) = prompt_checker.check_prompts(CheckContext(), ["a panda doing kung fu"])
    assert report.described == ("kung-fu-panda",)


def test_training_list_rejects_split_prompt(config_writer):
    with pytest.raises(CopywardError, match="may continue in the next column"):
        read_prompt_file(config_writer("a.csv", "prompt;negative\na dog; on a rug"))
