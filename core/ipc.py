"""The protocol between a parent process and a Copyward subprocess. Standard library only.

The parent holds a `ChildProcess`, and the child's `main` calls `serve_requests`. They exchange
pickled messages over the child's stdin and stdout, one request at a time:

1. The parent sends a request.
2. The child sends any number of `ProgressEvent`, `Heartbeat` and `StreamedItem` messages. The
   parent replies to each `ProgressEvent` with True to continue, or False to cancel.
3. The child sends one `ResultMessage` or `ErrorMessage`.

A closed pipe means that the other process has exited: the parent raises, and the child exits.
"""

import atexit
import contextlib
import gc
import importlib
import logging
import math
import os
import pickle
import queue
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from .background import POLL_INTERVAL_SECONDS
from .errors import CopywardError, ModelError, summarize_error
from .progress import ProgressCallback, ignore_progress

logger = logging.getLogger(__name__)

LIBRARIES_VARIABLE = "COPYWARD_LIBRARIES"
"""Names a directory that a subprocess, and its own subprocesses, put first in `sys.path`."""

# Imports the package by path: a clone can have any directory name and is not installed, and
# portable Python distributions ignore PYTHONPATH.
_BOOTSTRAP_SCRIPT = f"""
import importlib.util, os, sys
sys.path[:0] = filter(None, [os.environ.get("{LIBRARIES_VARIABLE}")])
spec = importlib.util.spec_from_file_location("copyward", sys.argv[1])
sys.modules["copyward"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["copyward"])
importlib.import_module("copyward." + sys.argv[2]).main()
"""
_PACKAGE_PREFIX = __name__.removesuffix("core.ipc")
_HEARTBEAT_INTERVAL_SECONDS = 1
_MIN_CPU_SECONDS_PER_HEARTBEAT = 0.02


@dataclass(frozen=True)
class ProgressEvent:
    """The arguments of one `ProgressCallback` call."""

    task: str
    completed_count: int
    total_count: int


@dataclass(frozen=True)
class Heartbeat:
    """Signals that the child is computing or downloading, without progress to report."""


@dataclass(frozen=True)
class StreamedItem:
    """One item of the iterator that a request handler returned."""

    item: Any


@dataclass(frozen=True)
class ResultMessage:
    """The final message of a request that succeeded."""

    result: Any


@dataclass(frozen=True)
class ErrorMessage:
    """The final message of a request that failed or was canceled."""

    error_message: str
    is_internal_error: bool = False
    """True if the child or a model failed, False if the request was invalid."""


class ChildCrashError(Exception):
    """The child exited, or sent an unreadable message, before it finished the request."""


class ChildTimeoutError(Exception):
    """The child exceeded its heartbeat or progress timeout."""


class _CancelledError(Exception):
    """Raised in the child's progress callback when the parent cancels the request."""


class ChildProcess:
    """The parent's end of the protocol. Not thread-safe. As a context manager, it stops on exit.

    Args:
        module: The module whose `main` the child runs, relative to the package.
        python_executable: The child's interpreter.
        environment: The child's environment variables. By default, the parent's.
        stderr: As for `subprocess.Popen`. By default, the parent's console.

    Raises:
        OSError: The process or its working directory could not be created.
    """

    def __init__(
        self,
        module: str,
        python_executable: str = sys.executable,
        environment: Mapping[str, str] | None = None,
        stderr: int | None = None,
    ) -> None:
        # The directory is on the child's import path, so it must be empty. Windows may lock it.
        self._working_directory = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._process = subprocess.Popen(
            build_python_command(module, python_executable),
            cwd=self._working_directory.name,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
        )
        assert self._process.stdin
        assert self._process.stdout
        self._stdin, self._stdout = self._process.stdin, self._process.stdout
        self.pid = self._process.pid
        logger.debug("Started subprocess %d: %s", self.pid, module)

    def __enter__(self) -> "ChildProcess":
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.stop_process()

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def stop_process(self) -> None:
        """Kill the child, if it is running, and delete its working directory. Idempotent."""
        if self._stdout.closed:
            return
        self._process.kill()
        logger.debug("Stopped subprocess %d: exit status %d", self.pid, self._process.wait())
        self._stdout.close()
        with contextlib.suppress(OSError):  # flushing an unsent message fails
            self._stdin.close()
        self._working_directory.cleanup()

    def send_request(
        self,
        request: object,
        progress: ProgressCallback = ignore_progress,
        on_item: Callable[[Any], None] = lambda item: None,
        *,
        initial_task: str = "Starting",
        heartbeat_timeout_seconds: float = math.inf,
        progress_timeout_seconds: float = math.inf,
        cancel_timeout_seconds: float = 0,
    ) -> Any:
        """Send `request`, and return the result of the child's handler.

        Args:
            request: Any picklable value.
            progress: Called with the latest `ProgressEvent` after every message and poll. An
                exception that it raises cancels the request and propagates.
            on_item: Called with each item, if the handler returns an iterator.
            initial_task: The task passed to `progress` until the child reports one.
            heartbeat_timeout_seconds: Maximum time without any message.
            progress_timeout_seconds: Maximum time without a `ProgressEvent`.
            cancel_timeout_seconds: Time for the child to cancel, after which it is killed.

        Raises:
            CopywardError: The handler raised; as `ModelError`, if `is_internal_error` is set.
            ChildCrashError: The child crashed.
            ChildTimeoutError: The child timed out, and was killed.
        """
        messages: queue.SimpleQueue[object] = queue.SimpleQueue()
        cancel_event = threading.Event()
        # Pipe I/O runs on a thread, because a hung child blocks both pipes.
        io_thread = threading.Thread(
            target=self._exchange_messages, args=[request, messages, cancel_event], daemon=True
        )
        io_thread.start()
        event, message = ProgressEvent(initial_task, 0, 1), None
        last_message_time = last_progress_time = time.monotonic()
        try:
            while True:
                progress(event.task, event.completed_count, event.total_count)
                try:
                    message = messages.get(timeout=POLL_INTERVAL_SECONDS)
                except queue.Empty:
                    message = None
                now = time.monotonic()
                if message:
                    last_message_time = now
                match message:
                    case ResultMessage(result):
                        return result
                    case ErrorMessage(error_message, is_internal_error):
                        raise (ModelError if is_internal_error else CopywardError)(error_message)
                    case ProgressEvent():
                        event, last_progress_time = message, now
                    case StreamedItem(item):
                        on_item(item)
                    case ChildCrashError():
                        raise message
                if (
                    now - last_message_time > heartbeat_timeout_seconds
                    or now - last_progress_time > progress_timeout_seconds
                ):
                    raise ChildTimeoutError("timed out")
        except (ChildCrashError, ChildTimeoutError) as error:
            logger.debug("Subprocess %d failed: %s", self.pid, error)
            self.stop_process()
            raise
        finally:
            if not isinstance(message, ResultMessage | ErrorMessage):
                cancel_event.set()
                io_thread.join(cancel_timeout_seconds)
                if io_thread.is_alive():
                    self.stop_process()

    def _exchange_messages(
        self, request: object, messages: "queue.SimpleQueue[object]", cancel_event: threading.Event
    ) -> None:
        """Write `request`, and queue the child's messages up to the final one."""
        message = None
        try:
            _write_message(self._stdin, request)
            while not isinstance(message, ResultMessage | ErrorMessage):
                messages.put(message := _Unpickler(self._stdout).load())
                if isinstance(message, ProgressEvent):
                    _write_message(self._stdin, not cancel_event.is_set())
        except Exception as error:  # unpickling corrupt data can raise any type
            messages.put(ChildCrashError(summarize_error(error)))


def serve_requests(handle_request: Callable[[Any, ProgressCallback], Any]) -> None:
    """Reply to each request with `handle_request(request, progress)`, until the parent exits.

    If the handler returns an iterator, its items are streamed and the result is None.
    """
    connection = _ParentConnection()
    threading.Thread(target=connection.send_heartbeats, daemon=True).start()
    while True:
        request = connection.receive_message()
        connection.is_handling_request = True
        try:
            result = handle_request(request, connection.report_progress)
            if isinstance(result, Iterator):
                with contextlib.closing(result):  # type: ignore[type-var]
                    for item in result:
                        connection.send_message(StreamedItem(item))
                result = None
            connection.send_message(ResultMessage(result))
        except _CancelledError:
            connection.send_message(ErrorMessage("Cancelled."))
        except Exception as error:
            is_internal_error = isinstance(error, ModelError) or not isinstance(
                error, CopywardError
            )
            connection.send_message(ErrorMessage(format_error_message(error), is_internal_error))
        connection.is_handling_request = False


class _ParentConnection:
    """The child's end of the pipes. Other code then reads an empty stdin, and prints to stderr."""

    def __init__(self) -> None:
        self._input = os.fdopen(os.dup(sys.stdin.fileno()), "rb")
        self._output = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
        with Path(os.devnull).open("rb") as null_device:
            os.dup2(null_device.fileno(), sys.stdin.fileno())
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        self._write_lock = threading.Lock()
        self.is_handling_request = False

    def send_message(self, message: object) -> None:
        with self._write_lock:
            try:
                _write_message(self._output, message)
            except OSError:  # the parent has exited, and an orphan process would hold the GPU
                os._exit(0)

    def receive_message(self) -> Any:
        """Return the next message, or exit if the parent has closed the pipe."""
        try:
            return _Unpickler(self._input).load()
        except (EOFError, pickle.UnpicklingError):
            sys.exit(0)

    def report_progress(self, task: str, completed_count: int, total_count: int) -> None:
        """Send a `ProgressEvent`, and raise `_CancelledError` if the parent replies False."""
        self.send_message(ProgressEvent(task, completed_count, total_count))
        if not self.receive_message():
            raise _CancelledError

    def send_heartbeats(self) -> None:
        """Send heartbeats while other threads use CPU time, as a load does and a hang does not."""
        reported_cpu_seconds = 0.0
        while True:
            time.sleep(_HEARTBEAT_INTERVAL_SECONDS)
            cpu_seconds = time.process_time() - time.thread_time()
            if (
                self.is_handling_request
                and cpu_seconds - reported_cpu_seconds > _MIN_CPU_SECONDS_PER_HEARTBEAT
            ):
                reported_cpu_seconds = cpu_seconds
                self.send_message(Heartbeat())


class _Pickler(pickle.Pickler):
    """Names Copyward's classes relative to the package, which ComfyUI imports under its path."""

    def persistent_id(self, value: object) -> tuple[str, str] | None:
        if isinstance(value, type) and value.__module__.startswith(_PACKAGE_PREFIX):
            return value.__module__.removeprefix(_PACKAGE_PREFIX), value.__qualname__
        return None


class _Unpickler(pickle.Unpickler):
    """Resolves the class names that `_Pickler` writes."""

    def persistent_load(self, persistent_id: tuple[str, str]) -> Any:
        module_name, class_name = persistent_id
        return getattr(importlib.import_module(_PACKAGE_PREFIX + module_name), class_name)


def _write_message(stream: IO[bytes], message: object) -> None:
    _Pickler(stream).dump(message)
    stream.flush()


def build_python_command(module: str, python: str = sys.executable) -> list[str]:
    """Return the command line that calls `copyward.<module>.main()` in the interpreter `python`.

    Run it in an empty working directory, because that directory is on `sys.path`.
    """
    package_init_path = Path(__file__).parents[1] / "__init__.py"
    isolation_flags = ["-s"] if sys.flags.no_user_site else []
    return [
        python,
        *isolation_flags,
        "-X",
        "utf8",
        "-c",
        _BOOTSTRAP_SCRIPT,
        str(package_init_path),
        module,
    ]


def wrap_entry_point(entry_point: Callable[[], None]) -> Callable[[], None]:
    """Return `entry_point` wrapped to collect garbage less often and skip interpreter teardown.

    This saves about one second while the model libraries load, and two more at exit.
    """

    def run_entry_point() -> None:
        exit_status: object = None

        def exit_immediately() -> None:
            if isinstance(exit_status, int):  # otherwise, use the normal shutdown
                with contextlib.suppress(OSError):
                    sys.stdout.flush()
                    sys.stderr.flush()
                    os._exit(exit_status)

        gc.set_threshold(*gc.get_threshold()[:2], 1000)
        atexit.register(exit_immediately)  # registered first, so it runs after other handlers
        try:
            entry_point()
            exit_status = 0
        except SystemExit as system_exit:
            exit_status = system_exit.code
            raise

    return run_entry_point


def format_error_message(error: Exception) -> str:
    """Return the user-facing message for an uncaught exception.

    An unexpected exception is logged with its traceback at ERROR, which `logging` writes to stderr
    even in a subprocess that has no handler.
    """
    if isinstance(error, CopywardError):
        return str(error)
    if isinstance(error, ImportError):
        cause = f"A package is missing or broken ({summarize_error(error)})."
        return f"{cause} Run Copyward's install.py, and then `doctor` if that does not help."
    if isinstance(error, MemoryError):
        return "There was not enough memory. Close other programs and try again."
    logger.error("Unexpected error in Copyward", exc_info=error)
    return f"This is a bug in Copyward ({summarize_error(error)}). Please report it."
