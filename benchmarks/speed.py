"""Seconds for each feature through each interface: cold, warm, and for a batch of ten.

ComfyUI and the WebUI are timed if COMFYUI_PATH and WEBUI_PATH are set. Images are 1024 px, and none
is used twice. Generation uses the toy model.
"""

import itertools
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from ..core.errors import CopywardError
from ..core.progress import ProgressCallback
from ..core.verdict import Verdict
from . import measure_seconds, use_temporary_home
from .guard_comfy import run_comfyui_with_toy_characters
from .interface_runners import (
    CLI_COMMAND,
    FEATURES,
    InterfaceRunner,
    Workload,
    open_cli_runner,
    open_comfyui_runner,
    open_python_runner,
    open_webui_runner,
)

_ITEM_COUNTS = {"first": 1, "again": 1, "ten": 10}
_REFERENCE_COUNT = 20
# The WebUI checks a benign prompt only during generation, and its API does not train.
_UNSUPPORTED_FEATURES = {"python": ("train",), "webui": ("prompt", "train")}


def run_benchmark(data_directory: Path | None, progress: ProgressCallback) -> dict[str, float]:
    from ..tests.support.images import save_paintings

    runner_factories = {"python": open_python_runner, "command": open_cli_runner}
    if os.environ.get("COMFYUI_PATH"):
        runner_factories["node"] = open_comfyui_runner
    if os.environ.get("WEBUI_PATH"):
        runner_factories["webui"] = open_webui_runner
    metrics = _measure_startup()
    seed_counter = itertools.count(_REFERENCE_COUNT)
    with tempfile.TemporaryDirectory() as temporary_directory:
        for index, (interface, open_runner) in enumerate(runner_factories.items()):
            progress(f"Timing {interface}", index, len(runner_factories))
            # A directory per interface, so that each builds its own index.
            reference_directory = save_paintings(
                Path(temporary_directory, interface), range(_REFERENCE_COUNT)
            )
            with use_temporary_home(), open_runner(reference_directory) as runner:
                timings = _time_features(runner, Path(temporary_directory), seed_counter, interface)
                metrics |= {f"{label}_{interface}": seconds for label, seconds in timings}
    return dict(sorted(metrics.items()))


def _measure_startup() -> dict[str, float]:
    """Return the fastest of five `--help` calls, and the import time that ComfyUI logs."""
    run_help = partial(subprocess.run, [*CLI_COMMAND, "--help"], capture_output=True, check=True)
    metrics = {"help_command": min(measure_seconds(run_help) for _ in range(5))}
    if os.environ.get("COMFYUI_PATH"):
        with use_temporary_home(), run_comfyui_with_toy_characters() as comfy:
            [seconds] = re.findall(
                r"([\d.]+) seconds: .*Copyward", comfy.log_path.read_text("utf-8")
            )
        metrics["start_node"] = float(seconds)
    return metrics


def _time_features(
    runner: InterfaceRunner, temporary_directory: Path, seed_counter: Iterator[int], interface: str
) -> Iterator[tuple[str, float]]:
    from ..tests.support.images import draw_painting

    for feature, (run_label, count) in itertools.product(FEATURES, _ITEM_COUNTS.items()):
        uses_new_process = interface == "command" or feature == "train"
        if feature not in _UNSUPPORTED_FEATURES.get(interface, ()) and not (
            uses_new_process and run_label == "again"
        ):
            seeds = list(itertools.islice(seed_counter, count))
            (input_directory := temporary_directory / str(seeds[0])).mkdir()
            for seed in seeds:
                draw_painting(seed).resize((1024, 1024)).save(input_directory / f"{seed}.png")
            yield (
                f"{feature}_{run_label}",
                measure_seconds(_run_and_verify, runner, feature, Workload(input_directory, seeds)),
            )


def _run_and_verify(runner: InterfaceRunner, feature: str, workload: Workload) -> None:
    """Run the workload, and raise on unexpected verdicts so that a fast failure is not timed."""
    verdicts = runner(feature, workload)
    expected_verdicts = (
        {Verdict.FLAGGED} if feature == "refuse" else {Verdict.FLAGGED, Verdict.CLEAR}
    )
    if len(verdicts) != len(workload.seeds) or not expected_verdicts.issuperset(verdicts):
        raise CopywardError(f"Timing {feature} failed, with the verdicts {verdicts}.")
