"""Fixtures for the ComfyUI tests.

The harness is imported lazily, because its libraries are absent where these tests are skipped.
"""

import os
from pathlib import Path

import pytest

from copyward.tests.support.chromium import open_chromium
from copyward.tests.support.skips import skip_except_in_ci
from copyward.tests.support.toy_model.characters import register_toy_characters


@pytest.fixture(scope="session")
def comfy(tmp_path_factory):
    """A real ComfyUI with Copyward installed. All tests share it and its execution cache."""
    if not os.environ.get("COMFYUI_PATH"):
        skip_except_in_ci("COMFYUI_PATH does not name a ComfyUI directory")
    from copyward.tests.support.comfy.server import run_comfy_server

    comfyui_directory = Path(os.environ["COMFYUI_PATH"]).resolve()
    with run_comfy_server(comfyui_directory, tmp_path_factory.mktemp("host")) as client:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("COPYWARD_HOME", str(client.copyward_home))
            register_toy_characters()
        client.post("/test/encoder_cache", json=True)
        yield client


@pytest.fixture(scope="module")
def uncached_encoder(comfy):
    """Turns off `encoder_cache.py` in the server, for a module that needs checks to be slow."""
    comfy.post("/test/encoder_cache", json=False)
    yield
    comfy.post("/test/encoder_cache", json=True)


@pytest.fixture
def config_file_factory(comfy):
    """A function that writes a file in the server's $COPYWARD_HOME, deleted after the test."""
    written_paths = []

    def write_config_file(relative_path, text):
        path = comfy.copyward_home / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        written_paths.append(path)
        return path

    yield write_config_file
    for path in written_paths:
        path.unlink(missing_ok=True)


@pytest.fixture(scope="module")
def module_frontend(comfy):
    from copyward.tests.support.comfy.frontend import open_frontend

    with open_chromium() as chromium:
        yield open_frontend(comfy, chromium)


@pytest.fixture
def frontend(module_frontend):
    """ComfyUI's page in Chromium. The tests of a module share it, but not its errors."""
    yield module_frontend
    module_frontend.errors.clear()
