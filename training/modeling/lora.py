"""Inject a PEFT LoRA adapter into the UNet, and access its weights."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import Tensor

StateDict = Mapping[str, Tensor]
"""Tensors by name. A LoRA's are `<module>.lora_down.weight` and `<module>.lora_up.weight`."""

# The layers that read the prompt. Training only these changes what words mean, without affecting
# image quality.
CROSS_ATTENTION_KV_PATTERN = r".*attn2\.to_[kv]"
ALL_ATTENTION_PATTERN = r".*attn[12]\.to_(k|v|q|out\.0)"


class LoRAAdapter:
    """A LoRA on the layers that match the regex `target_modules`. `alpha` 0 means `rank`."""

    def __init__(self, unet: Any, target_modules: str, rank: int, alpha: float, seed: int) -> None:
        self.rank, self.alpha = rank, alpha or rank
        config = LoraConfig(r=rank, lora_alpha=self.alpha, target_modules=target_modules)
        inject_adapter_in_model(config, unet)
        self.layers: dict[str, Any] = {
            name: module for name, module in unet.named_modules() if isinstance(module, LoraLayer)
        }
        self._weights: dict[str, Tensor] = {}
        generator = torch.Generator().manual_seed(seed)
        for name, layer in self.layers.items():
            # Keep the LoRA in float32, because half precision rounds small updates to zero.
            down, up = (
                projection["default"].float().weight for projection in (layer.lora_A, layer.lora_B)
            )
            down.data.copy_(torch.randn(down.shape, generator=generator) / rank)
            self._weights |= {f"{name}.lora_down.weight": down, f"{name}.lora_up.weight": up}

    @property
    def parameters(self) -> list[Tensor]:
        return list(self._weights.values())

    def copy_weights(self) -> StateDict:
        """Return a detached CPU copy of the LoRA weights."""
        return {
            name: weight.detach().to("cpu", copy=True) for name, weight in self._weights.items()
        }

    def load_weights(self, weights: StateDict) -> None:
        """Copy `weights`, with the keys of `copy_weights`, into the adapter."""
        for name, weight in self._weights.items():
            weight.data.copy_(weights[name])

    @contextlib.contextmanager
    def disable_adapter(self) -> Iterator[None]:
        """Disable the LoRA and gradients, to run the base model without a second copy."""
        self._set_enabled(False)
        try:
            with torch.no_grad():
                yield
        finally:
            self._set_enabled(True)

    def _set_enabled(self, enabled: bool) -> None:
        for layer in self.layers.values():
            layer.enable_adapters(enabled)


def has_nonzero_update(weights: StateDict) -> bool:
    """Return whether any `lora_up` weight has changed from its initial value of zero."""
    return any(weight.any() for name, weight in weights.items() if ".lora_up." in name)
