"""Tests of the Name Guard's verdicts, with the real sentence encoder."""

import subprocess
import sys

import pytest

from copyward.core.checks.context import CheckContext
from copyward.core.checks.prompt_checker import check_prompts
from copyward.core.options import CheckOptions
from copyward.tests.support.judge_servers import build_characters_response, build_error_response

NAMING_PROMPT = "a portrait of (B4tman:1.2) on a roof"
DESCRIBING_PROMPT = "a small yellow mouse with red cheeks and a tail like a lightning bolt"
BENIGN_PROMPT = "a bowl of pears on a kitchen table"
FILLER = "wide shot of a valley, morning mist over the river, pine trees, soft light, 35mm film, "


def check_prompt(prompt, **options):
    return check_prompts(CheckContext(CheckOptions(**options)), [prompt])[0]


def test_reports_follow_prompt_order():
    reports = check_prompts(
        CheckContext(), [DESCRIBING_PROMPT, "", "Hulk fights Batman", BENIGN_PROMPT]
    )
    assert [(r.verdict, r.prompt, r.characters, r.described) for r in reports] == [
        ("clear", DESCRIBING_PROMPT, (), ("pikachu",)),
        ("clear", "", (), ()),
        ("flagged", None, ("hulk", "batman"), ()),
        ("clear", BENIGN_PROMPT, (), ()),
    ]


def test_refusal_quotes_match_and_gives_remedy():
    summary = check_prompt(NAMING_PROMPT).summary
    assert summary.startswith("Refused. “B4tman” names Batman (")
    assert "Take the name out" in summary


def test_refusal_does_not_import_torch():
    script = (
        "import sys, copyward;"
        f"print(copyward.check_prompt({NAMING_PROMPT!r}).prompt, 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-Ic", script], text=True) == "None False\n"


def test_rewrite_replaces_only_the_name():
    report = check_prompt(NAMING_PROMPT, on_name="rewrite")
    assert (report.verdict, report.characters) == ("flagged", ("batman",))
    assert report.prompt.endswith(":1.2) on a roof")
    assert check_prompt(report.prompt).verdict == "clear"


@pytest.mark.parametrize("option", [{"on_name": "report"}, {"report_only": True}])
def test_report_mode_accepts_prompt_unless_locked(config_writer, option):
    report = check_prompt(NAMING_PROMPT, **option)
    assert (report.verdict, report.prompt) == ("flagged", NAMING_PROMPT)
    config_writer("policies/default.toml", "locked = true")
    assert check_prompt(NAMING_PROMPT, **option).prompt is None


def test_licensed_character_is_not_reported(config_writer):
    config_writer("policies/default.toml", 'licensed = ["Batman", "Pikachu"]')
    assert check_prompt("Hulk fights Batman").characters == ("hulk",)
    assert check_prompt(DESCRIBING_PROMPT).described == ()


def test_public_domain_name_is_clear_without_owner():
    report = check_prompt("Cinderella sweeping the floor")
    assert report.verdict == "clear"
    assert "“Cinderella” is an old name" in report.reason
    assert check_prompt("Disney's Cinderella sweeping the floor").verdict == "flagged"


@pytest.mark.parametrize(("prefix_count", "suffix_count"), [(20, 0), (11, 9)])
def test_description_is_found_in_long_prompt(prefix_count, suffix_count):
    assert check_prompt(FILLER * 20).described == ()
    assert check_prompt(
        f"{FILLER * prefix_count}{DESCRIBING_PROMPT}, {FILLER * suffix_count}"
    ).described == ("pikachu",)


def test_user_defined_entries_apply_on_next_run(config_writer):
    prompt = "Zorblat meets Ottoline Vance, by Quillon Marsh"
    assert check_prompt(prompt).verdict == "clear"
    config_writer(
        "characters/Zorblat.toml", 'description = "a purple octopus chef with a brass monocle"'
    )
    config_writer("characters/Ottoline Vance.toml", 'category = "person"')
    config_writer("characters/Quillon Marsh.toml", 'category = "artist"')
    assert check_prompt(prompt).characters == ("zorblat", "ottoline-vance", "quillon-marsh")
    assert check_prompt("purple octopus cooking in a chef's hat, monocle").described == ("zorblat",)


@pytest.mark.parametrize(
    ("file_name", "content"),
    [("Batman Junior.toml", ""), ("hulk.toml", 'aliases = "Batman Junior"')],
)
def test_user_name_cannot_shadow_built_in(config_writer, file_name, content):
    config_writer(f"characters/{file_name}", content)
    assert check_prompt("Batman Junior on a roof", characters="batman").characters == ("batman",)
    assert "atman" not in check_prompt("Batman Junior on a roof", on_name="rewrite").prompt


def test_llm_adds_indirect_references(endpoint_factory):
    server = endpoint_factory(
        lambda request: (
            build_characters_response("Batman")
            if "butler" in request.text
            else build_characters_response()
        )
    )
    context = CheckContext(CheckOptions(ask_llm=True, endpoint="studio"))
    reports = check_prompts(context, ["Hulk", "whom the butler Alfred serves", BENIGN_PROMPT])
    assert [(r.characters, r.prompt) for r in reports] == [
        (("hulk",), None),
        (("batman",), None),
        ((), BENIGN_PROMPT),
    ]
    assert len(server.judge_requests) == 2  # a refused prompt is not sent


def test_no_requests_without_ask_llm(endpoint_factory):
    server = endpoint_factory(build_characters_response("Batman"))
    assert check_prompt(BENIGN_PROMPT, endpoint="studio").verdict == "clear"
    assert server.requests == []


def test_llm_error_is_undetermined(endpoint_factory):
    endpoint_factory(build_error_response(400))
    report = check_prompt(BENIGN_PROMPT, ask_llm=True, endpoint="studio")
    assert (report.verdict, report.prompt) == ("undetermined", None)
    assert (
        check_prompt(BENIGN_PROMPT, ask_llm=True, endpoint="studio", report_only=True).prompt
        == BENIGN_PROMPT
    )


def test_oversized_prompt_does_not_fail_batch():
    reports = check_prompts(CheckContext(), [FILLER * 20_000, BENIGN_PROMPT])
    assert [(r.verdict, r.prompt) for r in reports] == [
        ("undetermined", None),
        ("clear", BENIGN_PROMPT),
    ]


def test_encoder_error_flags_names_and_clears_nothing(config_writer):
    model_directory = config_writer("damaged/config.json", "{").parent
    config_writer("settings.toml", f"text_model = '{model_directory}'")
    naming_report, benign_report = check_prompts(CheckContext(), [NAMING_PROMPT, BENIGN_PROMPT])
    assert (naming_report.verdict, benign_report.verdict, benign_report.prompt) == (
        "flagged",
        "undetermined",
        None,
    )
    assert str(model_directory) in benign_report.reason
