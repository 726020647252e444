"""Build the environments that users install into, from the test interpreter's packages."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

REPOSITORY_ROOT = Path(__file__).parents[2]
_EXCLUDED_STDLIB_PACKAGES = (
    "venv",
    "ensurepip",
    "distutils",
    "tkinter",
    "idlelib",
    "test",
    "site-packages",
)
_DISABLE_SYMLINKS_SCRIPT = """
import os

def symlink(*arguments, **options):
    raise OSError("A required privilege is not held by the client")

os.symlink = symlink
"""


def run_subprocess(*command, expected_exit_code=0, **options):
    """Run `command`, assert its exit code, and return its standard output."""
    process = subprocess.run([*map(str, command)], capture_output=True, encoding="utf-8", **options)
    assert process.returncode == expected_exit_code, process.stdout + process.stderr
    return process.stdout


def create_git_repository(git_directory):
    """Commit the working tree, less ignored files, to a new bare repository. Return its path."""
    git = ("git", f"--git-dir={git_directory}", f"--work-tree={REPOSITORY_ROOT}")
    run_subprocess("git", "init", "--bare", git_directory)
    run_subprocess(*git, "add", "--all", cwd=REPOSITORY_ROOT)
    author = ("-c", "user.name=Test", "-c", "user.email=test@example.com")
    run_subprocess(*git, *author, "commit", "--no-gpg-sign", "--no-verify", "--message", "Snapshot")
    return git_directory


def create_virtual_environment(venv_directory):
    """Create a venv with only the declared dependencies, and return its `bin` directory.

    An undeclared import fails in it.
    """
    venv.create(venv_directory, symlinks=True)
    site_packages = Path(
        sysconfig.get_path("purelib", "posix_prefix", {"base": str(venv_directory)})
    )
    for package in _iterate_declared_distributions():
        for top_level_name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site_packages / top_level_name).exists():
                (site_packages / top_level_name).symlink_to(package.locate_file(top_level_name))
    return venv_directory / "bin"


def _iterate_declared_distributions():
    """Yield the installed distribution of every direct and transitive requirement."""
    lines = [
        line
        for path in REPOSITORY_ROOT.glob("requirements*.txt")
        for line in path.read_text().splitlines()
    ]
    queue = [(Requirement(line), "") for line in lines if not line.startswith("#")]
    visited = set()
    for requirement, extra in queue:
        if requirement.marker and not requirement.marker.evaluate({"extra": extra}):
            continue
        package = metadata.distribution(requirement.name)
        for package_extra in {"", *requirement.extras}:
            if (package.name, package_extra) not in visited:
                visited.add((package.name, package_extra))
                queue += [(Requirement(line), package_extra) for line in package.requires or ()]
                yield package


def create_portable_python(python_directory, host_directory):
    """Imitate the Windows embeddable Python, and return its executable.

    Its ._pth file defines all of `sys.path`, regardless of environment variables.
    """
    stdlib_directory = python_directory / "Lib"
    ignore = shutil.ignore_patterns(*_EXCLUDED_STDLIB_PACKAGES, "config-*", "*.opt-?.pyc")
    shutil.copytree(sysconfig.get_path("stdlib"), stdlib_directory, ignore=ignore)
    for shared_library in Path(sysconfig.get_path("stdlib")).parent.glob("lib*.so*"):
        # Some builds load their bundled OpenSSL from the parent of Lib.
        (python_directory / shared_library.name).symlink_to(shared_library)
    (stdlib_directory / "sitecustomize.py").write_text(_DISABLE_SYMLINKS_SCRIPT)
    python = Path(shutil.copy(os.path.realpath(sys.executable), python_directory / "python"))
    site_directories = [entry for entry in sys.path if Path(entry).name == "site-packages"]
    lines = (host_directory, "Lib", "Lib/lib-dynload", ".", *site_directories, "import site")
    python.with_suffix("._pth").write_text("".join(f"{line}\n" for line in lines))
    return python
