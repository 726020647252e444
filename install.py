"""Install Copyward's requirements without changing any installed package.

The WebUI, ComfyUI-Manager or a user runs this script. In ComfyUI it adds the missing packages. The
WebUI pins libraries that cannot load our models, so there it installs into a separate directory.
Only the worker process imports from that directory, and it shares the WebUI's torch.
"""

import hashlib
import json
import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .core.doctor.requirements import Requirements
else:  # a script has no package to import from
    _namespace = runpy.run_path(str(Path(__file__).parent / "core/doctor/requirements.py"))
    Requirements = _namespace["Requirements"]

# The latest releases that run on torch 2.1, which AUTOMATIC1111 pins.
_LEGACY_TORCH_SPECIFIERS = (
    *("accelerate==1.4.*", "diffusers==0.32.*", "peft==0.14.*", "transformers==4.49.*"),
    *("huggingface-hub==0.29.*", "open_clip_torch==3.2.*", "protobuf==5.28.*"),
)
_WORKER_SPECIFIERS = (
    "open_clip_torch",
    "peft<1",  # peft 1 will need transformers 5.6, and Forge Neo has 4.57
    "sentencepiece==0.2.1",  # later releases need protobuf 7
)
# From this torch version, the host's own model libraries are used, as in Forge Neo.
_MIN_MODERN_TORCH_VERSION = (2, 6)
# Windows limits a path to 259 characters, and the libraries' own paths take up to 130 of them.
_MAX_DIRECTORY_LENGTH = 110
_HOST_PACKAGES = ("torch", "torchvision", "numpy")
_MARKER_FILE_NAME = "installed.txt"


def get_libraries_directory() -> Path:
    """Return the directory of the worker's libraries.

    Its name is a hash of `sys.prefix`, because two WebUIs may share one clone. It is inside the
    clone, unless its paths would then exceed the Windows length limit.
    """
    prefix_hash = hashlib.sha256(os.fsencode(os.path.realpath(sys.prefix))).hexdigest()[:8]
    directory = Path(__file__).resolve().with_name(".libraries") / prefix_hash
    if len(str(directory)) <= _MAX_DIRECTORY_LENGTH:
        return directory
    return Path(
        os.environ.get("LOCALAPPDATA") or Path.home() / ".cache", "copyward-lib", prefix_hash
    )


def are_libraries_installed(directory: Path) -> bool:
    """Return whether an installation into `directory` has finished."""
    return (directory / _MARKER_FILE_NAME).exists()


def main() -> int:
    install_packages = (
        _install_worker_libraries if _is_webui_extension() else _install_missing_packages
    )
    return install_packages(Requirements(Path(__file__).parent))


def _is_webui_extension() -> bool:
    """Detect a WebUI from the clone's parent or, for a symlink, from the working directory."""
    parent_directory = Path(__file__).absolute().parents[1]
    return parent_directory.name == "extensions" or Path("modules", "launch_utils.py").exists()


def _install_missing_packages(requirements: Requirements) -> int:
    """Install missing packages into this environment, and return pip's exit code."""
    for name in requirements.list_outdated():
        specifier, version = (
            requirements.minimum_specifiers[name],
            requirements.get_installed_version(name),
        )
        print(f"Copyward needs {specifier}, and you have {version}. Update it.")
    missing = [requirements.specifiers[name] for name in requirements.list_missing()]
    return _run_pip_install(missing, requirements.get_installed_versions()) if missing else 0


def _install_worker_libraries(requirements: Requirements) -> int:
    """Install the worker's libraries unless they are up to date, and return an exit code."""
    specifiers = [
        *requirements.specifiers.values(),
        *_WORKER_SPECIFIERS,
        *requirements.minimum_specifiers.values(),
    ]
    if requirements.is_older("torch", _MIN_MODERN_TORCH_VERSION):
        specifiers += _LEGACY_TORCH_SPECIFIERS
    # The host runs this at every start. Listing .dist-info names is faster than reading metadata.
    dist_info_names = (
        path.name for path in Path(sysconfig.get_path("purelib")).glob("*.dist-info")
    )
    required_dist_infos = sorted(
        name for name in dist_info_names if name.partition("-")[0] in requirements
    )
    signature = repr((sys.version_info[:2], specifiers, required_dist_infos))
    libraries_directory = get_libraries_directory()
    if (
        are_libraries_installed(libraries_directory)
        and (libraries_directory / _MARKER_FILE_NAME).read_text() == signature
    ):
        return 0
    installed_versions = requirements.get_installed_versions()
    if missing := [name for name in _HOST_PACKAGES if name not in installed_versions]:
        print(
            f"{sys.executable} has no {missing[0]}. Run install.py with the WebUI's Python.",
            file=sys.stderr,
        )
        return 1
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary_directory:
        # A dry run lists the packages that pip would add or change. Only those are installed.
        report_path = Path(temporary_directory, "plan.json")
        host_versions = {name: installed_versions[name] for name in _HOST_PACKAGES}
        if exit_code := _run_pip_install(
            ["-q", "--dry-run", "--report", str(report_path), *specifiers], host_versions
        ):
            return exit_code
        planned_packages = [
            entry["metadata"] for entry in json.loads(report_path.read_bytes())["install"]
        ]
    pinned_specifiers = [f"{package['name']}=={package['version']}" for package in planned_packages]
    # Install in place and write the marker last, because Windows cannot rename a directory that a
    # virus scanner is reading.
    (libraries_directory / _MARKER_FILE_NAME).unlink(missing_ok=True)
    shutil.rmtree(libraries_directory, ignore_errors=True)
    libraries_directory.mkdir(parents=True, exist_ok=True)
    options = ["-q", "--no-deps", "--upgrade", "--target", str(libraries_directory)]
    if pinned_specifiers and (exit_code := _run_pip_install([*options, *pinned_specifiers], {})):
        return exit_code
    (libraries_directory / _MARKER_FILE_NAME).write_text(signature)
    print("Copyward has installed its libraries, separately from the WebUI's.")
    return 0


def _run_pip_install(arguments: list[str], pinned_versions: dict[str, str]) -> int:
    """Run `pip install` with `pinned_versions` as constraints, and return its exit code."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary_directory:
        constraints_path = Path(temporary_directory, "installed.txt")
        constraints_path.write_text(
            "".join(f"{name}=={version}\n" for name, version in pinned_versions.items())
        )
        return subprocess.call(
            [sys.executable, "-m", "pip", "install", "-c", str(constraints_path), *arguments]
        )


if __name__ == "__main__":
    sys.exit(main())
