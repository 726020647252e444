"""The cost of protection: time and memory on large images."""

import contextlib
import sys
import tempfile
import time
from pathlib import Path

import psutil

from ..core.errors import CopywardError
from ..core.images.discovery import list_images
from ..core.images.loading import read_image
from ..core.progress import ProgressCallback
from ..core.protection.batch import BatchProtector
from ..core.protection.protector import Protector
from . import measure_seconds

_IMAGE_SIZES = (512, 1024, 2048, 4096)


def measure_protection_cost(data_directory: Path, progress: ProgressCallback) -> dict[str, float]:
    """Return the speed and memory metrics of `bench protect`."""
    warmup_image, timed_image = map(read_image, list_images(data_directory / "photos-misc")[:2])
    metrics: dict[str, float] = {}
    protector = Protector()
    protector.protect_image(warmup_image)
    with tempfile.TemporaryDirectory() as temporary_directory:
        batch_protector = BatchProtector(Path(temporary_directory, "warm"), protector)
        for index, image_size in enumerate(_IMAGE_SIZES):
            progress("Timing", index, len(_IMAGE_SIZES))
            image_path = Path(temporary_directory, f"{image_size}.png")
            timed_image.resize((image_size, image_size)).save(image_path, compress_level=1)
            metrics[f"seconds_{image_size}"] = measure_seconds(
                batch_protector.protect_file, image_path, Path(image_path.name)
            )
        start_time = time.perf_counter()
        metrics["peak_gb_4096"] = (
            _measure_peak_rss("protect", image_path, "--out", Path(temporary_directory, "cold"))
            / 1e9
        )
        metrics["cold_seconds_4096"] = time.perf_counter() - start_time
    return metrics


def _measure_peak_rss(*arguments: object) -> int:
    """Run the CLI with `arguments`, and return its peak resident memory in bytes."""
    package = __package__.removesuffix(".benchmarks")
    command = [sys.executable, "-I", "-m", f"{package}.cli", *map(str, arguments)]
    process, peak_bytes = psutil.Popen(command, stdout=sys.stderr), 0
    while process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            # On Windows, a virtual environment's Python runs the interpreter as a child process.
            peak_bytes = max(
                peak_bytes, *(p.memory_info().rss for p in (process, *process.children()))
            )
        time.sleep(0.005)
    if process.returncode:
        raise CopywardError(
            f"`copyward protect` exited with status {process.returncode}. See its message above."
        )
    return peak_bytes
