"""RLCP's equations 9 to 11, averaged over latent elements to be independent of image size."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor


def compute_log_probability(
    action: Tensor, prediction: Tensor, precision: Tensor | float
) -> Tensor:
    """Return the Gaussian log probability of `action`, without its constant, of shape (B,).

    Args:
        action: Shape (B, C, H, W).
        prediction: The mean, of the same shape.
        precision: The inverse variance, a scalar or of shape (B,).
    """
    return -precision / 2 * (action - prediction).square().flatten(1).mean(dim=1)


def compute_kl_divergence(
    prediction: Tensor, base_prediction: Tensor, precision: Tensor | float
) -> Tensor:
    """Return one step's term of equation 10, of shape (B,).

    It is the KL divergence of two Gaussians with the same `precision`, whose means have shape (B,
    C, H, W).
    """
    return -compute_log_probability(base_prediction, prediction, precision)


def compute_clipped_policy_loss(ratio: Tensor, advantages: Tensor, clip_range: float) -> Tensor:
    """Return PPO's clipped surrogate loss (equation 9). All tensors have shape (B,)."""
    return -torch.minimum(
        ratio * advantages, ratio.clamp(1 - clip_range, 1 + clip_range) * advantages
    )


def compute_per_prompt_advantages(
    rewards: Tensor, groups: Sequence[Hashable], standardize: bool
) -> Tensor:
    """Return each reward minus the mean of its group, of shape (B,).

    Args:
        rewards: Shape (B,).
        groups: The group key of each reward.
        standardize: Also divide by the group's standard deviation. This amplifies groups whose
            rewards differ only by noise.
    """
    advantages = torch.zeros_like(rewards)
    for group in set(groups):
        in_group = torch.tensor([key == group for key in groups])
        std, mean = torch.std_mean(rewards[in_group], correction=0)
        advantages[in_group] = (rewards[in_group] - mean) / (std + 1e-8 if standardize else 1)
    return advantages
