"""Tests of the subprocess protocol against real child processes."""

import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from copyward.core.config.training_job import TrainingJob, train_in_subprocess
from copyward.core.errors import CopywardError, ModelError
from copyward.core.ipc import (
    LIBRARIES_VARIABLE,
    ChildCrashError,
    ChildProcess,
    ChildTimeoutError,
    format_error_message,
)
from copyward.core.progress import ignore_progress

CHILD_MODULE = "tests.support.ipc_child"
PACKAGE_INIT_PATH = Path(__file__).parents[2] / "__init__.py"


@pytest.fixture
def child():
    with ChildProcess(CHILD_MODULE) as process:
        process.send_request(("echo", None))  # excludes the start-up from the timeouts
        yield process


def cancel_when_counting(task, completed_count, total_count):
    if task == "Counting":
        raise KeyboardInterrupt


def test_progress_and_items_arrive_in_order(child):
    events, items = [], []
    result = child.send_request(("count", 2), lambda *event: events.append(event), items.append)
    assert (result, items) == (None, [0, 1])
    assert list(dict.fromkeys(events)) == [
        ("Starting", 0, 1),
        ("Counting", 0, 2),
        ("Counting", 1, 2),
    ]


def test_standard_streams_are_separate_from_protocol(capfd):
    with ChildProcess(CHILD_MODULE) as child:
        assert child.send_request(("print_and_read", "library output")) == ""
    assert capfd.readouterr() == ("", "library output\n")


@pytest.mark.parametrize(
    ("error", "expected_class", "expected_message"),
    [
        (CopywardError("bad input"), CopywardError, "^bad input$"),
        (ModelError("bad model"), ModelError, "^bad model$"),
        (ImportError("no torch"), ModelError, r"missing or broken \(no torch\)"),
        (MemoryError(), ModelError, "not enough memory"),
    ],
)
def test_error_keeps_child_running(child, error, expected_class, expected_message):
    with pytest.raises(CopywardError, match=expected_message) as raised:
        child.send_request(("raise", error))
    assert raised.type is expected_class
    assert child.send_request(("echo", 7)) == 7


def test_child_traceback_reaches_console(capfd):
    with ChildProcess(CHILD_MODULE) as child, pytest.raises(ModelError, match="bug in Copyward"):
        child.send_request(("raise", ValueError("a bug")))
    stderr = capfd.readouterr().err
    assert "in handle_request" in stderr
    assert "ValueError: a bug" in stderr


def test_only_unexpected_error_is_logged(caplog):
    for error in (CopywardError("bad input"), unexpected_error := ValueError("a bug")):
        format_error_message(error)
    [record] = caplog.records
    assert (record.levelname, record.exc_info[1]) == ("ERROR", unexpected_error)


def test_crash_is_detected(child):
    with pytest.raises(ChildCrashError):
        child.send_request(("exit", 139))
    assert not child.is_running


@pytest.mark.parametrize(
    ("action", "timeout_name"),
    [("sleep", "heartbeat_timeout_seconds"), ("compute", "progress_timeout_seconds")],
)
def test_timeout_kills_child(child, action, timeout_name):
    with pytest.raises(ChildTimeoutError):
        child.send_request((action, 30), **{timeout_name: 0.3})
    assert not child.is_running


def test_heartbeats_prevent_timeout(child):
    assert child.send_request(("compute", 4), heartbeat_timeout_seconds=3) is None


def test_cancel_keeps_responsive_child(child):
    with pytest.raises(KeyboardInterrupt):
        child.send_request(("count", 10**9), cancel_when_counting, cancel_timeout_seconds=30)
    assert child.send_request(("echo", 7)) == 7


def test_cancel_kills_unresponsive_child(child):
    with pytest.raises(ZeroDivisionError):
        child.send_request(("sleep", 30), lambda *event: 1 / 0, cancel_timeout_seconds=0.1)
    assert not child.is_running


def test_stop_deletes_working_directory(child):
    working_directory = Path(psutil.Process(child.pid).cwd())
    assert list(working_directory.iterdir()) == []
    child.stop_process()
    assert not working_directory.exists()


def test_busy_child_exits_with_parent():
    script = (
        "import os\n"
        "from copyward.core.ipc import ChildProcess\n"
        f"child = ChildProcess({CHILD_MODULE!r})\n"
        "child.send_request(('compute', 60), lambda task, *_: task == 'Computing' and os._exit(7))"
    )
    start_time = time.monotonic()
    # The child inherits stderr, so `run` returns only when both processes have exited.
    parent = subprocess.run([sys.executable, "-I", "-c", script], stderr=subprocess.PIPE)
    assert (parent.returncode, parent.stderr) == (7, b"")
    assert time.monotonic() - start_time < 30


def test_parent_package_can_have_any_name():
    script = f"""
import importlib, importlib.util, sys
name = "/custom_nodes/copyward-1.0"
spec = importlib.util.spec_from_file_location(name, sys.argv[1])
sys.modules[name] = importlib.util.module_from_spec(spec)
ipc, verdict = (importlib.import_module(f"{{name}}.core.{{leaf}}") for leaf in ("ipc", "verdict"))
value = ipc.ResultMessage(verdict.Verdict.FLAGGED)
with ipc.ChildProcess({CHILD_MODULE!r}) as child:
    assert child.send_request(("echo", value)) == value
"""
    subprocess.run([sys.executable, "-I", "-c", script, PACKAGE_INIT_PATH], check=True)


@pytest.mark.parametrize(
    ("code", "expected_message"),
    [
        ("raise ImportError('no DLL')", r"missing or broken \(no DLL\)"),
        ("import os; os._exit(139)", "stopped without finishing"),
    ],
)
def test_trainer_reports_broken_library(tmp_path, monkeypatch, code, expected_message):
    (tmp_path / "torch.py").write_text(code)
    monkeypatch.setenv(LIBRARIES_VARIABLE, os.fspath(tmp_path))
    with pytest.raises(CopywardError, match=expected_message):
        train_in_subprocess(TrainingJob("model", "lora.safetensors"), ignore_progress)
