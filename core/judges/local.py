"""Send chat requests to a transformers model in this process."""

import io
import time
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from pathlib import Path

import torch
from PIL import Image

from ..background import POLL_INTERVAL_SECONDS, run_cancellable
from ..config.endpoints import EndpointProfile
from ..errors import ModelError
from ..models.hub import TEXT_MODEL_FILES, resolve_model_directory
from ..models.loading import DefaultDeviceManager, DeviceManager
from ..models.vlm import VisionLanguageModel
from .chat import ChatRequest, ChatResponse, format_timeout_message


class _GenerationTimeoutError(Exception):
    """Generation exceeded the profile's `timeout`."""


class LocalChatClient:
    """A `ChatClient` that generates on the calling thread, so cancellation stops the model."""

    def __init__(self, profile: EndpointProfile, device_manager: DeviceManager | None) -> None:
        self._profile = profile
        self._device_manager = device_manager or DefaultDeviceManager()

    def send_requests(
        self, requests: Sequence[ChatRequest], on_progress: Callable[[int], None]
    ) -> list[ChatResponse]:
        """Generate responses in order. A model error or timeout also fails the later requests."""
        responses: list[ChatResponse] = []
        try:
            model_directory = run_cancellable(self._resolve_model_directory, lambda: on_progress(0))
            model = _load_model(model_directory, self._device_manager.get_dtype())
            for request in requests:
                responses.append(
                    self._generate_response(model, request, partial(on_progress, len(responses)))
                )
        except ModelError as error:
            error_message = f"is not working. {error}"
        except _GenerationTimeoutError:
            error_message = format_timeout_message(self._profile.timeout)
        else:
            return responses
        return responses + [ChatResponse(error_message=error_message)] * (
            len(requests) - len(responses)
        )

    def _resolve_model_directory(self) -> Path:
        try:
            return resolve_model_directory(self._profile.local_model, TEXT_MODEL_FILES)
        except ModelError as error:
            raise ModelError(
                f"Its model {self._profile.local_model} is not a directory here and could not be "
                "downloaded. Check `local_model` in endpoints.toml and the internet connection."
            ) from error

    def _generate_response(
        self, model: VisionLanguageModel, request: ChatRequest, report_progress: Callable[[], None]
    ) -> ChatResponse:
        report_progress()
        start_time = last_report_time = time.monotonic()

        def check_cancelled() -> None:
            nonlocal last_report_time
            now = time.monotonic()
            if now - start_time > self._profile.timeout:
                raise _GenerationTimeoutError
            if now - last_report_time > POLL_INTERVAL_SECONDS:
                last_report_time = now
                report_progress()

        image = Image.open(io.BytesIO(request.image_jpeg)) if request.image_jpeg else None
        max_tokens = self._profile.max_tokens
        text, is_truncated = model.generate_answer(
            request.text, image, max_tokens, self._device_manager, check_cancelled
        )
        return ChatResponse(text=text, is_truncated=is_truncated)


def clear_cache() -> None:
    """Release the cached model."""
    _load_model.cache_clear()


@lru_cache(maxsize=1)
def _load_model(model_directory: Path, dtype: torch.dtype) -> VisionLanguageModel:
    return VisionLanguageModel(model_directory, dtype)
