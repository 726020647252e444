"""Coarse alignment of a reference image to a query image, by RANSAC on matching patches."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..models.encoder import Embeddings
from .patch_grids import PatchGrid, QueryGrids, Transform

_PatchIndices = NDArray[np.intp]

_RANSAC_ITERATIONS = 200
_INLIER_TOLERANCE = 1.2  # in patches of the reference grid
_MAX_SCALE = 4
_MIN_MATCHES = 5


@dataclass(frozen=True)
class Alignment:
    """An estimate of where a reference lies in the query image."""

    reference_to_image: Transform
    """Maps normalized reference coordinates to normalized query image coordinates."""
    inlier_score: float
    """The sum of the inliers' weights, normalized so that a coarse grid is not penalized."""


def estimate_alignments(reference_grid: PatchGrid, query_grids: QueryGrids) -> list[Alignment]:
    """Return the alignments of the reference to each query grid, highest `inlier_score` first."""
    alignments = (
        alignment
        for query_grid in (*query_grids.crop_grids, query_grids.fine_grid)
        for alignment in _fit_both_orientations(reference_grid, query_grid)
        if alignment
    )
    return sorted(alignments, key=lambda alignment: -alignment.inlier_score)


def _fit_both_orientations(
    reference_grid: PatchGrid, query_grid: PatchGrid
) -> Iterator[Alignment | None]:
    """Yield the unmirrored and the mirrored fit to the mutual nearest-neighbor patches."""
    similarities = reference_grid.embeddings @ query_grid.embeddings.T
    nearest_indices = similarities.argmax(axis=1)
    mutual_indices = np.flatnonzero(
        similarities.argmax(axis=0)[nearest_indices] == np.arange(len(nearest_indices))
    )
    if len(mutual_indices) < _MIN_MATCHES:
        return
    weights = similarities[mutual_indices, nearest_indices[mutual_indices]].clip(0) ** 2
    for is_mirrored in (False, True):
        yield _fit_alignment(
            reference_grid,
            query_grid,
            (mutual_indices, nearest_indices[mutual_indices]),
            weights,
            is_mirrored,
        )


def _fit_alignment(
    reference_grid: PatchGrid,
    query_grid: PatchGrid,
    matched_indices: tuple[_PatchIndices, _PatchIndices],
    weights: Embeddings,
    is_mirrored: bool,
) -> Alignment | None:
    """Run RANSAC over similarity transforms, then fit an affine transform to the inliers.

    Args:
        matched_indices: The reference's and the query's patch indices, each of shape (matches,).
        weights: The weight of each match, of shape (matches,).

    Returns:
        None if there are fewer than `_MIN_MATCHES` inliers, or the transform is degenerate.
    """
    reference_points, query_points = (
        reference_grid.patch_centers[matched_indices[0]],
        query_grid.patch_centers[matched_indices[1]],
    )
    oriented_points = query_points.conj() if is_mirrored else query_points
    # Points are complex, so one multiplication by `scales` both rotates and scales them.
    first, second = np.random.default_rng(0).integers(
        len(reference_points), size=(2, _RANSAC_ITERATIONS)
    )
    first, second = first[first != second], second[first != second]
    scales = (reference_points[first] - reference_points[second]) / (
        oriented_points[first] - oriented_points[second]
    )
    residuals = np.abs(
        scales[:, None] * (oriented_points - oriented_points[first, None])
        + reference_points[first, None]
        - reference_points
    )
    inlier_masks = (residuals < _INLIER_TOLERANCE) & (
        np.abs(np.log(np.abs(scales))) < np.log(_MAX_SCALE)
    )[:, None]
    inliers = inlier_masks[(inlier_masks @ weights).argmax()]

    design_matrix = np.column_stack(
        [query_points.real, query_points.imag, np.ones(len(query_points))]
    )
    for _ in range(3):
        if inliers.sum() < _MIN_MATCHES:
            return None
        coefficients = np.linalg.lstsq(
            design_matrix[inliers], reference_points[inliers], rcond=None
        )[0]
        inliers = np.abs(design_matrix @ coefficients - reference_points) < _INLIER_TOLERANCE
    query_to_reference = np.array([coefficients.real, coefficients.imag, [0, 0, 1]])
    if np.linalg.svd(query_to_reference[:2, :2], compute_uv=False).min() < 1 / (2 * _MAX_SCALE):
        return None
    patch_count = min(len(reference_grid.patch_centers), len(query_grid.patch_centers))
    return Alignment(
        query_grid.grid_to_image @ np.linalg.inv(reference_grid.grid_to_image @ query_to_reference),
        float(weights[inliers].sum() / patch_count**0.3),
    )
