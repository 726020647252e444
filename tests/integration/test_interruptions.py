"""Tests of a full disk, a killed process, Ctrl+C, a hung server and concurrent jobs."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from copyward.core.catalog.catalog import load_built_in_catalog
from copyward.core.errors import CopywardError
from copyward.core.images.loading import read_image
from copyward.core.judges import open_judge
from copyward.core.options import PaperOptions, ProtectOptions
from copyward.core.progress import ignore_progress
from copyward.core.protection.batch import BatchProtector
from copyward.core.protection.protector import Protector
from copyward.core.storage.files import ensure_writable, iterate_numbered_paths
from copyward.core.storage.locks import lock_path, write_new_file
from copyward.tests.support import tiny_pipelines
from copyward.tests.support.images import draw_painting, save_paintings
from copyward.tests.support.judge_servers import (
    ENDLESS_RESPONSE,
    build_characters_response,
    write_endpoint_profile,
)
from copyward.tests.support.toy_model import TOY_MODEL_DIRECTORY
from copyward.tests.support.unlearning_task import create_small_job
from copyward.training.data.inputs import load_training_inputs
from copyward.training.run import train_lora
from copyward.training.tensorboard_logger import TensorBoardLogger

resource = pytest.importorskip("resource", reason="RLIMIT_FSIZE simulates a full disk")
FAST_PROTECT_ARGUMENTS = ("--method", "paper", "--json")


@contextlib.contextmanager
def limit_file_size(size_bytes):
    """Make any write beyond `size_bytes` fail partway, as on a full disk."""
    old_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, old_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, old_limits)


def list_file_names(directory):
    return sorted(path.name for path in directory.iterdir() if path.is_file())


def test_kill_during_write_keeps_old_file(config_writer, copyward_home):
    target_path = config_writer("kept.txt", "old")
    script = """
import resource, signal, sys, pathlib
from copyward.core.storage.files import write_atomically
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
write_atomically(pathlib.Path(sys.argv[1]), bytes(2000))
"""
    assert subprocess.run([sys.executable, "-c", script, target_path]).returncode == -signal.SIGXFSZ
    ensure_writable(copyward_home)  # keeps a recent partial file, which another job may be writing
    [partial_path] = set(copyward_home.iterdir()) - {target_path}
    assert (target_path.read_text(), partial_path.stat().st_size) == ("old", 1000)
    os.utime(partial_path, (time.time() - 7200,) * 2)
    ensure_writable(copyward_home)
    assert list_file_names(copyward_home) == ["kept.txt"]


@pytest.mark.parametrize("write_count", range(1, 4))
def test_protect_resumes_after_each_write(cli_runner, tmp_path, monkeypatch, write_count):
    source_directory, output_directory, original_replace = (
        save_paintings(tmp_path / "works", [1, 2]),
        tmp_path / "out",
        Path.replace,
    )
    written_paths = []

    def replace_or_interrupt(partial_path, path):
        if path.suffix != ".part" and len(written_paths) == write_count:
            raise KeyboardInterrupt
        if path.suffix != ".part":
            written_paths.append(path)
        return original_replace(partial_path, path)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_or_interrupt)
        assert (
            cli_runner(
                "protect", source_directory, "--out", output_directory, *FAST_PROTECT_ARGUMENTS
            ).exit_code
            == 130
        )
    result = cli_runner(
        "protect", source_directory, "--out", output_directory, *FAST_PROTECT_ARGUMENTS
    )
    assert (result.exit_code, list_file_names(output_directory)) == (
        0,
        ["work 1.png", "work 2.png"],
    )
    assert result.stdout.count("Already") == write_count // 2


@pytest.mark.parametrize("size_limit", [0, 3000])
def test_full_disk_leaves_no_partial_file(
    cli_runner, tmp_path, copyward_home, monkeypatch, size_limit
):
    source_directory, output_directory = (
        save_paintings(tmp_path / "works", [1, 2, 3]),
        tmp_path / "out",
    )
    monkeypatch.setenv("COPYWARD_CACHE", str(tmp_path / "cache"))
    for arguments in (
        ("protect", source_directory, "--out", output_directory, *FAST_PROTECT_ARGUMENTS),
        ("score", source_directory, "--references", source_directory),
        ("characters", "add", "Fern", source_directory),
        ("characters", "mine", source_directory),
    ):
        with limit_file_size(size_limit):
            result = cli_runner(*arguments)
        assert (result.exit_code, "free space" in result.stderr) == (2, True), result.stderr
    remaining_files = [
        path
        for directory in (output_directory, copyward_home)
        for path in directory.rglob("*")
        if path.is_file()
    ]
    assert [path for path in remaining_files if path.parent.name != ".copyward"] == []
    assert (
        cli_runner(
            "score", source_directory / "work 1.png", "--references", source_directory
        ).exit_code
        == 1
    )


def test_tensorboard_handles_full_disk_and_resume(tmp_path):
    raises_disk_full = pytest.raises(CopywardError, match="free space")
    with (
        limit_file_size(100),
        contextlib.closing(TensorBoardLogger(tmp_path / "full")) as logger,
        raises_disk_full,
    ):
        logger.log_metrics({f"metric {index}": 1 for index in range(50)}, 1)
    for run_index, iterations in enumerate(([1, 2], [2, 3])):
        with contextlib.closing(TensorBoardLogger(tmp_path)) as logger:
            for iteration in iterations:
                logger.log_metrics({"reward": run_index}, iteration)
        time.sleep(1)  # event file names have a resolution of one second
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("reward")
    assert [(event.step, event.value) for event in events] == [(1, 0), (2, 1), (3, 1)]


def test_hung_server_is_not_retried_repeatedly(endpoint_factory):
    server, candidates = endpoint_factory(ENDLESS_RESPONSE), [load_built_in_catalog()["hulk"]]
    write_endpoint_profile("studio", url=server.url, model="any", timeout=1)
    judge = open_judge("studio")
    for index in range(20):
        assert (
            "did not answer"
            in judge.classify_prompts([f"cat {index}"], candidates, ignore_progress)[
                0
            ].error_message
        )
    assert len(server.requests) <= 2
    server.responder = build_characters_response()
    write_endpoint_profile("studio", url=server.url, model="any")
    assert (
        not open_judge("studio")
        .classify_prompts(["a cat"], candidates, ignore_progress)[0]
        .error_message
    )


def test_ctrl_c_interrupts_pending_request(endpoint_factory):
    server = endpoint_factory(ENDLESS_RESPONSE)
    arguments = ["prompt", "a cat", "--ask-llm", "--endpoint", "studio"]
    with subprocess.Popen(
        [sys.executable, "-m", "copyward.cli", *arguments],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # as in a terminal
    ) as process:
        while not server.requests and process.poll() is None:
            time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        assert b"Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == 130


def test_concurrent_saves_lose_no_file(tmp_path):
    def save_file(index):
        return write_new_file(tmp_path, iterate_numbered_paths(tmp_path / "a.png"), b"%d" % index)

    with ThreadPoolExecutor(4) as executor:
        saved_paths = list(executor.map(save_file, range(12)))
    assert [int(path.read_bytes()) for path in saved_paths] == list(range(12))


def test_concurrent_protect_keeps_both_outputs(short_pgd, tmp_path):
    sources, output_directory, results = (
        [tmp_path / "a.png", tmp_path / "a.bmp"],
        tmp_path / "out",
        [],
    )
    for index, source in enumerate(sources):
        draw_painting(index).save(source)

    def protect_source(source, progress=ignore_progress):
        protector = Protector(ProtectOptions(), PaperOptions(), None, progress)
        results.append(
            BatchProtector(output_directory, protector).protect_file(source, Path(source.name))
        )

    protect_source(sources[0], lambda *_: results or protect_source(sources[1]))
    assert [result.output.name for result in results] == ["a.png", "a (2).png"]
    assert read_image(results[0].output) != read_image(results[1].output)


def test_conflicting_training_is_rejected(tmp_path):
    job = create_small_job(tmp_path)
    conflicting_jobs = [
        replace(job, options=replace(job.options, seed=9)),
        replace(job, output_path=str(Path(job.output_path).with_stem("other"))),
    ]

    def start_conflicting_jobs(task, completed_count, total_count):
        if task == "Loading the model":
            for conflicting_job in conflicting_jobs:
                with pytest.raises(CopywardError, match="Another job is using"):
                    train_lora(conflicting_job)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_lora(job, start_conflicting_jobs)
    with lock_path(
        load_training_inputs(job, ignore_progress).run_directory,
        "Cancellation did not release the lock.",
    ):
        pass


def test_concurrent_audit_is_rejected(cli_runner, toy_characters, tmp_path):
    clip_directory, output_directory = (
        tiny_pipelines.save_clip(tmp_path / "clip"),
        tmp_path / "audit",
    )
    audit_arguments = (
        "audit",
        "--model",
        TOY_MODEL_DIRECTORY,
        "--clip-model",
        clip_directory,
        "--characters",
        "voltimo",
    )
    with lock_path(output_directory, ""):
        result = cli_runner(*audit_arguments, "--out", output_directory)
    assert (
        result.exit_code,
        "Another job is using" in result.stderr,
        list_file_names(output_directory),
    ) == (2, True, [])
