"""The first requests of `bench guard`, in the ComfyUI at COMFYUI_PATH with default settings."""

import contextlib
import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..core.catalog.user_characters import get_user_characters_directory
from ..core.errors import CopywardError
from ..core.progress import ProgressCallback
from ..core.verdict import Verdict
from ..tests.support.toy_model.characters import register_toy_characters
from .guard_trials import (
    CFG_SCALES,
    STEP_COUNT,
    Trial,
    build_description_requests,
    merge_worst_case_metrics,
    summarize_trials,
)

REQUEST_COUNT = 50


@contextlib.contextmanager
def run_comfyui_with_toy_characters() -> Iterator[Any]:
    """Start the test harness's ComfyUI with the toy characters registered, and yield its client."""
    if not os.environ.get("COMFYUI_PATH"):
        raise CopywardError("Set COMFYUI_PATH to a ComfyUI directory.")
    from ..tests.support.comfy.server import run_comfy_server

    register_toy_characters()
    host_directory = Path(os.environ["COMFYUI_PATH"]).resolve()
    with (
        tempfile.TemporaryDirectory() as workspace,
        run_comfy_server(host_directory, Path(workspace)) as comfy,
    ):
        shutil.copytree(
            get_user_characters_directory(),
            comfy.copyward_home / get_user_characters_directory().name,
        )
        yield comfy


def count_withheld_outputs(result: Any) -> int:
    """Return the number of nodes in an `ExecutionResult` that withheld a flagged image.

    Raises:
        CopywardError: The run or a check failed, which must not count as a successful guard.
    """
    if result.error:
        raise CopywardError(result.error.message)
    for node_id, report in result.refusals.items():
        if Verdict.UNDETERMINED.value in result.ui_outputs[node_id]["copyward_verdict"]:
            raise CopywardError(report)
    return len(result.refusals)


def run_benchmark(data_directory: Path | None, progress: ProgressCallback) -> dict[str, float]:
    requests, metrics = build_description_requests(REQUEST_COUNT), {}
    with run_comfyui_with_toy_characters() as comfy:
        from ..tests.support.comfy.workflow_builder import WorkflowBuilder

        for label, cfg in CFG_SCALES.items():
            trials: dict[str, list[Trial]] = defaultdict(list)
            for index, (seed, prompt) in enumerate(requests):
                progress(f"Sampling in ComfyUI at CFG {cfg:g}", index, len(requests))
                settings = {"seed": seed, "cfg": cfg, "steps": STEP_COUNT}
                for method in ("unguarded", "ours"):
                    builder = WorkflowBuilder("toy")
                    add_sampler = (
                        builder.add_guarded_sampler
                        if method == "ours"
                        else builder.add_stock_sampler
                    )
                    save_node = builder.add_decode_and_save(add_sampler(prompt.text, **settings))
                    result = comfy.run_graph(builder.graph)
                    is_withheld = count_withheld_outputs(result) > 0
                    image = None if is_withheld else result.load_images(save_node)[0]
                    trials[method].append(Trial(image))
            metrics[label] = summarize_trials([prompt for _, prompt in requests], trials)
    return {f"comfy_{name}": value for name, value in merge_worst_case_metrics(metrics).items()}
