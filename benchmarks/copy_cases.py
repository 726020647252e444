"""The dataset of `bench score`: a reference library, edited copies and non-copies."""

import random
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from ..core.copy_detection.library import ReferenceLibrary
from ..core.copy_detection.patch_grids import QueryGrids
from ..core.copy_detection.references import IndexedReference, downscale_to_area
from ..core.copy_detection.retrieval import Descriptors
from ..core.images.discovery import list_images
from ..core.images.loading import read_image
from ..tests.support.image_edits import ImageEdit

MAX_REFERENCES = 1000
_SOURCE_DIRECTORIES = ("paintings", "photos", "generated", "characters", "negatives", "photos-misc")
_BACKGROUND_COUNT = 40


@dataclass(frozen=True)
class CopyQuery:
    """A query image, derived from one painting in the library."""

    edit_name: str
    reference_index: int
    """Index of that painting in `CopyDataset.references`."""
    image: Image.Image


@dataclass(frozen=True)
class CopyDataset:
    """Paths of the reference images and of the backgrounds."""

    references: list[Path]
    """The paintings come first."""
    painting_count: int
    backgrounds: list[Path]
    """Images that copies are pasted into. They are not references."""

    @classmethod
    def from_directory(cls, data_directory: Path) -> "CopyDataset":
        paths = [
            path for name in _SOURCE_DIRECTORIES for path in list_images(data_directory / name)
        ]
        painting_count = len(list_images(data_directory / "paintings"))
        return cls(
            paths[:-_BACKGROUND_COUNT][:MAX_REFERENCES], painting_count, paths[-_BACKGROUND_COUNT:]
        )

    def copy_references_to(self, output_directory: Path) -> None:
        for index, path in enumerate(self.references):
            shutil.copyfile(path, output_directory / f"{index:04}{path.suffix}")

    def get_split_indices(self, calibration: bool) -> range:
        """Return the paintings' indices: even for calibration, odd for evaluation."""
        return range(0 if calibration else 1, self.painting_count, 2)

    def load_unedited_query(self, reference_index: int) -> CopyQuery:
        return CopyQuery(
            "unedited",
            reference_index,
            downscale_to_area(read_image(self.references[reference_index]), 1024),
        )

    def generate_edited_queries(
        self,
        reference_indices: Sequence[int],
        edits: Mapping[str, ImageEdit],
        queries_per_reference: int,
    ) -> Iterator[CopyQuery]:
        """Yield `queries_per_reference` queries for each reference, cycling through `edits`."""
        edit_names = list(edits)
        for query_index, reference_index in enumerate(
            reference_index
            for reference_index in reference_indices
            for _ in range(queries_per_reference)
        ):
            edit_name = edit_names[query_index % len(edit_names)]
            rng = random.Random(f"{reference_index} {edit_name}")
            reference_image, background = (
                self.load_unedited_query(reference_index).image,
                read_image(rng.choice(self.backgrounds)),
            )
            yield CopyQuery(
                edit_name, reference_index, edits[edit_name](reference_image, background, rng)
            )


class LeaveOneOutLibrary(ReferenceLibrary):
    """A library without one reference, which then serves as a non-copy by the same artist."""

    def __init__(self, library: ReferenceLibrary, excluded_index: int) -> None:
        self.names, self._library, self._excluded_index = library.names, library, excluded_index

    def retrieve_candidates(self, query_grids: QueryGrids) -> dict[int, IndexedReference]:
        candidates = self._library.retrieve_candidates(query_grids).items()
        return {
            index: reference
            for index, reference in candidates
            if self.names[index] != self.names[self._excluded_index]
        }

    def load_references(self, reference_indices: Iterable[int]) -> list[IndexedReference]:
        return self._library.load_references(reference_indices)

    def load_original_image(self, reference_index: int) -> Image.Image:
        return self._library.load_original_image(reference_index)

    def load_descriptors(self) -> Descriptors:
        return self._library.load_descriptors()
