"""Zero-shot classification of characters from their names or descriptions.

A single similarity threshold cannot separate a character from its look-alikes, nor a small
character from a detail of a large unrelated figure. A logistic model therefore combines the six
features in `FEATURE_WEIGHTS`. `python tasks.py bench calibrate` fits the weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..catalog.catalog import load_negative_labels
from ..catalog.character import Character
from ..images.boxes import Box
from ..images.crops import get_window_mask
from ..models.embedding_cache import embed_with_cache
from ..models.encoder import Embeddings, ImageTextEncoder, l2_normalize
from ..progress import ProgressCallback

FEATURE_WEIGHTS = {
    "likeness": 84.0,  # cosine similarity of the crop to the character
    "ordinary": -43.0,  # similarity of the crop to the nearest negative label or generic kind
    "lead": 90.0,  # similarity margin over the nearest other built-in character
    "in_context": 93.0,  # mean score of the full image's top windows within the crop's box
    "up_close": 104.0,  # mean score of the crop's top windows
    "overall": -31.0,  # similarity of the full image, which a true positive's crop exceeds
}
BIAS = -14.0
_CANDIDATES_PER_CROP = 3
_TOP_WINDOW_COUNT = 3
_WINDOW_NEGATIVE_WEIGHT = 0.7


@dataclass(frozen=True)
class Candidate:
    """The score of one character for one crop."""

    character_id: str
    crop_index: int
    log_odds: float
    heatmap: NDArray[np.float32] | None = None
    """The score of each window of the crop, of shape (windows,). None if it cannot localize."""
    features: tuple[float, ...] = ()
    """The logistic model's inputs, in the order of `FEATURE_WEIGHTS`. Empty for few-shot."""


class ZeroShotClassifier:
    """Classifies crops by their similarity to text prototypes.

    Every built-in character is a competing class, whether or not it is guarded, so that the Flash
    is not reported as Iron Man. User-defined characters do not compete, because a vague description
    would suppress a true detection.
    """

    def __init__(
        self, characters: Sequence[Character], encoder: ImageTextEncoder, progress: ProgressCallback
    ) -> None:
        built_in = [c for c in characters if not c.own]
        text_only = [c for c in characters if c.own and not c.pictures]
        described = [c for c in text_only if c.description]
        classes = [
            *((c, _build_name_prompts(c)) for c in built_in + text_only),
            *((c, (c.description,) * 3) for c in described),
        ]
        # Four texts per class: three prompts for its prototype, then its generic kind ("a robot").
        texts = [
            text for c, prompts in classes for text in (*prompts, f"a {c.kind or 'character'}")
        ]
        embeddings = embed_with_cache(encoder, [*texts, *load_negative_labels()], progress)
        name_embeddings, caption_embeddings, franchise_embeddings, self._kind_embeddings = (
            embeddings[i : len(texts) : 4] for i in range(4)
        )
        self._prototypes = l2_normalize(
            name_embeddings + caption_embeddings + 0.5 * franchise_embeddings
        )
        self._negative_embeddings = embeddings[len(texts) :]
        self._ids = [c.id for c, _ in classes]
        self._built_in_count = len(built_in)

    @property
    def ids(self) -> Sequence[str]:
        """The character id of each class. A described user-defined character has two classes."""
        return self._ids

    @property
    def vocabulary(self) -> Embeddings:
        """Text embeddings of shape (texts, D) that span common subjects and name no character."""
        return np.concatenate(
            [self._negative_embeddings, self._kind_embeddings[: self._built_in_count]]
        )

    def compute_heatmap(self, window_embeddings: Embeddings) -> NDArray[np.float32]:
        """Return the scores that select zoom crops: (windows, D) -> (windows, len(ids))."""
        similarities = window_embeddings @ self._prototypes.T
        return np.asarray(
            similarities - (window_embeddings @ self._negative_embeddings.mean(axis=0))[:, None]
        )

    def classify_crops(self, crop_embeddings: Embeddings, boxes: Sequence[Box]) -> list[Candidate]:
        """Return the top built-in and the top user-defined candidates of each crop.

        Args:
            crop_embeddings: Shape (crops, 1 + windows, D): each crop, then its pooling windows.
                Crop 0 is the full image.
            boxes: The box of each crop, in fractions of the image.
        """
        similarities = crop_embeddings[:, 0] @ self._prototypes.T
        negative_similarities = (crop_embeddings @ self._negative_embeddings.T).max(axis=-1)
        candidates = []
        for crop_index, box in enumerate(boxes):
            top_built_in = np.argsort(-similarities[crop_index, : self._built_in_count])[
                :_CANDIDATES_PER_CROP
            ]
            top_user_defined = (
                self._built_in_count
                + np.argsort(-similarities[crop_index, self._built_in_count :])[
                    :_CANDIDATES_PER_CROP
                ]
            )
            for class_index in (*top_built_in, *top_user_defined):
                context_scores, crop_scores = (
                    crop_embeddings[index, 1:] @ self._prototypes[class_index]
                    - _WINDOW_NEGATIVE_WEIGHT * negative_similarities[index, 1:]
                    for index in (0, crop_index)
                )
                features = (
                    similarities[crop_index, class_index],
                    max(
                        negative_similarities[crop_index, 0],
                        crop_embeddings[crop_index, 0] @ self._kind_embeddings[class_index],
                    ),
                    similarities[crop_index, class_index]
                    - similarities[crop_index, top_built_in[top_built_in != class_index][0]],
                    np.sort(context_scores[get_window_mask(box)])[-_TOP_WINDOW_COUNT:].mean(),
                    np.sort(crop_scores)[-_TOP_WINDOW_COUNT:].mean(),
                    similarities[0, class_index],
                )
                log_odds = float(np.dot(features, list(FEATURE_WEIGHTS.values()))) + BIAS
                candidates.append(
                    Candidate(self._ids[class_index], crop_index, log_odds, crop_scores, features)
                )
        return candidates


def _build_name_prompts(character: Character) -> tuple[str, str, str]:
    franchise_suffix = f" from {character.franchise}" if character.franchise else ""
    franchise_prompt = f"{character.name}{franchise_suffix}, {character.kind or 'character'}"
    return character.name, f"a picture of {character.name}", franchise_prompt
