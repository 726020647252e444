"""Client of the worker process: starts it on demand, and restarts it after a crash or timeout."""

import contextlib
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar, cast

from ..core.background import POLL_INTERVAL_SECONDS
from ..core.errors import CopywardError, ModelError
from ..core.ipc import LIBRARIES_VARIABLE, ChildCrashError, ChildProcess, ChildTimeoutError
from ..core.progress import ProgressCallback, ignore_progress
from ..install import are_libraries_installed
from .messages import ReleaseGpuRequest, ResultRow, WarmUpRequest, WorkerConfig, WorkerRequest

logger = logging.getLogger(__name__)

T = TypeVar("T")

HEARTBEAT_TIMEOUT_SECONDS = 60
"""Maximum time without any message from the worker."""
PROGRESS_TIMEOUT_SECONDS = 20 * 60
"""Maximum time without a `ProgressEvent`. A longer download resumes on the next request."""
IDLE_TIMEOUT_SECONDS = 60
"""Idle time after which a worker that has initialized CUDA is restarted."""
DEFAULT_TASK_LABEL = "Working"
"""Progress label of a request until the worker reports one."""
_CANCEL_TIMEOUT_SECONDS = 3  # a worker that cancels within this time keeps its models loaded
_RESTART_HINT = "It restarts when you try again."
_CRASH_MESSAGE = f"Copyward's worker stopped, most likely for lack of memory. {_RESTART_HINT}"
_TIMEOUT_MESSAGE = f"Copyward's worker did not answer, and was stopped. {_RESTART_HINT}"


class WorkerError(ModelError):
    """The worker process is unavailable, and its unfinished guard loops are lost."""


class WorkerClient:
    """Thread-safe client that sends one request at a time to the worker process."""

    def __init__(
        self,
        config: WorkerConfig,
        libraries_directory: Path | None = None,
        python_executable: str = sys.executable,
        environment: Mapping[str, str] = os.environ,
    ) -> None:
        self._environment = environment
        self.config = config
        self._libraries_directory = libraries_directory
        self._python_executable = python_executable
        self._process: ChildProcess | None = None
        self._request_lock = threading.RLock()
        self._active_jobs: set[object] = set()
        self._idle_timer: threading.Timer | None = None

    def send_request(
        self,
        request: WorkerRequest[T],
        progress: ProgressCallback = ignore_progress,
        on_row: Callable[[ResultRow], None] = lambda row: None,
    ) -> T:
        """Send `request`, starting the worker if needed, and return its result.

        Args:
            request: The request. Its type parameter is the result type.
            progress: Called at every poll. An exception that it raises cancels the request and
                propagates.
            on_row: Called with each `ResultRow` that the worker streams.

        Raises:
            CopywardError: The request is invalid.
            ModelError: A model failed or, as `WorkerError`, the worker crashed or timed out.
        """
        while not self._request_lock.acquire(timeout=POLL_INTERVAL_SECONDS):
            progress("Waiting for another job", 0, 1)
        try:
            is_running = self._process is not None and self._process.is_running
            process = self._process if self._process and is_running else self._start_process()
            result = process.send_request(
                (self.config, request),
                progress,
                on_row,
                initial_task=DEFAULT_TASK_LABEL if is_running else "Starting",
                heartbeat_timeout_seconds=HEARTBEAT_TIMEOUT_SECONDS,
                progress_timeout_seconds=PROGRESS_TIMEOUT_SECONDS,
                cancel_timeout_seconds=_CANCEL_TIMEOUT_SECONDS,
            )
            return cast(T, result)
        except ChildCrashError as error:
            raise WorkerError(_CRASH_MESSAGE) from error
        except ChildTimeoutError as error:
            raise WorkerError(_TIMEOUT_MESSAGE) from error
        finally:
            self._request_lock.release()

    @contextlib.contextmanager
    def track_job(self) -> Iterator[None]:
        """Mark a job as active. When the last active job ends, the worker releases the GPU."""
        job_token = object()
        self._active_jobs.add(job_token)
        if self._idle_timer:
            self._idle_timer.cancel()
        try:
            yield
        finally:
            self._active_jobs.remove(job_token)
            self._run_if_idle(self._release_gpu)

    def stop_process(self) -> None:
        """Kill the worker, if it is running, and delete its working directory."""
        process, self._process = self._process, None
        if process:
            process.stop_process()

    def _run_if_idle(self, action: Callable[[], None]) -> None:
        if not self._active_jobs:
            with self._request_lock:
                try:
                    if self._process and self._process.is_running and not self._active_jobs:
                        action()
                except CopywardError as error:  # the next job reports it
                    logger.debug("A request to the idle worker failed: %s", error)

    def _release_gpu(self) -> None:
        if self.send_request(ReleaseGpuRequest()):
            self._idle_timer = threading.Timer(
                IDLE_TIMEOUT_SECONDS, self._run_if_idle, [self._restart_process]
            )
            self._idle_timer.daemon = True
            self._idle_timer.start()

    def _restart_process(self) -> None:
        """Restart the worker, since a CUDA context holds hundreds of MB until its process exits."""
        logger.debug("Restarting the idle worker to free its CUDA context")
        self.stop_process()
        self.send_request(WarmUpRequest())

    def _start_process(self) -> ChildProcess:
        self.stop_process()
        if self._libraries_directory and not are_libraries_installed(self._libraries_directory):
            raise WorkerError(
                "Copyward's libraries are not installed. Start the WebUI once while online, and "
                "without --skip-install. Its console says if the installation fails."
            )
        try:
            self._process = ChildProcess(
                "extension.worker.server",
                self._python_executable,
                {**self._environment, LIBRARIES_VARIABLE: str(self._libraries_directory or "")},
            )
        except OSError as error:
            raise WorkerError(
                f"Copyward's worker could not start ({error.strerror}). Free some memory or disk "
                "space, and try again."
            ) from error
        return self._process
