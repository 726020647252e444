"""Verification of a copy by correlating the edge orientations of two aligned images.

Images by one artist share a style but not the positions of their strokes, so aligned edges separate
a copy from another image in the same style.
"""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from ..images.boxes import Box
from .patch_grids import Transform, build_box_transform, compute_grid_shape

FloatArray = NDArray[np.floating]

_BLOCK_SIZE = 12  # pixels
_REFINEMENT_PASSES = ((49, 4), (81, 3), (144, 2))  # (block count, maximum shift in pixels)
_FINAL_BLOCK_COUNT = 144
_SATURATION = 0.3
_LARGE_OVERLAP_FRACTION = 0.25
_NEAR_DUPLICATE_CORRELATION_RANGE = (0.6, 0.85)
_NOISE_FLOOR = 0.5  # squared gradient, in 8-bit levels per pixel; weaker gradients are noise
_UNIT_CORNERS = np.array([[0.0, 0], [1, 0], [1, 1], [0, 1]])


@dataclass(frozen=True)
class EdgeAgreement:
    """The edge correlation of a reference and a query image where they overlap."""

    reference_to_image: Transform
    """Maps normalized reference coordinates to normalized query image coordinates."""
    overlap_to_reference: Transform
    """Maps normalized coordinates of the block grid to normalized reference coordinates."""
    block_correlations: FloatArray
    """The correlation of each block, in [-1, 1], of shape (rows, columns)."""
    block_weights: FloatArray
    """How informative each block is, in [0, 1], of shape (rows, columns)."""
    global_correlation: float
    """The correlation of the entire overlap. An edge in only one image lowers it."""

    @property
    def box(self) -> Box:
        """The bounding box of the overlap, in fractions of the query image."""
        corners = transform_points(
            self.reference_to_image @ self.overlap_to_reference, _UNIT_CORNERS
        ).clip(0, 1)
        (left, top), (right, bottom) = corners.min(axis=0).tolist(), corners.max(axis=0).tolist()
        return left, top, right, bottom

    @property
    def evidence(self) -> float:
        """The weighted sum of block correlations, scaled to stay near 0 for unrelated images."""
        # Saturate each block, so that a shared signature or logo cannot dominate the sum.
        block_scores = _SATURATION * np.tanh(self.block_correlations / _SATURATION)
        # Undo the saturation for near-duplicates: a simple design has too few blocks to score high.
        if np.linalg.det(self.overlap_to_reference) > _LARGE_OVERLAP_FRACTION:
            block_scores += (self.block_correlations - block_scores) * np.interp(
                self.global_correlation, _NEAR_DUPLICATE_CORRELATION_RANGE, (0, 1)
            )
        return float(
            (block_scores * self.block_weights).sum() / np.sqrt((self.block_weights**2).sum() + 1)
        )


def measure_edge_agreement(
    reference_image: Image.Image, image: Image.Image, reference_to_image: Transform
) -> EdgeAgreement | None:
    """Refine the estimate `reference_to_image` from coarse to fine, and correlate the edges.

    Returns:
        None if the two images do not overlap.
    """
    for block_count, max_shift in _REFINEMENT_PASSES:
        if not (overlay := _build_overlay(reference_image, image, reference_to_image, block_count)):
            return None
        reference_to_image = overlay.refine_transform(max_shift)
    overlay = _build_overlay(reference_image, image, reference_to_image, _FINAL_BLOCK_COUNT)
    if not overlay:
        return None
    block_correlations = overlay.compute_correlations(0)[..., 0, 0]
    norm_product = np.linalg.norm(overlay.reference_edges) * np.linalg.norm(overlay.image_edges)
    global_correlation = float(
        np.vdot(overlay.reference_edges, overlay.image_edges) / (norm_product + 1)
    )
    return EdgeAgreement(
        reference_to_image,
        overlay.overlap_to_reference,
        block_correlations,
        overlay.weights,
        global_correlation,
    )


def transform_points(transform: Transform, points: FloatArray) -> FloatArray:
    """Apply a 3x3 homography to (x, y) points of shape (..., 2), and return the same shape."""
    homogeneous = points @ transform[:, :2].T + transform[:, 2]
    return np.asarray(homogeneous[..., :2] / homogeneous[..., 2:])


def warp_perspective(
    image: Image.Image, output_to_input: Transform, size: tuple[int, int]
) -> Image.Image:
    """Return `image` warped to `size`. `output_to_input` is in normalized coordinates."""
    matrix = np.diag([*image.size, 1]) @ output_to_input @ np.diag([1 / size[0], 1 / size[1], 1])
    coefficients = (matrix / matrix[2, 2]).ravel()[:8].tolist()
    return image.transform(
        size, Image.Transform.PERSPECTIVE, coefficients, Image.Resampling.BILINEAR
    )


@dataclass(frozen=True)
class _Overlay:
    """The edge fields of the reference and the query image, resampled to their overlap."""

    reference_to_image: Transform
    overlap_to_reference: Transform
    reference_edges: FloatArray
    """Edge orientations of shape (2, H, W), like `image_edges`."""
    image_edges: FloatArray
    weights: FloatArray
    """The weight of each block, of shape (rows, columns)."""

    def compute_correlations(self, max_shift: int) -> FloatArray:
        """Return each block's correlation at every shift of up to `max_shift` pixels.

        The shape is (rows, columns, y shifts, x shifts), with 2 * `max_shift` + 1 shifts per axis.
        """
        padded = np.pad(self.image_edges, ((0, 0), (max_shift, max_shift), (max_shift, max_shift)))
        shifted = sliding_window_view(padded, self.reference_edges.shape[1:], (1, 2))
        pixel_products = np.einsum("fijyx,fyx->ijyx", shifted, self.reference_edges)
        products = (_compute_block_means(pixel_products) * _BLOCK_SIZE**2).transpose(2, 3, 0, 1)
        reference_energy = _compute_block_energy(self.reference_edges)
        energies = reference_energy * _compute_block_energy(self.image_edges)
        return np.asarray(products / np.sqrt(energies + 1)[..., None, None])

    def refine_transform(self, max_shift: int) -> Transform:
        """Return `reference_to_image`, corrected by a robust fit to each block's best shift."""
        _, height, width = self.reference_edges.shape
        scores = self.compute_correlations(max_shift).reshape(self.weights.size, -1)
        peaks = scores.max(axis=1, keepdims=True)
        offsets = np.indices((2 * max_shift + 1,) * 2).reshape(2, -1)[::-1].T - max_shift
        softmax_weights = np.exp((scores - peaks) * 25)
        shifts = softmax_weights @ offsets / softmax_weights.sum(axis=1, keepdims=True)
        fit_weights = self.weights.ravel() * peaks[:, 0].clip(0) ** 2
        block_centers = (np.indices(self.weights.shape).reshape(2, -1)[::-1].T + 0.5) * _BLOCK_SIZE
        size = np.array([width, height])
        correction: Transform = np.eye(3)
        residuals = np.zeros(len(fit_weights))
        for _ in range(4):
            correction = _fit_homography(
                block_centers / size, shifts / size, fit_weights / (1 + residuals**2) ** 2
            )
            predicted = transform_points(correction, block_centers / size) * size
            residuals = np.linalg.norm(predicted - block_centers - shifts, axis=1)
        return np.asarray(
            self.reference_to_image
            @ self.overlap_to_reference
            @ correction
            @ np.linalg.inv(self.overlap_to_reference)
        )


def _fit_homography(points: FloatArray, shifts: FloatArray, weights: FloatArray) -> Transform:
    """Fit a 3x3 homography by weighted least squares, regularized toward the identity.

    `points` and `shifts` have shape (N, 2), and `weights` has shape (N,).
    """
    (x, y), (u, v) = points.T, (points + shifts).T
    ones, zeros = np.ones_like(x), np.zeros_like(x)
    x_equations = np.column_stack([x, y, ones, zeros, zeros, zeros, -u * x, -u * y])
    y_equations = np.column_stack([zeros, zeros, zeros, x, y, ones, -v * x, -v * y])
    design_matrix = np.vstack([x_equations, y_equations])
    weighted_transpose = design_matrix.T * np.tile(weights, 2)
    delta = np.linalg.solve(
        weighted_transpose @ design_matrix + 1e-3 * np.eye(8), weighted_transpose @ shifts.T.ravel()
    )
    return np.asarray(np.eye(3) + np.append(delta, 0).reshape(3, 3))


def _build_overlay(
    reference_image: Image.Image,
    image: Image.Image,
    reference_to_image: Transform,
    block_count: int,
) -> _Overlay | None:
    """Resample the overlap to about `block_count` blocks, or to the coarser image's resolution.

    Returns:
        None if the images barely overlap.
    """
    lattice = np.indices((33, 33)).reshape(2, -1).T / 32
    visible_points = lattice[_is_inside(transform_points(reference_to_image, lattice))]
    if len(visible_points) < 16:
        return None
    top_left = (visible_points.min(axis=0) - 1 / 64).clip(0)
    bottom_right = (visible_points.max(axis=0) + 1 / 64).clip(max=1)
    extent = bottom_right - top_left
    overlap_to_reference = build_box_transform([*top_left, *bottom_right])
    overlap_to_image = reference_to_image @ overlap_to_reference
    quad = transform_points(overlap_to_image, _UNIT_CORNERS) * image.size
    (x0, y0), (x1, y1) = quad[2] - quad[0], quad[3] - quad[1]
    image_pixel_count = abs(x0 * y1 - x1 * y0) / 2
    width, height = extent * reference_image.size
    pixel_count = min(block_count * _BLOCK_SIZE**2, width * height, image_pixel_count)
    columns, rows = compute_grid_shape(width / height, max(pixel_count / _BLOCK_SIZE**2, 16))
    size = columns * _BLOCK_SIZE, rows * _BLOCK_SIZE

    # Downscale before the warp, which does not antialias.
    scale = min(1.3 * np.sqrt(size[0] * size[1] / (image_pixel_count + 1)), 1)
    downscaled = image.resize(
        [max(round(length * scale), 1) for length in image.size], reducing_gap=2
    )
    box = (*(top_left * reference_image.size), *(bottom_right * reference_image.size))
    reference_edges, reference_weights = _compute_edge_field(reference_image.resize(size, box=box))
    image_edges, image_weights = _compute_edge_field(
        warp_perspective(downscaled, overlap_to_image, size)
    )
    valid_mask = np.asarray(warp_perspective(Image.new("L", (1, 1), 1), overlap_to_image, size))
    valid_mask = ndimage.minimum_filter(valid_mask, 5).astype(np.float32)
    weights = np.minimum(reference_weights, image_weights) * _compute_block_means(valid_mask) ** 2
    return _Overlay(
        reference_to_image,
        overlap_to_reference,
        reference_edges * valid_mask,
        image_edges * valid_mask,
        weights,
    )


def _is_inside(points: FloatArray) -> NDArray[np.bool_]:
    """Return a mask of shape (...) of the `points`, of shape (..., 2), in the unit square."""
    return np.asarray((np.abs(points - 0.5) <= 0.5).all(axis=-1))


def _compute_edge_field(image: Image.Image) -> tuple[FloatArray, FloatArray]:
    """Return edge orientations of shape (2, H, W), and block weights of shape (rows, columns).

    Orientations are double-angle vectors from the structure tensor, so they are invariant to
    contrast polarity and color.
    """
    channels = np.array([np.asarray(band) for band in image.split()], np.float32)
    gradient_y, gradient_x = np.gradient(
        ndimage.gaussian_filter(channels, (0, 0.7, 0.7)), axis=(1, 2)
    )
    xx, yy, xy = (
        (a * b).mean(axis=0)
        for a, b in ((gradient_x, gradient_x), (gradient_y, gradient_y), (gradient_x, gradient_y))
    )
    energy = xx + yy
    orientations = np.stack([xx - yy, 2 * xy])
    orientations /= energy + ndimage.uniform_filter(energy, 7) / 2 + _NOISE_FLOOR
    # Weight by dispersion: one straight edge, such as a frame or a horizon, matches any other.
    mean_magnitude = _compute_block_means(np.linalg.norm(orientations, axis=0))
    dispersion = mean_magnitude - np.linalg.norm(_compute_block_means(orientations), axis=0)
    # Subtract the local mean: the dominant stroke orientation is a property of the style.
    orientations -= ndimage.uniform_filter(orientations, (1, 9, 9))
    # Subtract row and column means, which removes the grid of pixel art or JPEG blocks.
    for axis in (1, 2):
        orientations -= orientations.mean(axis=axis, keepdims=True)
    return orientations, (dispersion * 5).clip(0, 1)


def _compute_block_means(field: FloatArray) -> FloatArray:
    """Average each block: (..., H, W) -> (..., rows, columns). One axis at a time is faster."""
    *leading_shape, height, width = field.shape
    block_rows = field.reshape(*leading_shape, height // _BLOCK_SIZE, _BLOCK_SIZE, width)
    row_means = block_rows.mean(axis=-2)
    return np.asarray(row_means.reshape(*row_means.shape[:-1], -1, _BLOCK_SIZE).mean(axis=-1))


def _compute_block_energy(field: FloatArray) -> FloatArray:
    """Return the sum of squares of each block: (2, H, W) -> (rows, columns)."""
    return np.asarray(_compute_block_means((field**2).sum(axis=0)) * _BLOCK_SIZE**2)
