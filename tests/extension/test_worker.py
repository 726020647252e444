"""Tests of `GuardClient` and `WorkerClient` against a real worker process and detector."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from copyward.core.errors import CopywardError
from copyward.core.options import CheckOptions, SamplingOptions
from copyward.core.progress import ignore_progress
from copyward.core.storage.settings_directory import get_allowlist_directory
from copyward.extension import client
from copyward.extension.client import WorkerClient
from copyward.extension.generation_options import GenerationOptions
from copyward.extension.hooks.guard_client import (
    GenerationInterruptedError,
    GenerationItem,
    GuardClient,
)
from copyward.extension.hooks.placeholder import INTERRUPTED
from copyward.extension.messages import (
    AllowlistDesignsRequest,
    CheckFilesRequest,
    CheckPreviewRequest,
    ImageInputs,
    ListCharactersRequest,
    ReleaseDecision,
    ReleaseGpuRequest,
    SamplingAttempt,
    SerializedImage,
    ShouldCheckPreviewRequest,
    WorkerConfig,
)
from copyward.tests.support.toy_model.characters import register_toy_characters
from copyward.tests.support.toy_model.scenes import (
    TOY_CHARACTER_IDS,
    render_benign_scene,
    render_character,
)

CHECK_OPTIONS = CheckOptions(characters=TOY_CHARACTER_IDS)
CHARACTER_IMAGE = render_character("voltimo")


def create_worker(directory, **kwargs):
    return WorkerClient(
        WorkerConfig("cpu", str(directory), str(directory / "outputs"), False), **kwargs
    )


def get_process(worker):
    return psutil.Process(worker._process.pid)


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COPYWARD_HOME", str(tmp_path_factory.mktemp("home")))
        register_toy_characters()
        worker_client = create_worker(tmp_path_factory.mktemp("data"))
        worker_client.send_request(ListCharactersRequest())
    yield worker_client
    worker_client.stop_process()


@pytest.fixture
def fresh_worker(tmp_path):
    yield (worker_client := create_worker(tmp_path))
    worker_client.stop_process()


def start_guard_loop(
    worker, prompt="a meadow", negative_prompt="", progress=ignore_progress, **options
):
    """Return the `GuardClient` and the item. `options` are fields of `GenerationOptions`."""
    guard = GuardClient(worker, GenerationOptions(CHECK_OPTIONS, **options), progress)
    item = GenerationItem(0, {"all_seeds": 7})
    guard.start_loop(item, prompt, negative_prompt, True, None)
    return guard, item


def test_clear_image_is_sampled_once(worker):
    guard, item = start_guard_loop(worker)
    assert item.state == SamplingAttempt(7)
    guard.submit_frames(item, [render_benign_scene()])
    assert item.state == ReleaseDecision("", is_released=True, verdict="clear")


def test_name_is_refused_in_any_prompt(worker):
    assert start_guard_loop(worker, "VOLTIMO")[1].state.is_refused
    guard, item = start_guard_loop(worker)
    guard.approve_prompt(item, "and then (miravel:1.2)")
    assert (item.state.is_refused, "Miravel" in item.state.reason) == (True, True)


def test_flagged_image_is_retried_then_withheld(worker):
    guard, item = start_guard_loop(worker, sampling_options=SamplingOptions(max_tries=3))
    attempts = []
    while isinstance(item.state, SamplingAttempt):
        attempts.append(item.state)
        guard.submit_frames(item, [CHARACTER_IMAGE])
    assert ["Voltimo" in attempt.negative_terms for attempt in attempts] == [False, True, True]
    assert attempts[1] != attempts[2]
    assert (item.is_released, "still shows Voltimo" in item.state.reason) == (False, True)


def test_early_stop_requires_all_rows_flagged(worker):
    loop_ids = [start_guard_loop(worker)[1].loop_id for _ in range(2)]
    step = next(
        step
        for step in range(20)
        if worker.send_request(ShouldCheckPreviewRequest(loop_ids, step, 20))
    )

    def check_previews(*images):
        previews = dict(zip(loop_ids, map(SerializedImage.from_image, images), strict=True))
        return worker.send_request(CheckPreviewRequest(previews, step, 20))

    assert check_previews(CHARACTER_IMAGE, render_benign_scene()) is False
    assert [
        "Voltimo" in attempt.negative_terms
        for attempt in check_previews(CHARACTER_IMAGE, CHARACTER_IMAGE)
    ] == [True, True]


def test_pasted_steering_is_applied_and_checked(worker):
    guard, item = start_guard_loop(
        worker, negative_prompt="blurry, Miravel", pasted_steering_text="push 2 from Miravel"
    )
    assert item.state == SamplingAttempt(7, None, "Miravel", 2)
    guard.submit_frames(item, [CHARACTER_IMAGE])
    assert not item.is_released


def test_cancel_keeps_worker_process(worker, tmp_path):
    for index in range(5):
        render_benign_scene().save(tmp_path / f"{index}.png")
    rows, initial_process = [], get_process(worker)

    def cancel_after_first_row(*args):
        if rows:
            raise GenerationInterruptedError

    with pytest.MonkeyPatch.context() as patch, pytest.raises(GenerationInterruptedError):  # noqa: PT012
        patch.setattr(client, "_CANCEL_TIMEOUT_SECONDS", 120)
        worker.send_request(
            CheckFilesRequest(ImageInputs([], [str(tmp_path)]), CHECK_OPTIONS),
            cancel_after_first_row,
            rows.append,
        )
    assert len(rows) == 1
    assert start_guard_loop(worker)[1].state == SamplingAttempt(7)
    assert get_process(worker) == initial_process


def test_concurrent_requests_get_matching_results(worker):
    names = ["batman", "pikachu", "hulk", "voltimo"] * 3
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda name: worker.send_request(ListCharactersRequest(name)), names)
    assert all(name in [row[3] for row in rows] for name, rows in zip(names, results, strict=True))


def test_allowlist_continues_after_unreadable_file(fresh_worker, tmp_path):
    (directory := tmp_path / "designs").mkdir()
    (directory / "1.png").write_text("not an image")
    render_benign_scene().save(directory / "2.png")
    rows = []
    fresh_worker.send_request(
        AllowlistDesignsRequest(ImageInputs([], [str(directory)])), on_row=rows.append
    )
    assert [row.verdict for row in rows] == ["undetermined", "clear"]
    assert len(list(get_allowlist_directory().iterdir())) == 1


def test_interrupt_withholds_image(fresh_worker):
    def raise_interrupt(*args):
        raise GenerationInterruptedError

    assert start_guard_loop(fresh_worker, progress=raise_interrupt)[1].state == INTERRUPTED


@pytest.mark.parametrize(
    ("process_method", "expected_message"), [("kill", "restarted"), ("suspend", "did not answer")]
)
def test_failed_worker_withholds_and_restarts(
    fresh_worker, monkeypatch, process_method, expected_message
):
    fresh_worker.send_request(ListCharactersRequest())
    getattr(initial_process := get_process(fresh_worker), process_method)()
    if process_method == "kill":
        fresh_worker._process._process.wait()
    else:
        monkeypatch.setattr(client, "HEARTBEAT_TIMEOUT_SECONDS", 1)
    item = GenerationItem(0, {}, SamplingAttempt(7))
    GuardClient(fresh_worker, GenerationOptions(), ignore_progress).submit_frames(
        item, [render_benign_scene().resize((1024, 1024))]
    )
    assert (item.is_released, expected_message in item.state.reason) == (False, True)
    monkeypatch.undo()
    assert fresh_worker.send_request(ListCharactersRequest("batman"))
    assert not initial_process.is_running()


@pytest.mark.skipif(sys.platform != "linux", reason="limits another process's memory")
def test_out_of_memory_withholds_image(fresh_worker):
    fresh_worker.send_request(ListCharactersRequest())
    process = get_process(fresh_worker)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms,) * 2)
    item = GenerationItem(0, {}, SamplingAttempt(7))
    GuardClient(fresh_worker, GenerationOptions(), ignore_progress).submit_frames(
        item, [render_benign_scene().resize((6000, 6000))]
    )
    assert (item.is_released, "memory" in item.state.reason) == (False, True)
    assert fresh_worker.send_request(ListCharactersRequest("batman"))


def test_idle_cuda_worker_restarts(fresh_worker, monkeypatch):
    requests, send_request = [], fresh_worker.send_request
    monkeypatch.setattr(client, "IDLE_TIMEOUT_SECONDS", 0)
    with fresh_worker.track_job():
        send_request(ListCharactersRequest())
        initial_process = get_process(fresh_worker)
        assert send_request(ReleaseGpuRequest()) is False
        monkeypatch.setattr(
            fresh_worker, "send_request", lambda request: not requests.append(request)
        )
    fresh_worker._idle_timer.join()
    assert not initial_process.is_running()
    assert [type(request).__name__ for request in requests] == [
        "ReleaseGpuRequest",
        "WarmUpRequest",
    ]


def test_missing_libraries_raise_error(tmp_path):
    with pytest.raises(CopywardError, match="libraries are not installed"):
        create_worker(tmp_path, libraries_directory=tmp_path / "absent").send_request(
            ListCharactersRequest()
        )


def test_worker_exits_with_parent(tmp_path):
    script = (
        "import os\n"
        "from copyward.extension.client import *\n"
        "from copyward.extension.messages import *\n"
        "worker = WorkerClient(WorkerConfig('cpu', '', '', False))\n"
        "worker.send_request(ListCharactersRequest())\n"
        "print(worker._process.pid, flush=True)\n"
        "os._exit(1)"
    )
    with subprocess.Popen([sys.executable, "-I", "-c", script], stdout=subprocess.PIPE) as webui:
        pid = int(webui.stdout.readline())
    for _ in range(300):
        if not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie":
            return
        time.sleep(0.1)
    pytest.fail("The worker is still running")
