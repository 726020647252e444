"""Caches embeddings on disk, so that the catalog and the user's designs are embedded once."""

import contextlib
import hashlib
import logging
from collections import ChainMap
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors import numpy as safetensors

from ..errors import CopywardError, ImageError
from ..images.boxes import FULL_IMAGE_BOXES, crop_and_resize
from ..images.loading import read_image
from ..progress import ProgressCallback
from ..storage.file_types import append_removal_advice
from ..storage.files import (
    compute_content_hash,
    get_cache_directory,
    write_atomically,
)
from .encoder import Embeddings, ImageTextEncoder, TextEncoder
from .identity import compute_model_cache_key

logger = logging.getLogger(__name__)

# Holds the default models' embeddings of the built-in catalog, which take over a minute on a CPU.
BUNDLED_CACHE_DIRECTORY = Path(__file__).parents[1] / "data"
_CACHE_VERSION = 1  # increment when image loading or the embedding computation changes
_BATCH_SIZE = 32


def embed_with_cache(
    encoder: TextEncoder, texts: Sequence[str], progress: ProgressCallback
) -> Embeddings:
    """Return embeddings of shape (len(texts), D), computing only those that are not cached.

    Use it for catalog texts only: nothing derived from a prompt may be written to disk.
    """
    with _open_cache("texts", encoder.model_name_or_path) as cache:
        missing_texts = [text for text in dict.fromkeys(texts) if _hash_text(text) not in cache]
        for start in range(0, len(missing_texts), _BATCH_SIZE):
            progress("Indexing the catalog (first run only)", start, len(missing_texts))
            batch = missing_texts[start : start + _BATCH_SIZE]
            cache.update(zip(map(_hash_text, batch), encoder.embed_texts(batch), strict=True))
    return np.stack([cache[_hash_text(text)] for text in texts], dtype=np.float32)


@contextlib.contextmanager
def open_file_embedder(encoder: ImageTextEncoder) -> Iterator[Callable[[Path], Embeddings]]:
    """Yield a cached function that returns an image file's embedding, of shape (D,).

    It is meant for images in the user's Copyward directory, and raises `ImageError` or `OSError`
    for an unreadable file.
    """

    def embed_file(path: Path) -> Embeddings:
        if (key := compute_content_hash(path)) not in cache:
            try:
                image = read_image(path)
            except ImageError as error:
                raise ImageError(append_removal_advice(str(error), path)) from error
            cache[key] = encoder.embed_crops(crop_and_resize(image)[None], FULL_IMAGE_BOXES)[0, 0]
        return cache[key]

    with _open_cache("images", encoder.model_name_or_path) as cache:
        yield embed_file


@contextlib.contextmanager
def _open_cache(
    modality: str, model_name_or_path: str
) -> Iterator[MutableMapping[str, Embeddings]]:
    """Yield embeddings by hash. New entries are saved on exit, even after a cancellation."""
    model_hash = _hash_text(compute_model_cache_key(model_name_or_path))
    filename = f"{modality}-v{_CACHE_VERSION}-{model_hash}.safetensors"
    cached = _read_cache_file(get_cache_directory() / filename)
    initial_count = len(cached)
    try:
        yield ChainMap(cached, _read_cache_file(BUNDLED_CACHE_DIRECTORY / filename))
    finally:
        if len(cached) > initial_count:
            logger.debug("Adding %d embeddings to %s", len(cached) - initial_count, filename)
            try:
                write_atomically(get_cache_directory() / filename, safetensors.save(cached))
            except CopywardError as error:
                logger.debug("Could not save the embedding cache: %s", error)


def _read_cache_file(path: Path) -> dict[str, Embeddings]:
    try:
        return safetensors.load(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, SafetensorError) as error:  # the embeddings are then recomputed
        logger.debug("Ignoring the embedding cache %s: %s", path, error)
        return {}


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:24]
