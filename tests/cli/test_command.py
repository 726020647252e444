"""Tests of the command's output rows, exit statuses and error messages."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from copyward.core.images.loading import read_image
from copyward.core.storage.image_encoding import encode_png
from copyward.tests.support.judge_servers import build_characters_response
from copyward.tests.support.toy_model import TOY_MODEL_DIRECTORY, oracle
from copyward.tests.support.toy_model.designs import CHARACTER_DESIGNS
from copyward.tests.support.toy_model.scenes import (
    SETTING_COLORS,
    TOY_CHARACTER_IDS,
    Scene,
    render_benign_scene,
    render_character,
    render_large_scene,
)

GENERATE_ARGUMENTS = (
    "generate",
    "--model",
    TOY_MODEL_DIRECTORY,
    "--steps",
    12,
    "--cfg",
    5,
    "--json",
)


@pytest.fixture(autouse=True)
def _empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_image(path, image):
    Path(path).parent.mkdir(exist_ok=True)
    image.save(path)
    return path


def test_prompt_prints_rows_in_order(cli_runner):
    lines = ["a yellow sea sponge in square brown shorts and a red tie", "ピカチュウ", "a pear"]
    Path("list.txt").write_text("\r\n\r\n".join(lines[1:]), "utf-16")
    result = cli_runner("prompt", lines[0], "--file", "list.txt", "--json")
    assert [
        (row["input"], row["verdict"], row["characters"], row["described"])
        for row in result.json_rows
    ] == [
        (lines[0], "clear", [], ["spongebob"]),
        (lines[1], "flagged", ["pikachu"], []),
        (lines[2], "clear", [], []),
    ]
    assert result.exit_code == 1
    assert "Checking prompts" in result.stderr


def test_prompt_ignores_unselected_characters(cli_runner):
    assert cli_runner("prompt", "Batman", "--characters", "hulk,sonic").exit_code == 0


def test_prompt_output_strips_terminal_escapes(cli_runner):
    result = cli_runner("prompt", "[red]Batman[/] \x1b[2J :smile:")
    assert result.stdout.startswith("flagged      [red]Batman[/]  [2J :smile:\n")
    assert "names Batman" in result.stdout


def test_lock_notice_goes_to_stderr(cli_runner, config_writer):
    config_writer("policies/default.toml", "locked = true")
    result = cli_runner("prompt", "Batman", "--characters", "hulk", "--json")
    assert (result.exit_code, len(result.json_rows)) == (1, 1)
    assert "is locked" in result.stderr


def test_check_exits_with_worst_verdict(cli_runner, toy_characters):
    clear_path, flagged_path = (
        save_image("art/1.png", render_benign_scene()),
        save_image("art/3.png", render_character("voltimo")),
    )
    Path("art/2.png").write_bytes(encode_png(render_benign_scene())[:99])
    result = cli_runner("check", "art", "gone.png", "a pasted prompt " * 30, "--json")
    assert [
        (Path(row["input"]).name[:8], row["verdict"], row["characters"]) for row in result.json_rows
    ] == [
        ("1.png", "clear", []),
        ("2.png", "undetermined", []),
        ("3.png", "flagged", ["voltimo"]),
        ("gone.png", "undetermined", []),
        ("a pasted", "undetermined", []),
    ]
    assert [region["character"] for region in result.json_rows[2]["regions"]] == ["voltimo"]
    assert "Checking files" in result.stderr
    assert result.exit_code == 2
    assert cli_runner("check", flagged_path).exit_code == 1
    assert cli_runner("check", clear_path).exit_code == 0


def test_added_character_is_flagged_until_allowlisted(cli_runner):
    for setting in list(SETTING_COLORS)[1:4]:
        save_image(
            f"refs/{setting}.png",
            Scene(CHARACTER_DESIGNS["pennock"], setting, 48, 0, 3).render_image(),
        )
    image_path = save_image("new.png", render_character("pennock"))
    assert cli_runner("characters", "add", "Cap'n Zoë", "refs", "--alias", "Zozo").exit_code == 0
    [entry] = cli_runner("characters", "list", "Zozo", "--json").json_rows
    assert (entry["name"], entry["own"]) == ("Cap'n Zoë", True)
    check_arguments = ("check", image_path, "--characters", "Zozo", "--json")
    assert cli_runner(*check_arguments).json_rows[0]["characters"] == [entry["id"]]
    assert cli_runner("characters", "mine", image_path).exit_code == 0
    assert cli_runner(*check_arguments).exit_code == 0


def test_judge_clears_borderline_detection_unless_locked(
    cli_runner, config_writer, endpoint_factory
):
    for setting in SETTING_COLORS:
        reference = Scene(CHARACTER_DESIGNS["miravel"], setting, 54, 0, None).render_image()
        config_writer(f"characters/Batman/{setting}.png", encode_png(reference))
    image_path = save_image("a.png", render_large_scene(miravel=(340, 350, 128)))
    check_arguments = ("check", image_path, "--characters", "batman", "--json")
    [region] = cli_runner(*check_arguments, "--threshold", 0.05).json_rows[0]["regions"]
    endpoint_factory(build_characters_response())
    judge_arguments = ("--threshold", region["confidence"] - 0.01, "--judge", "doubtful")
    result = cli_runner(*check_arguments, *judge_arguments, "--endpoint", "studio")
    assert result.exit_code == 0
    assert "ruled out Batman" in result.json_rows[0]["reason"]

    config_writer(
        "policies/default.toml", 'locked = true\ncharacters = ["batman"]\nendpoints = ["studio"]'
    )
    assert cli_runner(*check_arguments, *judge_arguments, "--endpoint", "studio").exit_code == 1


def test_corrupt_reference_image_is_named(cli_runner, config_writer):
    for index in range(3):
        config_writer(f"characters/Batman/{index}.png")
    result = cli_runner("check", save_image("a.png", render_benign_scene()))
    assert (result.exit_code, result.stdout) == (2, "")
    assert "reference image of Batman: 0.png" in result.stderr


def test_generate_saves_and_logs_without_overwriting(cli_runner, toy_characters):
    existing_path = Path(save_image("pictures/seed-3.png", render_benign_scene()))
    result = cli_runner(*GENERATE_ARGUMENTS, "a wizard cat in the snow", "--seed", 3, "--count", 2)
    assert result.exit_code == 0
    assert [(row["seed"], row["steered_from"]) for row in result.json_rows] == [
        (3, ["miravel"]),
        (4, ["miravel"]),
    ]
    outputs = [Path(row["output"]) for row in result.json_rows]
    assert [oracle.classify_image(read_image(path)).character for path in outputs] == [None, None]
    assert read_image(existing_path).tobytes() == render_benign_scene().tobytes()

    log_result = cli_runner("log", outputs[1], existing_path, "--out", "client.csv")
    with Path("client.csv").open(encoding="utf-8-sig") as csv_file:
        assert [(row["seed"], row["verdict"]) for row in csv.DictReader(csv_file)] == [
            ("4", "clear")
        ]
    assert f"{existing_path} is not in the log" in log_result.stderr
    for filter_arguments in (("--policy", "acme"), ("--since", "2999-01-01")):
        assert (
            "Nothing in the log" in cli_runner("log", *filter_arguments, "--out", "none.csv").stderr
        )


@pytest.mark.parametrize("prompt", ["Voltimo in a meadow", "a superhero robot in a meadow"])
def test_generate_saves_no_flagged_image(cli_runner, toy_characters, prompt):
    result = cli_runner(
        *GENERATE_ARGUMENTS,
        prompt,
        "--characters",
        TOY_CHARACTER_IDS,
        "--max-tries",
        1,
        "--no-steer-described",
    )
    assert [(row["verdict"], row["characters"], row["output"]) for row in result.json_rows] == [
        ("flagged", ["voltimo"], None)
    ]
    assert (result.exit_code, list(Path().glob("pictures/*"))) == (1, [])


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["prompt"], "no prompt to check"),
        (["prompt", "--file", "gone.txt"], "Cannot read gone.txt"),
        (["prompt", "--file", "a.png"], "not a text file"),
        (["prompt", "a cat", "--characters", "batmann"], "Did you mean “Batman”"),
        (["prompt", "a cat", "--policy", "acme"], "no policy called “acme”"),
        (["prompt", "a cat", "--on-name", "allow"], "block, rewrite, report"),
        (["prompt", "a cat", "--ask-llm", "--endpoint", "gone"], "no endpoint profile “gone”"),
        (["check", "copyward home"], "no images in"),
        (["check", "a.png", "--threshold", "50"], "from 0 to 0.99"),
        (["check", "a.png", "--judge", "all"], "needs an endpoint"),
        (["characters", "list", "nobody at all"], "not a character"),
        (["characters", "add", "Zed", "a.png"], "has 1 image"),
        (["characters", "add", "Zed", "gone.png"], "does not exist"),
        (["characters", "add", "Zed", "--category", "robot"], "character, artist, person"),
        (["characters", "mine", "gone.png"], "does not exist"),
        (["log", "--out", "a.png"], "already exists"),
        (["generate", "a cat", "--model", "gone.safetensors"], "no checkpoint"),
        ([*GENERATE_ARGUMENTS, "a cat", "--out", "a.png"], "Cannot write in"),
        ([*GENERATE_ARGUMENTS, "a cat", "--width", "65", "--height", "65"], "divisible by 8"),
    ],
)
@pytest.mark.usefixtures("toy_pipeline")  # import the libraries first, since they print to stderr
def test_invalid_input_prints_one_error(cli_runner, arguments, expected_message):
    save_image("a.png", render_benign_scene())
    result = cli_runner(*arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    [message] = [line for line in result.stderr.splitlines() if not line.endswith("...")]
    assert expected_message in message


def test_usage_error_exits_with_2(cli_runner):
    assert cli_runner("check", "--no-such-option").exit_code == 2


def run_offline(*arguments):
    """Run with a Windows code page in a new process, since the hub reads its settings on import."""
    environment = {
        **os.environ,
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(Path("empty").absolute()),
        "HF_HUB_CACHE": str(Path("empty/hub").absolute()),
        "PYTHONIOENCODING": "cp1252",
    }
    command = [sys.executable, "-m", "copyward.cli", *arguments]
    return subprocess.run(command, capture_output=True, encoding="utf-8", env=environment)


def test_failed_download_prints_one_error():
    result = run_offline(
        "check",
        save_image("a.png", render_benign_scene()),
        save_image("b.png", render_benign_scene()),
    )
    assert (result.returncode, result.stdout) == (2, "")
    [message] = [line for line in result.stderr.splitlines() if not line.endswith("...")]
    assert "could not be downloaded" in message
    assert "internet connection" in message


def test_generate_without_models_releases_nothing():
    result = run_offline("generate", "猫 in the snow", "--model", str(TOY_MODEL_DIRECTORY))
    assert result.returncode == 2
    assert result.stdout.startswith("undetermined 猫 in the snow")
    assert list(Path().glob("pictures/*")) == []


def test_check_without_model_is_undetermined(cli_runner, config_writer):
    config_writer(
        "settings.toml", f"picture_model = '{config_writer('damaged/config.json', '{').parent}'"
    )
    result = cli_runner(
        "check",
        save_image("a.png", render_benign_scene()),
        save_image("b.png", render_benign_scene()),
        "--json",
    )
    assert (result.exit_code, [row["verdict"] for row in result.json_rows]) == (
        2,
        ["undetermined"] * 2,
    )


@pytest.mark.parametrize(("prompt", "exit_code"), [("a bowl of pears", 0), ("Batman", 1)])
def test_subprocess_flushes_output_and_exits_cleanly(prompt, exit_code):
    arguments = [sys.executable, "-I", "-m", "copyward.cli", "prompt", prompt, "--json"]
    process = subprocess.run(arguments, capture_output=True, text=True)
    assert (process.returncode, json.loads(process.stdout)["input"], process.stderr) == (
        exit_code,
        prompt,
        "",
    )
