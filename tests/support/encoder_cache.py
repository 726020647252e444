"""Caches the real image encoder's outputs on disk, because many tests check the same pixels.

The encoder is most of the suite's time on a CPU. It is still loaded and moved to its device on
every call. The cache key includes the encoder's output for a fixed probe image, so a change to
the weights, the dtype, a library or the pooling code invalidates the cache.
"""

import contextlib
import hashlib
import os
from unittest import mock

import numpy as np
import platformdirs
import torch

# Beside the downloaded models, so that all clones share it.
_DIRECTORY = platformdirs.user_cache_path("copyward-tests", appauthor=False) / "crop-embeddings"
_PROBE_BOXES = np.array([[0, 0, 1, 1], [0.2, 0.1, 0.7, 0.6]], dtype=np.float32)


def patch_encoder(encoder_class):
    """Return a patcher, to be used as a context manager or with `start` and `stop`."""
    embed_uncached = encoder_class.embed_crops
    probe_hashes = {}
    _DIRECTORY.mkdir(parents=True, exist_ok=True)

    def embed_cached(encoder, crops, boxes):
        if torch.cuda.is_available() or os.path.isdir(encoder.model_name_or_path):  # noqa: PTH112
            return embed_uncached(encoder, crops, boxes)
        model_key = encoder.model_name_or_path, encoder._device_manager.get_dtype()
        if model_key not in probe_hashes:
            probe = np.random.default_rng(0).integers(256, size=crops[:1].shape, dtype=np.uint8)
            output = embed_uncached(encoder, probe, _PROBE_BOXES)
            probe_hashes[model_key] = hashlib.sha256(output.tobytes()).digest()
        prefix = probe_hashes[model_key] + boxes.tobytes()
        paths = [_DIRECTORY / hashlib.sha256(prefix + crop.tobytes()).hexdigest() for crop in crops]
        embeddings = list(map(_load_array, paths))
        if missing := [index for index, embedding in enumerate(embeddings) if embedding is None]:
            computed = embed_uncached(encoder, crops[missing], boxes)
            for index, embedding in zip(missing, computed, strict=True):
                embeddings[index] = embedding
                with contextlib.suppress(OSError), paths[index].open("wb") as file:
                    np.save(file, embedding)
        else:
            encoder._device_manager.prepare_model(encoder._vision_model)
        return np.stack(embeddings)

    return mock.patch.object(encoder_class, "embed_crops", embed_cached)


def _load_array(path):
    """Return None if the file is absent, or another process has not finished writing it."""
    with contextlib.suppress(OSError, ValueError, EOFError):
        return np.load(path)
    return None
