"""Hashes of decoded pixels."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from PIL import Image

from .loading import read_frames


def compute_pixel_hash(*frames: Image.Image) -> str:
    """Return the SHA-256 hex digest of the pixels, independent of metadata and file format."""
    return _hash_frames(frames)


def compute_file_pixel_hash(path: Path) -> str:
    """Return `compute_pixel_hash` of all frames of a file, decoding one frame at a time."""
    return _hash_frames(read_frames(path))


def _hash_frames(frames: Iterable[Image.Image]) -> str:
    hasher = hashlib.sha256()
    for frame in frames:
        hasher.update(frame.tobytes())
    return hasher.hexdigest()
