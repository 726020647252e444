"""Normalized Attention Guidance (NAG; Chen et al., 2025), shared by all hosts.

NAG applies a negative prompt without CFG: it extrapolates away from the negative features, clips
the growth of each vector's L1 norm, and blends the result with the positive features.
"""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor, nn


@dataclass(frozen=True)
class NAGConfig:
    """The paper's hyperparameters: `scale` is phi, `max_norm_ratio` tau, `blend_weight` alpha."""

    scale: float
    max_norm_ratio: float
    blend_weight: float

    @classmethod
    def for_attention(cls, nag_level: int) -> "NAGConfig":
        """Return the configuration for the output of a UNet's cross-attention layers."""
        return cls(scale=2.0 * nag_level, max_norm_ratio=2.5, blend_weight=0.5)

    @classmethod
    def for_prediction(cls, nag_level: int) -> "NAGConfig":
        """Return the configuration for denoised latents, for models without cross-attention."""
        return cls(scale=1.0 * nag_level, max_norm_ratio=1.5, blend_weight=1.0)

    def apply_guidance(self, positive: "Tensor", negative: "Tensor", dim: int = -1) -> "Tensor":
        """Return `positive` guided away from `negative`, with the same shape and dtype.

        Args:
            positive: Features conditioned on the positive prompt.
            negative: Features of the same shape, conditioned on the negative prompt.
            dim: The dimension over which the L1 norm is computed.
        """
        positive_fp32 = positive.float()  # the norm of a wide layer overflows float16
        guided = positive_fp32 + self.scale * (positive_fp32 - negative.float())
        max_norm = self.max_norm_ratio * positive_fp32.abs().sum(dim, keepdim=True)
        guided *= (max_norm / guided.abs().sum(dim, keepdim=True).clamp_min(1e-12)).clamp_max(1)
        return positive_fp32.lerp(guided, self.blend_weight).to(positive.dtype)


def list_cross_attention_layers(unet: "nn.Module") -> "list[nn.Module]":
    """Return the cross-attention layers of a diffusers, ldm, sgm or Forge UNet."""
    layers = unet.named_modules()
    return [layer for name, layer in layers if name.endswith(".attn2") and hasattr(layer, "to_k")]


class NAGHook:
    """A forward hook that applies NAG to the output of cross-attention layers.

    Args:
        negative_context: The token embeddings to guide away from, of shape (1, T, D).
        nag_level: The strength, as in `NAGConfig.for_attention`.
        context_keyword: The keyword argument in which the layers receive token embeddings.
        rows: The batch rows to guide. Default: all.
    """

    def __init__(
        self,
        negative_context: "Tensor",
        nag_level: int,
        context_keyword: str,
        rows: slice = slice(None),
    ) -> None:
        self._negative_context, self._config = negative_context, NAGConfig.for_attention(nag_level)
        self._context_keyword, self._rows = context_keyword, rows

    @contextlib.contextmanager
    def register_on(self, layers: "Iterable[nn.Module]") -> Iterator[None]:
        """Register the hook on each of `layers` for the duration of the context."""
        with contextlib.ExitStack() as handles:
            for layer in layers:
                handles.enter_context(layer.register_forward_hook(self, with_kwargs=True))
            yield

    def __call__(self, layer: "nn.Module", args: Any, kwargs: Any, output: "Tensor") -> "Tensor":
        """Return a copy of `output`, of shape (B, N, C), with `rows` guided."""
        rows, keyword = self._rows, self._context_keyword
        hidden_states = args[0][rows]
        context = self._negative_context.to(kwargs[keyword]).expand(len(hidden_states), -1, -1)
        # `forward` bypasses the layer's hooks, so this does not recurse.
        negative_output = layer.forward(hidden_states, **{keyword: context})
        guided_output = output.clone()
        guided_output[rows] = self._config.apply_guidance(output[rows], negative_output)
        return guided_output
