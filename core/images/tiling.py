"""Tiling of large or composite images for the detector and the scorer.

An encoder's input is a few hundred pixels wide, so each panel is checked as a separate image, and
a region that is still too long or too large is covered with overlapping windows. The tile count is
at most proportional to the area, and an ordinary image is a single tile.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from PIL import Image

from .boxes import FULL_IMAGE_BOX, Box
from .panels import (
    MAX_SCENE_ASPECT,
    PixelBox,
    get_area,
    get_aspect_ratio,
    get_size,
    segment_panels,
)

_WINDOW_SIZE = 1536
_LARGE_AREA_RATIO = 1.8  # of a window's area: 2048 by 2048 is still a single tile
_PYRAMID_STEP = 3
_WINDOW_OVERLAP = 0.25
_STRIP_WINDOW_ASPECT = 1.3
_MIN_WINDOW_LENGTH = 128
_MIN_SCENE_SIZE = 24
_SMALL_CONTENT_FRACTION = 0.1
_JUDGE_WINDOW_SIZE_RANGE = (1024, 3072)
_JUDGE_PANELS_ACROSS = 8
_JUDGE_STRIP_WINDOW_ASPECT = 2


@dataclass(frozen=True)
class Tile:
    """A rectangular region of an image that is checked separately."""

    pixel_box: PixelBox
    box: Box
    """The same region, in normalized coordinates."""
    is_overview: bool = False
    """Whether it spans several panels or windows of a strip, which localize detections better."""

    def crop_image(self, image: Image.Image) -> Image.Image:
        """Return this region of `image`, without a copy if it is the full image."""
        return image if self.box == FULL_IMAGE_BOX else image.crop(self.pixel_box)


@dataclass(frozen=True)
class TileLayout:
    """The tiles and panels of one image."""

    image_size: tuple[int, int]
    tiles: tuple[Tile, ...]
    """The first tile is the full image."""
    panels: tuple[Box, ...] = ()
    """Panel boxes in reading order. Empty for a single scene."""

    def locate_panels(self, boxes: Sequence[Box]) -> tuple[int, ...]:
        """Return the sorted indices of the panels that make up most of one of `boxes`.

        The background between panels is not counted.
        """
        if not self.panels:
            return ()
        panels, indices = np.array(self.panels), set()
        for box in np.array(boxes):
            intersection_sizes = np.minimum(panels[:, 2:], box[2:]) - np.maximum(
                panels[:, :2], box[:2]
            )
            intersection_areas = intersection_sizes.clip(0).prod(axis=1)
            if 2 * intersection_areas.max() > intersection_areas.sum():
                indices.add(int(intersection_areas.argmax()))
        return tuple(sorted(indices))

    def describe_location(self, boxes: Sequence[Box]) -> str:
        """Return where `boxes` lie in a composite or a strip, or "" for any other image."""
        if panel_numbers := [str(index + 1) for index in self.locate_panels(boxes)]:
            *others, last = panel_numbers
            listing = f"panels {', '.join(others)} and {last}" if others else f"panel {last}"
            return f"in {listing} of {len(self.panels)}"
        return self.describe_position(boxes[0])

    def describe_position(self, box: Box) -> str:
        """Return how far along a strip `box` lies, or "" for any other image."""
        width, height = self.image_size
        axis = int(height > width)
        start, stop = box[axis::2]
        if get_aspect_ratio((0, 0, width, height)) <= MAX_SCENE_ASPECT or stop - start > 0.5:
            return ""
        return f"{(start + stop) / 2:.0%} of the way {('across', 'down')[axis]}"


def compute_layout(image: Image.Image, split_large_scenes: bool = True) -> TileLayout:
    """Return the tiles of `image`. It runs no model.

    Args:
        image: Any image.
        split_large_scenes: Whether a scene of over 4.2 megapixels is covered with windows too.
    """
    full_box = (0, 0, *image.size)
    segmentation = segment_panels(image)
    scenes = segmentation.panels or [full_box]
    if len(scenes) == 1 and get_area(scenes[0]) > _SMALL_CONTENT_FRACTION * get_area(full_box):
        scenes = [full_box]  # margins alone do not make an image a composite
    window_size = _WINDOW_SIZE if split_large_scenes else math.inf
    is_overview = dict.fromkeys([full_box, *segmentation.groups], len(scenes) > 1)
    for scene in scenes:
        windows = _split_scene(scene, window_size, _STRIP_WINDOW_ASPECT)
        is_overview[scene] = bool(windows) and get_aspect_ratio(scene) > MAX_SCENE_ASPECT
        is_overview |= dict.fromkeys(windows, False)
    tiles = (Tile(box, _normalize_box(box, full_box), is_overview[box]) for box in is_overview)
    panels = tuple(_normalize_box(box, full_box) for box in scenes) if len(scenes) > 1 else ()
    return TileLayout(image.size, tuple(tiles), panels)


def compute_judge_tiles(layout: TileLayout) -> list[Tile]:
    """Return crops that stay readable at a judge's 1024 px, and together cover the image.

    A judge reads several panels at once and each crop is a paid request, so these are fewer and
    larger than `layout.tiles`.
    """
    full_box = (0, 0, *layout.image_size)
    panel_sizes = [np.subtract(box[2:], box[:2]) * layout.image_size for box in layout.panels]
    panel_size = np.median(np.min(panel_sizes, axis=1)) if panel_sizes else math.inf
    window_size = float(np.clip(_JUDGE_PANELS_ACROSS * panel_size, *_JUDGE_WINDOW_SIZE_RANGE))
    boxes = _split_scene(full_box, window_size, _JUDGE_STRIP_WINDOW_ASPECT)
    if not boxes or get_aspect_ratio(full_box) <= MAX_SCENE_ASPECT:
        boxes.insert(0, full_box)
    return [Tile(box, _normalize_box(box, full_box)) for box in boxes]


def _split_scene(scene: PixelBox, window_size: float, strip_aspect: float) -> list[PixelBox]:
    """Return windows over a strip or a large scene, coarse to fine. Any other scene has none."""
    short_side = min(get_size(scene))
    if short_side < _MIN_SCENE_SIZE:
        return []
    windows: list[PixelBox] = []
    is_strip = get_aspect_ratio(scene) > MAX_SCENE_ASPECT
    is_large = get_area(scene) > _LARGE_AREA_RATIO * window_size**2
    if is_large and (short_side > window_size or not is_strip):
        size = window_size
        while size == window_size or 2 * size < short_side:
            windows = _cover_with_windows(scene, size) + windows
            size *= _PYRAMID_STEP
    if is_strip:
        length = max(short_side * strip_aspect, _MIN_WINDOW_LENGTH)
        windows = _cover_with_windows(scene, length) + windows
    return [window for window in dict.fromkeys(windows) if window != scene]


def _cover_with_windows(scene: PixelBox, size: float) -> list[PixelBox]:
    rows, columns = (_cover_interval(scene[axis], scene[axis + 2], size) for axis in (1, 0))
    return [(left, top, right, bottom) for (top, bottom), (left, right) in product(rows, columns)]


def _cover_interval(start: int, stop: int, length: float) -> list[tuple[int, int]]:
    """Return equal intervals of about `length` that overlap by `_WINDOW_OVERLAP`."""
    stride_fraction = 1 - _WINDOW_OVERLAP
    count = max(round(((stop - start) / length - _WINDOW_OVERLAP) / stride_fraction), 1)
    length = (stop - start) / (count * stride_fraction + _WINDOW_OVERLAP)
    offsets = (start + index * stride_fraction * length for index in range(count))
    return [(round(offset), round(offset + length)) for offset in offsets]


def _normalize_box(box: PixelBox, full_box: PixelBox) -> Box:
    width, height = get_size(full_box)
    return box[0] / width, box[1] / height, box[2] / width, box[3] / height
