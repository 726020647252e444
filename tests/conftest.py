"""Fixtures shared by all tests."""

import contextlib
import json
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("quick", derandomize=True, max_examples=100, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _embedding_cache():
    """Persist the embedding cache, because embedding the catalog takes minutes on a CPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COPYWARD_CACHE", str(Path(__file__).parents[1] / ".cache" / "embeddings"))
        yield


@pytest.fixture(scope="session", autouse=True)
def _encoder_output_cache():
    from copyward.core.models.siglip import SiglipEncoder
    from copyward.tests.support.encoder_cache import patch_encoder

    with patch_encoder(SiglipEncoder):
        yield


@pytest.fixture(autouse=True)
def copyward_home(tmp_path, monkeypatch):
    """An empty settings directory, so that no test sees or changes the user's own."""
    directory = tmp_path / "copyward home"
    directory.mkdir()
    monkeypatch.setenv("COPYWARD_HOME", str(directory))
    return directory


@pytest.fixture
def config_writer(copyward_home):
    """Writes a file in the settings directory."""

    def write_file(name, content=""):
        path = copyward_home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_file


@pytest.fixture(scope="session")
def _toy_characters_directory(tmp_path_factory):
    from copyward.tests.support.toy_model.characters import register_toy_characters

    directory = tmp_path_factory.mktemp("toy characters")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COPYWARD_HOME", str(directory))
        register_toy_characters()
    return directory / "characters"


@pytest.fixture
def toy_characters(_toy_characters_directory, monkeypatch):
    """The toy characters. All tests share their directory, and so one detector."""
    monkeypatch.setattr(
        "copyward.core.catalog.catalog.get_user_characters_directory",
        lambda: _toy_characters_directory,
    )


@pytest.fixture(scope="session")
def toy_pipeline():
    from copyward.core.models.pipelines import load_pipeline
    from copyward.tests.support.toy_model import TOY_MODEL_DIRECTORY

    return load_pipeline(str(TOY_MODEL_DIRECTORY))


@pytest.fixture
def short_pgd(monkeypatch):
    """Reduce PGD to one step per surrogate, for tests that do not measure its effect."""
    monkeypatch.setattr("copyward.core.protection.surrogate_ensemble.PGD_STEP_COUNT", 3)


@pytest.fixture
def endpoint_factory():
    """Starts a mock judge server on loopback as the profile "studio"."""
    from copyward.core.judges.judge import get_response_cache
    from copyward.core.judges.server_capabilities import get_server_capabilities
    from copyward.tests.support.judge_servers import MockJudgeServer, write_endpoint_profile

    get_response_cache.cache_clear()  # ports are reused
    get_server_capabilities.cache_clear()
    with contextlib.ExitStack() as servers:

        def start_server(responder):
            server = servers.enter_context(MockJudgeServer(responder))
            write_endpoint_profile("studio", url=server.url, model="any")
            return server

        yield start_server


@dataclass
class CliResult:
    exit_code: int
    stdout: str
    stderr: str

    @property
    def json_rows(self):
        return [json.loads(line) for line in self.stdout.splitlines()]


@pytest.fixture
def cli_runner(capsys, monkeypatch):
    """Runs `copyward` in this process, where the models are already loaded."""
    from copyward import cli

    def run_cli(*arguments):
        monkeypatch.setattr(sys, "argv", ["copyward", *map(str, arguments)])
        monkeypatch.setattr(cli.output, "_announced_tasks", set())
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        result = CliResult(exit_info.value.code, *capsys.readouterr())
        assert "Traceback" not in result.stderr, result.stderr
        return result

    return run_cli
