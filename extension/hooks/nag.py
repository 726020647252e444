"""Normalized Attention Guidance (NAG) in the host's UNet, which steers without CFG."""

from typing import Any

import torch
from modules import devices, prompt_parser, sd_unet, shared
from torch import Tensor, nn

from ...core.nag import NAGHook, list_cross_attention_layers


def find_cross_attention_layers() -> list[nn.Module]:
    """Return the UNet's cross-attention layers. Empty for TensorRT or a transformer like Flux."""
    model = shared.sd_model
    if getattr(sd_unet, "current_unet", None):
        return []
    denoiser = model.forge_objects.unet.model if hasattr(model, "forge_objects") else model.model
    return list_cross_attention_layers(denoiser.diffusion_model)


class WebUINAGHook(NAGHook):
    """Guides cross-attention outputs away from `negative_terms`. `size` is (width, height)."""

    def __init__(self, negative_terms: str, nag_level: int, size: tuple[int, int]) -> None:
        prompts = prompt_parser.SdConditioning([negative_terms], width=size[0], height=size[1])
        with devices.autocast():
            conditioning = shared.sd_model.get_learned_conditioning(prompts)
        super().__init__(_get_token_embeddings(conditioning), nag_level, "context")
        self._last_negative_token: Tensor | None = None

    def set_negative_conditioning(self, negative_conditioning: Any) -> None:
        """Store the negative prompt's last token embedding, which identifies its batch rows."""
        self._last_negative_token = (
            None
            if negative_conditioning is None
            else _get_token_embeddings(negative_conditioning)[0, -1]
        )

    def __call__(self, layer: nn.Module, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        """Return the guided `output` of shape (B, N, C). Negative-prompt rows are unchanged."""
        context = kwargs.get(self._context_keyword)
        if context is None or context.shape[-1] != self._negative_context.shape[-1]:  # refiner
            return output
        guided_output = super().__call__(layer, args, kwargs, output)
        if self._last_negative_token is None:
            return guided_output
        # Hosts batch positive and negative rows in many orders, so identify them by embedding.
        is_negative = (context == self._last_negative_token.to(context)).all(dim=-1).any(dim=-1)
        return torch.where(is_negative[:, None, None], output, guided_output)


def _get_token_embeddings(conditioning: Any) -> Tensor:
    """Return the (B, T, D) token embeddings from SD 1.5's tensor or SDXL's dict."""
    embeddings: Tensor = (
        conditioning["crossattn"] if isinstance(conditioning, dict) else conditioning
    )
    return embeddings
