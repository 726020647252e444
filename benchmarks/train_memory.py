"""Peak tensor memory of each training pass, for SDXL's shapes at 1024 px in fp16.

It uses fake tensors, so it needs no GPU. CUDA's own workspace is not included.
"""

import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from ..core.progress import ProgressCallback
from ..tests.support.random_sdxl import SDXL_IMAGE_SIZE, build_sdxl_networks
from ..training.modeling.lora import CROSS_ATTENTION_KV_PATTERN
from ..training.modeling.tiled_decode import decode_in_tiles


class _PeakMemoryTracker(TorchDispatchMode):
    """Tracks the peak size of storage that operations allocate, excluding weights and views."""

    peak_bytes = _live_bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        input_storage_ids = {id(storage) for storage in _list_storages(args)}
        for storage in (
            output for output in _list_storages(result) if id(output) not in input_storage_ids
        ):
            self._record_allocation(storage.nbytes())
            weakref.finalize(storage, self._record_allocation, -storage.nbytes())
        return result

    def _record_allocation(self, byte_count: int) -> None:
        self._live_bytes += byte_count
        self.peak_bytes = max(self.peak_bytes, self._live_bytes)


def _list_storages(values: Any) -> list[torch.UntypedStorage]:
    return [
        value.untyped_storage() for value in tree_leaves(values) if isinstance(value, torch.Tensor)
    ]


def run_benchmark(data_directory: Path | None, progress: ProgressCallback) -> dict[str, float]:
    torch.set_default_dtype(torch.float16)
    with torch.device("meta"):
        unet, vae = (
            build_sdxl_networks()[network].requires_grad_(False) for network in ("unet", "vae")
        )
        inject_adapter_in_model(LoraConfig(r=8, target_modules=CROSS_ATTENTION_KV_PATTERN), unet)
    with FakeTensorMode():
        for module in (*unet.modules(), *vae.modules()):
            for name, weight in list(module.named_parameters(recurse=False)):
                setattr(
                    module,
                    name,
                    torch.nn.Parameter(torch.empty(weight.shape), weight.requires_grad),
                )
        for network in (unet, vae):
            network.enable_gradient_checkpointing()
        noisy_latents, prompt_embeds = (
            torch.randn(1, 4, SDXL_IMAGE_SIZE // 8, SDXL_IMAGE_SIZE // 8),
            torch.randn(1, 77, 2048),
        )
        added_cond_kwargs = {"text_embeds": torch.randn(1, 1280), "time_ids": torch.randn(1, 6)}

        def run_cfg_step(latents: torch.Tensor) -> torch.Tensor:
            return torch.add(
                *(
                    unet(latents, 500, prompt_embeds, added_cond_kwargs=added_cond_kwargs)[0]
                    for _ in range(2)
                )
            )

        def decode_untiled(latents: torch.Tensor) -> Any:
            return vae.decode(latents)[0]

        def backpropagate_through_decode(decode: Callable[[torch.Tensor], torch.Tensor]) -> None:
            decode(checkpoint(run_cfg_step, noisy_latents, use_reentrant=False)).sum().backward()

        decode_tiled = partial(decode_in_tiles, decode_untiled)

        passes: dict[str, Callable[[], object]] = {
            "ddpo_update": lambda: run_cfg_step(noisy_latents).sum().backward(),
            "decode": lambda: decode_untiled(noisy_latents),
            "decode_in_tiles": lambda: decode_tiled(noisy_latents),
            "backprop_update": lambda: backpropagate_through_decode(decode_untiled),
            "backprop_update_in_tiles": lambda: backpropagate_through_decode(decode_tiled),
        }
        weight_bytes = sum(
            weight.nbytes for network in (unet, vae) for weight in network.parameters()
        )
        metrics = {"weights_gb": weight_bytes / 2**30}
        for name, run_pass in passes.items():
            with _PeakMemoryTracker() as tracker:  # type: ignore[no-untyped-call]
                run_pass()
            metrics[f"{name}_gb"] = tracker.peak_bytes / 2**30
    return metrics
