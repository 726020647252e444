"""Runs a panel's request on a background thread, so that it survives a closed browser tab."""

import contextlib
import shutil
import tempfile
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...core.ipc import ProgressEvent, format_error_message
from ..client import WorkerClient
from ..messages import ResultRow, WorkerRequest

ContextManagerFactory = Callable[[], contextlib.AbstractContextManager[Any]]
MAX_GALLERY_IMAGES_PER_VERDICT = 100


class _CancelledError(Exception):
    pass


class BackgroundTask:
    """Starts `request` immediately, inside `context_factory()`, and collects its results."""

    def __init__(
        self,
        request: WorkerRequest[None],
        worker: WorkerClient,
        context_factory: ContextManagerFactory,
        has_gallery: bool,
    ) -> None:
        self.request = request
        self.rows: list[ResultRow] = []
        self.gallery_entries: list[tuple[str, ResultRow]] = []
        """The path of each gallery image, with its result row."""
        self.latest_progress = ProgressEvent("Waiting for the WebUI's other jobs", 0, 1)
        self.error_message = ""
        self.is_cancelled = False
        self.finished_event = threading.Event()
        self._has_started = False
        self._gallery_directory = tempfile.TemporaryDirectory() if has_gallery else None
        threading.Thread(
            target=self._run_request, args=[worker, context_factory], daemon=True
        ).start()

    def request_cancellation(self) -> None:
        """Cancel at the next progress report. A task that is still queued finishes immediately."""
        self.is_cancelled = True
        if not self._has_started:
            self.finished_event.set()

    def _run_request(self, worker: WorkerClient, context_factory: ContextManagerFactory) -> None:
        try:
            with context_factory(), worker.track_job():
                self._has_started = True
                self._update_progress("Starting", 0, 1)
                worker.send_request(self.request, self._update_progress, self._add_row)
        except _CancelledError:
            pass
        except Exception as error:
            self.error_message = format_error_message(error)
        finally:
            self.finished_event.set()

    def _update_progress(self, task: str, completed_count: int, total_count: int) -> None:
        if self.is_cancelled:
            raise _CancelledError
        # Keep a determinate count, such as of files, over indeterminate reports of the same task.
        if (
            total_count > 1
            or self.latest_progress.total_count <= 1
            or task != self.latest_progress.task
        ):
            self.latest_progress = ProgressEvent(task, completed_count, total_count)

    def _add_row(self, row: ResultRow) -> None:
        preview, row = row.preview, replace(row, preview=None)
        same_verdict_count = sum(
            other_row.verdict == row.verdict for _, other_row in self.gallery_entries
        )
        # Without a preview, show a copy of the output file, so that a download is the real file.
        if (
            self._gallery_directory
            and same_verdict_count < MAX_GALLERY_IMAGES_PER_VERDICT
            and (preview or row.json_fields.get("output"))
        ):
            entry_directory = Path(tempfile.mkdtemp(dir=self._gallery_directory.name))
            if preview:
                preview.to_image().save(image_path := entry_directory / "preview.jpg", quality=90)
            else:
                image_path = Path(shutil.copy(row.file_path, entry_directory))
            self.gallery_entries.append((str(image_path), row))
        self.rows.append(row)
