"""The on-disk index of a library, in SQLite so that it survives kills and concurrent writers."""

import contextlib
import json
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import starmap
from pathlib import Path

import numpy as np

from ..errors import CopywardError
from ..storage.files import discard_file
from .patch_grids import PatchGrid
from .references import IndexedReference, ReferenceRegion
from .retrieval import Descriptors, compute_descriptor

INDEX_VERSION = 3
"""Part of the index's file name. Increment it when the schema or the stored features change."""

REFERENCES_CHANGED_MESSAGE = "The reference images changed during the check. Run it again."

# Table and column names are part of the stored format. `summaries` holds the descriptors, `works`
# the references, `stamp` the stat signature, `digest` the content hash and `problem` the error.
_SCHEMA = """
    CREATE TABLE IF NOT EXISTS files (name BLOB PRIMARY KEY, stamp TEXT, digest TEXT, problem BLOB);
    CREATE TABLE IF NOT EXISTS summaries (
        digest TEXT, frame INTEGER, box TEXT, parts INTEGER, summary BLOB,
        PRIMARY KEY (digest, frame, box)
    );
    CREATE TABLE IF NOT EXISTS works (
        digest TEXT, frame INTEGER, box TEXT, height INTEGER, width INTEGER, codes BLOB,
        thumbnail BLOB, PRIMARY KEY (digest, frame, box)
    );
"""
_SELECT_REFERENCES = "SELECT height, width, codes, thumbnail FROM works"
_LOCK_TIMEOUT_SECONDS = 120

ReferenceKey = tuple[str, ReferenceRegion]
"""A file's content hash, and one region of that file."""


class CorruptIndexError(CopywardError):
    """The index was corrupt and has been deleted. The next attempt rebuilds it."""


@dataclass(frozen=True)
class IndexEntry:
    """The state of one file. With no `content_hash` and no `error_message`, it is not an image."""

    stat_signature: str
    content_hash: str = ""
    """The file's SHA-256. References are keyed by it, so a moved file is not embedded again."""
    error_message: str = ""
    """Why reading failed. If `content_hash` is set, the frames before the error are indexed."""


@dataclass(frozen=True)
class LibraryIndex:
    """The SQLite database at `path`.

    Every method raises `CopywardError` if it is inaccessible, or `CorruptIndexError` if corrupt.
    """

    path: Path

    def load_entries(self) -> dict[str, IndexEntry]:
        """Return the entries by relative file name, except those whose descriptors are missing."""
        query = "SELECT * FROM files WHERE digest = '' OR digest IN (SELECT digest FROM summaries)"
        with self._open_transaction() as connection:
            return {
                os.fsdecode(name): IndexEntry(
                    stat_signature, content_hash, os.fsdecode(error_message)
                )
                for name, stat_signature, content_hash, error_message in connection.execute(query)
            }

    def is_complete(self, content_hash: str) -> bool:
        """Return whether every frame of a file with `content_hash` is indexed."""
        with self._open_transaction() as connection:
            return all(
                connection.execute(query, [content_hash]).fetchone()
                for query in (
                    "SELECT 1 FROM summaries WHERE digest = ?",
                    "SELECT 1 FROM files WHERE digest = ? AND length(problem) = 0",
                )
            )

    def list_regions(self) -> dict[str, list[ReferenceRegion]]:
        """Return the regions of each content hash in indexing order, the full first frame first."""
        regions: dict[str, list[ReferenceRegion]] = {}
        with self._open_transaction() as connection:
            for content_hash, frame_index, box in connection.execute(
                "SELECT digest, frame, box FROM summaries ORDER BY rowid"
            ):
                regions.setdefault(content_hash, []).append(
                    ReferenceRegion(frame_index, tuple(json.loads(box)))
                )
        return regions

    def load_grids(self, content_hash: str) -> dict[bytes, PatchGrid]:
        """Return the grids of one file by thumbnail. This also reads an index of version 2."""
        with self._open_transaction() as connection:
            rows = connection.execute(f"{_SELECT_REFERENCES} WHERE digest = ?", [content_hash])
            return {
                reference.thumbnail: reference.grid
                for reference in starmap(_decode_reference, rows)
            }

    def add_files(
        self, files: Iterable[tuple[str, IndexEntry, Mapping[ReferenceRegion, IndexedReference]]]
    ) -> None:
        """Store each (name, entry, references by region) of `files`, in one transaction."""
        with self._open_transaction() as connection:
            for name, entry, references in files:
                row = (
                    os.fsencode(name),
                    entry.stat_signature,
                    entry.content_hash,
                    os.fsencode(entry.error_message),
                )
                connection.execute("REPLACE INTO files VALUES (?, ?, ?, ?)", row)
                for region, reference in references.items():
                    key = _encode_key(entry.content_hash, region)
                    descriptor, codes = compute_descriptor(reference.grid), reference.grid.codes
                    descriptor_row = *key, len(descriptor), descriptor.tobytes()
                    reference_row = *key, *codes.shape[:2], codes.tobytes(), reference.thumbnail
                    connection.execute(
                        "REPLACE INTO summaries VALUES (?, ?, ?, ?, ?)", descriptor_row
                    )
                    connection.execute(
                        "REPLACE INTO works VALUES (?, ?, ?, ?, ?, ?, ?)", reference_row
                    )

    def remove_files(self, names: Iterable[str]) -> None:
        """Delete the entries of `names`, and every reference that no remaining file contains."""
        with self._open_transaction() as connection:
            connection.executemany(
                "DELETE FROM files WHERE name = ?", ((os.fsencode(name),) for name in names)
            )
            orphan_query = "SELECT digest FROM summaries EXCEPT SELECT digest FROM files"
            connection.execute(f"DELETE FROM works WHERE digest IN ({orphan_query})")
            connection.execute(f"DELETE FROM summaries WHERE digest IN ({orphan_query})")

    def load_descriptors(self, keys: Sequence[ReferenceKey]) -> Descriptors:
        """Return descriptors of shape (len(keys), windows, D), or raise if a key is missing."""
        rows = self._fetch_rows("SELECT parts, summary FROM summaries", keys)
        return np.stack(
            [np.frombuffer(blob, np.int8).reshape(window_count, -1) for window_count, blob in rows]
        )

    def load_references(self, keys: Sequence[ReferenceKey]) -> list[IndexedReference]:
        """Return the reference of each key. Raises `CopywardError` if a key is missing."""
        return list(starmap(_decode_reference, self._fetch_rows(_SELECT_REFERENCES, keys)))

    def _fetch_rows(self, select_clause: str, keys: Sequence[ReferenceKey]) -> list[sqlite3.Row]:
        query = f"{select_clause} WHERE digest = ? AND frame = ? AND box = ?"
        with self._open_transaction() as connection:
            rows = [connection.execute(query, _encode_key(*key)).fetchone() for key in keys]
        if None in rows:
            raise CopywardError(REFERENCES_CHANGED_MESSAGE)
        return rows

    @contextlib.contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        """Yield a new connection and close it, so any thread can use or delete the index."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with (
                contextlib.closing(
                    sqlite3.connect(self.path, timeout=_LOCK_TIMEOUT_SECONDS)
                ) as connection,
                connection,
            ):
                connection.executescript(_SCHEMA)
                yield connection
        except (OSError, sqlite3.OperationalError) as error:
            raise CopywardError(
                f"Cannot use the index {self.path} ({error}). "
                "Check the directory's permissions and the free space."
            ) from error
        except sqlite3.DatabaseError as error:
            discard_file(self.path)
            raise CorruptIndexError(
                f"The index {self.path} was damaged. Run again, and it will be rebuilt."
            ) from error


def _encode_key(content_hash: str, region: ReferenceRegion) -> tuple[str, int, str]:
    return content_hash, region.frame_index, json.dumps(region.pixel_box)


def _decode_reference(height: int, width: int, codes: bytes, thumbnail: bytes) -> IndexedReference:
    return IndexedReference(
        PatchGrid(np.frombuffer(codes, np.uint8).reshape(height, width, -1)), thumbnail
    )
