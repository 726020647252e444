"""Reference libraries: a directory with an incrementally updated index, or images in memory."""

import contextlib
import hashlib
import logging
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import TypeVar

import numpy as np
from cachetools import LRUCache
from PIL import Image

from ..errors import CopywardError, ImageError
from ..images.discovery import has_media_suffix, may_contain_images
from ..images.loading import read_frames
from ..models.encoder import PatchEncoder
from ..models.identity import compute_model_cache_key
from ..progress import ProgressCallback
from ..storage.files import (
    compute_content_hash,
    discard_file,
    get_cache_directory,
)
from ..storage.listing import get_stat_signatures
from .index import (
    INDEX_VERSION,
    REFERENCES_CHANGED_MESSAGE,
    CorruptIndexError,
    IndexEntry,
    LibraryIndex,
)
from .patch_grids import PatchGrid, QueryGrids
from .references import IndexedReference, ReferenceRegion, embed_regions
from .retrieval import Descriptors, DescriptorSearch, compute_descriptor

logger = logging.getLogger(__name__)

_PROGRESS_LABEL = "Indexing the reference images"
_SHORTLIST_SIZE = 256
_PREVIOUS_INDEX_VERSION = 2
_SAVE_INTERVAL_SECONDS = 2

T = TypeVar("T")


class ReferenceLibrary(ABC):
    """A searchable list of references. Each is a frame, or a tile of a frame, of one image."""

    names: Sequence[str]
    """The name of each reference, by reference index. All regions of a file have the same name."""
    read_errors: Mapping[str, str] = {}
    """The error message of each file that is not, or not fully, indexed."""

    def retrieve_candidates(self, query_grids: QueryGrids) -> dict[int, IndexedReference]:
        """Return up to `_SHORTLIST_SIZE` references nearest to the query, by reference index."""
        is_small = len(self.names) <= _SHORTLIST_SIZE
        reference_indices = (
            range(len(self.names))
            if is_small
            else self._descriptor_search.find_nearest(query_grids, _SHORTLIST_SIZE)
        )
        return dict(zip(reference_indices, self.load_references(reference_indices), strict=True))

    @cached_property
    def _descriptor_search(self) -> DescriptorSearch:
        return DescriptorSearch(self.load_descriptors(), self.names)

    @abstractmethod
    def load_references(self, reference_indices: Iterable[int]) -> list[IndexedReference]:
        """Return the reference at each of `reference_indices`."""

    @abstractmethod
    def load_original_image(self, reference_index: int) -> Image.Image:
        """Return the reference's region of its source image, at full resolution."""

    @abstractmethod
    def load_descriptors(self) -> Descriptors:
        """Return the descriptors of all references, of shape (len(names), windows, D)."""


class InMemoryLibrary(ReferenceLibrary):
    """A library of PIL images, named "reference 1", "reference 2" and so on."""

    def __init__(
        self,
        reference_images: Sequence[Image.Image],
        encoder: PatchEncoder,
        progress: ProgressCallback,
    ) -> None:
        self._images = reference_images
        regions_by_image: list[list[tuple[int, ReferenceRegion, IndexedReference]]] = []
        for index, image in enumerate(reference_images):
            progress(_PROGRESS_LABEL, index, len(reference_images))
            regions_by_image.append(
                [(index, *pair) for pair in embed_regions([image], encoder, {})]
            )
        ordered = _order_regions(regions_by_image)
        self.names = [f"reference {index + 1}" for index, _, _ in ordered]
        self._regions = [(index, region.pixel_box) for index, region, _ in ordered]
        self._references = [reference for _, _, reference in ordered]

    def load_references(self, reference_indices: Iterable[int]) -> list[IndexedReference]:
        return [self._references[index] for index in reference_indices]

    def load_original_image(self, reference_index: int) -> Image.Image:
        index, pixel_box = self._regions[reference_index]
        return self._images[index].crop(pixel_box)

    def load_descriptors(self) -> Descriptors:
        return np.stack([compute_descriptor(reference.grid) for reference in self._references])


class DirectoryLibrary(ReferenceLibrary):
    """A snapshot of an indexed directory. Create it with `open_library`."""

    def __init__(
        self, library_directory: Path, index: LibraryIndex, entries: Mapping[str, IndexEntry]
    ) -> None:
        self.index, self.entries = index, entries
        regions_by_hash = index.list_regions()
        if any(
            entry.content_hash and entry.content_hash not in regions_by_hash
            for entry in entries.values()
        ):
            raise CopywardError(REFERENCES_CHANGED_MESSAGE)
        ordered = _order_regions(
            [
                [
                    (name, (entry.content_hash, region))
                    for region in regions_by_hash[entry.content_hash]
                ]
                for name, entry in entries.items()
                if entry.content_hash
            ]
        )
        self.names = [f"{library_directory}{os.sep}{name}" for name, _ in ordered]
        self.read_errors = {
            str(library_directory / name): entry.error_message
            for name, entry in entries.items()
            if entry.error_message
        }
        self._keys = [key for _, key in ordered]

    def load_references(self, reference_indices: Iterable[int]) -> list[IndexedReference]:
        return self.index.load_references([self._keys[index] for index in reference_indices])

    def load_original_image(self, reference_index: int) -> Image.Image:
        path, (_, region) = Path(self.names[reference_index]), self._keys[reference_index]
        for frame in islice(read_frames(path), region.frame_index, None):
            return frame.crop(region.pixel_box)
        raise ImageError(f"{path.name} changed during the check. Run it again.")

    def load_descriptors(self) -> Descriptors:
        return self.index.load_descriptors(self._keys)


def _order_regions(regions_by_file: Sequence[Sequence[T]]) -> list[T]:
    """Return each file's first region, so that its index equals the file's, then the others."""
    first_regions = [regions[0] for regions in regions_by_file]
    return first_regions + [region for regions in regions_by_file for region in regions[1:]]


_library_cache: LRUCache[Path, DirectoryLibrary] = LRUCache(maxsize=3)
_library_cache_lock = threading.Lock()


def open_library(
    library_directory: Path, encoder: PatchEncoder, progress: ProgressCallback
) -> DirectoryLibrary:
    """Index the new and changed files in `library_directory`, and return its library.

    Raises:
        CopywardError: If the directory or a subdirectory is unreachable, it contains no readable
            image, or the index cannot be used.
    """
    if not os.path.isdir(library_directory):  # noqa: PTH112
        raise CopywardError(
            f"{library_directory} is not a directory. Give the directory of your reference images."
        )
    index = get_library_index(library_directory, encoder)
    try:
        entries = _update_index(index, library_directory, encoder, progress)
    except CorruptIndexError as error:
        logger.debug("Rebuilding the corrupt index %s: %s", index.path, error)
        entries = _update_index(index, library_directory, encoder, progress)
    with _library_cache_lock:
        library = _library_cache.get(library_directory)
        if not library or (library.index, library.entries) != (index, entries):
            library = DirectoryLibrary(library_directory, index, entries)
            _library_cache[library_directory] = library
    if not library.names:
        detail = next(iter(library.read_errors.values()), "Check the path.")
        raise CopywardError(
            f"There are no images that can be read in {library_directory}. {detail}"
        )
    return library


def clear_library_cache() -> None:
    """Release the libraries that `open_library` keeps in memory."""
    with _library_cache_lock:
        _library_cache.clear()


def get_library_index(
    library_directory: Path, encoder: PatchEncoder, version: int = INDEX_VERSION
) -> LibraryIndex:
    """Return the index of `library_directory` for `encoder`, since patch codes are per encoder."""
    model_key = compute_model_cache_key(encoder.model_name_or_path)
    key = hashlib.sha256(repr((library_directory.resolve(), model_key)).encode())
    return LibraryIndex(
        get_cache_directory() / "libraries" / f"v{version}-{key.hexdigest()[:24]}.sqlite"
    )


def _update_index(
    index: LibraryIndex, library_directory: Path, encoder: PatchEncoder, progress: ProgressCallback
) -> dict[str, IndexEntry]:
    """Synchronize `index` with `library_directory`, and return the current entries by name."""
    entries, signatures = index.load_entries(), get_stat_signatures(library_directory)
    stale_names = [
        name
        for name, stat_signature in signatures.items()
        if not stat_signature
        or name not in entries
        or entries[name].stat_signature != stat_signature
    ]
    _require_reachable_directories(
        library_directory, {name: signatures[name] for name in stale_names}
    )
    deleted_names = entries.keys() - signatures.keys()
    previous_index = get_library_index(library_directory, encoder, _PREVIOUS_INDEX_VERSION)
    indexer = _FileIndexer(index, previous_index, encoder)
    pending_files: list[tuple[str, IndexEntry, dict[ReferenceRegion, IndexedReference]]] = []
    try:
        last_save_time = time.monotonic()
        for completed_count, name in enumerate(stale_names):
            report_progress = partial(progress, _PROGRESS_LABEL, completed_count, len(stale_names))
            report_progress()
            entries[name], references = indexer.read_file(
                library_directory / name, signatures[name], report_progress
            )
            pending_files.append((name, entries[name], references))
            if time.monotonic() - last_save_time > _SAVE_INTERVAL_SECONDS:
                index.add_files(pending_files)
                pending_files.clear()
                last_save_time = time.monotonic()
    finally:  # also on cancellation, so that the files read so far stay indexed
        index.add_files(pending_files)
    if stale_names or deleted_names:
        logger.debug(
            "Indexed %d files and removed %d in %s",
            len(stale_names),
            len(deleted_names),
            index.path,
        )
        index.remove_files(deleted_names)
        discard_file(previous_index.path)
    return {name: entries[name] for name in signatures}


def _require_reachable_directories(library_directory: Path, signatures: Mapping[str, str]) -> None:
    """Raise `CopywardError` for an unreachable subdirectory, such as a link to an offline drive.

    Otherwise its references would be removed from the index as deleted.
    """
    for name, stat_signature in signatures.items():
        path = library_directory / name
        # A directory is listed only if it is unreadable. An empty signature means a failed stat.
        is_unreachable = (
            os.path.isdir(path)  # noqa: PTH112
            if stat_signature
            else not has_media_suffix(path)
        )
        if is_unreachable:
            raise CopywardError(
                f"Cannot list {path}, which may contain reference images. "
                "Reconnect it, or take it out of the library."
            )


@dataclass(frozen=True)
class _FileIndexer:
    """Reads and embeds the files of one library."""

    index: LibraryIndex
    previous_index: LibraryIndex
    """The version 2 index. It lacks frames and panels, so only its patch grids are reused."""
    encoder: PatchEncoder

    def read_file(
        self, path: Path, stat_signature: str, report_progress: Callable[[], None]
    ) -> tuple[IndexEntry, dict[ReferenceRegion, IndexedReference]]:
        """Return the file's entry and its new references, including frames before a read error."""
        if not may_contain_images(path):
            return IndexEntry(stat_signature), {}
        try:
            content_hash = compute_content_hash(path)
        except OSError as error:
            # The file may only be locked. An empty stat signature makes the next run retry it.
            remedy = "Close any program that is using it, and check its permissions."
            error_message = f"{path.name} cannot be opened ({error.strerror}). {remedy}"
            return IndexEntry("", error_message=error_message), {}
        if self.index.is_complete(content_hash):
            return IndexEntry(stat_signature, content_hash), {}
        references: dict[ReferenceRegion, IndexedReference] = {}
        try:
            for region, reference in embed_regions(
                read_frames(path), self.encoder, self._load_grids(content_hash)
            ):
                if references:  # so that a long animation can be cancelled
                    report_progress()
                references[region] = reference
        except ImageError as error:
            cause = error.__cause__
            is_os_error = bool(getattr(cause, "errno", None))
            is_transient = is_os_error or isinstance(cause, MemoryError | ImportError)
            entry = IndexEntry(
                "" if is_transient else stat_signature,
                content_hash if references else "",
                str(error),
            )
            return entry, references
        return IndexEntry(stat_signature, content_hash), references

    def _load_grids(self, content_hash: str) -> dict[bytes, PatchGrid]:
        with contextlib.suppress(CopywardError):  # grids that fail to load are recomputed
            if self.previous_index.path.exists():
                return self.previous_index.load_grids(content_hash)
        return {}
