"""State shared by the request handlers: device manager, progress callback and path sandbox."""

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from ...core.checks.context import CheckContext
from ...core.options import CheckOptions
from ...core.progress import ProgressCallback
from ..messages import WorkerConfig
from .path_sandbox import PathSandbox

if TYPE_CHECKING:
    from .device_manager import WorkerDeviceManager


class WorkerContext:
    """Shared handler state. `device_manager`, which imports torch, is created on first use."""

    def __init__(self, config: WorkerConfig, progress: ProgressCallback) -> None:
        self.progress = progress
        self.path_sandbox = PathSandbox(config)
        self._device = config.device

    @cached_property
    def device_manager(self) -> "WorkerDeviceManager":
        self.progress("Loading models (downloaded on first use)", 0, 1)
        from .device_manager import WorkerDeviceManager

        return WorkerDeviceManager(self._device)

    def create_check_context(self, check_options: CheckOptions) -> CheckContext:
        """Return a `CheckContext`, with `check_options.references` resolved by the sandbox."""
        references = check_options.references.strip() and str(
            self.path_sandbox.resolve_readable_path(check_options.references)
        )
        return CheckContext(
            replace(check_options, references=references), self.progress, self.device_manager
        )

    def release_gpu(self) -> bool:
        """Move any loaded models to the CPU. Return whether CUDA is initialized."""
        return "device_manager" in vars(self) and self.device_manager.release_gpu()
