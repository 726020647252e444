"""Each equation of the trainer, compared with an independent implementation."""

import random

import numpy as np
import pytest
import scipy.linalg
import torch
from diffusers import DDIMScheduler, DDPMScheduler
from torch.distributions import Normal, kl_divergence

from copyward.core.models.distances import Distances
from copyward.core.options import TrainOptions
from copyward.training.config import get_training_config
from copyward.training.data.curriculum import Curriculum
from copyward.training.data.prompts import TrainingPrompts
from copyward.training.methods import losses
from copyward.training.methods.uce import compute_low_rank_edit
from copyward.training.modeling.reward import RewardNormalizer, RewardScores
from copyward.training.modeling.rollout import RolloutRequest, build_ddim_schedule
from copyward.training.report import compute_frechet_distance

BETA_CONFIG = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
SAMPLE_PREDICTION_CONFIG = BETA_CONFIG | {
    "prediction_type": "sample",
    "clip_sample": False,
    "timestep_spacing": "trailing",
}


@pytest.fixture
def latents():
    return torch.randn(4, 3, 4, 8, 8, generator=torch.Generator().manual_seed(0)).double()


@pytest.mark.parametrize("eta", [0, 1])
def test_step_matches_ddim_scheduler(latents, eta):
    noisy_latents, pred_original_sample, noise, _ = latents
    scheduler = DDIMScheduler(**SAMPLE_PREDICTION_CONFIG)
    scheduler.set_timesteps(10)
    steps = build_ddim_schedule(scheduler.alphas_cumprod, 10, eta)
    assert [step.timestep for step in steps] == scheduler.timesteps.tolist()
    for step in steps:
        expected = scheduler.step(
            pred_original_sample, step.timestep, noisy_latents, eta, variance_noise=noise
        ).prev_sample
        assert torch.allclose(
            step.compute_next_latents(noisy_latents, pred_original_sample, noise),
            expected,
            atol=1e-4,
        )


def test_expected_action_equals_final_latents(latents):
    noisy_latents, final_latents, *_ = latents
    scheduler = DDPMScheduler(**SAMPLE_PREDICTION_CONFIG)
    scheduler.set_timesteps(10)
    step = build_ddim_schedule(scheduler.alphas_cumprod, 10, 1)[3]
    # The same seed gives the same noise, so the difference is the posterior mean.
    next_latents, scaled_noise = (
        scheduler.step(x0, step.timestep, xt, torch.Generator().manual_seed(0)).prev_sample
        for x0, xt in ((final_latents, noisy_latents), (0 * final_latents, 0 * noisy_latents))
    )
    assert torch.allclose(
        step.infer_action(noisy_latents, next_latents - scaled_noise), final_latents, atol=1e-4
    )


def test_ratio_and_kl_match_torch_normal(latents):
    noisy_latents, new_prediction, old_prediction, next_latents = latents
    step = build_ddim_schedule(DDIMScheduler(**BETA_CONFIG).alphas_cumprod, 10, 1)[4]
    new_policy, old_policy = (
        Normal(step.compute_next_latents(noisy_latents, pred_original_sample, 0), step.noise_std)
        for pred_original_sample in (new_prediction, old_prediction)
    )
    action = step.infer_action(noisy_latents, next_latents)
    log_probabilities = [
        losses.compute_log_probability(action, pred_original_sample, step.precision)
        for pred_original_sample in (new_prediction, old_prediction)
    ]
    expected = (new_policy.log_prob(next_latents) - old_policy.log_prob(next_latents)).mean(
        dim=(1, 2, 3)
    )
    assert torch.allclose(log_probabilities[0] - log_probabilities[1], expected)
    expected = kl_divergence(new_policy, old_policy).mean(dim=(1, 2, 3))
    assert torch.allclose(
        losses.compute_kl_divergence(new_prediction, old_prediction, step.precision), expected
    )


def test_clipping_zeroes_gradient_beyond_range():
    ratio = torch.tensor([1.0, 1.3, 1.3, 0.7, 0.7], requires_grad=True)
    losses.compute_clipped_policy_loss(
        ratio, torch.tensor([2.0, 2, -2, 2, -2]), 0.2
    ).sum().backward()
    assert ratio.grad.tolist() == [-2, 0, 2, -2, 0]


def test_advantages_are_computed_per_prompt():
    rewards, prompts = torch.tensor([1.0, 50, 5, 50]), ["a", "b", "a", "b"]
    assert losses.compute_per_prompt_advantages(rewards, prompts, False).tolist() == [-2, 0, 2, 0]
    assert losses.compute_per_prompt_advantages(rewards, prompts, True).tolist() == [-1, 0, 1, 0]


def test_reward_saturates_and_penalizes_misalignment():
    distance, alignment = torch.tensor([[0.1, 0.2, 0.3, 9, 9], [0.1, 0.1, 0.1, 0.5, -0.1]])
    scores = RewardScores(distance, Distances(0, 0), [], alignment, alignment)
    assert RewardNormalizer(0.1, 0.3, 0.05).compute_reward(scores).tolist() == pytest.approx(
        [0, 0.5, 1, 1, 0]
    )


def test_uce_edit_matches_closed_form():
    source_embeds, target_embeds, retain_embeds, weights = torch.randn(
        4, 20, 12, generator=torch.Generator().manual_seed(0)
    )
    source_embeds, target_embeds, ridge = source_embeds[:3], target_embeds[:3], 0.5
    values = sum(
        torch.outer(weights @ target, embedding)
        for embedding, target in zip(source_embeds, target_embeds, strict=True)
    )
    values = (
        values
        + sum(torch.outer(weights @ embedding, embedding) for embedding in retain_embeds)
        + ridge * weights
    )
    keys = sum(
        torch.outer(embedding, embedding) for embedding in (*source_embeds, *retain_embeds)
    ) + ridge * torch.eye(12)
    up, down = compute_low_rank_edit(
        source_embeds, target_embeds, retain_embeds.T @ retain_embeds, rank=3
    )
    assert torch.allclose(weights + weights @ up @ down, values @ keys.inverse(), atol=1e-4)


def test_frechet_distance_matches_scipy():
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(40, 6)), rng.normal(1, 2, size=(25, 6))
    first_covariance, second_covariance = np.cov(first.T), np.cov(second.T)
    covariance_term = np.trace(
        first_covariance
        + second_covariance
        - 2 * scipy.linalg.sqrtm(first_covariance @ second_covariance).real
    )
    expected = np.square(first.mean(axis=0) - second.mean(axis=0)).sum() + covariance_term
    assert compute_frechet_distance(first, second) == pytest.approx(expected)
    assert compute_frechet_distance(first[:3], first[:3]) == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize(("forget_fraction", "forget_count"), [(1, 8), (0.5, 4), (0.25, 2)])
def test_paper_preset_respects_forget_fraction(forget_fraction, forget_count):
    config = get_training_config(TrainOptions(preset="paper"), 2048)
    updates = Curriculum().sample_updates(
        config, TrainingPrompts(["a", "b"], ["c"]), forget_fraction, random.Random(0)
    )
    assert (config.learning_rate, config.clip_range) == (3e-4, 1e-4)
    sizes = [(len(update.forget_batch), len(update.retain_batch)) for update in updates]
    assert sizes == [(forget_count, 8 - forget_count)] * 4


def test_curriculum_requeues_prompt_until_far():
    curriculum = Curriculum(guidance=6)
    for guidance_scale, outcomes, expected_queue in (
        (6, [False, False], [("a", 2)]),
        (1, [False, False], [("a", 0.6)]),
        (2, [True, False], [("a", 2)]),
        (2, [True, True], [("a", 6)]),
        (6, [True, True], []),
    ):
        curriculum.guidance, curriculum.unfinished = 6, []
        curriculum.update_guidance(
            {RolloutRequest("a", guidance_scale, i): is_far for i, is_far in enumerate(outcomes)}, 6
        )
        assert curriculum.unfinished == expected_queue
