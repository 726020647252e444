"""Few-shot classification of characters from their reference images."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..catalog.character import Character
from ..errors import ImageError
from ..models.embedding_cache import open_file_embedder
from ..models.encoder import Embeddings, ImageTextEncoder, compute_mean_similarity, l2_normalize
from ..progress import ProgressCallback
from .zero_shot import Candidate

_VARIANCE_REGULARIZER = 3e-4
_SIMILARITY_MARGIN = 0.09  # a match may be this far below the references' mean similarity
_MAX_REFERENCE_SIMILARITY = 0.97  # so near-duplicate references still accept other poses
_LOG_ODDS_PER_COSINE = 40
_CANDIDATES_PER_CROP = 3


class TextSubspace:
    """A soft projection onto the principal components of text embeddings.

    Image embeddings also encode properties such as framing and grain. Keeping only the directions
    in which `vocabulary`, of shape (texts, D), varies leaves mostly the subject.
    """

    def __init__(self, vocabulary: Embeddings) -> None:
        _, singular_values, components = np.linalg.svd(
            vocabulary - vocabulary.mean(axis=0), full_matrices=False
        )
        variance = singular_values**2 / len(vocabulary)
        self._basis = components.T * (variance / (variance + _VARIANCE_REGULARIZER))

    def project_embeddings(self, embeddings: Embeddings) -> Embeddings:
        """Project embeddings of shape (..., D) to L2-normalized ones of shape (..., components)."""
        return l2_normalize(embeddings @ self._basis)


class FewShotClassifier:
    """A nearest-prototype classifier with one similarity threshold per character.

    Args:
        references: For each character id, image embeddings of shape (images, D).
        subspace: The subspace in which similarities are computed.
    """

    def __init__(self, references: Mapping[str, Embeddings], subspace: TextSubspace) -> None:
        self._subspace = subspace
        self.ids = list(references)
        projected = [subspace.project_embeddings(embeddings) for embeddings in references.values()]
        self._prototypes = np.stack(
            [l2_normalize(embeddings.sum(axis=0)) for embeddings in projected]
        )
        self._similarity_thresholds = np.array(
            [
                min(compute_mean_similarity(embeddings), _MAX_REFERENCE_SIMILARITY)
                - _SIMILARITY_MARGIN
                for embeddings in projected
            ]
        )

    def compute_heatmap(self, window_embeddings: Embeddings) -> NDArray[np.float32]:
        """Return similarities to the prototypes: (windows, D) -> (windows, len(ids))."""
        return np.asarray(self._subspace.project_embeddings(window_embeddings) @ self._prototypes.T)

    def classify_crops(self, crop_embeddings: Embeddings) -> list[Candidate]:
        """Return each crop's top candidates, for input of shape (crops, 1 + windows, D)."""
        crop_margins = self.compute_heatmap(crop_embeddings[:, 0]) - self._similarity_thresholds
        return [
            Candidate(self.ids[index], crop_index, float(margins[index]) * _LOG_ODDS_PER_COSINE)
            for crop_index, margins in enumerate(crop_margins)
            for index in np.argsort(-margins)[:_CANDIDATES_PER_CROP]
        ]


def embed_references(
    characters: Sequence[Character], encoder: ImageTextEncoder, progress: ProgressCallback
) -> dict[str, Embeddings]:
    """Return each character's reference image embeddings, of shape (images, D), by id.

    Raises:
        ImageError: If a reference image cannot be read.
    """
    references = {}
    with open_file_embedder(encoder) as embed_file:
        for completed_count, character in enumerate(characters):
            progress("Learning your characters", completed_count, len(characters))
            try:
                references[character.id] = np.stack(
                    [embed_file(Path(path)) for path in character.pictures]
                )
            except (ImageError, OSError) as error:
                raise ImageError(
                    f"Cannot read a reference image of {character.name}: {error}"
                ) from error
    return references
