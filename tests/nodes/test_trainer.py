"""Train RLCP LoRA, and its files under the stock loader, in a real ComfyUI."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import psutil
import pytest

from copyward.core.options import TrainOptions
from copyward.tests.support.comfy.graph import Graph
from copyward.tests.support.comfy.workflow_builder import WorkflowBuilder, get_report_text
from copyward.tests.support.images import compute_mean_absolute_error
from copyward.tests.support.toy_model import TOY_MODEL_DIRECTORY
from copyward.tests.support.unlearning_task import create_small_job


@pytest.mark.parametrize("family", ["sd15", "sdxl"])
def test_lora_loader_matches_peft(comfy, tmp_path, family):
    script = Path(__file__).parents[1] / "support/comfy/compare_lora.py"
    checkpoint = comfy.base_directory / "models" / "checkpoints" / f"{family}.safetensors"
    environment = os.environ | {"PYTHONPATH": os.environ["COMFYUI_PATH"]}
    command = [sys.executable, script, checkpoint, tmp_path]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    metrics = json.loads(process.stdout.splitlines()[-1])
    assert (metrics["warnings"], metrics["patch_count"]) == ([], metrics["layer_count"])
    assert metrics["relative_change"] > 0.01
    assert metrics["relative_error"] < 1e-3


@pytest.fixture(scope="module")
def trainer_inputs(comfy, tmp_path_factory):
    job = create_small_job(tmp_path_factory.mktemp("task"))
    shutil.copytree(job.forget_images_directory, comfy.input_directory / "robot images")
    shutil.copytree(TOY_MODEL_DIRECTORY, comfy.base_directory / "models" / "diffusers" / "small")
    return {
        "checkpoint": "diffusers/small",
        "works": "input/robot images",
        "other_prompts": "\n".join(job.retain_prompts),
        "iterations": 1,
        "test_pictures": 2,
    }


def test_templates_train_and_apply_lora(comfy, frontend, trainer_inputs):
    trainer = frontend.open_template("Train an RLCP LoRA")["CopywardTrainLora"]
    assert asdict(TrainOptions()).items() <= frontend.export_api_graph()[trainer]["inputs"].items()
    frontend.refresh_file_lists()
    frontend.set_widgets(trainer, **trainer_inputs)

    assert frontend.queue_and_wait().error is None

    frontend.wait_for_report(trainer, "Saved as stay-away.safetensors")
    assert (comfy.output_directory / "copyward-training/stay-away.html").exists()

    frontend.refresh_file_lists()
    node_ids = frontend.open_template("Generate with an RLCP LoRA")
    frontend.replace_loader(node_ids["CheckpointLoaderSimple"], "ToyModelLoader")
    frontend.set_widgets(node_ids["Size"], width=128, height=128)
    frontend.set_widgets(node_ids["Name Guard"], prompt="a red house at night")
    frontend.set_widgets(node_ids["CopywardSampler"], control_after_generate="fixed")
    [trained] = frontend.queue_and_wait().load_images(node_ids["SaveImage"])
    frontend.set_widgets(node_ids["LoraLoaderModelOnly"], strength_model=0)
    [baseline] = frontend.queue_and_wait().load_images(node_ids["SaveImage"])
    assert 0 < compute_mean_absolute_error(trained, baseline) < 20
    assert frontend.errors == []


def test_trainer_output_links_to_lora_loader(comfy, trainer_inputs):
    builder = WorkflowBuilder("toy")
    uce_inputs = trainer_inputs | {"method": "uce", "name": "voltimo", "save_as": "uce"}
    trainer = builder.graph.add_node("CopywardTrainLora", **uce_inputs)
    loader = builder.graph.add_node(
        "LoraLoaderModelOnly", model=builder.loader[0], lora_name=trainer[0]
    )
    baseline, edited = (
        builder.add_decode_and_save(builder.add_stock_sampler("voltimo at night", model=model))
        for model in (builder.loader[0], loader[0])
    )
    result = comfy.run_graph(builder.graph)
    assert (
        compute_mean_absolute_error(result.load_images(baseline)[0], result.load_images(edited)[0])
        > 0
    )
    assert any(event["node"] == trainer.id for event in result.progress_events)

    assert get_report_text(comfy.run_graph(builder.graph), trainer) == get_report_text(
        result, trainer
    )
    assert trainer.id in comfy.run_graph(builder.graph).cached_node_ids


def test_existing_lora_keeps_host_models_loaded(comfy, trainer_inputs):
    builder = WorkflowBuilder("toy")
    builder.add_decode_and_save(builder.add_stock_sampler("a house that is drawn only here"))
    comfy.run_graph(builder.graph)
    devices_by_model = comfy.configure_memory()
    (comfy.base_directory / "models/loras").mkdir(exist_ok=True)
    (comfy.base_directory / "models/loras/existing.safetensors").write_bytes(b"user data")
    # In the same graph, since the host unloads the models that a run does not use.
    builder.graph.add_node("CopywardTrainLora", save_as="existing", **trainer_inputs)
    assert "Choose another name" in comfy.run_graph(builder.graph).error.message
    assert "BaseModel" in devices_by_model
    assert comfy.configure_memory() == devices_by_model


def test_cancel_terminates_training_process(comfy, trainer_inputs):
    graph = Graph()
    graph.add_node("CopywardTrainLora", save_as="cancelled", **trainer_inputs)
    assert comfy.run_graph(graph, interrupt=True).is_interrupted
    commands = [" ".join(child.cmdline()) for child in psutil.Process().children(recursive=True)]
    assert [command for command in commands if "copyward.training" in command] == []
    assert not (comfy.base_directory / "models/loras/cancelled.safetensors").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"save_as": "../checkpoints/sd15"}, "cannot be a file's name"),
        ({"works": "input/../.."}, "no reference directory called"),
        ({"works": "(none chosen)"}, "No concept to unlearn"),
    ],
)
def test_invalid_input_reports_error(comfy, trainer_inputs, overrides, message):
    graph = Graph()
    graph.add_node("CopywardTrainLora", **trainer_inputs | overrides)
    assert message in comfy.run_graph(graph).error.message
