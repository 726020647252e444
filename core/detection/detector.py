"""The character detector: one encoder pass per tile, then zoom crops at the heatmap's peaks."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from PIL import Image
from scipy.special import expit, logit

from ..catalog.character import Character
from ..images.boxes import (
    FULL_IMAGE_BOX,
    Box,
    compute_box_area,
    compute_overlap_ratio,
    crop_and_resize,
    map_box_to_image,
)
from ..images.crops import POOLING_WINDOWS, find_peak_region, select_zoom_crops
from ..images.panels import get_area, get_aspect_ratio
from ..images.tiling import Tile, TileLayout
from ..models.encoder import Embeddings, ImageTextEncoder
from ..progress import ProgressCallback
from .few_shot import FewShotClassifier, TextSubspace, embed_references
from .zero_shot import Candidate, ZeroShotClassifier

_MAX_ZOOM_CROPS = 5
_MAX_FEW_SHOT_ZOOM_CROPS = 2  # additional: the few-shot heatmap has a different scale
_TILE_SIZE_PER_ZOOM_CROP = 160  # pixels
_MAX_ZOOM_ASPECT_RATIO = 4
_REGION_THRESHOLD = 0.35
_TIGHT_REGION_THRESHOLD = 0.5
SUPPRESSION_LOGIT_MARGIN = 2.5  # in log-odds


@dataclass(frozen=True)
class Detection:
    """One possible occurrence of a character. A character can have several."""

    character_id: str
    confidence: float
    box: Box


@dataclass(frozen=True)
class DetectionResult:
    """The detector's output for one image or tile."""

    detections: list[Detection]
    """All detections before thresholding, in descending order of confidence."""
    embedding: Embeddings
    """The L2-normalized embedding of the full image or tile, of shape (D,)."""


class Detector:
    """Detects characters zero-shot from text, and few-shot from reference images.

    Raises:
        ImageError: If a character's reference image cannot be read.
        ModelError: If `encoder` cannot be loaded.
    """

    def __init__(
        self, characters: Iterable[Character], encoder: ImageTextEncoder, progress: ProgressCallback
    ) -> None:
        detectable = [c for c in characters if c.is_guarded_in_images]
        self._encoder = encoder
        self._base_ids = {c.id: c.variant_of for c in detectable if c.variant_of}
        self._zero_shot = ZeroShotClassifier(detectable, encoder, progress)
        references = embed_references([c for c in detectable if c.pictures], encoder, progress)
        self._few_shot = FewShotClassifier(references, self._text_subspace) if references else None
        # Fail early: with cached text embeddings, a missing model would only raise after sampling.
        encoder.load_vision_model()

    @cached_property
    def _text_subspace(self) -> TextSubspace:
        return TextSubspace(self._zero_shot.vocabulary)

    def detect_tiles(
        self,
        image: Image.Image,
        layout: TileLayout,
        selected_ids: Collection[str],
        use_zoom_crops: bool = True,
    ) -> Iterator[DetectionResult]:
        """Yield one result for each of `layout.tiles`, with boxes in fractions of `image`.

        Without `use_zoom_crops`, a tile costs one encoder pass and small characters are missed.
        """
        for tile in layout.tiles:
            zoom_crop_count = _count_zoom_crops(tile) if use_zoom_crops else 0
            result = self.detect_characters(tile.crop_image(image), selected_ids, zoom_crop_count)
            detections = [
                replace(d, box=map_box_to_image(tile.box, d.box)) for d in result.detections
            ]
            yield replace(result, detections=detections)

    def detect_characters(
        self,
        image: Image.Image,
        selected_ids: Collection[str],
        zoom_crop_count: int = _MAX_ZOOM_CROPS,
    ) -> DetectionResult:
        """Detect the characters of `selected_ids` in an image that holds a single scene."""
        crop_embeddings, boxes, candidates = self.compute_candidates(
            image, selected_ids, zoom_crop_count
        )
        max_log_odds: dict[str, float] = {}
        detections = []
        for candidate in sorted(candidates, key=lambda candidate: -candidate.log_odds):
            # Crop 0, the full image, localizes a small character poorly. A more confident zoom
            # crop tightens its region, and a much more confident one suppresses it.
            cutoff = max_log_odds.get(candidate.character_id, -np.inf) - SUPPRESSION_LOGIT_MARGIN
            if candidate.crop_index or candidate.log_odds > cutoff:
                has_better_zoom_crop = (
                    not candidate.crop_index and candidate.character_id in max_log_odds
                )
                threshold = _TIGHT_REGION_THRESHOLD if has_better_zoom_crop else _REGION_THRESHOLD
                region = _locate_candidate(candidate, boxes[candidate.crop_index], threshold)
                detections.append(
                    Detection(candidate.character_id, float(expit(candidate.log_odds)), region)
                )
            max_log_odds.setdefault(candidate.character_id, candidate.log_odds)
        return DetectionResult(detections, crop_embeddings[0, 0])

    def compute_subject_similarity(self, first: Embeddings, second: Embeddings) -> float:
        """Return the cosine similarity, in the text subspace, of two embeddings of shape (D,)."""
        project = self._text_subspace.project_embeddings
        return float(project(first) @ project(second))

    def compute_candidates(
        self,
        image: Image.Image,
        selected_ids: Collection[str],
        zoom_crop_count: int = _MAX_ZOOM_CROPS,
    ) -> tuple[Embeddings, list[Box], list[Candidate]]:
        """Embed the full image and its zoom crops, and classify each crop.

        Returns:
            The embeddings, of shape (crops, 1 + windows, D), each crop's box, and the candidates
            whose character is in `selected_ids`. Crop 0 is the full image.
        """
        zero_shot_indices = self._find_selected_indices(self._zero_shot.ids, selected_ids)
        few_shot = self._few_shot
        few_shot_indices = self._find_selected_indices(
            few_shot.ids if few_shot else (), selected_ids
        )

        crop_embeddings, boxes = self._embed_crops(image, [FULL_IMAGE_BOX]), [FULL_IMAGE_BOX]
        if zoom_crop_count and zero_shot_indices:
            boxes += select_zoom_crops(
                self._zero_shot.compute_heatmap(crop_embeddings[0, 1:])[:, zero_shot_indices],
                zoom_crop_count,
            )
        if zoom_crop_count and few_shot and few_shot_indices:
            few_shot_crop_count = math.ceil(
                zoom_crop_count * _MAX_FEW_SHOT_ZOOM_CROPS / _MAX_ZOOM_CROPS
            )
            boxes += select_zoom_crops(
                few_shot.compute_heatmap(crop_embeddings[0, 1:])[:, few_shot_indices],
                few_shot_crop_count,
            )
        if boxes[1:]:
            crop_embeddings = np.concatenate([crop_embeddings, self._embed_crops(image, boxes[1:])])

        candidates = (
            self._zero_shot.classify_crops(crop_embeddings, boxes) if zero_shot_indices else []
        )
        candidates += (
            few_shot.classify_crops(crop_embeddings) if few_shot and few_shot_indices else []
        )
        variants = [c for c in candidates if c.character_id in self._base_ids]
        candidates += [replace(c, character_id=self._base_ids[c.character_id]) for c in variants]
        return crop_embeddings, boxes, [c for c in candidates if c.character_id in selected_ids]

    def _find_selected_indices(
        self, ids: Sequence[str], selected_ids: Collection[str]
    ) -> list[int]:
        """Return the indices of the `ids` that are selected, or are a variant of one that is."""
        return [
            index
            for index, character_id in enumerate(ids)
            if character_id in selected_ids or self._base_ids.get(character_id, "") in selected_ids
        ]

    def _embed_crops(self, image: Image.Image, boxes: Sequence[Box]) -> Embeddings:
        """Return embeddings of shape (len(boxes), 1 + windows, D): the crop, then its windows."""
        pixels = np.stack([crop_and_resize(image, box) for box in boxes])
        return self._encoder.embed_crops(pixels, POOLING_WINDOWS)


def _count_zoom_crops(tile: Tile) -> int:
    """Return the zoom crop budget of `tile`. A small tile has less detail, so it gets fewer."""
    if tile.is_overview and get_aspect_ratio(tile.pixel_box) > _MAX_ZOOM_ASPECT_RATIO:
        return 0  # zoom crops would have the same extreme aspect ratio
    if tile.box == FULL_IMAGE_BOX:
        return _MAX_ZOOM_CROPS
    return min(
        round(math.sqrt(get_area(tile.pixel_box)) / _TILE_SIZE_PER_ZOOM_CROP), _MAX_ZOOM_CROPS
    )


def _locate_candidate(candidate: Candidate, crop_box: Box, threshold: float) -> Box:
    """Return the image box around the heatmap's peak, or `crop_box` if there is no heatmap."""
    if candidate.heatmap is None:
        return crop_box
    peak_index = int(candidate.heatmap.argmax())
    return map_box_to_image(crop_box, find_peak_region(candidate.heatmap, peak_index, threshold))


def merge_tile_detections(
    tiles: Sequence[Tile],
    detections: Sequence[Sequence[Detection]],
    thresholds: Mapping[str, float],
) -> list[Detection]:
    """Merge the `detections` of all `tiles`, in descending order of confidence.

    An overview tile localizes a character poorly. Its detection is dropped if a tile inside it also
    reaches the character's threshold, unless the overview is much more confident of a much larger
    region: the inner tile then contains only part of the character.

    Args:
        tiles: The tiles of one image.
        detections: One sequence for each tile, with boxes in fractions of the image.
        thresholds: The confidence threshold of each character id.
    """
    tile_detections = [
        detection
        for tile, detections_in_tile in zip(tiles, detections, strict=True)
        if not tile.is_overview
        for detection in detections_in_tile
    ]
    confirmed = [d for d in tile_detections if d.confidence >= thresholds[d.character_id]]

    def is_superseded(detection: Detection, overview: Tile) -> bool:
        return any(
            other.character_id == detection.character_id
            and compute_overlap_ratio(other.box, overview.box) > 0.9
            and (
                compute_box_area(detection.box) <= 2 * compute_box_area(other.box)
                or logit(other.confidence) > logit(detection.confidence) - SUPPRESSION_LOGIT_MARGIN
            )
            for other in confirmed
        )

    overview_detections = [
        detection
        for tile, detections_in_tile in zip(tiles, detections, strict=True)
        if tile.is_overview
        for detection in detections_in_tile
        if not is_superseded(detection, tile)
    ]
    return sorted(
        [*tile_detections, *overview_detections], key=lambda detection: -detection.confidence
    )
