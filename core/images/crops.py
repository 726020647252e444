"""Selection of zoom crops from heatmaps, since small characters are lost at 224 px."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from .boxes import FULL_IMAGE_BOXES, Box, Boxes, compute_box_area, compute_enclosing_box

_PATCHES_PER_AXIS = 14
GRID_SIZE = _PATCHES_PER_AXIS - 1
_WINDOWS = (
    np.array([(x, y, x + 2, y + 2) for y in range(GRID_SIZE) for x in range(GRID_SIZE)])
    / _PATCHES_PER_AXIS
)
POOLING_WINDOWS: Boxes = np.concatenate([FULL_IMAGE_BOXES, _WINDOWS])
"""Shape (1 + GRID_SIZE**2, 4): the whole crop, then overlapping 2x2-patch windows, row by row."""

_MIN_ZOOM_CROP_SIZE = 0.28  # fraction of the width and of the height
_MAX_ZOOM_CROP_AREA = 0.6  # fraction of the area: a larger crop adds no detail over the full image


def get_window_mask(box: Box) -> NDArray[np.bool_]:
    """Return a mask of shape (GRID_SIZE**2,): whether each window's center is inside `box`."""
    centers = (_WINDOWS[:, :2] + _WINDOWS[:, 2:]) / 2
    return np.asarray(((centers >= box[:2]) & (centers <= box[2:])).all(axis=1))


def select_zoom_crops(heatmaps: NDArray[np.float32], count: int) -> list[Box]:
    """Return up to `count` boxes around the highest peaks, by greedy non-maximum suppression.

    Args:
        heatmaps: Scores of shape (GRID_SIZE**2, character_count).
        count: The maximum number of boxes.
    """
    remaining_scores = heatmaps.max(axis=1)
    boxes: list[Box] = []
    while len(boxes) < count and np.isfinite(remaining_scores).any():
        peak_index = int(remaining_scores.argmax())
        box = _expand_box(
            find_peak_region(heatmaps[:, heatmaps[peak_index].argmax()], peak_index, 0.6),
            _MIN_ZOOM_CROP_SIZE,
        )
        if compute_box_area(box) > _MAX_ZOOM_CROP_AREA or any(
            _is_near_duplicate(box, other) for other in boxes
        ):
            box = _expand_box(compute_enclosing_box(_WINDOWS[[peak_index]]), _MIN_ZOOM_CROP_SIZE)
        boxes.append(box)
        remaining_scores[get_window_mask(box)] = -np.inf
    return boxes


def find_peak_region(
    heatmap: NDArray[np.float32], peak_index: int, relative_threshold: float
) -> Box:
    """Return the box around the above-threshold windows that are connected to a peak.

    Args:
        heatmap: Scores of shape (GRID_SIZE**2,).
        peak_index: The index of the peak window.
        relative_threshold: From 0 (the 20th percentile of `heatmap`) to 1 (the peak's score).
    """
    baseline = min(np.quantile(heatmap, 0.2), heatmap[peak_index])
    is_above_threshold = heatmap >= min(
        baseline + relative_threshold * (heatmap[peak_index] - baseline), heatmap[peak_index]
    )
    labels = ndimage.label(is_above_threshold.reshape(GRID_SIZE, GRID_SIZE))[0].ravel()
    return compute_enclosing_box(_WINDOWS[labels == labels[peak_index]])


def _is_near_duplicate(a: Box, b: Box) -> bool:
    return bool(np.allclose(a, b, atol=0.1))


def _expand_box(box: Box, min_size: float) -> Box:
    """Expand `box` about its center to at least `min_size`, and shift it inside the image."""
    size = np.maximum(np.subtract(box[2:], box[:2]), min_size)
    origin = np.clip(np.add(box[:2], box[2:]) / 2 - size / 2, 0, 1 - size)
    return compute_enclosing_box(np.concatenate([origin, origin + size]).clip(0, 1)[None])
