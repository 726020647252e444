"""Tests that one directory works as a ComfyUI node pack, a WebUI extension and a wheel."""

import ast
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from copyward import install

REPOSITORY_ROOT = Path(__file__).parents[2]
INTERFACE_PACKAGES = {"nodes", "extension", "cli", "training"}
PRODUCT_PACKAGES = {"core", *INTERFACE_PACKAGES}
HOST_MODULES = {
    "comfy",
    "comfy_extras",
    "comfy_execution",
    "folder_paths",
    "server",
    "modules",
    "gradio",
}
MODEL_LIBRARIES = {"torch", "transformers", "diffusers"}


def list_product_files(pattern="*.py"):
    paths = [
        path
        for top_level_package in PRODUCT_PACKAGES
        for path in (REPOSITORY_ROOT / top_level_package).rglob(pattern)
    ]
    files = (path for path in paths if path.is_file() and "__pycache__" not in path.parts)
    return sorted([*files, REPOSITORY_ROOT / "__init__.py", REPOSITORY_ROOT / "install.py"])


def iterate_imports():
    """Yield (path, top-level package, absolute imported name, is_relative) for each import."""
    for path in list_product_files():
        relative_path = path.relative_to(REPOSITORY_ROOT)
        package = ".".join(["copyward", *relative_path.parts[:-1]])
        for node in ast.walk(ast.parse(path.read_bytes(), feature_version=(3, 10))):
            if isinstance(node, ast.Import):
                yield from (
                    (relative_path, relative_path.parts[0], alias.name, False)
                    for alias in node.names
                )
            elif isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                for alias in node.names:
                    yield (
                        relative_path,
                        relative_path.parts[0],
                        f"{base}.{alias.name}",
                        node.level > 0,
                    )


def run_python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, encoding="utf-8", **options)
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_packages_have_only_expected_dependencies():
    """import-linter's layers would also let the hosts' processes import `training`."""
    edges = {
        (top_level_package, name.split(".")[1])
        for _, top_level_package, name, is_relative in iterate_imports()
        if is_relative and top_level_package in PRODUCT_PACKAGES
    }
    assert ("cli", "core") in edges
    assert {
        (top_level_package, dependency)
        for top_level_package, dependency in edges
        if dependency not in (top_level_package, "core")
    } == {
        ("cli", "training"),
        ("extension", "install"),
    }


def test_absolute_imports_exclude_product_and_hosts():
    violations = []
    for path, top_level_package, name, is_relative in iterate_imports():
        banned = {"copyward", "benchmarks", *PRODUCT_PACKAGES}
        if top_level_package == "nodes":
            banned.remove("nodes")  # ComfyUI has a top-level module of this name
        if top_level_package == "core":
            banned |= HOST_MODULES
        if not is_relative and name.split(".")[0] in banned:
            violations.append((path, name))
    assert violations == []


@pytest.mark.parametrize(
    ("forbidden", "exceptions"),
    [
        (r"sys\.path\b", [REPOSITORY_ROOT / "core/ipc.py"]),  # only in our own subprocesses
        (r"(practice|toy).model|voltimo|miravel|pennock", []),
    ],
)
def test_product_files_lack_forbidden_pattern(forbidden, exceptions):
    paths = [
        path
        for path in list_product_files("*")
        if re.search(forbidden.encode(), path.read_bytes(), re.I)
    ]
    assert paths == exceptions


def test_refusal_imports_no_scipy_or_model_library():
    script = (
        "import sys; from copyward.core.checks import context, prompt_checker\n"
        "[report] = prompt_checker.check_prompts(context.CheckContext(), ['Batman'])\n"
        "print(report.verdict.value, *sys.modules)"
    )
    verdict, *imported_modules = run_python("-I", "-c", script).split()
    assert verdict == "flagged"
    assert {"scipy", *MODEL_LIBRARIES}.isdisjoint(imported_modules)


@pytest.mark.parametrize(
    "module", ["copyward", "copyward.core.sampling.generation_log", "copyward.cli"]
)
def test_import_loads_no_model_library_or_host(module):
    imported_modules = set(
        run_python("-I", "-c", f"import sys, {module}; print(*sys.modules)").split()
    )
    assert module in imported_modules
    assert (
        imported_modules & {*MODEL_LIBRARIES, *HOST_MODULES, *PRODUCT_PACKAGES, "copyward.nodes"}
        == set()
    )


@pytest.fixture(scope="module")
def unpacked_wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    ignore = shutil.ignore_patterns(".*", "*.egg-info", "build", "demo", "model", "__pycache__")
    shutil.copytree(REPOSITORY_ROOT, directory / "any name", ignore=ignore)
    run_python(
        "-I", "-m", "pip", "wheel", "--no-deps", "--wheel-dir", directory, directory / "any name"
    )
    [wheel] = directory.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(directory / "site")
    return directory / "site"


def test_wheel_contains_every_product_file(unpacked_wheel):
    static_files = [
        path
        for name in ("web", "workflows")
        for path in (REPOSITORY_ROOT / name).rglob("*")
        if path.is_file()
    ]
    expected_paths = [
        path.relative_to(REPOSITORY_ROOT) for path in (*list_product_files("*"), *static_files)
    ]
    assert [
        str(path) for path in expected_paths if not (unpacked_wheel / "copyward" / path).exists()
    ] == []


def test_wheel_runs_outside_checkout(unpacked_wheel, tmp_path):
    script = (
        "import copyward.cli, copyward.core.sampling\n"
        "from copyward.core.catalog.catalog import load_catalog\n"
        "from copyward.core.prompts import NameMatcher\n"
        "[match] = NameMatcher(load_catalog()).find_matches('batman')\n"
        "print(match.character_id, copyward.__file__)"
    )
    environment = {**os.environ, "PYTHONPATH": str(unpacked_wheel), "PYTHONUTF8": "1"}
    stdout = run_python("-c", script, cwd=tmp_path, env=environment).strip()
    assert stdout == f"batman {unpacked_wheel / 'copyward' / '__init__.py'}"


@pytest.fixture
def pip_calls(monkeypatch):
    """Records (constraints, arguments) instead of running pip in the test environment."""
    calls = []

    def record_call(command):
        constraints_path, *arguments = command[command.index("-c") + 1 :]
        calls.append((Path(constraints_path).read_text().splitlines(), arguments))
        return 0

    monkeypatch.setattr(install.subprocess, "call", record_call)
    return calls


def test_install_skips_complete_environment(pip_calls):
    assert install.main() == 0
    assert pip_calls == []


def test_install_adds_missing_and_pins_rest(pip_calls, tmp_path, monkeypatch):
    requirements = "# needed\n\nPillow~=99.0\nhuggingface_hub[x]\nnot-here>=2\n"
    (tmp_path / "requirements.txt").write_text(requirements)
    shutil.copy(REPOSITORY_ROOT / "oldest-versions.txt", tmp_path)
    monkeypatch.setattr(install, "__file__", str(tmp_path / "install.py"))
    install.main()
    [(constraints, arguments)] = pip_calls
    assert arguments == ["not-here>=2"]
    assert f"pytest=={pytest.__version__}" in constraints
