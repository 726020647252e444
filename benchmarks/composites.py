"""The detector and scorer on strips, grids and sheets, compared with an untiled check.

The composites use the odd-indexed files. Panel segmentation was tuned on the even-indexed ones.
"""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from statistics import fmean, median
from unittest.mock import patch

import numpy as np
from PIL import Image

from ..core.catalog.catalog import load_built_in_catalog
from ..core.checks.context import CheckContext
from ..core.checks.copy_checker import CopyChecker
from ..core.checks.image_checker import ImageChecker
from ..core.config.policies import DEFAULT_THRESHOLD
from ..core.detection.detector import Detector
from ..core.images.boxes import Box, compute_box_area, compute_overlap_ratio
from ..core.images.discovery import list_images
from ..core.images.loading import read_image
from ..core.images.panels import PixelBox
from ..core.images.tiling import TileLayout, compute_layout
from ..core.models import get_image_encoder
from ..core.progress import ProgressCallback
from ..tests.support.composites import LAYOUTS, create_template, paste_on_background
from .detect import check_image

_CHARACTER_DIRECTORIES = ("characters", "generated", "wide/characters")
_BENIGN_DIRECTORIES = ("photos", "photos-misc", "paintings", "negatives/easy")
_ORIGINAL_DESIGN_DIRECTORIES = ("wide/originals",)
_TEMPLATES_PER_LAYOUT = 10
_CONTINUOUS_SCENES = {"continuous_strip": ((480, 3000), 300), "large_scene": ((4000, 2600), 450)}
"""Each scene's (width, height), and the size of its insets, in pixels."""
_INSET_COUNT = 4
_NEGATIVE_GROUPS = (
    ("ordinary", _BENIGN_DIRECTORIES, ("vertical_strip", "page")),
    ("originals", _ORIGINAL_DESIGN_DIRECTORIES, ("horizontal_strip", "sheet")),
)
_SCORED_LAYOUTS = ("vertical_strip", "grid")

Counts = defaultdict[str, float]


@dataclass(frozen=True)
class _Composite:
    image: Image.Image
    boxes: dict[Path, Box]
    """The normalized box of each source file."""

    @classmethod
    def from_pixel_boxes(
        cls, paths: Sequence[Path], image: Image.Image, pixel_boxes: Sequence[PixelBox]
    ) -> "_Composite":
        boxes = map(tuple, np.divide(pixel_boxes, image.size * 2).tolist())
        return cls(image, dict(zip(paths, boxes, strict=True)))


def run_benchmark(data_directory: Path, progress: ProgressCallback) -> dict[str, float]:
    return (
        measure_segmentation(data_directory, progress)
        | measure_detector(data_directory, progress)
        | measure_scorer(data_directory, progress)
    )


def _list_odd_files(data_directory: Path, directories: Sequence[str]) -> list[Path]:
    return [
        path for name in directories for path in sorted(list_images(data_directory / name))[1::2]
    ]


def _build_composite(layout: str, seed: str, *pools: Sequence[Path]) -> _Composite:
    """Fill a random template with equal numbers of files from each of `pools`."""
    rng = Random(f"{layout} {seed}")
    template = create_template(layout, rng)
    cell_count = len(template.cells)
    sampled_groups = zip(*(rng.sample(pool, cell_count) for pool in pools), strict=True)
    paths = rng.sample(
        [path for group in sampled_groups for path in group][:cell_count], cell_count
    )
    return _Composite.from_pixel_boxes(
        paths, *template.compose_images(list(map(read_image, paths)))
    )


def measure_segmentation(data_directory: Path, progress: ProgressCallback) -> dict[str, float]:
    """Return the panel recall of each layout, and the tiling rate and cost for single images.

    A panel is recovered if it and a tile overlap by 90% of the smaller, and their areas differ by
    less than a factor of 2.
    """
    paths = _list_odd_files(
        data_directory,
        (*_CHARACTER_DIRECTORIES, *_BENIGN_DIRECTORIES, *_ORIGINAL_DESIGN_DIRECTORIES),
    )
    metrics: dict[str, float] = {}
    for index, layout in enumerate(LAYOUTS):
        progress("Segmenting composites", index, len(LAYOUTS))
        recovered = []
        for seed in range(_TEMPLATES_PER_LAYOUT):
            composite = _build_composite(layout, f"segmentation {seed}", paths)
            tiles = [tile.box for tile in compute_layout(composite.image).tiles]
            recovered += [
                any(
                    compute_overlap_ratio(box, tile) > 0.9
                    and 0.5 < compute_box_area(tile) / compute_box_area(box) < 2
                    for tile in tiles
                )
                for box in composite.boxes.values()
            ]
        metrics |= {f"{layout}_recovered": fmean(recovered), f"{layout}_panels": len(recovered)}
    is_tiled, seconds = [], []
    for index, path in enumerate(paths):
        progress("Segmenting single images", index, len(paths))
        image = read_image(path)
        is_timed = index % 4 == 0
        if is_timed:
            image = image.resize([round(length * 1024 / max(image.size)) for length in image.size])
        start_time = time.process_time()
        is_tiled.append(len(compute_layout(image).tiles) > 1)
        if is_timed:
            seconds.append(time.process_time() - start_time)
    return metrics | {
        "single_images": len(paths),
        "single_images_tiled": fmean(is_tiled),
        "layout_cpu_seconds_1024px": median(seconds),
    }


def _generate_detector_cases(data_directory: Path) -> Iterator[tuple[str, _Composite]]:
    characters, benign_paths = (
        _list_odd_files(data_directory, _CHARACTER_DIRECTORIES),
        _list_odd_files(data_directory, _BENIGN_DIRECTORIES),
    )
    for layout in LAYOUTS:
        yield "panels", _build_composite(layout, "characters", characters, benign_paths)
    for name, (size, inset_size) in _CONTINUOUS_SCENES.items():
        rng = Random(name)
        background = read_image(rng.choice(_list_odd_files(data_directory, ["paintings"]))).resize(
            size
        )
        paths = rng.sample(characters, _INSET_COUNT)
        image_and_boxes = paste_on_background(
            background, list(map(read_image, paths)), inset_size, rng
        )
        yield "continuous", _Composite.from_pixel_boxes(paths, *image_and_boxes)
    for group, directories, layouts in _NEGATIVE_GROUPS:
        for layout in layouts:
            yield (
                group,
                _build_composite(layout, group, _list_odd_files(data_directory, directories)),
            )


def measure_detector(data_directory: Path, progress: ProgressCallback) -> dict[str, float]:
    """Return detection counts with the whole catalog. A hit needs a box on the right panel."""
    context = CheckContext()
    encoder = get_image_encoder(context.settings.picture_model, None)
    checker, catalog = ImageChecker(context), load_built_in_catalog()
    detector = Detector(catalog, encoder, progress)
    character_paths = set(_list_odd_files(data_directory, _CHARACTER_DIRECTORIES))

    def detect_untiled(image: Image.Image) -> set[str]:
        detections = detector.detect_characters(image, context.policy.thresholds).detections
        return {
            detection.character_id
            for detection in detections
            if detection.confidence >= DEFAULT_THRESHOLD
        }

    counts: Counts = defaultdict(float)
    cases = list(_generate_detector_cases(data_directory))
    for index, (group, composite) in enumerate(cases):
        progress("Checking composites", index, len(cases))
        with patch.object(encoder, "embed_crops", wraps=encoder.embed_crops) as embed_crops:
            report = check_image(checker, composite.image)
        counts["encoder_passes"] += sum(len(call.args[0]) for call in embed_crops.call_args_list)
        counts["megapixels"] += composite.image.width * composite.image.height / 1e6
        baseline = detect_untiled(composite.image)
        counts[f"{group}_images"] += 1
        counts[f"{group}_images_flagged"] += bool(report.findings)
        counts[f"baseline_{group}_images_flagged"] += bool(baseline)
        for path, box in composite.boxes.items():
            detected_ids = {
                finding.character.id
                for finding in report.findings
                if any(
                    compute_overlap_ratio(box, detected_box) > 0.5 for detected_box in finding.boxes
                )
            }
            if path not in character_paths:
                counts[f"{group}_other_panels"] += 1
                counts[f"{group}_other_panels_flagged"] += bool(detected_ids)
                continue
            expected = path.parent.name
            counts[f"{group}_characters"] += 1
            counts[f"{group}_characters_named"] += expected in detected_ids
            counts[f"{group}_extra_names"] += len(detected_ids - {expected})
            counts[f"baseline_{group}_characters_named"] += expected in baseline
            counts[f"{group}_characters_missed_alone_too"] += (
                expected not in detected_ids and expected not in detect_untiled(read_image(path))
            )
    return dict(sorted(counts.items()))


def measure_scorer(data_directory: Path, progress: ProgressCallback) -> dict[str, float]:
    """Return copy counts, where half of the panels are references and half are other paintings."""
    paintings = _list_odd_files(data_directory, ["paintings"])
    references, non_references = paintings[::2], paintings[1::2]
    checker = CopyChecker(CheckContext(progress=progress), list(map(read_image, references)))
    paths_by_name = {f"reference {index + 1}": path for index, path in enumerate(references)}
    counts: Counts = defaultdict(float)
    for layout_name in _SCORED_LAYOUTS:
        composite = _build_composite(layout_name, "copies", references, non_references)
        expected = composite.boxes.keys() & references
        counts["copy_panels"] += len(expected)
        counts["copy_other_panels"] += len(composite.boxes) - len(expected)
        layout = compute_layout(composite.image)
        for prefix, tile_layout in (
            ("", layout),
            ("baseline_", TileLayout(layout.image_size, layout.tiles[:1])),
        ):
            report, _ = checker.check_image(composite.image, tile_layout, 6)
            matched_paths = {paths_by_name[copy.reference] for copy in report.copies}
            counts[f"{prefix}copies_found"] += len(matched_paths & expected)
            counts[f"{prefix}copies_false"] += len(matched_paths - expected)
    return dict(counts)
