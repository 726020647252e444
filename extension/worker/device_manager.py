"""Places the worker's models on a GPU whose memory the WebUI manages without knowing of them."""

import contextlib
import timeit
from collections.abc import Iterator
from weakref import WeakSet

import torch
from torch import nn

from ...core.models.loading import get_gpu_dtype_and_size, get_inference_dtype

_CPU = torch.device("cpu")
_RESERVED_MEMORY_BYTES = 2**30


class WorkerDeviceManager:
    """A `DeviceManager` that uses the GPU if it has enough free memory, and otherwise the CPU."""

    def __init__(self, device: str) -> None:
        self._device = torch.device(device)
        self._dtype = get_inference_dtype(self._device)
        # The hosts' torch versions cannot report native bf16 support on a CPU, so measure it.
        if self._dtype is torch.float32 and 2 * _measure_matmul_seconds(
            torch.bfloat16
        ) < _measure_matmul_seconds(torch.float32):
            self._dtype = torch.bfloat16
        self._gpu_models: WeakSet[nn.Module] = WeakSet()

    def get_dtype(self) -> torch.dtype:
        return self._dtype

    def prepare_model(self, model: nn.Module) -> torch.device:
        """Move `model` to the GPU if it fits, and return the device on which it runs."""
        if model in self._gpu_models:
            return self._device
        if self._device.type != "cpu":
            dtype, size_bytes = get_gpu_dtype_and_size(model, self._dtype)
            if self._has_free_memory(size_bytes):
                self._gpu_models.add(model.to(self._device, dtype))
                return self._device
        if self._dtype is torch.float16:  # slow or unsupported on a CPU
            model.float()
        return _CPU

    @contextlib.contextmanager
    def force_cpu(self) -> Iterator[None]:
        """Keep models that are prepared inside this context on the CPU."""
        device, self._device = self._device, _CPU
        try:
            yield
        finally:
            self._device = device

    def release_gpu(self) -> bool:
        """Move all models to the CPU. Return whether the CUDA context still holds memory."""
        while self._gpu_models:
            self._gpu_models.pop().to(_CPU)
        torch.cuda.empty_cache()
        return bool(torch.cuda.is_initialized())

    def _has_free_memory(self, size_bytes: int) -> bool:
        if self._device.type != "cuda":
            return True
        try:
            free_bytes, _ = torch.cuda.mem_get_info(self._device.index)
        except RuntimeError:  # not enough memory to create a CUDA context
            return False
        return free_bytes > size_bytes + _RESERVED_MEMORY_BYTES


def _measure_matmul_seconds(dtype: torch.dtype) -> float:
    """Return the best of five CPU timings of a 512 x 512 matrix product in `dtype`."""
    matrix = torch.ones(512, 512, dtype=dtype)
    return min(timeit.repeat(lambda: nn.functional.linear(matrix, matrix), number=1, repeat=5))
