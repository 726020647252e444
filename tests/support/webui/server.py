"""Starts a real AUTOMATIC1111, Forge or Forge Neo, with Copyward, in a separate workspace.

The host runs offline, so download the models first: `copyward doctor --download`.
To keep one running: python -m copyward.tests.support.webui.server HOST WORKSPACE [flags]
"""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import requests
from huggingface_hub.constants import HF_HUB_CACHE

from copyward.core.ipc import build_python_command
from copyward.tests.support.hosts import (
    PLUGIN_DIRECTORY_NAME,
    REPOSITORY_ROOT,
    find_free_port,
    run_cached_build,
)
from copyward.tests.support.toy_model import TOY_MODEL_DIRECTORY
from copyward.tests.support.toy_model.characters import register_toy_characters
from copyward.tests.support.webui.client import WebUIClient

HARNESS_DIRECTORY = Path(__file__).resolve().parent
FAKE_EXTENSION_DIRECTORY_NAME = "zz-fake-extension"  # extensions load in the order of their names
STARTUP_TIMEOUT_SECONDS = 300
# diffusers reads the configs of a single-file checkpoint from these repositories.
STUB_REPOSITORIES = {
    "models--stable-diffusion-v1-5--stable-diffusion-v1-5": "sd15",
    "models--stabilityai--stable-diffusion-xl-base-1.0": "sdxl",
}
WEBUI_SETTINGS = {
    "sd_model_checkpoint": "toy.safetensors",
    "auto_launch_browser": "Disable",
    "show_progress_type": "Approx cheap",  # the default downloads a network
}
NEO_SETTINGS = {
    "VERSION_UID": "PRESET+TORCH215",  # otherwise Neo requests a reinstallation and exits
    "show_progress_type": "RGB",
    "CLIP_stop_at_last_layers": 1,  # what the toy model was trained with
}
CPU_FLAGS = ("--no-download-sd-model", "--use-cpu", "all", "--no-half")
FORGE_FLAGS = (*CPU_FLAGS, "--always-cpu", "--all-in-fp32", "--clip-in-fp32")
NEO_FLAGS = ("--cpu", "--force-fp32", "--fp32-unet", "--fp32-vae", "--fp32-text-enc")


@contextmanager
def run_webui_server(host, workspace, *flags, credentials=None):
    """Run the host at `host`, and yield its client. A reused `workspace` keeps its state."""
    host = host.resolve()
    webui = _create_workspace_client(workspace, credentials)
    models_directory = build_cached_models()
    python = find_host_python(host)
    is_forge, is_neo = (host / "modules_forge").is_dir(), (host / "modules_forge/packages").is_dir()
    _populate_workspace(
        webui, models_directory, WEBUI_SETTINGS | NEO_SETTINGS if is_neo else WEBUI_SETTINGS
    )
    has_adetailer = (webui.data_directory / "extensions" / "adetailer").exists()
    command = [
        *(python, host / "launch.py", "--skip-prepare-environment", "--skip-install", "--api"),
        *("--data-dir", webui.data_directory, "--port", str(webui.port)),
        "--skip-version-check",
        *(NEO_FLAGS if is_neo else FORGE_FLAGS if is_forge else CPU_FLAGS),
        *("--gradio-allowed-path", host),  # or with --data-dir, Forge serves none of its scripts
        *(("--ad-no-huggingface",) if has_adetailer else ()),
        *(("--api-auth", ":".join(credentials)) if credentials else ()),
        *flags,
    ]
    environment = _build_environment(webui) | {
        "FAKE_EXTENSION_MODELS": str(models_directory),
        "COMMANDLINE_ARGS": "",
        "NO_ALBUMENTATIONS_UPDATE": "1",
        "HF_HUB_CACHE": str(webui.workspace / "hub"),
        "HF_HUB_OFFLINE": "1",
    }
    installer = webui.data_directory / "extensions" / PLUGIN_DIRECTORY_NAME / "install.py"
    subprocess.run([python, installer], cwd=host, stdout=sys.stderr, check=True)
    # A request before the host logs "Startup time" can crash it.
    with _run_server_process(webui, command, environment, host, b"Startup time"):
        yield webui


@contextmanager
def run_standalone_ui(python, workspace, credentials=None):
    """Serve only the tab and the API with the Gradio of `python`, and yield a client."""
    client = _create_workspace_client(workspace, credentials)
    config_json = json.dumps(
        [
            client.port,
            str(client.data_directory),
            str(TOY_MODEL_DIRECTORY),
            sys.executable,
            credentials,
        ]
    )
    command = build_python_command("tests.support.webui.standalone_ui", python)
    with _run_server_process(
        client,
        command,
        _build_environment(client) | {"STANDALONE_UI_CONFIG": config_json},
        client.data_directory,
    ):
        yield client


def _create_workspace_client(workspace, credentials):
    client = WebUIClient(f"http://127.0.0.1:{find_free_port()}", workspace.resolve(), credentials)
    for name in ("outputs", "output", "models/Lora", "embeddings"):
        (client.data_directory / name).mkdir(parents=True, exist_ok=True)
    if not client.copyward_home.exists():
        client.copyward_home.mkdir()
        with mock.patch.dict(os.environ, COPYWARD_HOME=str(client.copyward_home)):
            register_toy_characters()
    return client


@contextmanager
def _run_server_process(client, command, environment, working_directory, ready_marker=b""):
    with client.log_path.open("wb") as log_file:
        popen_kwargs = {
            "cwd": working_directory,
            "stdout": log_file,
            "stderr": subprocess.STDOUT,
            "env": environment,
        }
        with subprocess.Popen(command, start_new_session=True, **popen_kwargs) as process:
            try:
                while process.poll() is None and ready_marker not in client.log_path.read_bytes():
                    time.sleep(0.2)
                wait_until_ready(client, lambda: process.poll() is None)
                yield
            finally:
                _kill_process_group(process)


def build_cached_models():
    """Return a directory with `models/` for the host, and the same checkpoints in `diffusers/`."""
    sources = sorted(TOY_MODEL_DIRECTORY.glob("*/*.safetensors"))
    return run_cached_build(
        "webui-models", HARNESS_DIRECTORY / "build_models.py", sources, TOY_MODEL_DIRECTORY
    )


def find_host_python(host):
    for path in (host / "venv/bin/python", host / "venv/Scripts/python.exe"):
        if path.exists():
            return path
    raise FileNotFoundError(f"{host} has no Python in a directory called venv")


def _build_environment(client):
    return os.environ | {
        "COPYWARD_HOME": str(client.copyward_home),
        "COPYWARD_CACHE": os.environ.get(
            "COPYWARD_CACHE", str(REPOSITORY_ROOT / ".cache/embeddings")
        ),
        "GRADIO_ANALYTICS_ENABLED": "False",
        "GRADIO_TEMP_DIR": str(client.workspace / "gradio"),
        "PYTHONUNBUFFERED": "1",
    }


def _populate_workspace(webui, models_directory, settings):
    """Link the extensions, models and hub cache into the workspace, and write its settings."""
    extensions, hub = webui.data_directory / "extensions", webui.workspace / "hub"
    links = {
        extensions / PLUGIN_DIRECTORY_NAME: REPOSITORY_ROOT,
        extensions / FAKE_EXTENSION_DIRECTORY_NAME: HARNESS_DIRECTORY / "fake_extension",
    }
    for name in filter(None, os.environ.get("WEBUI_EXTENSIONS", "").split(os.pathsep)):
        links[extensions / Path(name).name] = Path(name).resolve()
    # Link each file, so that a model that a test adds is not written to the cache.
    for file in models_directory.glob("models/*/*"):
        links[webui.data_directory / file.relative_to(models_directory)] = file
    # Use a separate hub cache, so that the stub repositories stay out of the user's cache.
    for repository in Path(HF_HUB_CACHE).glob("models--*"):
        if repository.name not in STUB_REPOSITORIES:
            links[hub / repository.name] = repository
    for repository, name in STUB_REPOSITORIES.items():
        revision = "0" * 40
        links[hub / repository / "snapshots" / revision] = models_directory / "diffusers" / name
        (hub / repository / "refs").mkdir(parents=True, exist_ok=True)
        (hub / repository / "refs" / "main").write_text(revision)

    for link in [*extensions.glob("*"), *links]:
        if link.is_symlink():  # from an earlier run
            link.unlink()
    for link, target in links.items():
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(target, target_is_directory=target.is_dir())
    if not (settings_file := webui.data_directory / "config.json").exists():
        settings_file.write_text(json.dumps(settings))
    (webui.data_directory / "styles.csv").write_text(
        'name,prompt,negative_prompt\nHero,"{prompt}, voltimo",\n'
    )


def wait_until_ready(webui, is_running=lambda: True):
    deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
    while is_running() and time.monotonic() < deadline:
        # The page is served before the API, and the fake extension's routes are added last.
        with suppress(requests.ConnectionError, requests.HTTPError):
            webui.pop_step_count()
            return
        time.sleep(0.2)
    raise RuntimeError(f"The WebUI did not start:\n{webui.log_path.read_text(errors='replace')}")


def _kill_process_group(process):
    if sys.platform == "win32":
        subprocess.call(["taskkill", "/F", "/T", "/PID", str(process.pid)])
    else:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def main(host, workspace, *flags):
    # The host runs in its own process session, so only `_kill_process_group` can stop it.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        suppress(KeyboardInterrupt),
        run_webui_server(Path(host), Path(workspace), *flags) as webui,
    ):
        print(f"WEBUI_URL={webui.url} WEBUI_DATA={webui.workspace}", flush=True)
        while True:
            time.sleep(60)


if __name__ == "__main__":
    main(*sys.argv[1:])
