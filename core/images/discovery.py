"""Discovery of image files in the user's directories."""

import codecs
import os
import re
from collections.abc import Iterable
from pathlib import Path

from ..errors import CopywardError
from ..storage.file_types import (
    MEDIA_SUFFIXES,
    READABLE_IMAGE_SUFFIXES,
    SIDECAR_SUFFIXES,
    get_suffix,
)
from ..storage.listing import list_files, require_reachable
from .loading import has_image_header

_SAMPLE_BYTES = 4096
# A control character absent from plain text, or the start of a text-based image or document format.
_NOT_PLAIN_TEXT_PATTERN = re.compile(
    rb"[\x00-\x08\x0e-\x19]|^(%PDF|%!PS|\{\\rtf|(<[?!][^>]*>\s*)*<svg)"
)


def find_images(paths: Iterable[Path]) -> list[Path]:
    """Expand each directory in `paths` to its images, and return other paths unchanged.

    Raises:
        CopywardError: A directory is unreachable or contains no images.
    """
    image_paths = []
    for path in paths:
        # Path.is_dir raises on a name that cannot be a path, such as a pasted prompt.
        expanded_paths = list_images(path) if os.path.isdir(path) else [path]  # noqa: PTH112
        if not expanded_paths:
            raise CopywardError(f"There are no images in {path}. Check the path.")
        image_paths += expanded_paths
    return image_paths


def list_images(directory: Path) -> list[Path]:
    """Return the files below `directory` that may contain images, or [] if it does not exist.

    Raises:
        CopywardError: `directory` is unreachable.
    """
    require_reachable(directory)
    if not directory.exists():
        return []
    return [path for name in list_files(directory) if may_contain_images(path := directory / name)]


def may_contain_images(path: Path) -> bool:
    """Return whether `path` is or may contain an image, so that it must be read or reported.

    Only plain text and known sidecar files are exempt.
    """
    if has_media_suffix(path) or os.path.isdir(path) or has_image_header(path):  # noqa: PTH112
        return True
    return get_suffix(path.name) not in SIDECAR_SUFFIXES and not _is_plain_text(path)


def has_media_suffix(path: Path) -> bool:
    """Return whether the suffix is an image's, or an unsupported archive, document or video's."""
    return get_suffix(path.name) in MEDIA_SUFFIXES


def has_readable_format(path: Path) -> bool:
    """Return whether the suffix or the header is that of a supported image format."""
    return get_suffix(path.name) in READABLE_IMAGE_SUFFIXES or has_image_header(path)


def _is_plain_text(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            sample = file.read(_SAMPLE_BYTES)
    except OSError:
        return False
    is_utf16 = sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return is_utf16 or not _NOT_PLAIN_TEXT_PATTERN.search(sample)
