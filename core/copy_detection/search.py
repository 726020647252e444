"""Search for the references closest to an image, each with a copy score."""

import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TypeVar

from PIL import Image
from scipy.special import expit

from ..images.boxes import FULL_IMAGE_BOX, Box, compute_box_area, map_box_to_image
from ..images.tiling import Tile, TileLayout
from ..models.encoder import PatchEncoder
from .alignment import Alignment, estimate_alignments
from .edge_agreement import EdgeAgreement, measure_edge_agreement
from .library import ReferenceLibrary
from .patch_grids import embed_query_grids
from .references import IndexedReference, downscale_to_area
from .retrieval import demote_duplicates, rank_by_patch_votes

_QUERY_IMAGE_SIZE = 1024
_ALIGNED_CANDIDATE_COUNT = 12
_VERIFIED_CANDIDATE_COUNT = 6
_TOP_VOTED_COUNT = 3
_MAX_REGIONS_PER_FILE = 4
_THUMBNAIL_TILE_AREA = 200**2
_ALIGNMENTS_PER_CANDIDATE = 2
_ALIGNMENTS_FOR_TOP_CANDIDATE = 4
# The evidence that scores 0.5. It separates edited copies from unrelated images in the
# calibration split; see docs/figures.md.
_EVIDENCE_MIDPOINT = 1.0
_LOG_ODDS_PER_EVIDENCE = 6
_CONCLUSIVE_EVIDENCE = 2.0

T = TypeVar("T")


@dataclass(frozen=True)
class ReferenceMatch:
    """A candidate reference for a query image, and the result of verifying it."""

    library: ReferenceLibrary
    reference_index: int
    indexed_reference: IndexedReference
    agreement: EdgeAgreement | None
    """None if the reference could not be aligned with the image."""
    tile: Tile | None = None
    """The tile that `agreement` refers to. None means the full image."""

    @property
    def box(self) -> Box:
        """The bounding box of the overlap with the reference, in fractions of the full image."""
        box = self.agreement.box if self.agreement else FULL_IMAGE_BOX
        return map_box_to_image(self.tile.box, box) if self.tile else box

    def crop_image(self, image: Image.Image) -> Image.Image:
        """Return the tile of `image` that was compared with the reference."""
        return self.tile.crop_image(image) if self.tile else image

    @property
    def reference(self) -> str:
        """The reference's name: its file path, unless it is in memory."""
        return self.library.names[self.reference_index]

    @property
    def evidence(self) -> float:
        """`agreement.evidence`, clamped to at least 0."""
        return max(self.agreement.evidence, 0) if self.agreement else 0

    @property
    def score(self) -> float:
        """The copy score in [0, 1]. It does not depend on the library's other references."""
        return float(expit((self.evidence - _EVIDENCE_MIDPOINT) * _LOG_ODDS_PER_EVIDENCE))


def search_tiles(
    image: Image.Image,
    layout: TileLayout,
    libraries: Sequence[ReferenceLibrary],
    encoder: PatchEncoder,
    match_count: int,
    report_progress: Callable[[int], None],
) -> list[ReferenceMatch]:
    """Search each tile for `match_count` matches, and return each file's best, best first.

    `report_progress` is called with the index of each tile except the first.
    """
    matches = find_closest_matches(image, libraries, encoder, match_count)
    for index, tile in enumerate(layout.tiles[1:], 1):
        report_progress(index)
        crop = tile.crop_image(image)
        is_thumbnail = crop.width * crop.height < _THUMBNAIL_TILE_AREA
        matches += (
            replace(match, tile=tile)
            for match in find_closest_matches(crop, libraries, encoder, match_count, is_thumbnail)
        )
        matches = _select_best_per_file(matches)
    return matches


def find_closest_matches(
    image: Image.Image,
    libraries: Sequence[ReferenceLibrary],
    encoder: PatchEncoder,
    match_count: int,
    is_thumbnail: bool = False,
) -> list[ReferenceMatch]:
    """Return the `match_count` best matches for a single scene, best first and one per file.

    `is_thumbnail` selects the cheaper set of query grids; see `embed_query_grids`.
    """
    image = downscale_to_area(image, _QUERY_IMAGE_SIZE)
    query_grids = embed_query_grids(encoder, image, is_thumbnail)
    candidates = [
        (library, index, reference)
        for library in libraries
        for index, reference in library.retrieve_candidates(query_grids).items()
    ]
    # Deduplicate references with identical codes, keeping the first.
    unique_candidates = list(
        {entry[2].grid.codes.tobytes(): entry for entry in reversed(candidates)}.values()
    )
    ranking = rank_by_patch_votes(
        query_grids, [reference.grid for *_, reference in unique_candidates]
    )
    shortlist = [ReferenceMatch(*unique_candidates[i], None) for i in ranking]
    shortlist = _take_candidates(
        shortlist, lambda match: match.reference, _ALIGNED_CANDIDATE_COUNT, match_count
    )
    aligned = [
        (match, estimate_alignments(match.indexed_reference.grid, query_grids))
        for match in shortlist
    ]
    # Votes and inlier scores miss different copies, so each selects some of the candidates.
    aligned[_TOP_VOTED_COUNT:] = sorted(
        aligned[_TOP_VOTED_COUNT:], key=lambda pair: -pair[1][0].inlier_score if pair[1] else 0
    )
    aligned = _take_candidates(
        aligned, lambda pair: pair[0].reference, _VERIFIED_CANDIDATE_COUNT, match_count
    )
    to_verify = [
        (match, alignments[: _ALIGNMENTS_PER_CANDIDATE if rank else _ALIGNMENTS_FOR_TOP_CANDIDATE])
        for rank, (match, alignments) in enumerate(aligned)
    ]
    with ThreadPoolExecutor() as pool:
        matches = list(pool.map(lambda pair: _verify_match(image, *pair), to_verify))
    return _select_best_per_file(matches)[:match_count]


def _take_candidates(
    ranking: Sequence[T], get_name: Callable[[T], str], min_count: int, min_file_count: int
) -> list[T]:
    """Return the top `min_count` items, plus more until they span `min_file_count` files."""
    ranking = demote_duplicates(ranking, get_name, _MAX_REGIONS_PER_FILE)
    candidates = ranking[:min_count]
    names = set(map(get_name, candidates))
    for item in ranking[min_count:]:
        if len(names) < min_file_count and get_name(item) not in names:
            names.add(get_name(item))
            candidates.append(item)
    return candidates


def _select_best_per_file(matches: Iterable[ReferenceMatch]) -> list[ReferenceMatch]:
    """Return one match for each file, best first."""

    def get_priority(match: ReferenceMatch) -> tuple[float, ...]:
        # Among conclusive matches prefer the larger: a copied page, not its best-matching panel.
        size_class = round(math.log2(compute_box_area(match.box) + 1e-9))
        return min(match.evidence, _CONCLUSIVE_EVIDENCE), size_class, match.evidence

    best_by_file: dict[str, ReferenceMatch] = {}
    for match in matches:
        best_by_file[match.reference] = max(
            best_by_file.get(match.reference, match), match, key=get_priority
        )
    return sorted(best_by_file.values(), key=lambda match: -match.evidence)


def _verify_match(
    image: Image.Image, match: ReferenceMatch, alignments: Sequence[Alignment]
) -> ReferenceMatch:
    """Return `match` with the edge agreement of whichever alignment has the most evidence."""
    thumbnail = match.indexed_reference.decode_thumbnail()
    verified = (
        replace(
            match, agreement=measure_edge_agreement(thumbnail, image, alignment.reference_to_image)
        )
        for alignment in alignments
    )
    return max((match, *verified), key=lambda candidate: candidate.evidence)
