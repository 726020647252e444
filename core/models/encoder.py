"""Encoder protocols and embedding arithmetic, on NumPy arrays and without torch."""

from collections.abc import Hashable, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ..images.boxes import Boxes

Embeddings = NDArray[np.float32]
"""Embeddings that are L2-normalized along the last axis."""

PATCH_SIZE = 14


class TextEncoder(Hashable, Protocol):
    """Embeds texts. Methods raise `ModelError` if the model cannot be loaded or run."""

    model_name_or_path: str

    def embed_texts(self, texts: Sequence[str]) -> Embeddings:
        """Return L2-normalized embeddings of shape (len(texts), D)."""


class ImageTextEncoder(TextEncoder, Protocol):
    """Embeds images and texts in one space."""

    def load_vision_model(self) -> None:
        """Load the vision model now, instead of on first use."""

    def embed_crops(self, crops: NDArray[np.uint8], windows: Boxes) -> Embeddings:
        """Return embeddings of shape (B, len(windows), D) for `crops` of shape (B, H, W, 3).

        Each crop takes one forward pass, however many `windows` are pooled from it.
        """


class PatchEncoder(Hashable, Protocol):
    """Embeds each patch of an image, so that it can be matched with patches of another."""

    model_name_or_path: str

    def embed_patches(self, crops: Sequence[NDArray[np.uint8]]) -> list[Embeddings]:
        """Return embeddings of shape (rows, columns, D) for each crop of shape (H, W, 3).

        H and W must be multiples of `PATCH_SIZE`.
        """


def l2_normalize(vectors: NDArray[np.floating[Any]]) -> Embeddings:
    """Return `vectors` as float32, scaled to unit length along the last axis."""
    norms = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.asarray(vectors / norms, dtype=np.float32)


def compute_mean_similarity(vectors: Embeddings) -> float:
    """Return the mean cosine similarity of each row of (N, D) `vectors` to the others' centroid."""
    return float((vectors * l2_normalize(vectors.sum(axis=0) - vectors)).sum(axis=1).mean())
