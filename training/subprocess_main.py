"""Entry point of the subprocess that `train_in_subprocess` starts."""

import msgspec

from ..core.config.training_job import TrainingJob, TrainingResult
from ..core.ipc import serve_requests, wrap_entry_point
from ..core.progress import ProgressCallback


@wrap_entry_point
def main() -> None:
    serve_requests(_run_job)


def _run_job(job: TrainingJob, progress: ProgressCallback) -> TrainingResult:
    # Imported here, so that a missing library is reported as an `ErrorMessage`.
    from .run import train_lora

    # Convert values to their declared types: a host may pass 7 for 7.0, which changes the run id.
    return train_lora(msgspec.json.decode(msgspec.json.encode(job), type=TrainingJob), progress)
