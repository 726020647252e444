"""Random weights through which every input still affects the output image."""

import torch
from comfy.taesd.taesd import TAESD


@torch.no_grad()
def randomize_weights(module):
    """Initialize `module` in place with variance-preserving weights, and return it.

    ComfyUI's layers start as uninitialized memory.
    """
    generator = torch.Generator().manual_seed(0)
    for name, weight in module.named_parameters():
        if weight.squeeze().ndim > 1:
            weight.copy_(torch.randn(weight.shape, generator=generator) / weight[0].numel() ** 0.5)
        else:
            weight.fill_(0 if name.endswith(("bias", "shift")) else 1)
    return module


@torch.no_grad()
def build_random_taesd(channels, latent_scale):
    """Return a random TAESD for latents of magnitude `latent_scale`.

    An untrained denoiser removes no noise, so its latents are large.
    """
    taesd = randomize_weights(TAESD(latent_channels=channels))
    taesd.vae_scale.fill_(1 / latent_scale)
    # Centered on mid-gray, so that few pixels are clipped.
    taesd.taesd_decoder[-1].bias.fill_(0.5)
    taesd.taesd_decoder[-1].weight.mul_(0.3)
    return taesd
