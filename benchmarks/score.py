"""The CL Scorer on the evaluation split of the paintings, compared with exhaustive CL."""

import os
import tempfile
import tracemalloc
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median
from unittest.mock import patch

import numpy as np
from PIL import Image

from ..core.checks.context import CheckContext
from ..core.checks.copy_scorer import CopyScorer
from ..core.config.policies import DEFAULT_THRESHOLD
from ..core.config.settings import Settings
from ..core.copy_detection.library import ReferenceLibrary, open_library
from ..core.copy_detection.references import IndexedReference
from ..core.copy_detection.retrieval import Descriptors
from ..core.copy_detection.search import ReferenceMatch, search_tiles
from ..core.errors import ModelError
from ..core.images.tiling import compute_layout
from ..core.models import get_loss_model, get_patch_encoder
from ..core.options import CheckOptions, ScoreOptions
from ..core.progress import ProgressCallback
from ..tests.support.image_edits import HELD_OUT_EDITS, TUNING_EDITS
from . import measure_seconds
from .copy_cases import CopyDataset, CopyQuery, LeaveOneOutLibrary
from .exhaustive_search import compute_exhaustive_cl

_LARGE_LIBRARY_SIZE = 100_000
_TIMED_QUERY_COUNT = 7


def run_benchmark(data_directory: Path, progress: ProgressCallback) -> dict[str, float]:
    dataset = CopyDataset.from_directory(data_directory)
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        patch.dict(os.environ, COPYWARD_CACHE=temporary_directory),
    ):
        reference_directory = Path(temporary_directory, "references")
        reference_directory.mkdir()
        dataset.copy_references_to(reference_directory)
        return _evaluate_scorer(dataset, reference_directory, progress)


def _evaluate_scorer(
    dataset: CopyDataset, reference_directory: Path, progress: ProgressCallback
) -> dict[str, float]:
    encoder = get_patch_encoder(Settings().patch_model, None)
    encoder.embed_patches([])
    metrics = {
        "seconds_to_index": measure_seconds(open_library, reference_directory, encoder, progress)
    }
    with patch.object(Image, "open", wraps=Image.open) as open_spy:
        metrics["seconds_to_reopen"] = measure_seconds(
            open_library, reference_directory, encoder, progress
        )
    library = open_library(reference_directory, encoder, progress)
    metrics |= {"decoded_on_reopening": open_spy.call_count, "references": len(set(library.names))}

    reference_indices = dataset.get_split_indices(calibration=False)
    copies = [
        *dataset.generate_edited_queries(reference_indices, TUNING_EDITS, 2),
        *dataset.generate_edited_queries(reference_indices, HELD_OUT_EDITS, 2),
    ]
    non_copies = list(map(dataset.load_unedited_query, reference_indices))
    best_matches: list[ReferenceMatch] = []
    for query in (*copies, *non_copies):
        progress("Scoring", len(best_matches), len(copies) + len(non_copies))
        query_library = (
            library
            if len(best_matches) < len(copies)
            else LeaveOneOutLibrary(library, query.reference_index)
        )
        layout = compute_layout(query.image)
        match = search_tiles(query.image, layout, [query_library], encoder, 1, lambda _: None)[0]
        # A match with a panel counts as a match with its file, indexed by its first part.
        best_matches.append(replace(match, reference_index=library.names.index(match.reference)))
    metrics |= _measure_accuracy(copies, best_matches[: len(copies)], best_matches[len(copies) :])

    cl, exhaustive_seconds = compute_exhaustive_cl(
        [query.image for query in copies + non_copies], library, progress
    )
    timed_images = [query.image for query in copies[:: len(copies) // _TIMED_QUERY_COUNT]]
    metrics |= _compare_with_cl(copies, non_copies, best_matches, cl) | _measure_speed(
        reference_directory, library, timed_images
    )
    speedup = exhaustive_seconds / metrics["query_seconds"]
    return metrics | {"exhaustive_seconds": exhaustive_seconds, "speedup": speedup}


def _measure_accuracy(
    copies: Sequence[CopyQuery],
    copy_matches: Sequence[ReferenceMatch],
    non_copy_matches: Sequence[ReferenceMatch],
) -> dict[str, float]:
    hits: dict[str, list[bool]] = defaultdict(list)
    for query, match in zip(copies, copy_matches, strict=True):
        group = "tuned_edits" if query.edit_name in TUNING_EDITS else "unseen_edits"
        for name in ("copies_found", f"copies_found_{group}", f"found_{query.edit_name}"):
            hits[name].append(
                match.reference_index == query.reference_index and match.score >= DEFAULT_THRESHOLD
            )
    return {
        "count_copies": len(copies),
        "count_others": len(non_copy_matches),
        "others_flagged": fmean(match.score >= DEFAULT_THRESHOLD for match in non_copy_matches),
    } | {name: fmean(values) for name, values in sorted(hits.items())}


def _compare_with_cl(
    copies: Sequence[CopyQuery],
    non_copies: Sequence[CopyQuery],
    best_matches: Sequence[ReferenceMatch],
    cl: np.ndarray,
) -> dict[str, float]:
    """Compare with `cl` of shape (queries, references), at the threshold that flags 2%.

    That threshold is fitted on these same non-copies, which favors the baseline.
    """
    copy_cl, non_copy_cl = np.split(cl, [len(copies)])
    non_copy_cl[range(len(non_copies)), [query.reference_index for query in non_copies]] = -np.inf
    threshold = np.quantile(non_copy_cl.max(axis=1), 0.98)
    expected_indices = np.array([query.reference_index for query in copies])
    is_cl_correct = copy_cl.argmax(axis=1) == expected_indices
    is_scorer_correct = (
        np.array([match.reference_index for match in best_matches[: len(copies)]])
        == expected_indices
    )
    return {
        "baseline_copies_found": fmean(is_cl_correct & (copy_cl.max(axis=1) > threshold)),
        "baseline_top1": fmean(is_cl_correct),
        "top1": fmean(is_scorer_correct),
        "top1_agreement": fmean(is_scorer_correct[is_cl_correct]),
    }


def _measure_speed(
    reference_directory: Path, library: ReferenceLibrary, images: Sequence[Image.Image]
) -> dict[str, float]:
    """Time whole queries with the defaults: the search, and CL for each listed match."""
    default_scorer, large_scorer = (
        CopyScorer(CheckContext(CheckOptions(references=str(reference_directory))), ScoreOptions())
        for _ in range(2)
    )

    def run_query(scorer: CopyScorer, image: Image.Image) -> None:
        # Each image is timed twice, so clear the features that the first query cached.
        get_loss_model(Settings(), None)._get_cached_reference_features.cache_clear()
        if error_message := scorer.score_frames([image]).report.error_message:
            raise ModelError(error_message)

    run_query(default_scorer, images[0])
    tracemalloc.start()
    large_scorer.checker.libraries = [_SyntheticLibrary(library)]
    first_query_seconds = measure_seconds(run_query, large_scorer, images[0])
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    timings = [
        (
            measure_seconds(run_query, default_scorer, image),
            measure_seconds(run_query, large_scorer, image),
        )
        for image in images[1:]
    ]
    return {
        "query_seconds": median(default_seconds for default_seconds, _ in timings),
        "time_ratio_100k": median(
            large_seconds / default_seconds for default_seconds, large_seconds in timings
        ),
        "first_query_100k_seconds": first_query_seconds,
        "extra_memory_100k_gb": peak_bytes / 1e9,
    }


class _SyntheticLibrary(ReferenceLibrary):
    """A real library repeated with shuffled descriptors, to measure cost but not accuracy."""

    def __init__(self, library: ReferenceLibrary) -> None:
        self._library, self._size = library, len(library.names)
        self.names = [library.names[index % self._size] for index in range(_LARGE_LIBRARY_SIZE)]

    def load_references(self, reference_indices: Iterable[int]) -> list[IndexedReference]:
        return self._library.load_references(index % self._size for index in reference_indices)

    def load_original_image(self, reference_index: int) -> Image.Image:
        return self._library.load_original_image(reference_index % self._size)

    def load_descriptors(self) -> Descriptors:
        descriptors, rng = self._library.load_descriptors(), np.random.default_rng(0)
        shuffled = (
            rng.permutation(descriptors, axis=2) for _ in range(_LARGE_LIBRARY_SIZE // self._size)
        )
        return np.concatenate([descriptors, *shuffled])[:_LARGE_LIBRARY_SIZE]
