"""Tests that the Python API returns the same results as the command."""

import inspect
import json
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import copyward
from copyward.tests.support.images import draw_painting
from copyward.tests.support.toy_model import TOY_MODEL_DIRECTORY, oracle
from copyward.tests.support.toy_model.scenes import (
    TOY_CHARACTER_IDS,
    render_benign_scene,
    render_character,
)

REPOSITORY_ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def _empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def round_trip_json(value):
    return json.loads(json.dumps(value))


def test_public_names_are_few_and_documented():
    manual = (REPOSITORY_ROOT / "docs/python.md").read_text(encoding="utf-8")
    assert len(dir(copyward)) < 20
    for name in dir(copyward):
        assert f"`{name}" in manual or f"copyward.{name}" in manual
        if inspect.isfunction(function := getattr(copyward, name)):
            assert f"`{name}({', '.join(inspect.signature(function).parameters)})`" in manual


def test_import_does_not_load_torch():
    script = "import sys; from copyward import *; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-I", "-c", script], text=True) == "False\n"


def test_check_prompt_matches_cli(cli_runner):
    report = copyward.check_prompt("b4tman at night", copyward.CheckOptions(on_name="rewrite"))
    [row] = cli_runner("prompt", "b4tman at night", "--on-name", "rewrite", "--json").json_rows
    assert report.characters == ("batman",)
    assert (report.prompt, report.reason) == (row["prompt"], row["reason"])


def test_locked_policy_applies_and_warns(config_writer):
    config_writer("policies/default.toml", "locked = true")
    with pytest.warns(UserWarning, match="is locked"):
        report = copyward.check_prompt("batman", copyward.CheckOptions(report_only=True))
    assert report.prompt is None


@pytest.mark.usefixtures("toy_characters")
def test_check_picture_accepts_path_and_image(cli_runner):
    render_character("voltimo").save("robot.png")
    [row] = cli_runner("check", "robot.png", "--characters", TOY_CHARACTER_IDS, "--json").json_rows
    assert row["characters"] == ["voltimo"]
    for image in ("robot.png", render_character("voltimo").convert("RGBA")):
        report = copyward.check_picture(image, copyward.CheckOptions(characters=TOY_CHARACTER_IDS))
        assert round_trip_json(report.to_row()).items() <= row.items()


@pytest.mark.usefixtures("toy_characters")
def test_partially_checked_image_is_never_clear():
    render_benign_scene().save(
        "clip.png", save_all=True, append_images=[render_character("voltimo")]
    )
    render_benign_scene().save("whole.png")
    Path("cut.png").write_bytes(Path("whole.png").read_bytes()[:-200])
    checks = copyward.CheckOptions(characters=TOY_CHARACTER_IDS)
    assert copyward.check_picture("clip.png", checks).verdict == "flagged"
    with Image.open("clip.png") as animation, Image.open("cut.png") as truncated:
        for image in (animation, truncated, "cut.png", "absent.png"):
            assert copyward.check_picture(image, checks).verdict == "undetermined"


def test_score_picture_matches_cli(cli_runner):
    (reference_directory := Path("works")).mkdir()
    for seed in range(2):
        draw_painting(seed).save(reference_directory / f"{seed}.png")
    draw_painting(1).save("copy.png")
    [row] = cli_runner(
        "score", "copy.png", "--references", reference_directory, "--matches", 1, "--json"
    ).json_rows
    scores = copyward.score_picture(
        draw_painting(1), reference_directory, scoring=copyward.ScoreOptions(matches=1)
    )
    assert (scores.report.verdict, Path(scores.matches[0].match.reference).name) == (
        "flagged",
        "1.png",
    )
    assert [match.to_row() for match in scores.matches] == row["matches"]
    with pytest.raises(copyward.CopywardError, match="reference images"):
        copyward.score_picture("copy.png")


@pytest.mark.usefixtures("short_pgd")
def test_protect_matches_cli(cli_runner):
    draw_painting(1).save("art.png")
    [row] = cli_runner("protect", "art.png", "--out", "a", "--strength", 0.4, "--json").json_rows
    options = copyward.ProtectOptions(strength=0.4)
    [protected_file] = copyward.protect_files("art.png", "b", options)
    assert protected_file.output.read_bytes() == Path(row["output"]).read_bytes()
    in_memory = copyward.protect_picture(draw_painting(1), options).picture
    assert (
        in_memory.tobytes()
        == Image.open(protected_file.output).tobytes()
        != draw_painting(1).tobytes()
    )


@pytest.mark.usefixtures("toy_characters")
def test_generate_matches_cli(cli_runner, toy_pipeline):
    prompt = "a superhero robot in a cape in a meadow"
    flags = (
        "--model",
        TOY_MODEL_DIRECTORY,
        "--characters",
        TOY_CHARACTER_IDS,
        "--steps",
        16,
        "--json",
    )
    [row] = cli_runner("generate", prompt, *flags).json_rows
    checks = copyward.CheckOptions(characters=TOY_CHARACTER_IDS)
    result = copyward.generate(prompt, toy_pipeline, steps=16, checks=checks)
    assert result.steered_from == ("voltimo",)
    assert result.picture.tobytes() == Image.open(row["output"]).tobytes()
    assert oracle.classify_image(result.picture).character is None


def test_refused_prompt_loads_no_model(toy_pipeline):
    for model in (toy_pipeline, "absent.safetensors"):
        result = copyward.generate("batman", model)
        assert (result.verdict, result.picture, result.characters) == ("flagged", None, ("batman",))
    with pytest.raises(copyward.ModelError, match="no checkpoint"):
        copyward.generate("a house", Path("absent.safetensors"))
