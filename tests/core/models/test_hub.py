"""Tests that downloads are complete or reported, and that no remote code runs."""

import contextlib
import json
import os
import shutil
import subprocess
import sys

import diffusers
import pytest
import torch
import transformers
from huggingface_hub import constants

from copyward.core.config.settings import Settings
from copyward.core.errors import ModelError
from copyward.core.models import get_text_encoder
from copyward.core.models.hub import resolve_model_directory
from copyward.core.models.loading import load_model, silence_diffusers
from copyward.core.models.pipelines import load_pipeline
from copyward.core.models.vlm import VisionLanguageModel
from copyward.tests.support.hub_server import run_mock_hub, simulate_offline_hub
from copyward.tests.support.toy_model import TOY_MODEL_DIRECTORY

REPO_ID = "example/encoder"
WEIGHTS_FILENAME = "model.safetensors"


@pytest.fixture
def hub(tmp_path):
    with run_mock_hub(tmp_path / "hub cache") as server:
        yield server


@pytest.fixture
def encoder_directory(hub, tmp_path):
    hub.model_directories[REPO_ID] = shutil.copytree(
        TOY_MODEL_DIRECTORY / "text_encoder", tmp_path / "encoder"
    )
    return hub.model_directories[REPO_ID]


def load_encoder(model_name_or_path=REPO_ID):
    return load_model("CLIPTextModel", str(model_name_or_path), torch.float32)


def update_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | values))


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def test_first_use_recovers_from_offline_error(cli_runner, tmp_path):
    real_directory = resolve_model_directory(Settings().text_model)
    with run_mock_hub(tmp_path / "hub cache") as hub:
        hub.model_directories[Settings().text_model] = real_directory
        get_text_encoder.cache_clear()  # earlier tests have loaded it
        with simulate_offline_hub():
            offline_result = cli_runner("prompt", "a red house")
        assert offline_result.exit_code == 2
        assert "could not be downloaded" in offline_result.stdout
        assert "internet connection" in offline_result.stdout
        assert cli_runner("prompt", "a red house").exit_code == 0
        assert WEIGHTS_FILENAME in hub.sent_filenames
        hub.requested_paths.clear()
        assert resolve_model_directory(Settings().text_model).is_relative_to(tmp_path)
        assert hub.requested_paths == []


def test_huge_etag_timeout_allows_download(hub, encoder_directory, tmp_path):
    script = (
        "from copyward.core.models.hub import constants, resolve_model_directory; "
        f"resolve_model_directory({REPO_ID!r}); assert constants.HF_HUB_ETAG_TIMEOUT == 10**10"
    )
    environment = {
        "HF_HUB_CACHE": str(tmp_path / "another cache"),
        "HF_HUB_ETAG_TIMEOUT": str(10**10),
    }
    subprocess.run([sys.executable, "-Ic", script], env=os.environ | environment, check=True)
    assert WEIGHTS_FILENAME in hub.sent_filenames


@pytest.mark.parametrize("filename", ["config.json", WEIGHTS_FILENAME])
def test_interrupted_download_fails_then_resumes(hub, encoder_directory, filename, monkeypatch):
    monkeypatch.setattr("huggingface_hub.file_download.time.sleep", lambda seconds: None)
    hub.truncated_filename = filename
    with pytest.raises(ModelError, match="could not be downloaded"):
        load_encoder()
    with simulate_offline_hub(), pytest.raises(ModelError, match="could not be downloaded"):
        load_encoder()
    hub.truncated_filename, hub.sent_filenames = "", []
    torch.testing.assert_close(
        load_encoder().state_dict(), load_encoder(encoder_directory).state_dict()
    )
    assert hub.sent_filenames == list(dict.fromkeys([filename, WEIGHTS_FILENAME]))


@pytest.mark.parametrize("has_symlinks", [True, False])  # False as on Windows
@pytest.mark.parametrize("filename", ["config.json", WEIGHTS_FILENAME])
def test_truncated_cached_file_is_downloaded_again(
    hub, encoder_directory, filename, has_symlinks, monkeypatch
):
    monkeypatch.setattr(
        "huggingface_hub.file_download.are_symlinks_supported", lambda *_: has_symlinks
    )
    cached_path = resolve_model_directory(REPO_ID) / filename
    assert cached_path.is_symlink() == has_symlinks
    truncate_file(cached_path)
    with simulate_offline_hub(), pytest.raises(ModelError, match="could not be downloaded"):
        load_encoder()
    hub.sent_filenames.clear()
    load_encoder()
    assert (hub.sent_filenames, cached_path.read_bytes()) == (
        [filename],
        (encoder_directory / filename).read_bytes(),
    )


def test_missing_shard_is_downloaded_again(hub, encoder_directory, tmp_path):
    hub.model_directories[REPO_ID] = tmp_path / "parts"
    load_encoder(encoder_directory).save_pretrained(
        hub.model_directories[REPO_ID], max_shard_size="50KB"
    )
    *_, last_shard = shards = sorted(resolve_model_directory(REPO_ID).glob("*.safetensors"))
    assert len(shards) > 1
    last_shard.unlink()
    assert (resolve_model_directory(REPO_ID) / last_shard.name).exists()


def test_corrupt_local_file_is_reported_and_kept(encoder_directory):
    (encoder_directory / f"._{WEIGHTS_FILENAME}").write_bytes(b"from a Mac")
    load_encoder(encoder_directory)
    truncate_file(encoder_directory / WEIGHTS_FILENAME)
    with pytest.raises(ModelError, match=f"{WEIGHTS_FILENAME} is truncated"):
        load_encoder(encoder_directory)
    assert (encoder_directory / WEIGHTS_FILENAME).exists()


def test_invalid_path_makes_no_request(hub):
    with pytest.raises(ModelError, match="nor a hub id"):
        load_encoder(r"D:\models\encoder")
    assert hub.requested_paths == []


@pytest.fixture
def requires_kernels():
    pytest.importorskip("kernels")
    pytest.importorskip("transformers.integrations.hub_kernels")


@pytest.mark.usefixtures("requires_kernels")
def test_kernels_are_disabled_only_during_loading(encoder_directory, monkeypatch):
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    original_get_kernel = transformers.integrations.hub_kernels.get_kernel
    assert not load_encoder(encoder_directory).use_kernels
    assert not load_pipeline(str(TOY_MODEL_DIRECTORY)).text_encoder.use_kernels
    assert "USE_HUB_KERNELS" not in os.environ
    assert transformers.integrations.hub_kernels.get_kernel is original_get_kernel


@pytest.mark.usefixtures("requires_kernels")
def test_vlm_uses_no_kernels():
    assert not VisionLanguageModel(
        resolve_model_directory(Settings().caption_model), torch.bfloat16
    )._model.use_kernels


@pytest.mark.usefixtures("requires_kernels")
def test_kernel_in_config_is_not_downloaded(hub, tmp_path):
    model_directory = shutil.copytree(TOY_MODEL_DIRECTORY, tmp_path / "model")
    update_json(
        model_directory / "text_encoder/config.json",
        attn_implementation="kernels-community/attention",
    )
    with pytest.raises(ModelError, match="asks to run code"):
        load_encoder(model_directory / "text_encoder")
    with pytest.raises(ModelError, match="asks to run code"):
        load_pipeline(str(model_directory))
    assert hub.requested_paths == []


@pytest.mark.parametrize("from_hub", [False, True])
def test_pipeline_remote_code_is_not_executed(hub, tmp_path, from_hub):
    model_directory = hub.model_directories[REPO_ID] = shutil.copytree(
        TOY_MODEL_DIRECTORY, tmp_path / "model"
    )
    model_name_or_path, marker_path = (
        REPO_ID if from_hub else str(model_directory),
        tmp_path / "it ran",
    )
    assert load_pipeline(model_name_or_path).unet
    shutil.rmtree(tmp_path / "hub cache", ignore_errors=True)
    (model_directory / "unet/own_unet.py").write_text(f"open({str(marker_path)!r}, 'w').close()")
    update_json(model_directory / "model_index.json", unet=["own_unet", "UNet2DConditionModel"])
    with pytest.raises(ModelError, match=r"(run|custom|remote.) ?code"):
        load_pipeline(model_name_or_path)
    assert not marker_path.exists()


def get_library_state():
    return (
        [
            (library.logging.get_verbosity(), library.logging.is_progress_bar_enabled())
            for library in (diffusers, transformers)
        ],
        constants.HF_HUB_ETAG_TIMEOUT,
        os.environ.get("USE_HUB_KERNELS"),
    )


def test_loading_restores_library_state(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**10)
    diffusers.logging.set_verbosity_warning()
    expected = get_library_state()
    load_pipeline(str(TOY_MODEL_DIRECTORY))
    assert get_library_state() == expected


def test_overlapping_contexts_restore_library_state():
    initial_state = get_library_state()
    with contextlib.ExitStack() as second_context:
        with silence_diffusers():
            silenced_state = get_library_state()
            second_context.enter_context(silence_diffusers())
        assert get_library_state() == silenced_state != initial_state
    assert get_library_state() == initial_state
