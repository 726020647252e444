"""Start a real ComfyUI, with Copyward installed, in a directory of its own."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import requests
import torch

from copyward.tests.support.comfy.client import ComfyClient
from copyward.tests.support.hosts import (
    PLUGIN_DIRECTORY_NAME,
    REPOSITORY_ROOT,
    find_free_port,
    run_cached_build,
)
from copyward.tests.support.toy_model import TOY_MODEL_DIRECTORY

HARNESS_DIRECTORY = Path(__file__).resolve().parent
TOY_MODEL_PATH = Path(os.environ.get("TOY_MODEL", TOY_MODEL_DIRECTORY)).resolve()
STARTUP_TIMEOUT_SECONDS = 180
FRONTEND_SETTINGS = {
    "Comfy.TutorialCompleted": True,
    "Comfy.Minimap.Visible": False,
    "Comfy.Notification.ShowVersionUpdates": False,
    "LiteGraph.Canvas.MaximumFps": 5,  # drawing without a GPU would starve the server
    # In any other mode, front end 1.27 throws an error of its own as it starts.
    "Comfy.Canvas.NavigationMode": "custom",
}


@contextmanager
def run_comfy_server(comfyui_directory, workspace):
    """Start ComfyUI on a free loopback port, yield its `ComfyClient`, and kill it on exit.

    Args:
        comfyui_directory: The ComfyUI checkout.
        workspace: An empty directory for the base directory, $COPYWARD_HOME and the log.
    """
    base_directory = workspace / "comfy"
    copyward_home = workspace / "copyward home"
    log_path = workspace / "comfy.log"
    copyward_home.mkdir()
    _populate_base_directory(base_directory, _build_cached_checkpoints(comfyui_directory))
    port = find_free_port()
    command = [
        *(sys.executable, comfyui_directory / "main.py", "--disable-api-nodes"),
        *(() if torch.cuda.is_available() else ("--cpu",)),
        *("--listen", "127.0.0.1", "--port", str(port), "--preview-method", "latent2rgb"),
        # The database ignores the base directory, and would be shared with other servers.
        *("--base-directory", base_directory, "--database-url", "sqlite:///:memory:"),
    ]
    environment = os.environ | {
        "COPYWARD_HOME": str(copyward_home),
        "TOY_MODEL": str(TOY_MODEL_PATH),
        "PYTHONUNBUFFERED": "1",
    }
    with (
        log_path.open("wb") as log_file,
        subprocess.Popen(
            command, cwd=base_directory, env=environment, stdout=log_file, stderr=subprocess.STDOUT
        ) as process,
    ):
        try:
            comfy = ComfyClient(f"127.0.0.1:{port}", base_directory, copyward_home, log_path)
            _wait_until_ready(comfy, process)
            yield comfy
        finally:
            process.kill()


def _populate_base_directory(base_directory, checkpoints_directory):
    links = {
        base_directory / "custom_nodes" / PLUGIN_DIRECTORY_NAME: REPOSITORY_ROOT,
        base_directory / "custom_nodes" / "model_nodes": HARNESS_DIRECTORY / "model_nodes",
        base_directory / "custom_nodes" / "memory_route.py": HARNESS_DIRECTORY / "memory_route.py",
        base_directory / "custom_nodes" / "cache_route.py": HARNESS_DIRECTORY / "cache_route.py",
    }
    # File by file, so that a model which a test adds is not written to the cache.
    for file in checkpoints_directory.glob("*/*"):
        links[base_directory / "models" / file.relative_to(checkpoints_directory)] = file
    for link, target in links.items():
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(target, target_is_directory=target.is_dir())
    (base_directory / "output").mkdir()
    settings_path = base_directory / "user" / "default" / "comfy.settings.json"
    settings_path.parent.mkdir(parents=True)
    settings_path.write_text(json.dumps(FRONTEND_SETTINGS))


def _build_cached_checkpoints(comfyui_directory):
    script = HARNESS_DIRECTORY / "build_checkpoints.py"
    sources = [HARNESS_DIRECTORY / "model_nodes" / "random_weights.py"]
    environment = os.environ | {"PYTHONPATH": str(comfyui_directory)}
    return run_cached_build("checkpoints", script, sources, environment=environment)


def _wait_until_ready(comfy, process):
    deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(requests.ConnectionError):
            comfy.get("/queue")
            return
        time.sleep(0.2)
    log_text = comfy.log_path.read_text(errors="replace")
    raise RuntimeError(
        f"ComfyUI did not start (exit code {process.returncode}, "
        f"timeout {STARTUP_TIMEOUT_SECONDS} s):\n{log_text}"
    )
