"""Fit the weights in `core/detection/zero_shot.py` on the calibration split."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy.optimize import minimize

from ..core.catalog.catalog import load_built_in_catalog
from ..core.config.settings import Settings
from ..core.detection.detector import Detector
from ..core.detection.zero_shot import FEATURE_WEIGHTS
from ..core.images.boxes import compute_overlap_ratio
from ..core.models import get_image_encoder
from ..core.progress import ProgressCallback
from . import BENCHMARK_CHARACTER_IDS
from .detection_cases import DetectionCase, generate_detection_cases

# Loss weights, relative to 1 for a missed character.
_FALSE_POSITIVE_COST = 1.5
_EXTRA_CHARACTER_COST = 0.3
_FEATURE_SCALE = 100  # similarities differ by hundredths

Example = tuple[list[tuple[float, ...]], bool, float]
"""One character in one image: each crop's features, whether it is present, and the loss weight."""


def run_benchmark(data_directory: Path, progress: ProgressCallback) -> dict[str, float]:
    """Return the feature weights and bias of a weighted logistic regression."""
    encoder = get_image_encoder(Settings().picture_model, None)
    detector = Detector(load_built_in_catalog(), encoder, progress)
    crop_features, labels, costs = zip(
        *_generate_examples(
            detector, list(generate_detection_cases(data_directory, True)), progress
        ),
        strict=True,
    )
    features = np.concatenate(crop_features) * _FEATURE_SCALE
    example_offsets = np.cumsum([0, *map(len, crop_features[:-1])])
    signs = np.where(labels, -1, 1)

    def compute_loss(weights: np.ndarray) -> float:
        # One matching crop flags a character, so only its best crop is scored.
        log_odds = np.maximum.reduceat(features @ weights[:-1], example_offsets) + weights[-1]
        return float(np.logaddexp(0, signs * log_odds) @ costs + 0.5 * weights[:-1] @ weights[:-1])

    *weights, bias = minimize(compute_loss, [1, *[0] * (len(FEATURE_WEIGHTS) - 1), -8]).x
    return {
        name: round(weight * _FEATURE_SCALE)
        for name, weight in zip(FEATURE_WEIGHTS, weights, strict=True)
    } | {"bias": round(bias, 1)}


def _generate_examples(
    detector: Detector, cases: list[DetectionCase], progress: ProgressCallback
) -> Iterator[Example]:
    # The data labels a variant as its original, so detecting the variant is not an error.
    all_ids = {entry.id for entry in load_built_in_catalog() if not entry.variant_of}
    for index, case in enumerate(cases):
        progress("Computing features", index, len(cases))
        target_ids = BENCHMARK_CHARACTER_IDS if case.group == "other_character" else all_ids
        _, boxes, candidates = detector.compute_candidates(case.load_image(), target_ids)
        true_boxes = dict(zip(case.characters, case.boxes, strict=False))
        features_by_character: dict[str, list[tuple[float, ...]]] = {}
        for candidate in candidates:
            if (
                candidate.character_id not in true_boxes
                or compute_overlap_ratio(
                    true_boxes[candidate.character_id], boxes[candidate.crop_index]
                )
                > 0.4
            ):
                features_by_character.setdefault(candidate.character_id, []).append(
                    candidate.features
                )
        for character_id, features in features_by_character.items():
            is_present = character_id in case.characters
            false_positive_cost = _EXTRA_CHARACTER_COST if case.characters else _FALSE_POSITIVE_COST
            yield features, is_present, 1 if is_present else false_positive_cost
