"""The run's `Accelerator`, and data parallelism over the processes of `accelerate launch`.

All processes keep the same weights and control flow, and only the samples are sharded.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState, PartialState
from accelerate.utils import GradScalerKwargs, gather_object, patch_environment

from ..core.models.loading import get_default_device
from ..core.options import TrainOptions
from .modeling.memory import resolve_training_dtype

T = TypeVar("T")
R = TypeVar("R")

_INITIAL_LOSS_SCALE = 2.0**12
# `accelerate launch` exports these from the user's configuration. They would rescale the loss,
# enable TF32, or require a model that accelerate has wrapped.
_LAUNCHER_OVERRIDES = {
    "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "1",
    "ACCELERATE_DYNAMO_BACKEND": "no",
    "ACCELERATE_USE_DEEPSPEED": "false",
    "ACCELERATE_USE_FSDP": "false",
    "ACCELERATE_USE_MEGATRON_LM": "false",
}


@contextlib.contextmanager
def open_accelerator(options: TrainOptions) -> Iterator[Accelerator]:
    """Yield an `Accelerator` for one run. It has a `scaler` if the run's dtype is float16."""
    with _isolate_accelerate_state():
        with patch_environment(**_LAUNCHER_OVERRIDES):
            device = PartialState(cpu=get_default_device().type == "cpu").device
            is_fp16 = resolve_training_dtype(options, device) == torch.float16
            accelerator = Accelerator(
                mixed_precision="fp16" if is_fp16 and device.type == "cuda" else "no",
                kwargs_handlers=[GradScalerKwargs(init_scale=_INITIAL_LOSS_SCALE)],
            )
        # accelerate has no scaler for the CPU, and its older releases reject fp16 on MPS. The only
        # scaler of torch 2.1, which AUTOMATIC1111 pins, is CUDA's.
        if is_fp16 and not accelerator.scaler and hasattr(torch.amp, "GradScaler"):
            accelerator.scaler = torch.amp.GradScaler(device.type, _INITIAL_LOSS_SCALE)
        yield accelerator


@contextlib.contextmanager
def _isolate_accelerate_state() -> Iterator[None]:
    """Clear accelerate's singletons, and restore them on exit.

    Otherwise the first `Accelerator` fixes the precision of every later one in the process.
    """
    states = [cls._shared_state for cls in (PartialState, AcceleratorState, GradientState)]
    saved_states = [dict(state) for state in states]
    for state in states:
        state.clear()
    try:
        yield
    finally:
        for state, saved_state in zip(states, saved_states, strict=True):
            state.clear()
            state.update(saved_state)


def get_local_shard(accelerator: Accelerator, items: Sequence[T]) -> list[T]:
    """Return this process's items, assigned round-robin. The list may be empty."""
    return list(items[accelerator.process_index :: accelerator.num_processes])


def gather_results(accelerator: Accelerator, local_results: Sequence[R]) -> list[R]:
    """Return all processes' results, in the order of the items before `get_local_shard`."""
    indices = get_local_shard(accelerator, range(accelerator.num_processes * len(local_results)))
    indexed_results = gather_object(list(zip(indices, local_results, strict=True)))
    return [result for _, result in sorted(indexed_results, key=lambda pair: pair[0])]


def map_and_gather(
    accelerator: Accelerator, items: Sequence[T], function: Callable[[T], R]
) -> list[R]:
    """Apply `function` to each item on one process, and return all results on every process."""
    local_results = [function(item) for item in get_local_shard(accelerator, items)]
    return gather_results(accelerator, local_results)


def run_on_main_process(accelerator: Accelerator, function: Callable[[], R]) -> R:
    """Call `function` on the main process only, and return its result on every process."""
    return map_and_gather(accelerator, [None], lambda _: function())[0]
