"""Tests that each installation method runs the main workflow outside the checkout."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import msgspec
import pytest
from PIL import Image

from copyward.core.doctor.requirements import Requirements
from copyward.tests.nodes.conftest import skip_except_in_ci
from copyward.tests.support.installations import (
    REPOSITORY_ROOT,
    create_git_repository,
    create_portable_python,
    create_virtual_environment,
    run_subprocess,
)
from copyward.tests.support.toy_model import TOY_MODEL_DIRECTORY, oracle
from copyward.tests.support.toy_model.characters import register_toy_characters
from copyward.tests.support.unlearning_task import create_small_job

DESCRIPTIVE_PROMPT = "a superhero robot in a meadow"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="builds Linux environments")


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    if not shutil.which("git"):
        skip_except_in_ci("git is not on the PATH")
    return create_git_repository(tmp_path_factory.mktemp("repository") / "copyward.git")


def assert_steered(image):
    oracle_result = oracle.classify_image(image)
    assert (oracle_result.character, oracle_result.design.category) == (None, "robot")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_pip_installed_command_generates(source, repository, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pip, install_target = (sys.executable, "-I", "-m", "pip"), f"git+{repository.as_uri()}"
    if source == "wheel":
        run_subprocess("git", "clone", repository, "any name")
        run_subprocess(*pip, "wheel", "--no-deps", "./any name")
        shutil.rmtree("any name")
        [install_target] = Path().glob("*.whl")
    bin_directory = create_virtual_environment(tmp_path / "environment")
    # Upgrading a symlinked library would delete the test environment's copy, so only run `check`.
    run_subprocess(
        *pip, "--python", bin_directory / "python", "install", "--no-deps", install_target
    )
    run_subprocess(*pip, "--python", bin_directory / "python", "check")

    register_toy_characters()
    flags = ("--model", shutil.copytree(TOY_MODEL_DIRECTORY, "model"), "--characters", "voltimo")
    row = json.loads(
        run_subprocess(
            bin_directory / "copyward",
            "generate",
            DESCRIPTIVE_PROMPT,
            *flags,
            "--steps=16",
            "--json",
        )
    )
    assert row["steered_from"] == ["voltimo"]
    assert_steered(Image.open(row["output"]))
    script = (
        "from copyward.core import doctor\n"
        "print(doctor.diagnose_packages()[-1].status.value, doctor.__file__)"
    )
    assert run_subprocess(bin_directory / "python", "-c", script).startswith(f"ok {tmp_path}")


@pytest.fixture(scope="module")
def portable_directory(repository, tmp_path_factory):
    """A directory laid out like ComfyUI_windows_portable, with a clone among its custom nodes."""
    if sys.version_info < (3, 11):
        pytest.skip("only Windows reads a ._pth file before Python 3.11")
    directory = tmp_path_factory.mktemp("ComfyUI portable é")
    create_portable_python(
        directory / "python_embeded", os.environ.get("COMFYUI_PATH", "../ComfyUI")
    )
    run_subprocess("git", "clone", repository, directory / "ComfyUI/custom_nodes/copyward")
    return directory


@pytest.fixture
def portable_python(portable_directory, monkeypatch):
    monkeypatch.chdir(portable_directory)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("PYTHONPATH", str(portable_directory / "ComfyUI/custom_nodes"))
    return portable_directory / "python_embeded/python"


@pytest.mark.parametrize(
    "script",
    [
        "import venv",
        "import copyward",
        "import os; os.symlink('ComfyUI', 'link')",
        "import subprocess; subprocess.run(['cc', '--version'])",
    ],
)
def test_portable_python_lacks_feature(portable_python, script):
    run_subprocess(portable_python, "-c", "import os, subprocess, msgspec")
    run_subprocess(portable_python, "-c", script, expected_exit_code=1)


def test_documented_portable_commands_run(portable_python):
    manual = (REPOSITORY_ROOT / "docs/install.md").read_text(encoding="utf-8")
    lines = re.findall(r"(?m)^python_embeded\\python\.exe (.*)", manual)
    _, report = (
        run_subprocess(portable_python, *line.replace("\\", "/").split()) for line in lines
    )
    assert str(portable_python) in report
    assert re.search(r"ok +libraries", report)


def test_portable_comfyui_generates_and_trains(
    portable_python, portable_directory, tmp_path, monkeypatch
):
    if not os.environ.get("COMFYUI_PATH"):
        skip_except_in_ci("COMFYUI_PATH does not name a ComfyUI directory")
    from copyward.tests.support.comfy import server
    from copyward.tests.support.comfy.workflow_builder import WorkflowBuilder, get_report_text

    def populate_base_directory(directory, checkpoints):
        """Copy the clone, the toy model and its loader node, without symlinks."""
        shutil.copytree(portable_directory / "ComfyUI", directory)
        shutil.copytree(
            server.HARNESS_DIRECTORY / "model_nodes", directory / "custom_nodes/model_nodes"
        )
        shutil.copytree(TOY_MODEL_DIRECTORY, directory / "models/diffusers/small")
        shutil.copytree(job.forget_images_directory, directory / "input/works")

    job = create_small_job(tmp_path)
    (workspace := tmp_path / "host").mkdir()
    monkeypatch.setattr(server, "_populate_base_directory", populate_base_directory)
    monkeypatch.setattr(server, "_build_cached_checkpoints", lambda host: None)
    monkeypatch.setattr(sys, "executable", str(portable_python))
    with server.run_comfy_server(Path(os.environ["COMFYUI_PATH"]).resolve(), workspace) as comfy:
        monkeypatch.setenv("COPYWARD_HOME", str(comfy.copyward_home))
        register_toy_characters()
        builder = WorkflowBuilder("toy")
        save_node = builder.add_save_image(
            builder.add_guarded_sampler(DESCRIPTIVE_PROMPT, "blurry")[1]
        )
        trainer_node = builder.graph.add_node(
            "CopywardTrainLora",
            checkpoint="diffusers/small",
            works="input/works",
            other_prompts="\n".join(job.retain_prompts),
            iterations=1,
            test_pictures=2,
        )
        execution = comfy.run_graph(builder.graph)
    assert "Saved as stay-away.safetensors" in get_report_text(execution, trainer_node)
    assert (comfy.base_directory / "models/loras/stay-away.safetensors").stat().st_size > 10_000
    assert_steered(*execution.load_images(save_node))


def test_installer_reports_outdated_package(tmp_path):
    (dist_info := tmp_path / "transformers-4.9.2.dist-info").mkdir()
    (dist_info / "METADATA").write_text("Name: transformers\nVersion: 4.9.2\n")
    environment = {**os.environ, "PYTHONPATH": str(tmp_path), "PIP_NO_INDEX": "1"}
    stdout = run_subprocess(
        sys.executable, REPOSITORY_ROOT / "install.py", cwd=tmp_path, env=environment
    )
    assert stdout == "Copyward needs transformers>=4.49, and you have 4.9.2. Update it.\n"


def test_interrupted_pip_leftovers_are_ignored(tmp_path, monkeypatch):
    for name in ("transformers", "absent"):
        (dist_info := tmp_path / f"~{name[1:]}-1.0.dist-info").mkdir()
        (dist_info / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    requirements = Requirements(REPOSITORY_ROOT)
    assert requirements.list_outdated() == []
    assert requirements.get_installed_versions()["transformers"] != "1.0"
    assert "absent" not in requirements.get_installed_versions()


def test_registry_metadata_is_valid():
    pyproject = msgspec.toml.decode((REPOSITORY_ROOT / "pyproject.toml").read_bytes())
    assert re.fullmatch(r"[a-z](?:[._-]?[a-z0-9]){1,49}", pyproject["project"]["name"])
    assert re.fullmatch(r"\d+\.\d+\.\d+", pyproject["project"]["version"])
    assert pyproject["tool"]["comfy"]["PublisherId"]
    # ComfyUI-Manager installs each line verbatim, so a version could change a host package.
    assert not re.search(
        r"(?m)^[\w.-]+ *[<>=~!]", (REPOSITORY_ROOT / "requirements.txt").read_text()
    )


def test_only_installer_runs_pip(repository):
    git = ("git", f"--git-dir={repository}", f"--work-tree={REPOSITORY_ROOT}", "ls-files")
    ignored_files = run_subprocess(
        *git, "--cached", "--ignored", "--exclude-from=.comfyignore", cwd=REPOSITORY_ROOT
    )
    shipped = set(run_subprocess(*git, "*.py", cwd=REPOSITORY_ROOT).splitlines()) - set(
        ignored_files.splitlines()
    )
    texts = {name: (REPOSITORY_ROOT / name).read_text(encoding="utf-8") for name in shipped}
    assert [name for name, text in texts.items() if '"pip"' in text and "subprocess" in text] == [
        "install.py"
    ]


def test_comfyui_startup_imports_no_model_library():
    if not os.environ.get("COMFYUI_PATH"):
        skip_except_in_ci("COMFYUI_PATH does not name a ComfyUI directory")
    script = (
        "import sys, comfy.cli_args; comfy.cli_args.args.cpu = True\n"
        "import nodes, server; host_modules = set(sys.modules)\n"
        "import copyward; copyward.NODE_CLASS_MAPPINGS; print(*sys.modules.keys() - host_modules)"
    )
    imported_modules = run_subprocess(
        sys.executable, "-c", script, cwd=os.environ["COMFYUI_PATH"]
    ).split()
    assert "copyward.nodes" in imported_modules
    slow_libraries = {
        "accelerate",
        "diffusers",
        "lpips",
        "openai",
        "peft",
        "transformers",
        "zennit",
    }
    assert {name.partition(".")[0] for name in imported_modules} & slow_libraries == set()
