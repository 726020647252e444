"""Retrieval of the few references that are worth aligning, from a library of any size."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from ..models.encoder import Embeddings
from .patch_grids import PatchGrid, QueryGrids, unpack_codes

Descriptors = NDArray[np.int8]
"""Mean-pooled patch signs scaled to [-127, 127], of shape (references, windows, D)."""

_REFERENCE_WINDOWS = ((1, 1), (0.6, 2))  # (window size as a fraction of the grid, windows per axis)
_INSET_WINDOWS = ((0.5, 4), (0.3, 7))
_WHITENING_SAMPLE_SIZE = 4000
_CHUNK_SIZE = 2048
_INT8_SCALE = 127
_VOTING_PATCH_COUNT = 48  # per crop grid
_BASELINE_RANK = 6
_MAX_REGIONS_PER_FILE = 32

T = TypeVar("T")


def demote_duplicates(ranking: Iterable[T], get_name: Callable[[T], str], limit: int) -> list[T]:
    """Move all but the first `limit` items of each name to the end.

    The frames of one animation then cannot crowd out other files.
    """
    counts = Counter[str]()

    def exceeds_limit(item: T) -> bool:
        counts[name := get_name(item)] += 1
        return counts[name] > limit

    return sorted(ranking, key=exceeds_limit)


def compute_descriptor(grid: PatchGrid) -> NDArray[np.int8]:
    """Return the mean sign of the full grid and of its four corner windows, of shape (5, D)."""
    return (_pool_patches(grid, _REFERENCE_WINDOWS) * _INT8_SCALE).round().astype(np.int8)


class DescriptorSearch:
    """Nearest-neighbor search on whitened descriptors, the only step linear in library size.

    Args:
        descriptors: Shape (references, windows, D).
        names: The file name of each reference.
    """

    def __init__(self, descriptors: Descriptors, names: Sequence[str]) -> None:
        self._names = names
        # Whitening suppresses what the references have in common, such as one artist's style.
        stride = len(descriptors) // _WHITENING_SAMPLE_SIZE + 1
        sample = descriptors[::stride].reshape(-1, descriptors.shape[-1]) / _INT8_SCALE
        eigenvalues, eigenvectors = np.linalg.eigh(np.cov(sample.T))
        self._mean = sample.mean(axis=0).astype(np.float32)
        self._whitening_matrix = (
            eigenvectors / np.sqrt(eigenvalues + 2 * eigenvalues.mean() + 1e-9)
        ).astype(np.float32)
        self._chunks = [
            self._whiten_descriptors(
                np.divide(descriptors[start : start + _CHUNK_SIZE], _INT8_SCALE, dtype=np.float32)
            )
            for start in range(0, len(descriptors), _CHUNK_SIZE)
        ]

    def find_nearest(self, query_grids: QueryGrids, count: int) -> list[int]:
        """Return the indices of the `count` references nearest to the query.

        Crops and windows are ranked separately, because the windows are so numerous that they would
        win by chance. Windows select up to a quarter of the result.
        """
        crop_descriptors = self._whiten_descriptors(
            np.concatenate([_pool_patches(grid, ((1, 1),)) for grid in query_grids.crop_grids])
        )
        window_descriptors = self._whiten_descriptors(
            _pool_patches(query_grids.fine_grid, _INSET_WINDOWS)
        )
        crop_similarities = [
            (chunk.reshape(-1, chunk.shape[-1]) @ crop_descriptors.T).reshape(len(chunk), -1)
            for chunk in self._chunks
        ]
        window_similarities = [chunk[:, 0] @ window_descriptors.T for chunk in self._chunks]
        crop_ranking, window_ranking = (
            self._rank_references(
                np.concatenate([similarities.max(axis=1) for similarities in chunks])
            )[:count]
            for chunks in (crop_similarities, window_similarities)
        )
        return list(dict.fromkeys([*window_ranking[: count // 4], *crop_ranking]))[:count]

    def _rank_references(self, similarities: Embeddings) -> list[int]:
        """Return reference indices by descending `similarities`, of shape (references,)."""
        ranking: list[int] = np.argsort(-similarities).tolist()
        return demote_duplicates(ranking, self._names.__getitem__, _MAX_REGIONS_PER_FILE)

    def _whiten_descriptors(self, descriptors: Embeddings) -> Embeddings:
        """Whiten and L2-normalize descriptors of shape (..., D)."""
        whitened = (descriptors.reshape(-1, len(self._mean)) - self._mean) @ self._whitening_matrix
        whitened /= np.linalg.norm(whitened, axis=1, keepdims=True) + 1e-9
        return np.asarray(whitened.reshape(descriptors.shape))


def rank_by_patch_votes(query_grids: QueryGrids, reference_grids: Sequence[PatchGrid]) -> list[int]:
    """Return the indices of `reference_grids`, best match first.

    Each sampled query patch votes for a reference with its squared similarity margin over a
    lower-ranked baseline reference. A reference's score is its largest total from one query grid.
    """
    rng = np.random.default_rng(0)
    patch_groups = [
        rng.permutation(grid.embeddings)[:_VOTING_PATCH_COUNT] for grid in query_grids.crop_grids
    ]
    patch_groups.append(
        rng.permutation(query_grids.fine_grid.embeddings)[: 4 * _VOTING_PATCH_COUNT]
    )
    voting_patches = np.concatenate(patch_groups)
    reference_codes = (grid.codes.reshape(-1, grid.codes.shape[-1]) for grid in reference_grids)
    max_similarities = np.stack(
        [(unpack_codes(codes) @ voting_patches.T).max(axis=0) for codes in reference_codes]
    )
    sorted_similarities = np.sort(max_similarities, axis=0)
    group_starts = np.cumsum([0, *map(len, patch_groups[:-1])])

    def rank_against_baseline(baseline_rank: int) -> list[int]:
        margins = (
            max_similarities - sorted_similarities[-min(baseline_rank, len(reference_grids))]
        ).clip(0)
        votes = np.add.reduceat(margins**2, group_starts, axis=1).max(axis=1)
        return list(np.argsort(-votes, kind="stable").tolist())

    # Near-duplicate references have no margin over each other, so also use a distant baseline.
    near_ranking = rank_against_baseline(_BASELINE_RANK)
    far_ranking = rank_against_baseline(len(reference_grids) * 3 // 4 + 1)
    return list(dict.fromkeys([*near_ranking[:2], *far_ranking[:1], *near_ranking]))


def _pool_patches(grid: PatchGrid, window_specs: Sequence[tuple[float, int]]) -> Embeddings:
    """Return the mean patch sign in each window, of shape (windows, D).

    `window_specs` holds pairs of a window size, as a fraction of the grid, and a count per axis.
    """
    signs = np.sign(grid.embeddings).reshape(*grid.codes.shape[:2], -1)

    def compute_window_slices(
        cell_count: int, size_fraction: float, window_count: int
    ) -> list[slice]:
        length = max(round(cell_count * size_fraction), 1)
        return [
            slice(start, start + length)
            for start in np.linspace(0, cell_count - length, window_count).round().astype(int)
        ]

    return np.stack(
        [
            signs[rows, columns].mean(axis=(0, 1))
            for size_fraction, window_count in window_specs
            for rows in compute_window_slices(signs.shape[0], size_fraction, window_count)
            for columns in compute_window_slices(signs.shape[1], size_fraction, window_count)
        ]
    )
