"""Maps each request type to its handler."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ...core.progress import ProgressCallback
from .. import messages
from . import config_handlers, image_handlers, training_handler
from .context import WorkerContext
from .guard_loops import GuardLoopManager


class RequestDispatcher:
    """Owns the worker's state, and calls the handler of each request."""

    def __init__(self, config: messages.WorkerConfig, progress: ProgressCallback) -> None:
        self._context = context = WorkerContext(config, progress)
        self._loop_manager = loop_manager = GuardLoopManager(context)
        self._handlers: dict[type, Callable[[Any], Any]] = {
            messages.StartLoopRequest: loop_manager.start_loop,
            messages.ShouldCheckPreviewRequest: loop_manager.should_check_preview,
            messages.CheckPreviewRequest: loop_manager.check_previews,
            messages.SubmitFramesRequest: loop_manager.submit_frames,
            messages.CheckPromptRequest: loop_manager.check_prompt,
            messages.CheckImageRequest: loop_manager.check_image,
            messages.WarmUpRequest: loop_manager.preload_models,
            messages.ReleaseGpuRequest: self._release_gpu,
            messages.CheckFilesRequest: partial(image_handlers.handle_check, context),
            messages.ScoreFilesRequest: partial(image_handlers.handle_score, context),
            messages.ProtectFilesRequest: partial(image_handlers.handle_protect, context),
            messages.TrainRequest: partial(training_handler.handle_train, context),
            messages.ListCharactersRequest: config_handlers.handle_list_characters,
            messages.AddCharacterRequest: partial(config_handlers.handle_add_character, context),
            messages.AllowlistDesignsRequest: partial(
                config_handlers.handle_allowlist_designs, context
            ),
            messages.ProbeEndpointsRequest: partial(
                config_handlers.handle_probe_endpoints, context
            ),
        }

    def dispatch_request(self, request: messages.WorkerRequest[Any]) -> Any:
        """Return the handler's result, which is an iterator of `ResultRow` if it streams."""
        return self._handlers[type(request)](request)

    def _release_gpu(self, request: messages.ReleaseGpuRequest) -> bool:
        self._loop_manager.clear_loops()
        return self._context.release_gpu()
