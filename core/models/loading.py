"""Loads transformers models, selects their device and dtype, and wraps their errors."""

import contextlib
import importlib
import logging
import time
from collections.abc import Hashable, Iterator
from typing import Any, Protocol

import torch
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars
from torch import Tensor, nn
from torch.nn import functional

from ..errors import ModelError, summarize_error
from .encoder import Embeddings
from .hub import TOKENIZER_FILES, resolve_model_directory
from .remote_code import disable_remote_code
from .shared_context import shared_contextmanager

logger = logging.getLogger(__name__)

# diffusers also raises the errors that it logs, and a mismatched LoRA logs one line per layer.
_SILENCED_LOG_LEVELS = {"transformers": logging.ERROR, "diffusers": logging.CRITICAL}


class DeviceManager(Hashable, Protocol):
    """Places models on devices, so that they take part in a host's memory management."""

    def get_dtype(self) -> torch.dtype:
        """Return the dtype in which to load models."""

    def prepare_model(self, model: nn.Module) -> torch.device:
        """Move `model` if necessary, and return its device. Call it before each use.

        It may also change the model's dtype, unless the model has `needs_full_precision`.
        """


class DefaultDeviceManager:
    """The `DeviceManager` for use without a host, which keeps models on the default device."""

    def __init__(self, dtype: torch.dtype | None = None) -> None:
        self._device = get_default_device()
        self._dtype = dtype or get_inference_dtype(self._device)
        logger.debug("Models run on %s as %s", self._device, self._dtype)

    def get_dtype(self) -> torch.dtype:
        return self._dtype

    def prepare_model(self, model: nn.Module) -> torch.device:
        model.to(self._device)
        return self._device


def get_default_device() -> torch.device:
    """Return the first available device among CUDA, MPS and the CPU."""
    if torch.cuda.is_available():
        return torch.device("cuda")
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def get_inference_dtype(device: torch.device) -> torch.dtype:
    """Return a 16-bit dtype if `device` supports one natively, else float32: emulation is slow."""
    if device.type != "cpu":
        return torch.float16
    has_bfloat16 = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    return torch.bfloat16 if has_bfloat16() else torch.float32


def get_gpu_dtype_and_size(
    model: nn.Module, inference_dtype: torch.dtype
) -> tuple[torch.dtype, int]:
    """Return the dtype of `model` on the GPU, and the size of its parameters in bytes."""
    dtype = torch.float32 if hasattr(model, "needs_full_precision") else inference_dtype
    return dtype, dtype.itemsize * sum(parameter.numel() for parameter in model.parameters())


def load_model(class_name: str, model_name_or_path: str, dtype: torch.dtype) -> nn.Module:
    """Return the model `transformers.<class_name>`, loaded from safetensors, frozen, in eval mode.

    Raises:
        ModelError: The model cannot be loaded, or the checkpoint lacks any of its weights.
    """
    model_directory = resolve_model_directory(model_name_or_path)
    start_time = time.monotonic()
    with wrap_model_errors("load", model_name_or_path), silence_transformers() as transformers:
        model, loading_info = getattr(transformers, class_name).from_pretrained(
            model_directory, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
    if loading_info["missing_keys"]:  # randomly initialized weights would make every image clear
        raise ModelError(
            f"{model_name_or_path} lacks weights that {class_name} requires, so it is probably "
            "another architecture. Check the model in settings.toml."
        )
    frozen_model: nn.Module = model.to(dtype).eval().requires_grad_(False)
    log_model_load(model_name_or_path, dtype, start_time)
    return frozen_model


def log_model_load(model_name_or_path: str, dtype: torch.dtype, start_time: float) -> None:
    """Log a load into CPU memory that began at `start_time`, a value of `time.monotonic`."""
    seconds = time.monotonic() - start_time
    logger.debug("Loaded %s on cpu as %s in %.1f s", model_name_or_path, dtype, seconds)


def load_tokenizer(model_name_or_path: str) -> Any:
    """Return the model's tokenizer. Raises `ModelError` if it cannot be loaded."""
    model_directory = resolve_model_directory(model_name_or_path, TOKENIZER_FILES)
    with wrap_model_errors("load", model_name_or_path), silence_transformers() as transformers:
        return transformers.AutoTokenizer.from_pretrained(model_directory, trust_remote_code=False)


@contextlib.contextmanager
def silence_transformers() -> Iterator[Any]:
    """Yield the transformers module, with warnings, progress bars and remote code disabled.

    Loading one tower of a two-tower model is intended, but logs a table of unused weights.
    """
    import transformers

    with _silence_library("transformers"), disable_remote_code("transformers"):
        yield transformers


@contextlib.contextmanager
def silence_diffusers() -> Iterator[None]:
    """Disable the logs, progress bars and remote code of diffusers and of transformers."""
    with silence_transformers(), _silence_library("diffusers"), disable_remote_code("diffusers"):
        yield


@shared_contextmanager
def _silence_library(library: str) -> Iterator[None]:
    """Raise the log level of "transformers" or "diffusers", and disable its progress bars."""
    library_logging = importlib.import_module(f"{library}.utils.logging")
    with contextlib.ExitStack() as exit_stack:
        exit_stack.callback(library_logging.set_verbosity, library_logging.get_verbosity())
        library_logging.set_verbosity(_SILENCED_LOG_LEVELS[library])
        if library_logging.is_progress_bar_enabled():
            # The functions of transformers also switch the progress bars of huggingface_hub.
            if library == "transformers" and are_progress_bars_disabled():
                exit_stack.callback(disable_progress_bars)
            exit_stack.callback(library_logging.enable_progress_bar)
            library_logging.disable_progress_bar()
        yield


def ensure_finite(tensor: Tensor) -> Tensor:
    """Return `tensor` unchanged. Raises `FloatingPointError` if it contains NaN or Inf."""
    if not tensor.isfinite().all():  # NaN exceeds no threshold, so the verdict would be clear
        raise FloatingPointError(f"its output is not finite: NaN or Inf in {tensor.dtype}")
    return tensor


def to_normalized_embeddings(features: Tensor) -> Embeddings:
    """Return finite `features` as a float32 array, L2-normalized along the last axis."""
    return functional.normalize(ensure_finite(features).float(), dim=-1).cpu().numpy()


@contextlib.contextmanager
def wrap_model_errors(action: str, model_name_or_path: str) -> Iterator[None]:
    """Convert any exception in the block to a `ModelError`. `action` is a verb, such as "load".

    Never call a `ProgressCallback` in the block: a cancellation would be converted too.
    """
    try:
        yield
    except ModelError:
        raise
    except torch.cuda.OutOfMemoryError as error:
        raise ModelError(
            f"There was not enough GPU memory to {action} {model_name_or_path}. "
            "Close other programs that use the GPU and run again."
        ) from error
    except Exception as error:
        raise ModelError(
            f"Could not {action} {model_name_or_path} ({summarize_error(error)}). "
            "Run `copyward doctor`, which checks the models and the libraries."
        ) from error
