"""Measure GPU memory, and emulate a smaller GPU on a large one."""

import contextlib
import gc
from collections.abc import Iterator
from unittest.mock import patch

import torch

from ..core.errors import CopywardError

BYTES_PER_GB = 2**30
_RESERVED_GB = 1  # used by the CUDA context and a desktop


def get_gpu_memory_gb() -> float:
    """Return the GPU's total memory, rounded. Raises `CopywardError` without CUDA."""
    if not torch.cuda.is_available():
        raise CopywardError("This benchmark needs a CUDA GPU.")
    return float(round(torch.cuda.get_device_properties(0).total_memory / BYTES_PER_GB))


@contextlib.contextmanager
def limit_gpu_memory(size_gb: float) -> Iterator[None]:
    """Limit PyTorch's allocations, and `mem_get_info`, to those of a GPU with `size_gb`."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    usable_bytes, total_bytes = (
        int((size_gb - _RESERVED_GB) * BYTES_PER_GB),
        torch.cuda.mem_get_info()[1],
    )

    def get_memory_info(device: object = None) -> tuple[int, int]:
        return usable_bytes - torch.cuda.memory_reserved(), int(size_gb * BYTES_PER_GB)

    torch.cuda.set_per_process_memory_fraction(min(usable_bytes / total_bytes, 1.0))
    try:
        with patch("torch.cuda.mem_get_info", get_memory_info):
            yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def read_and_reset_peak_memory_gb() -> float:
    """Return the peak tensor memory since the previous call."""
    peak_gb = torch.cuda.max_memory_allocated() / BYTES_PER_GB
    torch.cuda.reset_peak_memory_stats()
    return peak_gb
