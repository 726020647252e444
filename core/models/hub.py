"""Resolves a model name or path to a local directory, downloading from the hub if necessary."""

import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import constants, snapshot_download
from huggingface_hub.errors import HFValidationError
from safetensors import SafetensorError, safe_open

from ..errors import ModelError, summarize_error
from ..storage.file_retry import retry_while_locked
from ..storage.files import discard_file
from .shared_context import shared_contextmanager

logger = logging.getLogger(__name__)

WEIGHT_FILES = ("config.json", "model*.safetensors")
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
TEXT_MODEL_FILES = WEIGHT_FILES + TOKENIZER_FILES
OPEN_CLIP_FILES = ("open_clip_config.json", "open_clip_model.safetensors")
DEFAULT_ALLOW_PATTERNS = ("*.json", "*.jinja", "*.model", "*.txt", "model*.safetensors")
_IGNORE_PATTERNS = ["onnx/*", "openvino/*"]  # exports for other runtimes
_MAX_ETAG_TIMEOUT_SECONDS = 24 * 3600


@shared_contextmanager
def limit_etag_timeout() -> Iterator[None]:
    """Clamp `HF_HUB_ETAG_TIMEOUT` in the block. A huge value overflows, and fails every download.

    The `etag_timeout` argument cannot do this, because the environment variable overrides it.
    """
    previous_timeout = constants.HF_HUB_ETAG_TIMEOUT
    constants.HF_HUB_ETAG_TIMEOUT = min(previous_timeout, _MAX_ETAG_TIMEOUT_SECONDS)
    try:
        yield
    finally:
        constants.HF_HUB_ETAG_TIMEOUT = previous_timeout


def resolve_model_directory(
    model_name_or_path: str,
    required_patterns: Sequence[str] = WEIGHT_FILES,
    allow_patterns: Sequence[str] = DEFAULT_ALLOW_PATTERNS,
) -> Path:
    """Return the directory of a model's files. The network is used only for missing files.

    Args:
        model_name_or_path: A hub id or a local directory.
        required_patterns: Glob patterns that must each match a file of a complete download.
        allow_patterns: Glob patterns of the files to download.

    Raises:
        ModelError: The name is invalid, a local file is corrupt, or the download failed.
    """
    return find_local_model_directory(
        model_name_or_path, required_patterns, allow_patterns
    ) or _download_model(model_name_or_path, required_patterns, allow_patterns)


def find_local_model_directory(
    model_name_or_path: str, required_patterns: Sequence[str], allow_patterns: Sequence[str]
) -> Path | None:
    """Return the model's directory without using the network, or None if it needs a download.

    Raises:
        ModelError: The name is invalid, or a file in the user's own directory is corrupt.
    """
    if (local_directory := Path(model_name_or_path).expanduser()).is_dir():
        if corrupt_files := _find_corrupt_files(local_directory):
            raise ModelError(
                f"{corrupt_files[0]} is truncated or corrupt. Copy or download it again."
            )
        return local_directory
    cached_directory = _find_cached_snapshot(model_name_or_path, allow_patterns)
    if cached_directory and not (
        find_missing_files(cached_directory, required_patterns)
        or _find_corrupt_files(cached_directory)
    ):
        return cached_directory
    return None


def find_missing_files(model_directory: Path, required_patterns: Sequence[str]) -> list[str]:
    """Return the required patterns and weight shards that match no file in `model_directory`."""
    # Older tokenizer formats are accepted instead of tokenizer.json.
    if any(model_directory.glob("vocab.*")) or any(model_directory.glob("*.model")):
        required_patterns = [name for name in required_patterns if name != "tokenizer.json"]
    index_path = model_directory / "model.safetensors.index.json"
    is_sharded = (
        index_path.exists()
        and _is_valid_file(index_path)
        and not (model_directory / "model.safetensors").exists()
    )
    shard_names = (
        json.loads(index_path.read_bytes()).get("weight_map", {}).values() if is_sharded else ()
    )
    return [
        name
        for name in dict.fromkeys([*required_patterns, *shard_names])
        if not any(model_directory.glob(name))
    ]


def _find_cached_snapshot(model_name_or_path: str, allow_patterns: Sequence[str]) -> Path | None:
    try:
        return _fetch_snapshot(model_name_or_path, allow_patterns, local_files_only=True)
    except HFValidationError as error:
        raise ModelError(
            f"The model {model_name_or_path} is neither a local directory nor a hub id. "
            "Check it in settings.toml."
        ) from error
    except OSError:
        return None


def _download_model(
    model_name_or_path: str, required_patterns: Sequence[str], allow_patterns: Sequence[str]
) -> Path:
    logger.debug("Downloading %s", model_name_or_path)
    try:
        # Download the weights last, so that their presence implies that of the other files.
        model_directory = _fetch_snapshot(
            model_name_or_path,
            [name for name in allow_patterns if not name.endswith(".safetensors")],
        )
        # huggingface_hub treats any existing file as complete.
        for path in _find_corrupt_files(model_directory):
            logger.debug("Deleting the corrupt file %s", path)
            retry_while_locked(path.resolve().unlink)
            discard_file(path)  # removes the symlink, if it was one
        model_directory = _fetch_snapshot(model_name_or_path, allow_patterns)
    except Exception as error:  # the hub's errors differ between versions and HTTP libraries
        raise _build_download_error(model_name_or_path, summarize_error(error)) from error
    # Offline, older versions of huggingface_hub return an incomplete snapshot without an error.
    corrupt_names = [path.name for path in _find_corrupt_files(model_directory)]
    if invalid_names := find_missing_files(model_directory, required_patterns) + corrupt_names:
        raise _build_download_error(
            model_name_or_path, f"{invalid_names[0]} is missing or incomplete"
        )
    return model_directory


def _build_download_error(model_name_or_path: str, cause: str) -> ModelError:
    return ModelError(
        f"The model {model_name_or_path} is not a local directory and could not be downloaded "
        f"({cause}). Check the name, the internet connection and the free disk space, then run "
        "again: completed files are kept. docs/install.md says how to work offline."
    )


def _fetch_snapshot(model_name_or_path: str, allow_patterns: Sequence[str], **options: Any) -> Path:
    options |= {"allow_patterns": list(allow_patterns), "ignore_patterns": _IGNORE_PATTERNS}
    with limit_etag_timeout():
        return Path(snapshot_download(model_name_or_path, **options))


def _find_corrupt_files(model_directory: Path) -> list[Path]:
    """Return the invalid JSON and safetensors files.

    Hidden files are skipped, because macOS writes a `._NAME` sidecar for each file that it copies.
    """
    paths = (*model_directory.glob("[!.]*.json"), *model_directory.glob("[!.]*.safetensors"))
    return [path for path in paths if path.is_file() and not _is_valid_file(path)]


def _is_valid_file(path: Path) -> bool:
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        else:
            with safe_open(path, "numpy"):  # compares the file's length with its header
                pass
    except (SafetensorError, ValueError):
        return False
    except OSError as error:
        raise ModelError(
            f"Cannot read {path} ({summarize_error(error)}). Check the disk."
        ) from error
    return True
