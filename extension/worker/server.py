"""Entry point of the worker process, which handles the requests of `WorkerClient`."""

import signal
from typing import Any

from ...core.ipc import serve_requests
from ...core.progress import ProgressCallback
from ..messages import WorkerConfig, WorkerRequest


def main() -> None:
    """Handle requests until the WebUI exits."""
    # The WebUI handles Ctrl+C. Its exit closes stdin, which ends this process.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    dispatcher = None

    def handle_request(
        message: tuple[WorkerConfig, WorkerRequest[Any]], progress: ProgressCallback
    ) -> Any:
        nonlocal dispatcher
        # Imported here, so that a missing library is reported as an `ErrorMessage`.
        from .dispatcher import RequestDispatcher

        config, request = message
        dispatcher = dispatcher or RequestDispatcher(config, progress)
        return dispatcher.dispatch_request(request)

    serve_requests(handle_request)
