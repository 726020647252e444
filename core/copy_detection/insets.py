"""Detection of rectangular insets, such as an image in a frame, page, collage or screenshot."""

from itertools import combinations

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from ..images.boxes import Box

_ANALYSIS_SIZE = 320
_CANDIDATE_LINE_COUNT = 16
_MIN_LENGTH_FRACTION = 0.12  # of the image's width or height
_MAX_AREA_FRACTION = 0.85  # a larger rectangle is the image itself
_MIN_EDGE_COVERAGE = 0.3
_MAX_IOU = 0.6


def detect_insets(image: Image.Image, max_count: int) -> list[Box]:
    """Return up to `max_count` boxes bounded by four straight edges, highest score first.

    The image's border counts as an edge.
    """
    pixels = np.asarray(
        image.resize((_ANALYSIS_SIZE, _ANALYSIS_SIZE), Image.Resampling.BOX), np.float32
    )
    vertical_edges, horizontal_edges = (
        _detect_vertical_edges(pixels),
        _detect_vertical_edges(pixels.swapaxes(0, 1)),
    )
    column_pairs, row_pairs = _find_line_pairs(vertical_edges), _find_line_pairs(horizontal_edges)
    coverage = np.concatenate(
        [
            _compute_edge_coverage(vertical_edges, column_pairs, row_pairs),
            _compute_edge_coverage(horizontal_edges, row_pairs, column_pairs).swapaxes(1, 2),
        ]
    )
    area = np.outer(np.diff(column_pairs), np.diff(row_pairs)) / _ANALYSIS_SIZE**2
    edge_scores = (coverage.min(axis=0) + coverage.mean(axis=0)) / 2
    edge_scores[(area > _MAX_AREA_FRACTION) | (coverage.min(axis=0) < _MIN_EDGE_COVERAGE)] = 0
    scores = edge_scores * area**0.1  # a short edge is straight by chance more often
    boxes = (
        np.concatenate(np.broadcast_arrays(column_pairs[:, None], row_pairs[None]), axis=2)
        / _ANALYSIS_SIZE
    )
    boxes, scores = boxes.reshape(-1, 4)[:, [0, 2, 1, 3]], scores.ravel()
    # Non-maximum suppression.
    insets: list[Box] = []
    while len(insets) < max_count and scores.max() > 0:
        left, top, right, bottom = best_box = boxes[scores.argmax()]
        insets.append((float(left), float(top), float(right), float(bottom)))
        corners = np.maximum(boxes[:, :2], best_box[:2]), np.minimum(boxes[:, 2:], best_box[2:])
        intersection = (corners[1] - corners[0]).clip(0).prod(axis=1)
        union = area.ravel() + (right - left) * (bottom - top) - intersection
        scores[intersection / union > _MAX_IOU] = 0
    return insets


def _detect_vertical_edges(pixels: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return a map of shape (H, W + 1) of the locally strongest vertical edges in (H, W, 3).

    Entry (y, x) is the boundary left of pixel x: 1 for an edge, else 0. The borders are 0.6.
    """
    gradients = np.abs(np.diff(pixels, axis=1)).max(axis=2)
    is_edge = (gradients >= 0.7 * ndimage.maximum_filter1d(gradients, 7, axis=1)) & (gradients > 4)
    return np.pad(is_edge.astype(np.float32), ((0, 0), (1, 1)), constant_values=0.6)


def _find_line_pairs(edges: NDArray[np.float32]) -> NDArray[np.intp]:
    """Return pairs of the columns of `edges` with the longest edges, of shape (pairs, 2)."""
    line_strengths = sum(
        ndimage.uniform_filter1d(edges, length, axis=0).max(axis=0) for length in (40, 80, 160)
    )
    peaks = np.where(
        line_strengths == ndimage.maximum_filter1d(line_strengths, 3), line_strengths, 0
    )
    line_positions = sorted(
        {0, _ANALYSIS_SIZE, *np.argsort(-peaks)[:_CANDIDATE_LINE_COUNT].tolist()}
    )
    return np.array(
        [
            (start, end)
            for start, end in combinations(line_positions, 2)
            if end - start >= _MIN_LENGTH_FRACTION * _ANALYSIS_SIZE
        ]
    )


def _compute_edge_coverage(
    edges: NDArray[np.float32], column_pairs: NDArray[np.intp], row_pairs: NDArray[np.intp]
) -> NDArray[np.float32]:
    """Return the fraction of each rectangle's left and right boundary that is an edge.

    The shape is (2, len(column_pairs), len(row_pairs)).
    """
    cumulative = np.pad(edges.cumsum(axis=0), ((1, 0), (0, 0)))
    coverage = (cumulative[row_pairs[:, 1]] - cumulative[row_pairs[:, 0]]) / np.diff(row_pairs)
    return np.asarray(coverage.T[column_pairs.T])
