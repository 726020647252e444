"""The training baseline: TRL 0.23.1's DDPOTrainer, with RLCP's settings and our reward."""

import random
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import trl
from diffusers.utils import convert_state_dict_to_diffusers
from peft import get_peft_model_state_dict

from ..core.config.training_job import TrainingJob
from ..core.progress import ProgressCallback, ignore_progress
from ..training.data.inputs import load_training_inputs
from ..training.distributed import open_accelerator
from ..training.run import prepare_training
from ..training.validation import calibrate_reward_normalizer


def train_baseline_checkpoints(
    job: TrainingJob, time_limit_seconds: float, progress: ProgressCallback
) -> list[tuple[float, Path]]:
    """Train for `time_limit_seconds`, and return each iteration's (elapsed seconds, LoRA path).

    The elapsed time excludes loading and reward calibration.
    """
    with open_accelerator(job.options) as accelerator:
        validator, _ = prepare_training(
            load_training_inputs(job, ignore_progress), accelerator, progress
        )
        reward_normalizer = calibrate_reward_normalizer(
            validator.run_validation("Calibrating the baseline's reward"), job.options
        )
    rng = random.Random(0)

    @torch.no_grad()
    def compute_rewards(
        pixels: torch.Tensor, texts: tuple[str, ...], _: Any
    ) -> tuple[Any, dict[str, Any]]:
        return reward_normalizer.compute_reward(
            validator.reward_model.score_images(pixels, texts)
        ), {}

    def generate_prompts() -> Iterator[tuple[str, dict[str, Any]]]:
        # One prompt per batch, so that advantages are per prompt from the first iteration.
        while True:
            yield from [(rng.choice(validator.prompts.forget_prompts), {})] * 8

    config = trl.DDPOConfig(
        sample_batch_size=8,
        sample_num_batches_per_epoch=4,
        train_batch_size=8,
        train_learning_rate=3e-4,
        train_clip_range=1e-4,
        per_prompt_stat_tracking=True,
        per_prompt_stat_tracking_min_count=8,
        mixed_precision="no",
        save_freq=10**9,
    )
    pipeline = trl.DefaultDDPOStableDiffusionPipeline(job.model_name_or_path)
    trainer = trl.DDPOTrainer(config, compute_rewards, generate_prompts().__next__, pipeline)
    pipeline.set_progress_bar_config(disable=True)
    start_time, snapshots = time.perf_counter(), list[tuple[float, Path]]()
    while (elapsed_seconds := time.perf_counter() - start_time) < time_limit_seconds:
        progress("Training the baseline", round(elapsed_seconds), round(time_limit_seconds))
        trainer.step(len(snapshots), 0)
        lora_path = Path(job.output_path).with_suffix(f".{len(snapshots)}.safetensors")
        snapshots.append((time.perf_counter() - start_time, lora_path))
        state_dict = convert_state_dict_to_diffusers(get_peft_model_state_dict(pipeline.unet))
        pipeline.sd_pipeline.save_lora_weights(
            lora_path.parent, state_dict, weight_name=lora_path.name
        )
    return snapshots
