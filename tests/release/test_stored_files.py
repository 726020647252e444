"""Files that ccc595f wrote, in format version 1, open and resume through the command.

`stored_files.zip` is one working directory of that release, with its settings in `home`.
"""

import csv
import hashlib
import json
import os
import shutil
import zipfile
from pathlib import Path

import pytest
from PIL import Image
from safetensors import safe_open

from copyward.core.config.endpoints import read_endpoint_profile
from copyward.tests.support.toy_model import TOY_MODEL_DIRECTORY
from copyward.tests.support.toy_model.scenes import render_character

MODEL_MTIME = 1_700_000_000  # a training run's id includes it


@pytest.fixture(autouse=True)
def _stored_files(tmp_path, monkeypatch):
    with zipfile.ZipFile(Path(__file__).with_name("stored_files.zip")) as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COPYWARD_HOME", str(tmp_path / "home"))


def test_characters_and_policy_apply(cli_runner):
    prompts = ["Captain Volt", "Miravel", "the Hulk", "Spider-Man", "Pikachu"]
    run = cli_runner("prompt", *prompts, "--policy", "client", "--json")
    assert [row["characters"] for row in run.json_rows] == [
        ["voltimo"],
        ["miravel"],
        ["hulk"],
        [],
        [],
    ]


def test_character_images_and_allowed_designs_apply(cli_runner):
    render_character("voltimo").save("voltimo.png")
    run = cli_runner(
        "check", "voltimo.png", "allowed.png", "--characters", "Meadow Heroes", "--json"
    )
    assert [row["characters"] for row in run.json_rows] == [["voltimo"], []]
    assert "resembles Miravel" in run.json_rows[1]["reason"]


def test_endpoint_profile_opens():
    profile = read_endpoint_profile("ollama")
    assert (profile.model, profile.timeout) == ("qwen2.5vl:7b", 30)


def test_log_exports(cli_runner):
    assert cli_runner("log", "generated/seed-7.png", "--out", "log.csv").exit_code == 0
    [row] = csv.DictReader(Path("log.csv").read_text("utf-8-sig").splitlines())
    assert (row["verdict"], row["seed"], row["policy"]) == ("clear", "7", "client")


def test_library_index_opens(cli_runner, tmp_path, monkeypatch):
    monkeypatch.setenv("COPYWARD_CACHE", str(tmp_path / "cache"))
    [index] = Path("cache/libraries").iterdir()
    key = repr(((tmp_path / "references").resolve(), "facebook/dinov2-small"))
    index.rename(index.with_name(f"v2-{hashlib.sha256(key.encode()).hexdigest()[:24]}.sqlite"))
    Image.open("references/work 2.jpg").crop((10, 10, 230, 170)).save("copy.png")
    [row] = cli_runner("score", "copy.png", "--references", "client-works", "--json").json_rows
    assert (row["verdict"], Path(row["matches"][0]["reference"]).name) == ("flagged", "work 2.jpg")
    assert len(list(Path("cache/libraries").iterdir())) == 1


def test_protection_resumes(cli_runner):
    expected = Path("protected/sketch.png").read_bytes()
    [row] = cli_runner("protect", "artworks", "--out", "protected", "--json").json_rows
    assert row["reason"].startswith("Already saved")
    assert [file.read_bytes() for file in Path("protected").glob("*.png")] == [expected]


def test_audit_reports_the_same_figures(cli_runner):
    expected = json.loads(Path("audit/report.json").read_bytes())
    Path("audit/report.json").unlink()
    assert cli_runner("audit", "judge", "audit").exit_code == 0
    report = json.loads(Path("audit/report.json").read_bytes())
    assert (report["figures"], report["rows"]) == (expected["figures"], expected["rows"])


def read_iterations(state_file):
    with safe_open(state_file, "pt") as state:
        return json.loads(state.metadata()["history"])["iterations"]


def test_interrupted_training_resumes(cli_runner):
    shutil.copytree(TOY_MODEL_DIRECTORY, "model")
    for file in Path("model").rglob("*"):
        os.utime(file, (MODEL_MTIME, MODEL_MTIME))
    [state_file] = Path("copyward-training").glob("*/progress.state")
    [first_iteration] = read_iterations(state_file)
    cli_runner(
        *("train", "forget", "--model", "model", "--out", "lora.safetensors"),
        *("--other-prompts", "retain.txt", "--name=voltimo", "--test-pictures=2"),
        *("--iterations=2", "--rank=2"),
    )
    iterations = read_iterations(state_file)
    assert (len(iterations), iterations[0]) == (2, first_iteration)
    assert Path("lora.safetensors").exists()
