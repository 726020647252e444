"""WebUI fixtures. Each imports the harness itself, as its libraries may be missing on a skip."""

import os
from pathlib import Path

import pytest

from copyward.tests.support.chromium import open_chromium
from copyward.tests.support.skips import skip_except_in_ci

CREDENTIALS = "artist", "a long password"
HAS_HOST = bool(os.environ.get("WEBUI_URL") or os.environ.get("WEBUI_PATH"))
SERVER_TYPES = ["host"] if HAS_HOST else ["3.41.2", "4.40.0"]


@pytest.fixture(scope="session")
def webui(tmp_path_factory):
    """A real AUTOMATIC1111 or Forge with Copyward installed, shared by all tests."""
    if url := os.environ.get("WEBUI_URL"):
        from copyward.tests.support.webui.client import WebUIClient

        workspace = os.environ.get("WEBUI_DATA")
        yield WebUIClient(url, Path(workspace).resolve() if workspace else None)
    else:
        with _run_server("host", tmp_path_factory) as client:
            yield client


@pytest.fixture(scope="session", params=SERVER_TYPES)
def ui_server(request, tmp_path_factory):
    """A server of the tab and the API: the real host, or else each pinned Gradio version."""
    if HAS_HOST:
        yield request.getfixturevalue("webui")
    else:
        with _run_server(request.param, tmp_path_factory) as client:
            yield client


@pytest.fixture(scope="module", params=SERVER_TYPES)
def authenticated_ui_server(request, tmp_path_factory):
    """Like `ui_server`, but with a password, which makes it a shared WebUI."""
    with _run_server(request.param, tmp_path_factory, CREDENTIALS) as client:
        yield client


def _run_server(server_type, tmp_path_factory, credentials=None):
    """Return a context that runs a server. `server_type` is "host" or a Gradio version."""
    if server_type == "host":
        if not (host_path := os.environ.get("WEBUI_PATH")):
            pytest.skip("set WEBUI_PATH to an AUTOMATIC1111 or Forge directory")
        from copyward.tests.support.webui.server import run_webui_server

        return run_webui_server(
            Path(host_path), tmp_path_factory.mktemp("webui"), credentials=credentials
        )
    if not (
        python := Path(__file__).parents[2] / ".cache/gradios" / server_type / "bin/python"
    ).exists():
        skip_except_in_ci("run .ci/install-gradios")
    from copyward.tests.support.webui.server import run_standalone_ui

    return run_standalone_ui(str(python), tmp_path_factory.mktemp("standalone_ui"), credentials)


@pytest.fixture(scope="module")
def chromium():
    with open_chromium() as browser:
        yield browser
