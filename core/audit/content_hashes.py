"""Content hashes, which unlike paths and mtimes stay valid when an audit changes machine."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import msgspec

from ..catalog.character import Character
from ..storage.files import SHORT_HASH_LENGTH, hash_files


def hash_values(*values: object) -> str:
    """Return a truncated SHA-256 of the JSON encoding of `values`."""
    return hashlib.sha256(msgspec.json.encode(values)).hexdigest()[:SHORT_HASH_LENGTH]


def hash_characters(characters: Iterable[Character]) -> str:
    """Return a hash of the catalog entries and the contents of their reference images."""
    return hash_values(
        [
            (
                msgspec.structs.replace(character, pictures=()),
                hash_files(map(Path, character.pictures)),
            )
            for character in characters
        ]
    )
