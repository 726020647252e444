"""Tests of install.py, run in a new clone as the WebUI runs it."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from copyward import install

pytest.importorskip("requests")
from copyward.tests.support.hosts import REPOSITORY_ROOT
from copyward.tests.support.webui.server import find_host_python


@pytest.mark.parametrize(("depth", "is_in_clone"), [(60, True), (150, False)])
def test_libraries_directory_fits_windows_path_limit(monkeypatch, depth, is_in_clone):
    clone = Path("/", "x" * depth).resolve()
    monkeypatch.setattr(install, "__file__", str(clone / "install.py"))
    monkeypatch.setenv("LOCALAPPDATA", "/Users/An artist with a long name/AppData/Local")
    directory = install.get_libraries_directory()
    assert directory.is_relative_to(clone) == is_in_clone
    assert len(str(directory)) < 90


@pytest.mark.skipif(not os.environ.get("WEBUI_PATH"), reason="WEBUI_PATH is not set")
def test_install_preserves_host_packages(tmp_path):
    host = Path(os.environ["WEBUI_PATH"])
    (clone := tmp_path / "extensions" / "any name é").mkdir(parents=True)
    for file in (REPOSITORY_ROOT / "install.py", *REPOSITORY_ROOT.glob("*.txt")):
        shutil.copy(file, clone)
    shutil.copytree(REPOSITORY_ROOT / "core" / "doctor", clone / "core" / "doctor")

    def run_host_python(*arguments):
        return subprocess.check_output([find_host_python(host), *arguments], cwd=host, text=True)

    initial_packages = run_host_python("-m", "pip", "freeze")
    assert "installed its libraries" in run_host_python(clone / "install.py")
    assert run_host_python("-m", "pip", "freeze") == initial_packages
    installed_packages = {
        path.name.split("-")[0] for path in clone.glob(".libraries/*/*.dist-info")
    }
    assert "zennit" in installed_packages
    [libraries_directory] = clone.glob(".libraries/*")
    max_path_length = max(
        len(str(path.relative_to(libraries_directory))) for path in libraries_directory.rglob("*")
    )
    assert install._MAX_DIRECTORY_LENGTH + max_path_length < 245
    assert [
        name for name in installed_packages if name.startswith(("torch", "nvidia", "numpy"))
    ] == []
    assert run_host_python(clone / "install.py") == ""
