"""Write each iteration's metrics to a TensorBoard event file."""

import contextlib
import time
from collections.abc import Mapping
from pathlib import Path

from tensorboardX import event_file_writer, proto, summary

from ..core.storage.files import build_write_error

_EVENT_PROTO = proto.event_pb2


class TensorBoardLogger:
    """A synchronous writer. `SummaryWriter`'s thread dies on a full disk, which hangs the run."""

    def __init__(self, log_directory: Path) -> None:
        self._log_directory = log_directory
        self._writer: event_file_writer.EventsWriter | None = None

    def log_metrics(self, metrics: Mapping[str, float], iteration: int) -> None:
        """Write and flush one scalar per metric. Raises `CopywardError` if the write fails."""
        event_fields = {"wall_time": time.time(), "step": iteration}
        events = [
            _EVENT_PROTO.Event(summary=summary.scalar(name, value), **event_fields)
            for name, value in metrics.items()
        ]
        try:
            if not self._writer:
                self._log_directory.mkdir(parents=True, exist_ok=True)
                self._writer = event_file_writer.EventsWriter(
                    str(self._log_directory.absolute() / "events")
                )
                # START makes TensorBoard discard events logged after a killed run's checkpoint.
                events.insert(
                    0, _EVENT_PROTO.Event(session_log={"status": "START"}, **event_fields)
                )
            for event in events:
                self._writer.write_event(event)
            self._writer.flush()
        except OSError as error:
            raise build_write_error(self._log_directory / "events", error) from error

    def close(self) -> None:
        if self._writer:
            with contextlib.suppress(OSError):  # `log_metrics` has reported it
                self._writer.close()
