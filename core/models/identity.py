"""Identifies a model, given as a hub id or a local path, in stored records and cache keys.

Audits store `get_model_name` and the content hashes, which are valid on any machine. The training
run id contains `get_model_stat_signatures`. The embedding cache and the library index are keyed by
`compute_model_cache_key`. The generation log stores `get_model_basename`.

Changing a result invalidates what users have stored under it.
"""

from pathlib import Path

from ..storage.files import hash_files
from ..storage.listing import compute_stat_signature, list_files


def get_model_name(model_name_or_path: str | Path) -> str:
    """Return a hub id unchanged, or the last component of a resolved local path."""
    path = _find_local_path(model_name_or_path)
    return path.resolve().name if path else str(model_name_or_path)


def get_model_basename(model_name_or_path: str) -> str:
    """Return a hub id without its publisher, or the last component of a path. Reads no file."""
    return Path(model_name_or_path).name


def normalize_model_name(model_name: str) -> str:
    """Casefold a served model's name, and remove the optional publisher and `:latest` tag."""
    return model_name.casefold().rpartition("/")[2].removesuffix(":latest")


def compute_model_cache_key(model_name_or_path: str) -> str:
    """Return a hub id unchanged, or a hash that changes when a directory is moved or modified."""
    path = _find_local_path(model_name_or_path)
    return compute_stat_signature(path.resolve()) if path and path.is_dir() else model_name_or_path


def get_model_stat_signatures(model_name_or_path: str) -> str | list[tuple[str, int, int]]:
    """Return a hub id unchanged, or the name, size and mtime of each local file.

    Unlike a path, these survive a move; unlike a content hash, they need no file to be read.
    """
    if not (path := _find_local_path(model_name_or_path)):
        return model_name_or_path
    files = filter(Path.is_file, (path / name for name in list_files(path)))
    return [(file.name, file.stat().st_size, int(file.stat().st_mtime)) for file in files]


def hash_model(model_name_or_path: str | Path) -> str:
    """Hash a local checkpoint, or a directory's weights and configs. Return "" for a hub id."""
    if not (path := _find_local_path(model_name_or_path)):
        return ""
    if path.is_dir():
        return hash_files(
            file for file in path.rglob("*") if file.suffix in (".safetensors", ".json")
        )
    return hash_files([path])


def hash_encoder_weights(model_name_or_path: str) -> str:
    """Hash the weights, downloading them if necessary. A hub id and a copy have equal hashes."""
    from .hub import resolve_model_directory  # lazy: huggingface_hub would slow host startup

    return hash_files(resolve_model_directory(model_name_or_path).glob("model*.safetensors"))


def _find_local_path(model_name_or_path: str | Path) -> Path | None:
    path = Path(model_name_or_path).expanduser()
    return path if path.is_dir() or path.is_file() else None
