"""Model-based Concept Ablation (Kumari et al., 2023), a baseline that needs no forget images."""

import random
from pathlib import Path

import torch
from torch.nn import functional

from ..core.config.training_job import TrainingJob
from ..core.models.pipelines import load_pipeline_on_cpu
from ..core.progress import ProgressCallback
from ..training.config import get_training_config
from ..training.data.concept import ForgetConcept
from ..training.export import write_lora
from ..training.modeling.diffusion_model import DiffusionModel
from ..training.modeling.lora import CROSS_ATTENTION_KV_PATTERN, LoRAAdapter
from ..training.modeling.rollout import (
    RolloutBatch,
    RolloutRequest,
    build_ddim_schedule,
    sample_rollout,
)

TRAIN_STEP_COUNT = 100
BATCH_SIZE = 8


def train_concept_ablation(job: TrainingJob, progress: ProgressCallback) -> None:
    """Write a LoRA whose named prompts predict what the anchor prompts do, on anchor samples."""
    concept, rng, options = ForgetConcept.from_options(job.options), random.Random(0), job.options
    named_prompts = concept.build_named_prompts()
    anchor_prompts = [concept.replace_names(prompt) for prompt in named_prompts]
    pipeline = load_pipeline_on_cpu(job.model_name_or_path, torch.float32)
    model = DiffusionModel(
        pipeline, named_prompts, concept.replace_names, options, torch.device("cpu"), progress
    )
    steps = build_ddim_schedule(model.alphas_cumprod, 10, eta=1)
    with torch.no_grad():
        anchor_rollout = sample_rollout(
            model,
            RolloutBatch(
                RolloutRequest(prompt, 1, seed) for seed, prompt in enumerate(anchor_prompts * 4)
            ),
            steps,
        )
    adapter = LoRAAdapter(model.unet, CROSS_ATTENTION_KV_PATTERN, options.rank, 0, 0)
    learning_rate = get_training_config(
        options, model.get_prompt_embeds("").shape[-1]
    ).learning_rate
    optimizer = torch.optim.Adam(adapter.parameters, learning_rate)
    for train_step in range(TRAIN_STEP_COUNT):
        progress("Training Concept Ablation", train_step, TRAIN_STEP_COUNT)
        step_index, sample_indices = (
            rng.randrange(len(steps)),
            rng.sample(range(len(anchor_rollout.batch)), BATCH_SIZE),
        )
        noisy_latents, timestep = (
            anchor_rollout.latents[step_index][sample_indices],
            steps[step_index].timestep,
        )
        # Also train on the anchor prompt, as that paper's regularizer does.
        for prompts in (named_prompts, anchor_prompts):
            prediction = model.predict_original_sample(
                noisy_latents,
                timestep,
                [prompts[sample_index % len(prompts)] for sample_index in sample_indices],
                [1],
            )
            functional.mse_loss(
                prediction, anchor_rollout.predictions[step_index][sample_indices]
            ).backward()
        optimizer.step()
        optimizer.zero_grad()
    write_lora(Path(job.output_path), adapter, model, "ablation")
