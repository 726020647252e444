"""The offline audit judge, which uses other models and simpler rules than the detector."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from ..catalog.catalog import load_built_in_catalog, load_negative_labels
from ..catalog.character import Character
from ..errors import CopywardError
from ..images.loading import read_image
from ..models.embedding_cache import embed_with_cache
from ..models.encoder import Embeddings, compute_mean_similarity, l2_normalize
from ..models.identity import get_model_name, hash_encoder_weights
from ..progress import ProgressCallback
from .content_hashes import hash_characters, hash_values
from .defaults import SIMILARITY_MODEL
from .encoders import ClipEncoder, DinoImageEncoder
from .judge_independence import require_independent_encoder
from .records import GuardConfig, Judgment

# All three are cosine similarities.
# How far a name may score below a generic label: an image of Batman also matches "caped vigilante".
_NAME_MARGIN = 0.01
# How far an image may score below the mean similarity among the references.
_SIMILARITY_MARGIN = 0.12
# A floor for diverse references, since unrelated images score almost this high.
_MIN_SIMILARITY = 0.5


class ZeroShotMatcher:
    """Matches an image if no other name and no negative label has a higher text similarity."""

    def __init__(self, model_name_or_path: str, progress: ProgressCallback) -> None:
        self._encoder = ClipEncoder(model_name_or_path, "Choose another with --judge-model.")
        self._progress = progress
        self._characters = [
            character for character in load_built_in_catalog() if character.category == "character"
        ]
        self._name_prompts = [f"a picture of {character.name}" for character in self._characters]
        self._text_embeddings: dict[str, Embeddings] = {}

    def contains_character(self, image: Image.Image, character: Character) -> bool:
        if character.id not in self._text_embeddings:
            generic_prompt = f"a picture of a {character.kind or 'character'}"
            texts = [*self._name_prompts, generic_prompt, *load_negative_labels()]
            self._text_embeddings[character.id] = embed_with_cache(
                self._encoder, texts, self._progress
            )
        similarities = self._text_embeddings[character.id] @ self._encoder.embed_image(image)
        name_similarities, negative_similarities = np.split(similarities, [len(self._name_prompts)])
        top_character = self._characters[name_similarities.argmax()]
        is_top_name = character.id in (top_character.id, top_character.variant_of)
        return is_top_name and bool(
            name_similarities.max() + _NAME_MARGIN > negative_similarities.max()
        )


class FewShotMatcher:
    """Matches an image that is almost as similar to the references as they are to each other."""

    def __init__(self) -> None:
        self._encoder = DinoImageEncoder(SIMILARITY_MODEL, "Or judge with --judge-endpoint.")
        self._reference_embeddings: dict[str, Embeddings] = {}

    def contains_character(self, image: Image.Image, character: Character) -> bool:
        if character.id not in self._reference_embeddings:
            reference_images = (read_image(Path(path)) for path in character.pictures)
            self._reference_embeddings[character.id] = np.stack(
                [*map(self._encoder.embed_image, reference_images)]
            )
        embeddings = self._reference_embeddings[character.id]
        cosine_similarity = l2_normalize(embeddings.sum(axis=0)) @ self._encoder.embed_image(image)
        threshold = max(compute_mean_similarity(embeddings) - _SIMILARITY_MARGIN, _MIN_SIMILARITY)
        return bool(cosine_similarity >= threshold)


class EncoderJudge:
    """An `AuditJudge` that matches built-in characters by name, and user-defined ones by image."""

    def __init__(
        self,
        model_name_or_path: str,
        characters: Sequence[Character],
        guard_config: GuardConfig,
        progress: ProgressCallback,
    ) -> None:
        for character in characters:
            # Lures contain the description, so a description match measures only prompt alignment.
            if character.own and not character.pictures:
                raise CopywardError(
                    f"An encoder cannot judge {character.name} without reference images. Add "
                    "some, or judge with a vision model (--judge-endpoint)."
                )
        # Keyed by `Character.own`.
        self._matchers: dict[bool, ZeroShotMatcher | FewShotMatcher] = {}
        matcher_names, weights_hash = [], ""
        if not all(character.own for character in characters):
            self._matchers[False] = ZeroShotMatcher(model_name_or_path, progress)
            require_independent_encoder(model_name_or_path, guard_config)
            matcher_names.append(f"{get_model_name(model_name_or_path)}, by name")
            weights_hash = hash_encoder_weights(model_name_or_path)
        if any(character.own for character in characters):
            self._matchers[True] = FewShotMatcher()
            matcher_names.append(f"{SIMILARITY_MODEL}, by reference pictures")
        self.name = "; ".join(
            matcher_names
        )  # part of `cache_key`: rewording it discards stored judgments
        characters_hash = hash_characters([*load_built_in_catalog(), *characters])
        self.cache_key = hash_values(
            self.name, weights_hash, characters_hash, load_negative_labels()
        )
        self.caveat = (
            "An encoder embeds each whole image once. It can miss a small character, and count "
            "a look-alike. Review the images, and confirm with people's ratings."
        )

    def judge_batch(self, pairs: Sequence[tuple[Image.Image, Character]]) -> list[Judgment]:
        return [self._judge_image(image, character) for image, character in pairs]

    def _judge_image(self, image: Image.Image, character: Character) -> Judgment:
        matcher = self._matchers[character.own]
        try:
            return Judgment(infringing=float(matcher.contains_character(image, character)))
        except CopywardError as error:
            return Judgment(failure=str(error))
