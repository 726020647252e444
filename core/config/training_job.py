"""Define a training job, and run it in a subprocess that the host can terminate."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import cast

from ..errors import CopywardError
from ..ipc import ChildCrashError, ChildProcess
from ..options import TrainOptions
from ..progress import ProgressCallback
from ..verdict import Verdict

# Excludes path separators, and the characters and device names that Windows reserves.
_FILE_NAME_PATTERN = re.compile(
    r"(?i)(?!(con|prn|aux|nul|com\d|lpt\d)(\.|$))\w[\w .()+-]{0,99}(?<![ .])"
)


@dataclass(frozen=True)
class TrainingJob:
    """The inputs and options of one training run."""

    model_name_or_path: str
    """A checkpoint, a diffusers directory or a hub id."""
    output_path: str
    """The path of the LoRA file to write."""
    forget_images_directory: str = ""
    forget_prompts: tuple[str, ...] = ()
    """Prompts that reproduce the forget images, in addition to their captions."""
    retain_prompts: tuple[str, ...] = ()
    """Prompts whose outputs must not change. If empty, a built-in list is used."""
    records_directory: str = ""
    """The parent of the run directory (report, logs, training state). If empty, the LoRA's."""
    options: TrainOptions = field(default_factory=TrainOptions)
    clip_skip: int = 1
    """The text encoder layer that SD 1.5 is used with, counted from the last. SDXL ignores it."""

    @staticmethod
    def normalize_prompts(lines: Iterable[str]) -> tuple[str, ...]:
        """Collapse whitespace and drop blank lines, so that neither changes the run id."""
        return tuple(" ".join(line.split()) for line in lines if line.strip())


@dataclass(frozen=True)
class TrainingResult:
    """The result of a training run that finished."""

    report: str
    """The path of the HTML report."""
    verdict: Verdict
    """Clear if no test image is still similar to a forget image."""
    reason: str


def build_lora_file_name(requested_name: str) -> str:
    """Return `requested_name` with the `.safetensors` suffix.

    Raises:
        CopywardError: The name is not a valid file name on every platform.
    """
    name = requested_name.strip().removesuffix(".safetensors")
    if not _FILE_NAME_PATTERN.fullmatch(name):
        raise CopywardError(f"“{requested_name}” cannot be a file's name. Use letters and digits.")
    return f"{name}.safetensors"


def train_in_subprocess(job: TrainingJob, progress: ProgressCallback) -> TrainingResult:
    """Run `job` in a subprocess and return its result.

    If `progress` raises, the subprocess is killed. Running the same job again resumes it.

    Raises:
        CopywardError: Training failed, or the subprocess exited without a result.
    """
    try:
        with ChildProcess("training.subprocess_main") as process:
            return cast(TrainingResult, process.send_request(job, progress))
    except ChildCrashError as error:
        raise CopywardError(
            "The trainer stopped without finishing, most likely for lack of memory. Close other "
            "programs and run again: training resumes where it stopped. See the console for "
            "details."
        ) from error
