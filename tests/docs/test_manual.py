"""The manual's examples run as they are written, page by page.

The toy model stands in for Stable Diffusion, and `SPEED_FLAGS` are all that is added. The lines
that install are run by test_installation.py, and `tasks.py` by CI.
"""

import contextlib
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

from copyward.core.catalog.character import Character
from copyward.core.config.endpoints import list_endpoint_names, read_endpoint_profile
from copyward.core.config.policies import Policy
from copyward.core.config.settings import Settings
from copyward.core.doctor.models import CHECKPOINT_CONFIG_REPOSITORIES, iterate_required_models
from copyward.core.errors import CopywardError
from copyward.core.models.hub import resolve_model_directory
from copyward.core.models.pipelines import load_pipeline
from copyward.core.storage.files import convert_table, read_toml_table
from copyward.tests.support import tiny_pipelines
from copyward.tests.support.hub_server import run_mock_hub
from copyward.tests.support.judge_servers import build_characters_response
from copyward.tests.support.toy_model import TOY_MODEL_DIRECTORY
from copyward.tests.support.toy_model.scenes import render_benign_scene, render_character
from copyward.tests.support.unlearning_task import create_small_job

ROOT = Path(__file__).parents[2]
PAGES = {
    page.name: page.read_text(encoding="utf-8")
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
}
# By its name, from a clone, or through a launcher, whose two processes tests/training covers.
COMMAND = re.compile(
    r"(?m)^ *(?:(?:\S*python\S* (?:-s )?)?(?:\S+[/\\])?copyward|accelerate .* copyward\.cli) (.+)"
)
CHECKPOINT = re.compile(r"\b(?:my-checkpoint|base)\.safetensors|(?<=--model )M\b")
HUB_ID = re.compile(r"--model \"?([\w-]+/[\w.-]+)")
SPEED_FLAGS = {
    "generate ": "--steps 4",
    "train ": "--iterations 1 --test-pictures 2 --other-prompts others.txt",
    "audit --": "--count 1 --steps 2 --characters batman --clip-model clip --judge-model clip "
    "--no-steer-described --no-early-looks",
}


def get_expected_exit_code(line, stdout):
    """Return 0, except after a training that says its one iteration left a test image close."""
    return 1 if line.startswith("train ") and stdout.startswith("flagged") else 0


def get_code_blocks(page, *languages):
    code_blocks = re.findall(r"(?ms)^ *```(\w*)\n(.*?)^ *```", PAGES[page])
    return [text for language, text in code_blocks if language in languages]


def get_commands(page):
    return [
        line for text in get_code_blocks(page, "", "sh", "bash") for line in COMMAND.findall(text)
    ]


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """A mock hub with our models cached, which serves the toy model under other ids."""
    cache, config_repositories = (
        tmp_path_factory.mktemp("hub cache"),
        CHECKPOINT_CONFIG_REPOSITORIES.values(),
    )
    for model in iterate_required_models(Settings()):
        if model.model_name_or_path not in config_repositories:
            repository = resolve_model_directory(model.model_name_or_path).parents[1]
            (cache / repository.name).symlink_to(repository)
    with run_mock_hub(cache) as server:
        repository_ids = HUB_ID.findall("\n".join(PAGES.values()))
        server.model_directories = dict.fromkeys(
            [*config_repositories, *repository_ids], TOY_MODEL_DIRECTORY
        )
        yield server


@pytest.fixture(scope="module")
def example_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("examples")
    job = create_small_job(directory)
    for name in ("works-to-avoid", "paintings", "fern-pictures"):
        shutil.copytree(job.forget_images_directory, directory / name)
    for name in ("my-pictures", "new-pictures", "a-folder"):
        (directory / name).mkdir()
        render_benign_scene().save(directory / name / "sketch.png")
    render_character("voltimo").save(directory / "picture.png")
    (directory / "my-cast.txt").write_text("Zorbla Quix\n")
    (directory / "others.txt").write_text("\n".join(job.retain_prompts))
    shutil.copytree(TOY_MODEL_DIRECTORY, directory / "toy-model")
    lora = tiny_pipelines.save_lora(
        load_pipeline(str(TOY_MODEL_DIRECTORY)), directory / "style.safetensors"
    )
    shutil.copy(lora, directory / "my-style.safetensors")
    tiny_pipelines.save_clip(directory / "clip")
    return directory


@pytest.fixture
def _working_directory(hub, example_files, tmp_path, monkeypatch, short_pgd):
    monkeypatch.chdir(shutil.copytree(example_files, tmp_path / "examples"))
    # It takes long, and test_installation.py runs it.
    monkeypatch.setattr("copyward.core.doctor.diagnose_imports", list)


@pytest.fixture
def example_setup(cli_runner, endpoint_factory, config_writer):
    """Creates the files and endpoints that an example's surrounding text assumes."""

    def set_up_example(line):
        if line.startswith("audit --"):  # each is an audit of its own
            shutil.rmtree("audit", ignore_errors=True)
        if "--judge-endpoint" in line:
            endpoint_factory(lambda request: build_characters_response())
        if "--ratings" in line:
            sheet = Path("for-raters/ratings.csv").read_text(encoding="utf-8")
            for name in re.findall(r"--ratings (\S+)", line):
                Path(name).write_text(sheet.replace(",,", ",no,"), encoding="utf-8")
        if line.startswith("log ") and not Path("final-pictures").exists():
            config_writer("policies/acme.toml")
            options = "--model toy-model --steps 4 --policy acme --out final-pictures"
            cli_runner("generate", "a red house", *options.split())
        if "--out stay-away.safetensors" in line:
            Path("stay-away.safetensors").unlink(missing_ok=True)

    return set_up_example


@pytest.mark.parametrize("page", [page for page in PAGES if get_commands(page)])
@pytest.mark.usefixtures("_working_directory")
def test_command_examples_run(page, cli_runner, example_setup):
    for line in get_commands(page):
        example_setup(line)
        speed_flags = next(
            (flags for start, flags in SPEED_FLAGS.items() if line.startswith(start)), ""
        )
        arguments = shlex.split(CHECKPOINT.sub("toy-model", line), comments=True)
        result = cli_runner(*arguments, *speed_flags.split())
        assert result.exit_code == get_expected_exit_code(line, result.stdout), (
            f"{line}\n{result.stdout}{result.stderr}"
        )
        for output_path in re.findall(r"--(?:out|report) (\S+)", line):
            assert Path(output_path).exists(), line


@pytest.mark.parametrize("page", [page for page in PAGES if get_code_blocks(page, "python")])
@pytest.mark.usefixtures("_working_directory")
def test_python_examples_run(page, capsys):
    script = CHECKPOINT.sub("toy-model", "\n".join(get_code_blocks(page, "python")))
    Path("example.py").write_text(script, encoding="utf-8")
    runpy.run_path("example.py")
    assert "could not" not in capsys.readouterr().out.lower()


def test_every_command_example_is_collected():
    lines = [
        line for page in PAGES for text in get_code_blocks(page, "") for line in text.splitlines()
    ]
    calls = [line for line in lines if re.search(r"\bcopyward(\.cli|\.exe)? +[a-z-]", line)]
    assert len(calls) > 20
    assert [line for line in calls if not COMMAND.match(line)] == []


def test_inline_commands_exist(cli_runner):
    for line in set(re.findall(r"`copyward ([^`\n]+)`", "\n".join(PAGES.values()))):
        assert cli_runner(*shlex.split(line), "--help").exit_code == 0, line


def test_named_scripts_and_benchmarks_exist():
    text = "\n".join(PAGES.values())
    scripts = re.findall(r"python\S* (?:-s )?(?:\S+[/\\])?(\w+)\.py\b", text)
    modules = [name.replace(".", "/") for name in re.findall(r"-m copyward\.([\w.]+)", text)]
    benchmarks = [f"benchmarks/{name}" for name in re.findall(r"\bbench ([a-z_]+)\b", text)]
    for names in (scripts, modules, benchmarks):
        assert names
        assert [name for name in names if not any(ROOT.glob(f"{name}*"))] == []


@pytest.mark.parametrize("page", [page for page in PAGES if get_code_blocks(page, "toml")])
def test_toml_examples_parse(page, config_writer):
    for text in get_code_blocks(page, "toml"):
        if "[endpoint." in text:
            config_writer("endpoints.toml", text)
            assert [*map(read_endpoint_profile, list_endpoint_names())]
            continue
        table, parsed = read_toml_table(path := config_writer("example.toml", text)), []
        table.pop("version", None)
        for struct_type in (Settings, Policy, Character):
            with contextlib.suppress(CopywardError):
                parsed.append(convert_table(table, struct_type, path))
        assert parsed, text
