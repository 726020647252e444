"""Panel segmentation of strips, grids and character sheets, from pixels alone.

A recursive XY cut splits a region at seams (straight discontinuities that cross it) and at gutters
(lines of one color). Figures that no straight line separates are split as connected components.
"""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

PixelBox = tuple[int, int, int, int]
"""(left, top, right, bottom) in pixels."""
_Lines = NDArray[np.int16]
"""Shape (3, line_count, line_length): the rows or the columns of a region."""

MAX_SCENE_ASPECT = 2.5
"""A region with a higher aspect ratio is a strip. 21:9 and SDXL's 1536 by 640 are below it."""

_SAMPLE_SHORT_SIDE = 448
_SAMPLE_MAX_PIXELS = 4_000_000
_MAX_DEPTH = 8
_MIN_PANEL_SIZE_FRACTION = 1 / 16  # of the image's short side
_MIN_PANEL_SIZE_RANGE = (56, 160)
_TYPICAL_PANEL_ASPECT = 1.8
_MAX_PANEL_ASPECT = 3.2

# In 8-bit levels.
_BLANK_TOLERANCE = 12
_EDGE_THRESHOLD = 14
_STEP_NOISE = 2.5
_BLACK_LEVEL, _WHITE_LEVEL = 20, 235

_SEGMENT_LENGTH = 8
_STEP_RATIO = 1.8
_MIN_SEAM_COVERAGE = 0.3
_SHARED_COLOR_WEIGHT = 2
_WEAK_SEAM_SCORE = 0.72
_GUTTER_SCORE = 0.93  # below a perfect seam, since a night sky also has lines of one color
_SCORE_TOLERANCE = 0.1
_THIN_GUTTER_RATIO = 0.2
_LUMINANCE_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
_BORDER_WIDTH = 3  # sample pixels that JPEG ringing from a neighboring panel reaches


@dataclass
class Segmentation:
    """The result of `segment_panels`, in pixel coordinates."""

    panels: list[PixelBox] = field(default_factory=list)
    groups: list[PixelBox] = field(default_factory=list)
    """Regions that were split into panels but could also be one scene, such as pixel art."""


def segment_panels(image: Image.Image) -> Segmentation:
    """Return the panels in reading order: one for a single scene, and none for a blank image."""
    min_size = float(np.clip(min(image.size) * _MIN_PANEL_SIZE_FRACTION, *_MIN_PANEL_SIZE_RANGE))
    full_box = (0, 0, *image.size)
    # In flat art, a horizon or a figure's edge looks like a seam, so strict seams decide whether
    # the image is a composite. In a composite, adjacent panels may share a color.
    if get_aspect_ratio(full_box) <= MAX_SCENE_ASPECT:
        result = _PanelSplitter(image, min_size, is_strict=True).split_region(full_box)
        if len(result.panels) < 2:
            return result
    result = _PanelSplitter(image, min_size, is_strict=False).split_region(full_box)
    return Segmentation(_sort_in_reading_order(result.panels), result.groups)


def get_size(box: PixelBox) -> tuple[int, int]:
    """Return (width, height) in pixels."""
    return box[2] - box[0], box[3] - box[1]


def get_area(box: PixelBox) -> int:
    """Return the area in pixels."""
    return math.prod(get_size(box))


def get_aspect_ratio(box: PixelBox) -> float:
    """Return the long side divided by the short side."""
    return max(get_size(box)) / min(get_size(box))


@dataclass(frozen=True)
class _Sample:
    """A region of the image, downscaled by `factor` to bound time and memory."""

    box: PixelBox
    factor: int
    lines: tuple[_Lines, _Lines]
    """By axis: the columns, which are ordered along x, then the rows."""

    @classmethod
    def from_image(cls, image: Image.Image, box: PixelBox) -> "_Sample":
        short_side_factor = min(get_size(box)) / _SAMPLE_SHORT_SIDE
        factor = math.ceil(max(short_side_factor, math.sqrt(get_area(box) / _SAMPLE_MAX_PIXELS)))
        reduced = image.reduce(factor, box).convert("RGB")
        columns, rows = (
            np.array([np.asarray(band) for band in oriented.split()], np.int16)
            for oriented in (reduced.transpose(Image.Transpose.TRANSPOSE), reduced)
        )
        return cls(box, factor, (columns, rows))

    def to_image_coordinate(self, axis: int, index: int) -> int:
        return min(self.box[axis] + int(index) * self.factor, self.box[axis + 2])

    def to_image_box(self, rows: slice, columns: slice) -> PixelBox:
        left, right = (self.to_image_coordinate(0, x) for x in (columns.start, columns.stop))
        top, bottom = (self.to_image_coordinate(1, y) for y in (rows.start, rows.stop))
        return left, top, right, bottom


@dataclass(frozen=True)
class _PanelSplitter:
    """One recursive XY cut of `image`."""

    image: Image.Image
    min_size: float
    """The minimum extent of a panel's content, in pixels."""
    is_strict: bool
    """The scoring mode of `_score_seams`."""

    def split_region(self, bounds: PixelBox, depth: int = 0) -> Segmentation:
        """Return the panels inside `bounds`, recursively."""
        sample = _Sample.from_image(self.image, bounds)
        if not (content := _trim_margins(sample)):
            return Segmentation()
        padded = _pad_box(content, bounds)
        if depth == _MAX_DEPTH or get_area(content) < 2 * self.min_size**2:
            return Segmentation([padded])
        if content != bounds:
            sample = _Sample.from_image(self.image, content)
        is_strip = get_aspect_ratio(padded) > MAX_SCENE_ASPECT
        result = Segmentation()
        for part in self._cut_region(sample, bounds, is_strip):
            child = self.split_region(part, depth + 1)
            result.panels += child.panels
            result.groups += child.groups
        if is_strip:  # an uncut strip stays whole, so that windows also cover low-contrast content
            return result if result.panels else Segmentation([padded])
        if not _is_panel_layout(result.panels, content):
            result = Segmentation(
                [_pad_box(box, bounds) for box in _find_figures(sample, self.min_size)]
            )
            if not _is_panel_layout(result.panels, content):
                return Segmentation([padded])
        if depth and get_aspect_ratio(padded) <= _TYPICAL_PANEL_ASPECT + 0.1:
            result.groups.append(padded)
        return result

    def _cut_region(self, sample: _Sample, bounds: PixelBox, is_strip: bool) -> list[PixelBox]:
        """Split `bounds` along the axis with the best cut score. Recursion finds weaker cuts."""
        width, height = get_size(sample.box)
        axes = (int(height > width),) if is_strip else (1, 0)
        min_content = self.min_size / sample.factor
        cuts = {axis: self._find_cuts(sample.lines[axis], min_content, is_strip) for axis in axes}
        axis = max(axes, key=lambda axis: round(cuts[axis][1], 2))
        if not (indices := cuts[axis][0]):
            return []
        # The line of a cut blends both neighbors, so it belongs to neither part.
        starts = [bounds[axis], *(sample.to_image_coordinate(axis, index + 1) for index in indices)]
        stops = [*(sample.to_image_coordinate(axis, index) for index in indices), bounds[axis + 2]]
        left, top, right, bottom = bounds
        return [
            (left, start, right, stop) if axis else (start, top, stop, bottom)
            for start, stop in zip(starts, stops, strict=True)
        ]

    def _find_cuts(
        self, lines: _Lines, min_content: float, is_strip: bool
    ) -> tuple[list[int], float]:
        """Return sorted cut indices, `min_content` non-blank lines apart, and the best score."""
        _, line_count, line_length = lines.shape
        if min(line_count, line_length) < 2 * _SEGMENT_LENGTH:
            return [], 0
        is_blank = _detect_blank_lines(lines)
        seam_scores = np.maximum(_score_seams(lines, self.is_strict), _score_thin_gutters(lines))
        scores = _score_cuts(seam_scores, is_blank)
        content_counts = np.r_[0, np.cumsum(~is_blank)]
        cuts, best_score = [0, line_count], 0.0
        for index in np.argsort(-scores, kind="stable").tolist():
            relative_min_score = 0 if is_strip else best_score - _SCORE_TOLERANCE
            if scores[index] < max(_WEAK_SEAM_SCORE, relative_min_score):
                break
            # Thinner parts of a strip are found by recursion, and checked by `_is_panel_layout`.
            min_aspect = 0.4 if scores[index] > 0.97 else 0.6
            min_extent = line_length * min_aspect if is_strip else 0
            insertion_index = bisect.bisect(cuts, index)
            if all(
                content_counts[stop] - content_counts[start] >= min_content
                and stop - start >= min_extent
                for start, stop in pairwise(
                    (cuts[insertion_index - 1], index, cuts[insertion_index])
                )
            ):
                cuts.insert(insertion_index, index)
                best_score = best_score or float(scores[index])
        return cuts[1:-1], best_score


def _is_panel_layout(boxes: Sequence[PixelBox], region: PixelBox) -> bool:
    """Return whether `boxes` are panels, not one scene cut by a horizon, a pole or a caption."""
    areas = list(map(get_area, boxes))
    largest_area, total_area = max(areas, default=0), sum(areas)
    panels = [
        box
        for box in boxes
        if get_aspect_ratio(box) <= _MAX_PANEL_ASPECT and get_area(box) >= largest_area / 12
    ]
    if len(panels) < 2 or sum(map(get_area, panels)) < 0.8 * total_area:
        return False
    if total_area < get_area(region) / 2:  # widely spaced figures
        return True
    if len(panels) == 2:
        aspect = max(map(get_aspect_ratio, panels))
        if get_aspect_ratio(region) > _TYPICAL_PANEL_ASPECT:
            return largest_area < 0.8 * total_area and aspect <= get_aspect_ratio(region)
        return largest_area < 0.64 * total_area and aspect <= _TYPICAL_PANEL_ASPECT
    return largest_area < 0.7 * total_area


def _detect_blank_lines(lines: _Lines) -> NDArray[np.bool_]:
    """Return a mask of shape (line_count,): whether each line has a single color."""
    if lines.shape[2] > 8 * _BORDER_WIDTH:
        lines = lines[:, :, _BORDER_WIDTH:-_BORDER_WIDTH]
    return np.asarray((lines.max(axis=2) - lines.min(axis=2)).max(axis=0) <= _BLANK_TOLERANCE)


def _trim_margins(sample: _Sample) -> PixelBox | None:
    """Return the box inside the single-color margins, or None if the region is blank."""
    spans = []
    for lines in reversed(sample.lines):
        is_blank = _detect_blank_lines(lines)
        if len(is_blank) > 8 * _BORDER_WIDTH:  # ignore residual pixels of an adjacent panel
            is_blank[:_BORDER_WIDTH] |= is_blank[_BORDER_WIDTH]
            is_blank[-_BORDER_WIDTH:] |= is_blank[-_BORDER_WIDTH - 1]
        if not (content := np.flatnonzero(~is_blank)).size:
            return None
        spans.append(slice(content[0], content[-1] + 1))
    return sample.to_image_box(*spans)


def _pad_box(box: PixelBox, bounds: PixelBox) -> PixelBox:
    """Widen a narrow box within `bounds`, so that a standing figure is not stretched."""
    size = np.array(get_size(box))
    min_size = math.ceil(size.max() / _TYPICAL_PANEL_ASPECT)
    padded_size = np.minimum(np.maximum(size, min_size), get_size(bounds))
    origin = np.clip(box[:2] - (padded_size - size) // 2, bounds[:2], bounds[2:] - padded_size)
    left, top, right, bottom = np.r_[origin, origin + padded_size].tolist()
    return left, top, right, bottom


def _score_cuts(
    seam_scores: NDArray[np.float64], is_blank: NDArray[np.bool_]
) -> NDArray[np.float64]:
    """Return cut scores of shape (line_count,). A gutter scores at least as high as its seams."""
    labels, gutter_count = ndimage.label(is_blank)
    nearby_scores = ndimage.maximum_filter1d(seam_scores, 4 * _BORDER_WIDTH + 1)
    gutter_scores = np.full(gutter_count + 1, _GUTTER_SCORE)
    np.maximum.at(gutter_scores, labels, nearby_scores)
    # The middle of the widest gutter ranks first, which keeps a caption with its figure.
    tie_breaks = 1e-6 * (ndimage.distance_transform_cdt(is_blank) - _BORDER_WIDTH + 0.5)
    return np.where(is_blank, gutter_scores[labels] + tie_breaks, seam_scores)


def _compute_steps(lines: _Lines) -> NDArray[np.int16]:
    """Return the color difference between adjacent lines, of shape (line_count - 1, length)."""
    return np.asarray(np.abs(np.diff(lines, axis=1)).max(axis=0))


def _score_seams(lines: _Lines, is_strict: bool) -> NDArray[np.float64]:
    """Return seam scores of shape (line_count,): the fraction of non-flat segments with a jump.

    With `is_strict`, a flat color on both sides counts against a seam, unless it is white or black.
    """
    _, line_count, line_length = lines.shape
    steps = _compute_steps(lines[:, :, : line_length - line_length % _SEGMENT_LENGTH])
    weights = np.full(_SEGMENT_LENGTH, 1 / _SEGMENT_LENGTH, np.float32)
    segment_steps = (steps.reshape(-1, _SEGMENT_LENGTH) @ weights).reshape(len(steps), -1)
    padded = np.pad(segment_steps, ((4, 4), (0, 0)), "edge")
    # nearby_steps[3] is the step into each line, and nearby_steps[4] the step out of it.
    nearby_steps = [padded[offset:][:line_count] for offset in range(8)]
    jump = np.maximum(nearby_steps[3], nearby_steps[4])
    texture = (nearby_steps[0] + nearby_steps[1] + nearby_steps[6] + nearby_steps[7]) / 4
    is_jump = jump > _STEP_RATIO * texture + _STEP_NOISE
    is_continuous = ~is_jump & (np.maximum(jump, texture) > _STEP_NOISE)
    coverage, continuity = is_jump.mean(axis=1), is_continuous.mean(axis=1)
    if is_strict:
        colors = lines[:, :, _SEGMENT_LENGTH // 2 :: _SEGMENT_LENGTH][:, :, : is_jump.shape[1]]
        is_colored = (colors.min(axis=0) <= _WHITE_LEVEL) & (colors.max(axis=0) >= _BLACK_LEVEL)
        shared_color_penalty = _SHARED_COLOR_WEIGHT * (~is_jump & is_colored)
        continuity = np.maximum(is_continuous, shared_color_penalty).mean(axis=1)
    scores = coverage / (coverage + continuity + 1e-9)
    # Pixel art and halftones have such jumps on many lines.
    is_distinct = coverage > max(_MIN_SEAM_COVERAGE, min(1.5 * np.quantile(coverage, 0.8), 0.9))
    return np.asarray((scores + 1e-3 * coverage) * is_distinct)


def _score_thin_gutters(lines: _Lines) -> NDArray[np.float64]:
    """Return gutter scores of shape (line_count,) for lines of nearly constant luminance.

    JPEG chroma artifacts make such lines fail `_detect_blank_lines`.
    """
    deviations = np.tensordot(_LUMINANCE_WEIGHTS, lines, 1).std(axis=1)
    padded = np.pad(deviations, _BORDER_WIDTH)
    neighbors = np.minimum(padded[: -2 * _BORDER_WIDTH], padded[2 * _BORDER_WIDTH :])
    return np.asarray((deviations < _THIN_GUTTER_RATIO * neighbors) * _GUTTER_SCORE)


def _find_figures(sample: _Sample, min_size: float) -> list[PixelBox]:
    """Return the figures of a sheet: three or more connected components on a smooth background."""
    horizontal_steps, vertical_steps = (
        np.pad(_compute_steps(lines), ((0, 1), (0, 0))) for lines in sample.lines
    )
    is_outline = ndimage.maximum_filter(
        np.maximum(horizontal_steps.T, vertical_steps) > _EDGE_THRESHOLD, 3
    )
    smooth_labels, _ = ndimage.label(np.pad(~is_outline, 1, constant_values=True))
    labels, _ = ndimage.label(smooth_labels[1:-1, 1:-1] != smooth_labels[0, 0])
    areas = np.bincount(labels.ravel())[1:]
    is_figure = areas >= (min_size / sample.factor) ** 2
    if is_figure.sum() < 3 or areas[is_figure].sum() < 0.9 * areas.sum():
        return []
    slices = ndimage.find_objects(labels)
    figures = [slices[index] for index in np.flatnonzero(is_figure)]
    # The fragments of one soft-edged subject interlock, or one of them dominates.
    cover_counts = np.zeros(labels.shape, np.int32)
    for figure in figures:
        cover_counts[figure] += 1
    if cover_counts.sum() > 1.15 * np.count_nonzero(cover_counts) or 2 * areas.max() > areas.sum():
        return []
    return [sample.to_image_box(*figure) for figure in figures]


def _sort_in_reading_order(panels: Sequence[PixelBox]) -> list[PixelBox]:
    """Sort into rows from the top, and each row from the left."""
    rows: list[list[PixelBox]] = []
    for panel in sorted(panels, key=lambda box: box[1]):
        if rows and (panel[1] + panel[3]) / 2 < rows[-1][0][3]:
            rows[-1].append(panel)
        else:
            rows.append([panel])
    return [panel for row in rows for panel in sorted(row, key=lambda box: box[0] + box[2])]
