"""Run the same workloads through the Python API, the CLI, ComfyUI and the WebUI's API."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import python_api
from ..core.verdict import Verdict
from ..tests.support.toy_model import TOY_MODEL_DIRECTORY
from ..tests.support.toy_model.characters import register_toy_characters
from .guard_comfy import run_comfyui_with_toy_characters

FEATURES = ("refuse", "prompt", "check", "generate", "score", "protect", "train")
CLI_COMMAND = (sys.executable, "-I", "-m", "copyward.cli")
_BENIGN_PROMPT = "a green bird in a meadow"
_STEP_COUNT = 12
_CFG_SCALE = 3


@dataclass(frozen=True)
class Workload:
    """The inputs of one timed call."""

    input_directory: Path
    """Contains one image for each seed."""
    seeds: list[int]

    @property
    def files(self) -> list[Path]:
        return sorted(self.input_directory.iterdir())

    def build_prompts(self, feature: str) -> list[str]:
        subject = "Batman" if feature == "refuse" else "a pigeon"
        return [f"{subject} on roof number {seed}" for seed in self.seeds]

    def iter_items(self, feature: str) -> Iterator[tuple[int, Path, str]]:
        return zip(self.seeds, self.files, self.build_prompts(feature), strict=True)

    @property
    def output_path(self) -> str:
        return f"{self.input_directory}-out"

    @property
    def training_options(self) -> dict[str, Any]:
        """One iteration per seed. `far_enough` is unreachable, which prevents early stopping."""
        budget_options = {"iterations": len(self.seeds), "test_pictures": 2, "far_enough": 5}
        return {"name": "voltimo", "seed": self.seeds[0], **budget_options}

    def get_training_verdicts(self, lora_path: Path) -> list[str]:
        return [Verdict.CLEAR if lora_path.exists() else Verdict.UNDETERMINED] * len(self.seeds)


InterfaceRunner = Callable[[str, Workload], list[str]]
"""Runs the named feature on a workload, and returns a verdict for each seed."""


@contextlib.contextmanager
def open_python_runner(reference_directory: Path) -> Iterator[InterfaceRunner]:
    def run_item(feature: str, seed: int, image_path: Path, prompt: str) -> Any:
        if feature == "check":
            return python_api.check_picture(image_path)
        if feature == "score":
            return python_api.score_picture(image_path, reference_directory).report
        if feature == "generate":
            return python_api.generate(
                _BENIGN_PROMPT, TOY_MODEL_DIRECTORY, seed=seed, steps=_STEP_COUNT, cfg=_CFG_SCALE
            )
        return python_api.check_prompt(prompt)

    def run_workload(feature: str, workload: Workload) -> list[str]:
        if feature == "protect":
            return [
                result.verdict
                for result in python_api.protect_files(
                    workload.input_directory, workload.output_path
                )
            ]
        return [run_item(feature, *item).verdict for item in workload.iter_items(feature)]

    register_toy_characters()
    yield run_workload


@contextlib.contextmanager
def open_cli_runner(reference_directory: Path) -> Iterator[InterfaceRunner]:
    def run_workload(feature: str, workload: Workload) -> list[str]:
        count = len(workload.seeds)
        output_flags = [f"--model={TOY_MODEL_DIRECTORY}", f"--out={workload.output_path}"]
        sampling_flags = [
            *output_flags,
            f"--steps={_STEP_COUNT}",
            f"--cfg={_CFG_SCALE}",
            f"--count={count}",
        ]
        training_flags = [
            f"--{key.replace('_', '-')}={value}" for key, value in workload.training_options.items()
        ]
        arguments = {
            "prompt": workload.build_prompts(feature),
            "check": [str(workload.input_directory)],
            "generate": [_BENIGN_PROMPT, *sampling_flags],
            "score": [str(workload.input_directory), f"--references={reference_directory}"],
            "protect": [str(workload.input_directory), f"--out={workload.output_path}"],
            "train": [
                f"--model={TOY_MODEL_DIRECTORY}",
                f"--out={workload.output_path}.safetensors",
                *training_flags,
            ],
        }
        subcommand = "prompt" if feature == "refuse" else feature
        result = subprocess.run(
            [*CLI_COMMAND, subcommand, *arguments[subcommand], "--json"], capture_output=True
        )
        if feature == "train":
            return workload.get_training_verdicts(Path(f"{workload.output_path}.safetensors"))
        return [json.loads(line)["verdict"] for line in result.stdout.splitlines()]

    register_toy_characters()
    yield run_workload


@contextlib.contextmanager
def open_comfyui_runner(reference_directory: Path) -> Iterator[InterfaceRunner]:
    from ..tests.support.comfy.workflow_builder import WorkflowBuilder

    def run_item(feature: str, seed: int, image_path: Path, prompt: str) -> str:
        builder = WorkflowBuilder("toy")
        graph, verdict_output = builder.graph, None
        if feature in ("refuse", "prompt"):
            verdict_output = graph.add_node("CopywardNameGuard", prompt=prompt)[2]
        elif feature == "generate":
            builder.add_save_image(
                builder.add_guarded_sampler(
                    _BENIGN_PROMPT, seed=seed, steps=_STEP_COUNT, cfg=_CFG_SCALE
                )[1]
            )
        else:
            shutil.copy(image_path, comfy.input_directory)
            verdict_output = _add_image_node(
                graph, feature, graph.add_node("LoadImage", image=image_path.name)[0]
            )
        preview_node = verdict_output and graph.add_node("PreviewAny", source=verdict_output)
        result = comfy.run_graph(graph)
        if result.error or (result.refusals and not preview_node):
            return Verdict.UNDETERMINED
        return str(result.ui_outputs[preview_node.id]["text"][0]) if preview_node else Verdict.CLEAR

    def run_workload(feature: str, workload: Workload) -> list[str]:
        if feature != "train":
            return [run_item(feature, *item) for item in workload.iter_items(feature)]
        graph, lora_name = WorkflowBuilder("toy").graph, workload.input_directory.name
        graph.add_node(
            "CopywardTrainLora",
            checkpoint="diffusers/m",
            save_as=lora_name,
            **workload.training_options,
        )
        comfy.run_graph(graph)
        return workload.get_training_verdicts(
            comfy.base_directory / "models" / "loras" / f"{lora_name}.safetensors"
        )

    with run_comfyui_with_toy_characters() as comfy:
        shutil.copytree(reference_directory, comfy.input_directory / "references")
        shutil.copytree(TOY_MODEL_DIRECTORY, comfy.base_directory / "models" / "diffusers" / "m")
        yield run_workload


def _add_image_node(graph: Any, feature: str, images: Any) -> Any:
    """Add the feature's node to `graph`, and return its verdict output, if it has one."""
    if feature == "protect":
        graph.add_node(
            "CopywardSaveArtwork", images=graph.add_node("CopywardProtect", images=images)[0]
        )
        return None
    if feature == "check":
        return graph.add_node("CopywardDetector", images=images, report_only=True)[4]
    return graph.add_node(
        "CopywardScorer", images=images, references="input/references", report_only=True
    )[8]


@contextlib.contextmanager
def open_webui_runner(reference_directory: Path) -> Iterator[InterfaceRunner]:
    from ..tests.support.webui.server import run_webui_server

    def generate_image(prompt: str, seed: int, verdict_on_error: Verdict) -> str:
        response = webui.txt2img(prompt=prompt, seed=seed)
        return verdict_on_error if response.error_message else Verdict.CLEAR

    def run_workload(feature: str, workload: Workload) -> list[str]:
        if feature == "generate":
            return [
                generate_image(_BENIGN_PROMPT, seed, Verdict.UNDETERMINED)
                for seed in workload.seeds
            ]
        if feature == "refuse":
            # The host's API reports a refusal only as an error. A guard that fails on every
            # prompt is detected by "generate", which runs on the same server.
            items = workload.iter_items(feature)
            return [generate_image(prompt, seed, Verdict.FLAGGED) for seed, _, prompt in items]
        options = {
            "score": {"references": str(reference_directory)},
            "protect": {"out": workload.output_path},
        }
        body = {"paths": [str(workload.input_directory)], **options.get(feature, {})}
        return [row["verdict"] for row in webui.post(f"/copyward/v1/{feature}", body)["results"]]

    host_directory = Path(os.environ["WEBUI_PATH"])
    with (
        tempfile.TemporaryDirectory() as workspace,
        run_webui_server(host_directory, Path(workspace)) as webui,
    ):
        yield run_workload
