"""Sampling as a chain of Gaussian steps (RLCP, equation 7), in DDIM's form."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .diffusion_model import DiffusionModel


@dataclass(frozen=True)
class DDIMStep:
    """One denoising step, as a Gaussian over the next latents.

    Its mean is `latent_coefficient * noisy_latents + prediction_coefficient *
    pred_original_sample`.
    """

    timestep: int
    latent_coefficient: float
    prediction_coefficient: float
    noise_std: float

    def compute_next_latents(
        self, noisy_latents: Tensor, pred_original_sample: Tensor, noise: Tensor
    ) -> Tensor:
        """Return the next latents for standard normal `noise`. All tensors are (B, C, H, W)."""
        return (
            self.latent_coefficient * noisy_latents
            + self.prediction_coefficient * pred_original_sample
            + self.noise_std * noise
        )

    def infer_action(self, noisy_latents: Tensor, next_latents: Tensor) -> Tensor:
        """Return the action: the prediction that gives `next_latents` with zero noise."""
        return (
            next_latents - self.latent_coefficient * noisy_latents
        ) / self.prediction_coefficient

    @property
    def precision(self) -> float:
        """The inverse variance of the action. Undefined if `noise_std` is 0."""
        return (self.prediction_coefficient / self.noise_std) ** 2


def build_ddim_schedule(alphas_cumprod: Tensor, step_count: int, eta: float) -> list[DDIMStep]:
    """Return `step_count` DDIM steps with trailing timestep spacing.

    Args:
        alphas_cumprod: The scheduler's values, of shape (num_train_timesteps,).
        eta: The noise scale. 0 is deterministic. The last step never adds noise.
    """
    timesteps = [round(len(alphas_cumprod) * (1 - i / step_count)) - 1 for i in range(step_count)]
    alpha_prods = [*alphas_cumprod[timesteps].tolist(), 1.0]
    steps = []
    for timestep, alpha_prod_t, alpha_prod_t_prev in zip(
        timesteps, alpha_prods, alpha_prods[1:], strict=False
    ):
        variance = (
            eta**2
            * (1 - alpha_prod_t_prev)
            / (1 - alpha_prod_t)
            * (1 - alpha_prod_t / alpha_prod_t_prev)
        )
        latent_coefficient = (max(1 - alpha_prod_t_prev - variance, 0) / (1 - alpha_prod_t)) ** 0.5
        steps.append(
            DDIMStep(
                timestep,
                latent_coefficient,
                alpha_prod_t_prev**0.5 - latent_coefficient * alpha_prod_t**0.5,
                variance**0.5,
            )
        )
    return steps


class RolloutRequest(NamedTuple):
    """The inputs that determine one sample."""

    prompt: str
    guidance_scale: float
    seed: int
    """Seeds this sample's noise, so that it is independent of its batch and process."""


class RolloutBatch(tuple[RolloutRequest, ...]):
    """Requests that are sampled in the same forward passes."""

    @property
    def prompts(self) -> list[str]:
        return [request.prompt for request in self]

    @property
    def guidance_scales(self) -> list[float]:
        return [request.guidance_scale for request in self]

    def split_by_size(self, batch_size: int) -> list["RolloutBatch"]:
        return [
            RolloutBatch(self[start : start + batch_size])
            for start in range(0, len(self), batch_size)
        ]


@dataclass(frozen=True)
class Rollout:
    """The trajectory of one batch. Each tensor has shape (B, C, H, W)."""

    batch: RolloutBatch
    latents: list[Tensor]
    """The input of each step, followed by the output of the last step."""
    predictions: list[Tensor]
    """The `pred_original_sample` of each step."""


def sample_rollout(
    model: DiffusionModel, batch: RolloutBatch, steps: Sequence[DDIMStep]
) -> Rollout:
    """Run `steps` from seeded noise and return the trajectory, with gradients if enabled."""
    generators = [torch.Generator().manual_seed(request.seed) for request in batch]

    def sample_noise() -> Tensor:
        samples = [torch.randn(model.latent_shape, generator=generator) for generator in generators]
        return torch.stack(samples).to(model.device)

    latents, predictions = [sample_noise()], []
    for step in steps:
        predictions.append(
            model.predict_original_sample(
                latents[-1], step.timestep, batch.prompts, batch.guidance_scales
            )
        )
        latents.append(step.compute_next_latents(latents[-1], predictions[-1], sample_noise()))
    return Rollout(batch, latents, predictions)
