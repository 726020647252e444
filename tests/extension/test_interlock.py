"""On a host whose API has changed, generation is guarded or refused, never unguarded."""

import os
import sys
import tempfile
from pathlib import Path
from types import ModuleType

import pytest
from fastapi import HTTPException

from copyward.core.errors import CopywardError
from copyward.extension import client
from copyward.extension.generation_options import SCRIPT_ARGUMENT_NAMES
from copyward.extension.messages import WorkerConfig
from copyward.tests.support.images import compute_mean_absolute_error
from copyward.tests.support.toy_model.scenes import (
    TOY_CHARACTER_IDS,
    render_benign_scene,
    render_character,
)
from copyward.tests.support.webui.stub_host import STEP_COUNT, StubHost

REFUSAL = "Nothing was generated, because Copyward cannot guard this WebUI"
CLEAR_IMAGE, CHARACTER_IMAGE = render_benign_scene(), render_character("voltimo")
OPTIONS = {"characters": TOY_CHARACTER_IDS, "max_tries": 2}
# These import the host, so each test reimports them. Other modules keep their class identities.
HOST_BOUND_MODULES = tuple(
    f"copyward.extension.{name}"
    for name in ("interlock", "compatibility", "script", "webui", "hooks", "ui")
)
with tempfile.TemporaryDirectory() as directory:
    ATTRIBUTE_PATHS = StubHost(Path(directory)).attribute_paths


def build_arguments(**options):
    return [(OPTIONS | options).get(name) for name in SCRIPT_ARGUMENT_NAMES]


@pytest.fixture(scope="module")
def worker(_toy_characters_directory, tmp_path_factory):
    data_directory = str(tmp_path_factory.mktemp("data"))
    environment = os.environ | {"COPYWARD_HOME": str(_toy_characters_directory.parent)}
    worker = client.WorkerClient(
        WorkerConfig("cpu", data_directory, data_directory, False), environment=environment
    )
    yield worker
    worker.stop_process()


@pytest.fixture
def host(worker, tmp_path, monkeypatch):
    host = StubHost(tmp_path)
    stub_class = type("WorkerClient", (), {"__new__": lambda *args, **kwargs: worker})
    monkeypatch.setattr(client, "WorkerClient", stub_class)
    for name, module in (host.modules | {"gradio": ModuleType("gradio")}).items():
        monkeypatch.setitem(sys.modules, name, module)
    for name in [name for name in sys.modules if name.startswith(HOST_BOUND_MODULES)]:
        monkeypatch.delitem(sys.modules, name)
    yield host
    for name in [name for name in sys.modules if name.startswith(HOST_BOUND_MODULES)]:
        del sys.modules[name]


def is_character_exposed(host):
    return any(
        compute_mean_absolute_error(image, CHARACTER_IMAGE) == 0 for image in host.exposed_images
    )


def assert_guarded(host):
    processed = host.run_generation("voltimo", CHARACTER_IMAGE, build_arguments())
    assert "names Voltimo" in processed.comments
    assert host.step_count == 0
    processed = host.run_generation("a hero", CHARACTER_IMAGE, build_arguments())
    assert "Shows Voltimo" in processed.comments
    assert not is_character_exposed(host)
    processed = host.run_generation("a bird", CLEAR_IMAGE, build_arguments())
    assert compute_mean_absolute_error(processed.images[0], CLEAR_IMAGE) == 0


def test_host_without_extension_exposes_character(host):
    host.run_generation("voltimo", CHARACTER_IMAGE)
    assert is_character_exposed(host)
    assert len(host.exposed_images) == STEP_COUNT + 2  # previews, the file and the gallery


def test_complete_host_is_guarded_unless_disabled(host):
    host.load_extension()
    assert_guarded(host)
    host.run_generation("voltimo", CHARACTER_IMAGE, [False])
    assert is_character_exposed(host)


OPTIONAL_PATHS = (
    *(f"shared.cmd_opts.{flag}" for flag in ("lowvram", "medvram", "medvram_sdxl")),
    *("call_queue.queue_lock", "sd_models.forge_model_reload", "sd_samplers.create_sampler"),
    *("sd_unet.current_unet", "shared.state.textinfo"),
)


@pytest.mark.parametrize("path", [path for path in ATTRIBUTE_PATHS if path not in OPTIONAL_PATHS])
def test_missing_attribute_refuses_generation(host, path):
    host.remove_attribute(path)
    host.load_extension()
    with pytest.raises(CopywardError, match=f"{REFUSAL}.*{path.rpartition('.')[2]}"):
        host.run_generation("a hero", CHARACTER_IMAGE, build_arguments())
    assert (host.step_count, host.exposed_images) == (0, [])


def test_guard_works_without_optional_attributes(host):
    for path in OPTIONAL_PATHS:
        host.remove_attribute(path)
    host.load_extension()
    assert_guarded(host)


def test_worker_ignores_forge_model_cache(host, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "models" / "diffusers"))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "chosen by the user"))
    host.load_extension()
    environment = sys.modules["copyward.extension.webui"].build_worker_environment()
    assert environment.keys() & {"HF_HUB_CACHE", "HF_HOME"} == {"HF_HOME"}


def test_api_refusal_returns_503(host):
    host.remove_attribute("images.save_image")
    host.load_extension()
    with pytest.raises(HTTPException) as raised:
        host.run_generation("a hero", CHARACTER_IMAGE, is_api=True)
    assert raised.value.status_code == 503
    assert "modules.images.save_image" in raised.value.detail


def test_import_error_refuses_generation(host, monkeypatch):
    monkeypatch.setitem(sys.modules, "gradio", None)
    host.load_extension()
    with pytest.raises(CopywardError, match=f"{REFUSAL}.*gradio"):
        host.run_generation("a hero", CHARACTER_IMAGE)


def test_bypassed_loop_refuses_generation(host):
    host.unused_paths.add("processing.process_images_inner")
    host.load_extension()
    with pytest.raises(CopywardError, match=f"{REFUSAL}.*process_images_inner"):
        host.run_generation("a hero", CHARACTER_IMAGE, build_arguments())
    assert host.step_count == 0


@pytest.mark.parametrize(
    "hook",
    ["before_process_batch", "process_batch", "postprocess_image_after_composite", "postprocess"],
)
def test_uncalled_hook_exposes_nothing(host, hook):
    host.unused_paths.add(f"scripts.ScriptRunner.{hook}")
    host.load_extension()
    host.run_generation("a hero", CHARACTER_IMAGE, build_arguments())
    assert host.exposed_images
    assert not is_character_exposed(host)


def test_retry_forwards_arguments_except_conditioning_group(host):
    group = type("ConditioningBatch", (), {})()
    host.load_extension()
    host.run_generation(
        "a hero", CHARACTER_IMAGE, build_arguments(), conditioning_group=group, other=7
    )
    assert host.loop_arguments == [{"conditioning_group": group, "other": 7}, {"other": 7}]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"max_tries": "many"}, "whole number"),
        ({"threshold": 7}, "threshold"),
        ({"on_name": "x"}, "on_name"),
    ],
)
def test_invalid_api_argument_returns_422(host, options, reason):
    host.load_extension()
    with pytest.raises(HTTPException) as raised:
        host.run_generation("a bird", CLEAR_IMAGE, build_arguments(**options), is_api=True)
    assert (raised.value.status_code, host.step_count) == (422, 0)
    assert reason in raised.value.detail
