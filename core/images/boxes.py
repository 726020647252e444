"""Bounding boxes in normalized image coordinates."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Boxes = NDArray[np.float64]
"""Shape (N, 4): one `Box` per row."""
FULL_IMAGE_BOXES: Boxes = np.array([[0.0, 0.0, 1.0, 1.0]])

CROP_SIZE = 224
_MERGE_OVERLAP_RATIO = 0.1

Box = tuple[float, float, float, float]
"""(left, top, right, bottom), as fractions of the image's width and height."""
FULL_IMAGE_BOX: Box = (0.0, 0.0, 1.0, 1.0)


def crop_and_resize(image: Image.Image, box: Box = FULL_IMAGE_BOX) -> NDArray[np.uint8]:
    """Return `box` of an RGB image as an array of shape (CROP_SIZE, CROP_SIZE, 3)."""
    left, top, right, bottom = np.multiply(box, image.size * 2)
    size, pixel_box = (CROP_SIZE, CROP_SIZE), (left, top, right, bottom)
    return np.asarray(image.resize(size, Image.Resampling.BICUBIC, pixel_box, reducing_gap=3))


def compute_box_area(box: Box) -> float:
    """Return the area as a fraction of the image, or 0 for an inverted box."""
    return max(box[2] - box[0], 0) * max(box[3] - box[1], 0)


def compute_overlap_ratio(a: Box, b: Box) -> float:
    """Return the intersection area divided by the area of the smaller box."""
    intersection = (max(a[0], b[0]), max(a[1], b[1]), min(a[2], b[2]), min(a[3], b[3]))
    return compute_box_area(intersection) / min(compute_box_area(a), compute_box_area(b))


def merge_overlapping_boxes(boxes: Sequence[Box]) -> tuple[Box, ...]:
    """Replace overlapping boxes with their enclosing box, preserving the order."""
    merged: list[Box] = []
    for box in boxes:
        overlapping = [
            other for other in merged if compute_overlap_ratio(box, other) > _MERGE_OVERLAP_RATIO
        ]
        index = merged.index(overlapping[0]) if overlapping else len(merged)
        merged = [other for other in merged if other not in overlapping]
        merged.insert(index, compute_enclosing_box(np.array([box, *overlapping])))
    return tuple(merged)


def map_box_to_image(outer: Box, inner: Box) -> Box:
    """Convert `inner`, which is relative to the crop `outer`, to image coordinates."""
    origin, outer_size = np.array(outer[:2]), np.subtract(outer[2:], outer[:2])
    return compute_enclosing_box((origin + np.reshape(inner, (2, 2)) * outer_size).reshape(1, 4))


def compute_enclosing_box(boxes: Boxes) -> Box:
    """Return the smallest box that contains all `boxes`, of shape (N, 4) with N >= 1."""
    left, top, right, bottom = np.r_[boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)]
    return float(left), float(top), float(right), float(bottom)
