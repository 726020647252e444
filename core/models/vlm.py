"""Runs a vision-language chat model with transformers 4.49 or newer."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from PIL import Image
from torch import nn
from transformers import AutoModelForImageTextToText, AutoProcessor

from .loading import DeviceManager, log_model_load, wrap_model_errors
from .remote_code import disable_remote_code


class _CancellationError(BaseException):
    """Wraps an exception from `check_cancelled`, so that `wrap_model_errors` does not catch it."""


class VisionLanguageModel:
    """A chat model and its processor. Loading and generation raise `ModelError` on failure."""

    def __init__(self, model_directory: Path, dtype: torch.dtype) -> None:
        self._model_path = str(model_directory)
        start_time = time.monotonic()
        with (
            wrap_model_errors("load the vision model", self._model_path),
            disable_remote_code("transformers"),
        ):
            self._processor = AutoProcessor.from_pretrained(
                model_directory, trust_remote_code=False
            )
            self._model = AutoModelForImageTextToText.from_pretrained(
                model_directory, torch_dtype=dtype, use_safetensors=True, trust_remote_code=False
            ).eval()
        log_model_load(self._model_path, dtype, start_time)

    def generate_answer(
        self,
        text: str,
        image: Image.Image | None,
        max_tokens: int,
        device_manager: DeviceManager,
        check_cancelled: Callable[[], None],
        **processor_options: bool,
    ) -> tuple[str, bool]:
        """Return the greedily decoded answer, and whether it was truncated at `max_tokens`.

        `check_cancelled` is called before each layer, and cancels generation by raising.
        """
        image_content = [{"type": "image"}] if image else []
        messages = [{"role": "user", "content": [*image_content, {"type": "text", "text": text}]}]
        with (
            _poll_cancellation(self._model, check_cancelled),
            wrap_model_errors("run", self._model_path),
        ):
            device = device_manager.prepare_model(self._model)
            chat_prompt = self._processor.apply_chat_template(messages, add_generation_prompt=True)
            bos_token = self._processor.tokenizer.bos_token
            inputs = self._processor(
                text=[chat_prompt],
                images=[[image]] if image else None,
                add_special_tokens=not (bos_token and chat_prompt.startswith(bos_token)),
                return_tensors="pt",
                **processor_options,
            ).to(device=device, dtype=self._model.dtype)
            with torch.inference_mode(), disable_remote_code("transformers"):
                tokens = self._model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)
            new_tokens = tokens[0, inputs["input_ids"].shape[1] :]
            return self._processor.decode(new_tokens, skip_special_tokens=True), len(
                new_tokens
            ) >= max_tokens


@contextlib.contextmanager
def _poll_cancellation(model: nn.Module, check_cancelled: Callable[[], None]) -> Iterator[None]:
    """Call `check_cancelled` before each layer: on a CPU, the first token can take a minute."""

    def forward_pre_hook(layer: nn.Module, inputs: object) -> None:
        try:
            check_cancelled()
        except Exception as error:
            raise _CancellationError(error) from None

    with contextlib.ExitStack() as exit_stack:
        for module in model.modules():
            if isinstance(module, nn.ModuleList):
                for layer in module:
                    exit_stack.callback(layer.register_forward_pre_hook(forward_pre_hook).remove)
        try:
            yield
        except _CancellationError as cancellation:
            raise cancellation.args[0] from None
