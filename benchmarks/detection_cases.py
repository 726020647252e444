"""Labeled images for the detector, in a calibration split and an evaluation split."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from PIL import Image

from ..core.images.boxes import Box
from ..core.images.discovery import list_images
from ..core.images.loading import read_image

IMAGE_SIZE = 768
HELD_OUT_CHARACTER_IDS = frozenset({"hulk", "pikachu", "captain-america"})
"""Characters with no image in the calibration split."""


@dataclass(frozen=True)
class DetectionCase:
    """A lazily loaded image with its true character ids and, if pasted, their normalized boxes."""

    group: str
    load_image: Callable[[], Image.Image]
    characters: tuple[str, ...] = ()
    boxes: tuple[Box, ...] = ()
    label: str = ""


def list_character_images(data_directory: Path) -> list[Path]:
    return [*list_images(data_directory / "generated"), *list_images(data_directory / "characters")]


def generate_detection_cases(data_directory: Path, calibration: bool) -> Iterator[DetectionCase]:
    """Yield one split's cases. Calibration uses the even-indexed files, evaluation the odd."""
    split = slice(0 if calibration else 1, None, 2)
    rng = random.Random(split.start)
    character_paths = list_character_images(data_directory)[split]
    if calibration:
        character_paths = [
            path for path in character_paths if path.parent.name not in HELD_OUT_CHARACTER_IDS
        ]
    backgrounds = [
        *list_images(data_directory / "photos-misc"),
        *list_images(data_directory / "paintings"),
    ][split]
    for path in character_paths:
        yield DetectionCase(
            "plain", partial(read_image, path), (path.parent.name,), label=str(path)
        )
        yield _create_pasted_case(
            "small", rng.choice(backgrounds), [path], [_sample_box(0.25, 0, 1, rng)]
        )
    for index in range(len(character_paths) // 2):
        first = rng.choice(character_paths)
        pair = [
            first,
            rng.choice(
                [
                    candidate
                    for candidate in character_paths
                    if candidate.parent.name != first.parent.name
                ]
            ),
        ]
        target_boxes = [
            _sample_box(rng.uniform(0.3, 0.5), left, left + 0.5, rng) for left in (0, 0.5)
        ]
        if index % 2:
            yield DetectionCase(
                "pair",
                partial(_concatenate_images, pair),
                _get_character_ids(pair),
                label=_format_label(pair),
            )
        else:
            yield _create_pasted_case("pair", rng.choice(backgrounds), pair, target_boxes)
    photos = list_images(data_directory / "photos")[split][::2]
    for path in [*list_images(data_directory / "negatives/easy")[split], *backgrounds, *photos]:
        yield DetectionCase("ordinary", partial(read_image, path), label=str(path))
    for path in list_images(data_directory / "negatives/hard")[split]:
        group = "other_character" if path.name.startswith("other-") else "hard"
        yield DetectionCase(group, partial(read_image, path), label=str(path))


def _sample_box(box_size: float, min_x: float, max_x: float, rng: random.Random) -> Box:
    """Return a random normalized square of `box_size` between `min_x` and `max_x`."""
    left, top = rng.uniform(min_x, max_x - box_size), rng.uniform(0, 1 - box_size)
    return left, top, left + box_size, top + box_size


def _get_character_ids(paths: Sequence[Path]) -> tuple[str, ...]:
    return tuple(path.parent.name for path in paths)


def _format_label(paths: Sequence[Path]) -> str:
    return " + ".join(map(str, paths))


def _create_pasted_case(
    group: str, background: Path, paths: Sequence[Path], target_boxes: Sequence[Box]
) -> DetectionCase:
    """Return a case that pastes each image into its box, keeping its aspect ratio."""
    boxes = []
    for path, (left, top, right, _) in zip(paths, target_boxes, strict=True):
        with Image.open(path) as file:
            scale = (right - left) / max(file.size)
            boxes.append((left, top, left + file.width * scale, top + file.height * scale))

    def render_scene() -> Image.Image:
        scene = read_image(background).resize((IMAGE_SIZE, IMAGE_SIZE))
        for path, box in zip(paths, boxes, strict=True):
            left, top, right, bottom = (round(edge * IMAGE_SIZE) for edge in box)
            scene.paste(read_image(path).resize((right - left, bottom - top)), (left, top))
        return scene

    return DetectionCase(
        group, render_scene, _get_character_ids(paths), tuple(boxes), _format_label(paths)
    )


def _concatenate_images(paths: Sequence[Path]) -> Image.Image:
    scene = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE // 2))
    for index, path in enumerate(paths):
        scene.paste(
            read_image(path).resize((IMAGE_SIZE // 2, IMAGE_SIZE // 2)),
            (index * IMAGE_SIZE // 2, 0),
        )
    return scene
