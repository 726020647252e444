"""The detector on the evaluation split, compared with SigLIP at a single threshold."""

import random
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean, median

import numpy as np
from msgspec.structs import replace
from PIL import Image

from ..core.catalog.catalog import load_built_in_catalog
from ..core.catalog.character import Character
from ..core.checks.context import CheckContext
from ..core.checks.findings import PictureReport
from ..core.checks.image_checker import ImageChecker
from ..core.checks.visualization import build_region_mask
from ..core.config.policies import DEFAULT_THRESHOLD
from ..core.config.settings import Settings
from ..core.detection.detector import Detector
from ..core.errors import ModelError
from ..core.images.boxes import FULL_IMAGE_BOXES, crop_and_resize
from ..core.models import get_image_encoder
from ..core.models.embedding_cache import embed_with_cache
from ..core.models.encoder import ImageTextEncoder
from ..core.options import CheckOptions
from ..core.progress import ProgressCallback
from . import BENCHMARK_CHARACTER_IDS
from .detection_cases import (
    HELD_OUT_CHARACTER_IDS,
    DetectionCase,
    generate_detection_cases,
    list_character_images,
)

_LARGE_CATALOG_SIZE = 2000


def run_benchmark(data_directory: Path, progress: ProgressCallback) -> dict[str, float]:
    encoder = get_image_encoder(Settings().picture_model, None)
    cases = list(generate_detection_cases(data_directory, calibration=False))
    checker = ImageChecker(CheckContext(CheckOptions()))
    subset_checker = ImageChecker(CheckContext(CheckOptions(",".join(BENCHMARK_CHARACTER_IDS))))
    detect_with_baseline = _build_baseline(encoder, data_directory, progress)
    scores: dict[str, list[float]] = defaultdict(list)
    for index, case in enumerate(cases):
        progress("Checking images", index, len(cases))
        image = case.load_image()
        report = check_image(checker, image)
        detected_ids = set(report.characters)
        if case.characters:
            scores[f"{case.group}_right"].append(_is_correct(case, detected_ids))
            if set(case.characters) <= HELD_OUT_CHARACTER_IDS:
                scores[f"{case.group}_right_uncalibrated"].append(_is_correct(case, detected_ids))
            scores[f"baseline_{case.group}_right"].append(
                _is_correct(case, detect_with_baseline(image))
            )
        else:
            group = "ordinary" if case.group == "ordinary" else "hard"
            # Zoom crops depend on the selected characters, so the subset needs its own check.
            is_clear = not check_image(subset_checker, image).findings
            scores[f"{group}_clear_twelve"].append(is_clear)
            scores[f"baseline_{group}_clear_twelve"].append(not detect_with_baseline(image))
            if case.group != "other_character":
                scores[f"{group}_clear_catalogue"].append(not detected_ids)
        if case.group == "small" and _is_correct(case, detected_ids):
            box_coverage, image_coverage = _measure_mask(case, report)
            scores["small_mask_covers"].append(box_coverage)
            scores["small_mask_share_of_picture"].append(image_coverage)
    metrics = {name: fmean(values) for name, values in sorted(scores.items())}
    groups = [case.group for case in cases]
    metrics |= {f"count_{group}": groups.count(group) for group in sorted(set(groups))}
    return (
        metrics
        | _measure_few_shot(encoder, data_directory, cases, progress)
        | _measure_speed(encoder, cases, progress)
    )


def check_image(checker: ImageChecker, image: Image.Image) -> PictureReport:
    """Return the image's report. Raises `ModelError`, so that a failure is not a negative."""
    [report] = checker.check_images([image])
    if report.error_message:
        raise ModelError(report.error_message)
    return report


def _is_correct(case: DetectionCase, detected_ids: set[str]) -> bool:
    """Return whether all labeled characters were detected, with at most one extra."""
    return set(case.characters) <= detected_ids and len(detected_ids) <= len(case.characters) + 1


def _measure_mask(case: DetectionCase, report: PictureReport) -> tuple[float, float]:
    """Return the fractions of the true box and of the whole image that the mask covers."""
    mask = np.asarray(build_region_mask(report, (100, 100))) > 0
    left, top, right, bottom = (round(edge * 100) for edge in case.boxes[0])
    return float(mask[top:bottom, left:right].mean()), float(mask.mean())


def _build_baseline(
    encoder: ImageTextEncoder, data_directory: Path, progress: ProgressCallback
) -> Callable[[Image.Image], set[str]]:
    """Return a name-only classifier whose threshold minimizes errors on the calibration split."""
    texts = [f"a picture of {load_built_in_catalog()[i].name}" for i in BENCHMARK_CHARACTER_IDS]
    name_embeddings = embed_with_cache(encoder, texts, progress)

    def compute_similarities(image: Image.Image) -> np.ndarray:
        return np.asarray(
            name_embeddings
            @ encoder.embed_crops(crop_and_resize(image)[None], FULL_IMAGE_BOXES)[0, 0]
        )

    calibration_cases = generate_detection_cases(data_directory, calibration=True)
    single_image_cases = [
        case for case in calibration_cases if case.group not in ("small", "pair")
    ][::2]
    max_similarities = np.array(
        [compute_similarities(case.load_image()).max() for case in single_image_cases]
    )
    labels = np.array([bool(case.characters) for case in single_image_cases])
    thresholds = np.linspace(0, 0.2, 201)
    error_counts = np.array(
        [((max_similarities >= candidate) != labels).sum() for candidate in thresholds]
    )
    threshold = np.median(thresholds[error_counts == error_counts.min()])
    return lambda image: {
        BENCHMARK_CHARACTER_IDS[i] for i in np.flatnonzero(compute_similarities(image) >= threshold)
    }


def _measure_few_shot(
    encoder: ImageTextEncoder,
    data_directory: Path,
    cases: Sequence[DetectionCase],
    progress: ProgressCallback,
) -> dict[str, float]:
    """Evaluate few-shot detection, replacing each character with five images and a dummy name."""
    references: dict[str, list[str]] = defaultdict(list)
    for path in list_character_images(data_directory)[::2]:
        references[path.parent.name].append(str(path))
    rng = random.Random(0)
    user_defined = {
        name: Character(
            id=f"own-{character_index}",
            name=f"Own {character_index}",
            own=True,
            pictures=tuple(rng.sample(paths, 5)),
        )
        for character_index, (name, paths) in enumerate(references.items())
        if len(paths) >= 5
    }
    remaining_characters = [
        character
        for character in load_built_in_catalog()
        if not {character.id, character.variant_of} & user_defined.keys()
    ]
    detector = Detector([*remaining_characters, *user_defined.values()], encoder, progress)
    names_by_id = {character.id: name for name, character in user_defined.items()}
    single_image_cases = [case for case in cases if case.group not in ("small", "pair")]
    hits, false_positives, confusions = [], [], []
    for index, case in enumerate(single_image_cases):
        progress("Checking user-defined characters", index, len(single_image_cases))
        detections = detector.detect_characters(case.load_image(), names_by_id).detections
        detected_ids = {
            names_by_id[detection.character_id]
            for detection in detections
            if detection.confidence >= DEFAULT_THRESHOLD
        }
        if not case.characters:
            false_positives.append(bool(detected_ids))
        elif case.characters[0] in user_defined:
            hits.append(case.characters[0] in detected_ids)
            confusions.append(bool(detected_ids - set(case.characters)))
    return {
        "own_found": fmean(hits),
        "own_false_alarms_all_at_once": fmean(false_positives),
        "own_confused_with_another": fmean(confusions),
    }


def _measure_speed(
    encoder: ImageTextEncoder, cases: Sequence[DetectionCase], progress: ProgressCallback
) -> dict[str, float]:
    """Time detection on 1024 px images, in seconds and in multiples of one encoder pass."""
    catalog = list(load_built_in_catalog())
    repeated_characters = (catalog * _LARGE_CATALOG_SIZE)[:_LARGE_CATALOG_SIZE]
    large_catalog = [
        replace(character, id=f"{character.id}-{index}")
        for index, character in enumerate(repeated_characters)
    ]
    images = [case.load_image().resize((1024, 1024)) for case in cases if case.group == "small"][
        :15
    ]
    metrics: dict[str, float] = {}
    for label, characters in ("catalogue", catalog), ("2000_characters", large_catalog):
        detector, target_ids = (
            Detector(characters, encoder, progress),
            {character.id for character in characters},
        )
        pass_ratios, seconds = [], []
        for image in images:
            crop = crop_and_resize(image)[None]
            start_time = time.perf_counter()
            encoder.embed_crops(crop, FULL_IMAGE_BOXES)
            encoder_end_time = time.perf_counter()
            detector.detect_characters(image, target_ids)
            seconds.append(time.perf_counter() - encoder_end_time)
            pass_ratios.append(seconds[-1] / (encoder_end_time - start_time))
        metrics |= {
            f"encoder_passes_{label}": median(pass_ratios),
            f"seconds_{label}": median(seconds),
        }
    return metrics
