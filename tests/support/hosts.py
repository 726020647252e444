"""Helpers shared by the ComfyUI and WebUI test servers."""

import hashlib
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
# The name of a zip's second download, which is neither the package name nor a Python identifier.
PLUGIN_DIRECTORY_NAME = "Copyward-main 2"


def find_free_port():
    """Return an unused TCP port on 127.0.0.1."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def run_cached_build(name, script, sources, *arguments, environment=None):
    """Return the directory that `script` builds, cached by the content of `script` and `sources`.

    The script is run with `arguments`, then the path of the directory to create. The result is
    stored under `.cache/<name>`.
    """
    content_hash = hashlib.sha256(b"".join(file.read_bytes() for file in (script, *sources)))
    build_directory = REPOSITORY_ROOT / ".cache" / name / content_hash.hexdigest()[:12]
    if not build_directory.exists():
        build_directory.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=build_directory.parent) as temporary_directory:
            output_directory = Path(temporary_directory, "built")
            subprocess.run(
                [sys.executable, script, *arguments, output_directory], env=environment, check=True
            )
            if not build_directory.exists():  # another test run may have built it meanwhile
                output_directory.rename(build_directory)
    return build_directory
