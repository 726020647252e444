"""End-to-end training runs on the toy model, with the real reward models."""

import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from copyward.core.errors import CopywardError
from copyward.tests.support import tiny_pipelines
from copyward.tests.support.unlearning_task import (
    UnlearningTask,
    build_train_arguments,
    create_small_job,
    evaluate_lora,
    load_lora_deltas,
)
from copyward.training import config, validation
from copyward.training.checkpoint import load_checkpoint
from copyward.training.data.inputs import load_training_inputs
from copyward.training.distributed import open_accelerator
from copyward.training.modeling.optimizer import LoRAOptimizer
from copyward.training.run import prepare_training, train_lora

# In half precision the reward's rounding depends on the batch, and Adam amplifies the difference.
REPRODUCIBLE_OPTIONS = {"iterations": 2, "precision": "fp32"}


def find_checkpoint(job):
    return next(Path(job.output_path).parent.glob("*-training/*/progress.state"), None)


def load_history(job):
    return load_checkpoint(find_checkpoint(job))[0]


def compute_relative_error(job, reference_job):
    """Return the norm of the difference of two LoRAs, relative to the norm of the reference."""
    actual, expected = (
        torch.cat([delta.ravel() for delta in load_lora_deltas(compared_job.output_path)])
        for compared_job in (job, reference_job)
    )
    return (actual - expected).norm() / expected.norm()


@pytest.fixture
def small_training_configs(monkeypatch):
    for name, training_config in config._TRAINING_CONFIGS.items():
        small_config = replace(
            training_config,
            samples_per_iteration=6,
            updates_per_iteration=2,
            num_inference_steps=10,
        )
        monkeypatch.setitem(config._TRAINING_CONFIGS, name, small_config)


@pytest.fixture
def random_sdxl_path(tmp_path, monkeypatch):
    """Save a random-weight SDXL. It follows no prompt, so the alignment check is disabled."""
    torch.manual_seed(0)
    tiny_pipelines.build_sdxl_pipeline().save_pretrained(tmp_path / "sdxl")
    monkeypatch.setattr(validation.ValidationMetrics, "has_acceptable_alignment", True)
    return str(tmp_path / "sdxl")


def test_cli_unlearns_only_target_character(tmp_path, cli_runner):
    task = UnlearningTask("voltimo", tmp_path)
    (task.forget_directory / "00.txt").write_text("a superhero robot <script>alert(1)</script>")
    job = task.create_job("no robot", test_pictures=4)
    [row] = cli_runner(*build_train_arguments(job, iterations=10), "--json").json_rows

    lora_path, forget_prompts = Path(row["output"]), task.sample_forget_prompts(8)
    assert evaluate_lora(None, forget_prompts).character_rate >= 0.75
    lora_metrics = evaluate_lora(lora_path, forget_prompts)
    # docs/figures.md: ddpo leaves the character in 0% of images, with alignment of 0.95 or more.
    assert lora_metrics.character_rate == 0
    assert lora_metrics.prompt_alignment >= 7 / 8
    assert evaluate_lora(lora_path, task.sample_retain_prompts(8)).prompt_alignment >= 0.85
    html = Path(row["report"]).read_text(encoding="utf-8")
    assert all(word in html for word in ("<polyline", "CLIP", "FID", "dinov2-small"))
    assert "<script>" not in html
    logged_events = EventAccumulator(str(find_checkpoint(job).parent)).Reload().Scalars("reward")
    rewards = [metrics["reward"] for metrics in load_history(job).iterations]
    assert [event.value for event in logged_events] == pytest.approx(rewards)


@pytest.fixture(scope="module")
def single_process_job(tmp_path_factory):
    job = create_small_job(tmp_path_factory.mktemp("single_process"), **REPRODUCIBLE_OPTIONS)
    train_lora(job)
    return job


def test_killed_run_resumes_to_same_lora(single_process_job, tmp_path):
    job = create_small_job(tmp_path, **REPRODUCIBLE_OPTIONS)
    command = [
        sys.executable,
        "-I",
        "-m",
        "copyward.cli",
        *build_train_arguments(job, **REPRODUCIBLE_OPTIONS),
    ]
    with subprocess.Popen(command) as process:
        while not find_checkpoint(job) and process.poll() is None:
            time.sleep(0.1)
        process.send_signal(getattr(signal, "SIGKILL", signal.SIGTERM))
    assert len(load_history(job).iterations) == 1
    assert not Path(job.output_path).exists()

    iterations = []
    train_lora(job, on_iteration_end=iterations.append)
    assert len(iterations) == 1
    assert compute_relative_error(job, single_process_job) <= (
        0.02 if torch.cuda.is_available() else 0
    )


def test_completed_job_is_not_retrained(single_process_job, monkeypatch):
    monkeypatch.delattr("copyward.training.run._train_and_export")
    assert "Close to the training images" in train_lora(single_process_job).reason
    with pytest.raises(CopywardError, match="Choose another name"):
        train_lora(
            replace(single_process_job, options=replace(single_process_job.options, iterations=9))
        )


def test_two_processes_match_single_process(single_process_job, tmp_path):
    job = create_small_job(tmp_path)
    launch = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
    launch += ["--main_process_ip=127.0.0.1", "--main_process_port=0", "--mixed_precision=no"]
    command = [
        sys.executable,
        *launch,
        "-m",
        "copyward.cli",
        *build_train_arguments(job, **REPRODUCIBLE_OPTIONS),
    ]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    completed = subprocess.run(
        command, env=environment, cwd=tmp_path, capture_output=True, text=True
    )
    assert completed.stdout.count("Saved as") == 1, completed.stderr
    assert completed.returncode == 0
    assert compute_relative_error(job, single_process_job) < 0.02


@pytest.mark.parametrize(
    "options",
    [
        {"preset": "paper"},
        {"method": "backprop", "precision": "bf16"},
        {"precision": "fp16"},
        {"method": "uce"},
    ],
    ids=str,
)
def test_each_method_trains_sdxl_from_name(
    tmp_path, random_sdxl_path, small_training_configs, monkeypatch, options
):
    monkeypatch.setattr("copyward.training.run._GENERATED_FORGET_IMAGE_COUNT", 2)
    job = replace(
        create_small_job(tmp_path, far_enough=5, **options),
        model_name_or_path=random_sdxl_path,
        forget_images_directory="",
    )
    train_lora(job)
    assert all(delta.any() for delta in load_lora_deltas(job.output_path))
    with safe_open(job.output_path, "pt") as lora_file:
        assert lora_file.metadata()["copyward_method"] == job.options.method


def test_generated_captions_are_cached(tmp_path, monkeypatch):
    job = create_small_job(tmp_path, name="", far_enough=5)
    for caption in Path(job.forget_images_directory).glob("*.txt"):
        caption.unlink()
    inputs = load_training_inputs(job, print)
    with open_accelerator(job.options) as accelerator:
        prompts = prepare_training(inputs, accelerator, print)[0].prompts
        assert any("cartoon" in prompt.lower() for prompt in prompts.forget_prompts)
        monkeypatch.delattr("copyward.training.data.caption_generation.VisionLanguageModel")
        assert prepare_training(inputs, accelerator, print)[0].prompts == prompts


def test_model_that_never_copies_is_rejected(tmp_path):
    job = create_small_job(tmp_path, name="")
    for caption in Path(job.forget_images_directory).glob("*.txt"):
        caption.write_text("a blue house at night")
    with pytest.raises(CopywardError, match="nothing to unlearn"):
        train_lora(
            replace(job, retain_prompts=("a red robot in the desert", "a red robot in a meadow"))
        )


@pytest.mark.parametrize(
    ("options", "transform_loss", "message"),
    [
        (
            {"far_enough": 1e-6, "method": "backprop"},
            lambda loss: 0 * loss,
            "weights are still zero",
        ),
        ({}, lambda loss: loss * torch.nan, "NaN or Inf"),
        ({"learning_rate": 1}, lambda loss: loss, "stop following its prompts"),
    ],
)
def test_failed_run_writes_no_lora(
    tmp_path, small_training_configs, monkeypatch, options, transform_loss, message
):
    accumulate_gradients = LoRAOptimizer.accumulate_gradients
    monkeypatch.setattr(
        LoRAOptimizer,
        "accumulate_gradients",
        lambda self, loss: accumulate_gradients(self, transform_loss(loss)),
    )
    job = create_small_job(tmp_path, **options)
    with pytest.raises(CopywardError, match=message):
        train_lora(job)
    assert not Path(job.output_path).exists()
