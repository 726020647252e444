"""Tests that `copyward doctor` reports each problem without a traceback."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from copyward.core.config.settings import Settings
from copyward.core.doctor.imports import diagnose_imports
from copyward.core.doctor.models import CHECKPOINT_CONFIG_REPOSITORIES, iterate_required_models
from copyward.tests.support.hub_server import run_mock_hub, simulate_offline_hub
from copyward.tests.support.toy_model import TOY_MODEL_DIRECTORY

REPOSITORY_ROOT = Path(__file__).parents[3]


@pytest.fixture(autouse=True)
def hub(tmp_path):
    with run_mock_hub(tmp_path / "hub cache") as server:
        yield server


@pytest.fixture
def run_doctor(cli_runner, monkeypatch):
    """Runs the command and returns (exit code, rows). The slow import check is stubbed out."""
    monkeypatch.setattr("copyward.core.doctor.diagnose_imports", list)

    def run_command(*arguments):
        result = cli_runner("doctor", "--json", *arguments)
        return result.exit_code, {
            row["input"]: (row["status"], row["reason"]) for row in result.json_rows
        }

    return run_command


def get_subjects_with_status(rows, status):
    return {subject for subject, (row_status, _) in rows.items() if row_status == status}


def test_new_installation_passes_without_requests(run_doctor, hub, endpoint_factory):
    server = endpoint_factory(lambda request: pytest.fail("The endpoint was contacted."))
    exit_code, rows = run_doctor()
    assert (exit_code, rows["endpoint studio"][0]) == (0, "ok")
    assert len(get_subjects_with_status(rows, "later")) == 8
    assert hub.requested_paths == server.requests == []


def test_every_model_setting_is_covered():
    names = [name for name in Settings.__struct_fields__ if name.endswith("_model")]
    settings = Settings(**{name: name for name in names})
    assert set(names) <= {model.model_name_or_path for model in iterate_required_models(settings)}


def test_download_continues_after_failure(run_doctor, hub, tmp_path):
    small_model = shutil.copytree(TOY_MODEL_DIRECTORY / "text_encoder", tmp_path / "small")
    shutil.copytree(TOY_MODEL_DIRECTORY / "tokenizer", small_model, dirs_exist_ok=True)
    hub.model_directories = {
        model.model_name_or_path: small_model for model in iterate_required_models(Settings())
    }
    hub.model_directories |= dict.fromkeys(
        CHECKPOINT_CONFIG_REPOSITORIES.values(), TOY_MODEL_DIRECTORY
    )
    del hub.model_directories[Settings().text_model]
    exit_code, rows = run_doctor("--download")
    assert (exit_code, get_subjects_with_status(rows, "wrong")) == (2, {"model for prompts"})
    assert get_subjects_with_status(run_doctor()[1], "later") == {"model for prompts"}

    hub.model_directories[Settings().text_model] = small_model
    assert run_doctor("--download")[0] == 0
    assert not [
        name for name in hub.sent_filenames if "/" in name and name.endswith(".safetensors")
    ]
    with simulate_offline_hub():
        exit_code, rows = run_doctor("--download")
    assert (exit_code, get_subjects_with_status(rows, "ok")) == (0, set(rows))


def test_downloaded_checkpoint_configs_load_offline(run_doctor, hub):
    from diffusers.loaders.single_file import _download_diffusers_model_config_from_hub
    from diffusers.loaders.single_file_utils import DIFFUSERS_DEFAULT_PIPELINE_PATHS

    hub.model_directories = dict.fromkeys(
        CHECKPOINT_CONFIG_REPOSITORIES.values(), TOY_MODEL_DIRECTORY
    )
    run_doctor("--download")
    with simulate_offline_hub():
        for model_type in ("v1", "xl_base"):
            repository = DIFFUSERS_DEFAULT_PIPELINE_PATHS[model_type][
                "pretrained_model_name_or_path"
            ]
            config_directory = _download_diffusers_model_config_from_hub(
                repository, None, None, None
            )
            assert Path(config_directory, "tokenizer/merges.txt").exists()


def test_errors_are_listed_without_api_keys(run_doctor, config_writer, copyward_home):
    incomplete_model = config_writer("half/config.json", "{}").parent
    config_writer(
        "settings.toml", f"patch_model = '{incomplete_model}'\n[libraries]\nacme = 'unplugged'"
    )
    config_writer("policies/good.toml", "licensed = ['batman']")
    config_writer("policies/misspelled.toml", "licensed = ['batmann']")
    config_writer("policies/lost.toml", "libraries = ['acme']")
    config_writer(
        "endpoints.toml",
        "[endpoint.keyed]\nurl = 'http://judge.invalid/v1'\nmodel = 'm'\nkey = 'sk-secret'\n"
        "[endpoint.unset]\nurl = 'http://judge.invalid/v1'\nmodel = 'm'\nkey_env = 'NOT_SET'",
    )
    exit_code, rows = run_doctor()
    expected_errors = {
        "model for copies",
        "library acme",
        "policy misspelled",
        "policy lost",
        "endpoint unset",
    }
    assert (exit_code, get_subjects_with_status(rows, "wrong")) == (2, expected_errors)
    assert {"policy good", "endpoint keyed"} <= get_subjects_with_status(rows, "ok")
    assert str(copyward_home / "unplugged") in rows["library acme"][1]
    assert "sk-secret" not in str(rows)


def test_invalid_files_do_not_abort_diagnostics(run_doctor, config_writer, monkeypatch):
    for name in ("settings.toml", "endpoints.toml", "characters/fern.toml", "policies/a.toml"):
        regular_file = config_writer(name, "not = toml")
    monkeypatch.setenv("COPYWARD_CACHE", str(regular_file))
    exit_code, rows = run_doctor()
    expected_errors = {"cache folder", "settings", "characters", "endpoints"}
    assert (exit_code, get_subjects_with_status(rows, "wrong")) == (2, expected_errors)


def test_outdated_package_is_reported_with_remedy(cli_runner, tmp_path, monkeypatch):
    (dist_info := tmp_path / "transformers-4.30.2.dist-info").mkdir()
    (dist_info / "METADATA").write_text("Name: transformers\nVersion: 4.30.2\n")
    monkeypatch.syspath_prepend(tmp_path)
    result = cli_runner("doctor")
    assert result.exit_code == 2
    assert "Too old: transformers 4.30.2" in result.stdout
    assert "pip install 'transformers>=4.49'" in result.stdout


@pytest.mark.parametrize(
    ("code", "expected_message"),
    [
        ("raise OSError('no DLL')", "torch cannot be imported (no DLL)"),
        ("import os; os._exit(139)", "crashed while loading torch"),
    ],
)
def test_broken_library_is_named(tmp_path, monkeypatch, code, expected_message):
    (tmp_path / "torch.py").write_text(code)
    monkeypatch.setenv("COPYWARD_LIBRARIES", str(tmp_path))
    [diagnostic] = diagnose_imports()
    assert (diagnostic.status, expected_message in diagnostic.reason) == ("wrong", True)


def test_missing_packages_report_install_command():
    command = [sys.executable, "-S", "-I", REPOSITORY_ROOT, "doctor", "--json"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (2, "")
    row = json.loads(result.stdout.splitlines()[-1])
    assert (row["status"], "typer" in row["reason"]) == ("missing", True)
    assert str(REPOSITORY_ROOT / "install.py") in row["reason"]
