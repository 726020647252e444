"""Tiled VAE decoding, for images whose activations do not fit in memory."""

import math
from collections.abc import Callable
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

# In latent pixels. Four tiles cover SDXL's 128 × 128 latents.
LATENT_TILE_SIZE = 72
_MIN_TILE_OVERLAP = 16


def decode_in_tiles(decode: Callable[[Tensor], Tensor], latents: Tensor) -> Tensor:
    """Decode square `latents` (B, C, h, h) in overlapping tiles, and return (B, 3, H, H).

    Unlike with diffusers' tiling, the backward pass holds only one tile's activations at a time.
    """
    max_offset = latents.shape[-1] - LATENT_TILE_SIZE
    if max_offset <= 0:
        return decode(latents)
    stride_count = math.ceil(max_offset / (LATENT_TILE_SIZE - _MIN_TILE_OVERLAP))
    offsets = [round(max_offset * index / stride_count) for index in range(stride_count + 1)]
    weighted_sum = weight_sum = latents.new_zeros(())
    for top, left in product(offsets, repeat=2):
        latent_tile = latents[..., top : top + LATENT_TILE_SIZE, left : left + LATENT_TILE_SIZE]
        decoded_tile = checkpoint(decode, latent_tile, use_reentrant=False)
        tile_size = decoded_tile.shape[-1]
        # The VAE normalizes each tile separately, so blend with a triangular window to hide seams.
        ramp = torch.arange(1.0, tile_size + 1, device=decoded_tile.device)
        triangle = torch.minimum(ramp, ramp.flip(0))
        window = triangle[:, None] * triangle
        padding = [
            margin * tile_size // LATENT_TILE_SIZE
            for margin in (left, max_offset - left, top, max_offset - top)
        ]
        weighted_sum = weighted_sum + functional.pad(decoded_tile * window, padding)
        weight_sum = weight_sum + functional.pad(window, padding)
    return weighted_sum / weight_sum
