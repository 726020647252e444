"""The allowlist of the user's own designs, which suppresses repeated false positives."""

from collections.abc import Collection, Sequence
from functools import lru_cache, partial
from pathlib import Path

from PIL import Image

from ..errors import ImageError
from ..images.discovery import list_images
from ..images.hashing import compute_pixel_hash
from ..images.loading import read_image
from ..images.tiling import compute_layout
from ..models.embedding_cache import open_file_embedder
from ..models.encoder import Embeddings, ImageTextEncoder
from ..progress import ProgressCallback
from ..storage.files import write_atomically
from ..storage.image_encoding import encode_png
from ..storage.settings_directory import get_allowlist_directory
from .detector import DetectionResult, Detector

# Only the same design in a similar image reaches this cosine similarity. Two images of one
# character are usually less similar, so allowlisting a look-alike does not allow the character.
_SAME_DESIGN_SIMILARITY = 0.95
_MIN_ALLOWED_CONFIDENCE = 0.1
_CACHED_DESIGN_COUNT = 64


def add_to_allowlist(image: Image.Image) -> Path:
    """Save `image` in the allowlist directory, named by its pixel hash, and return its path."""
    path = get_allowlist_directory() / f"{compute_pixel_hash(image)[:16]}.png"
    write_atomically(path, encode_png(image))
    return path


class DesignAllowlist:
    """Matches tiles against the images in the allowlist directory.

    Raises:
        ImageError: If an allowlisted image cannot be read.
    """

    def __init__(
        self, detector: Detector, encoder: ImageTextEncoder, progress: ProgressCallback
    ) -> None:
        self._detector = detector
        # Computed on demand: detection costs six encoder passes or more, and matches are rare.
        self._detect_design = lru_cache(_CACHED_DESIGN_COUNT)(partial(_detect_file, detector))
        self._embeddings = {}
        allowlist_directory = get_allowlist_directory()
        paths = list_images(allowlist_directory)
        try:
            with open_file_embedder(encoder) as embed_file:
                for completed_count, path in enumerate(paths):
                    progress("Learning your designs", completed_count, len(paths))
                    self._embeddings[path] = embed_file(path)
        except (ImageError, OSError) as error:
            raise ImageError(
                f"Cannot read one of your own designs in {allowlist_directory}: {error}"
            ) from error

    def get_allowed_ids(
        self, tile_results: Sequence[DetectionResult], selected_ids: Collection[str]
    ) -> list[set[str]]:
        """Return, for each tile, the character ids that are also detected in a matching design.

        Tiles are matched separately, so a design in one panel allows no character in another.
        """
        design_results = [
            design_result
            for path, embedding in self._embeddings.items()
            if any(self._is_same_design(embedding, tile_result) for tile_result in tile_results)
            # Crops depend on the selection, so the design must be checked with the same one.
            for design_result in self._detect_design(path, frozenset(selected_ids))
        ]
        return [
            {
                detection.character_id
                for design_result in design_results
                if self._is_same_design(design_result.embedding, tile_result)
                for detection in design_result.detections
                if detection.confidence >= _MIN_ALLOWED_CONFIDENCE
            }
            for tile_result in tile_results
        ]

    def _is_same_design(self, embedding: Embeddings, tile_result: DetectionResult) -> bool:
        return (
            self._detector.compute_subject_similarity(embedding, tile_result.embedding)
            >= _SAME_DESIGN_SIMILARITY
        )


def _detect_file(
    detector: Detector, path: Path, selected_ids: Collection[str]
) -> list[DetectionResult]:
    image = read_image(path)
    return list(detector.detect_tiles(image, compute_layout(image), selected_ids))
