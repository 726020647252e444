"""Set up and run Copyward with nothing but Python: `python tasks.py demo | test | bench NAME`."""

import argparse
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV_DIRECTORY = ROOT / ".venv"
PYTHON = VENV_DIRECTORY / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def run_command(*command: str | Path, working_directory: Path | None = None) -> None:
    """Run `command`, and exit with its status if it fails."""
    if exit_code := subprocess.call(command, cwd=working_directory):
        sys.exit(exit_code)


def run_module(*arguments: str | Path, working_directory: Path | None = None) -> None:
    """Run `python -m` in the virtual environment."""
    # -I keeps the repository off sys.path, where `core` and `nodes` would be top-level modules.
    run_command(PYTHON, "-I", "-X", "utf8", "-m", *arguments, working_directory=working_directory)


def set_up_environment(with_tools: bool) -> None:
    """Create .venv and install into it, unless it already matches the requirements."""
    paths = (ROOT / "pyproject.toml", *sorted(ROOT.glob("requirements*.txt")))
    requirements = b"".join(path.read_bytes() for path in paths)
    content_hash = hashlib.sha256(requirements + bytes(ROOT)).hexdigest()
    marker_path = VENV_DIRECTORY / ("tools.sha256" if with_tools else "installed.sha256")
    if marker_path.exists() and marker_path.read_text() == content_hash:
        return
    print("Installing into .venv. The first time takes some minutes.", file=sys.stderr)
    if not PYTHON.exists():
        venv.create(VENV_DIRECTORY, with_pip=True, symlinks=os.name != "nt")
    target = ".[dev]" if with_tools else "."
    run_module("pip", "install", "--quiet", "--editable", target, working_directory=ROOT)
    for path in (marker_path, VENV_DIRECTORY / "installed.sha256"):
        path.write_text(content_hash)


def check_source() -> None:
    """Check import layers and types, on a copy whose directory is named after the package."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        parent = Path(temporary_directory)
        ignored = shutil.ignore_patterns(".*", "tests", "build", "__pycache__")
        shutil.copytree(ROOT, parent / "copyward", ignore=ignored)
        config_path = ROOT / "pyproject.toml"
        linter = PYTHON.with_name("lint-imports")
        run_command(linter, config_path, "--no-cache", working_directory=parent)
        options = ("--config-file", config_path, "--cache-dir", ROOT / ".mypy_cache")
        run_module("mypy", *options, "-p", "copyward", working_directory=parent)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=("setup", "demo", "test", "bench"))
    parser.add_argument("rest", nargs=argparse.REMAINDER, help="passed on to the task")
    arguments = parser.parse_args()
    # The demo omits the tools, because some of them lack a build for the newest Python.
    set_up_environment(with_tools=arguments.task != "demo")
    if arguments.task == "demo":
        run_module("copyward.benchmarks.demo", *arguments.rest)
    elif arguments.task == "bench":
        run_module("copyward.benchmarks", *arguments.rest)
    elif arguments.task == "test":
        run_module("ruff", "check", working_directory=ROOT)
        run_module("ruff", "format", "--check", working_directory=ROOT)
        check_source()
        run_module("pytest", *arguments.rest, working_directory=ROOT)


if __name__ == "__main__":
    main()
