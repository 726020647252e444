"""Classification of each directory in `characters` as a character, an image set or a group."""

import os
import re
from dataclasses import dataclass, replace
from itertools import filterfalse
from pathlib import Path

from ..errors import CopywardError
from ..images.discovery import has_readable_format, list_images, may_contain_images
from ..storage.file_types import append_removal_advice, describe_unsupported_file
from ..storage.files import get_toml_stem
from ..storage.listing import list_entries
from ..storage.slugs import slugify
from . import english

MIN_IMAGE_COUNT, MAX_IMAGE_COUNT = 3, 50
# Words that describe a file or a directory, and name no character.
_GENERIC_WORD_PATTERN = re.compile(
    r"(?:character|detail|info|config|setting|meta|metadata|copy|image|img|picture|pic|photo|art"
    r"|artwork|ref|reference|sheet|model|pose|view|front|side|back|face|head|body|full|close|up"
    r"|portrait|expression|outfit|costume|sketch|concept|drawing|render|screenshot|scan|colou?r"
    r"|wip|lineart|closeup|fanart|crop|export|raw|orig|source|backup|unused"
    r"|new|old|final|draft|more|extra|other|misc|set|batch|folder|version|v|png|jpe?g|and)(?:e?s)?"
)


@dataclass(frozen=True)
class CharacterEntry:
    """The files of one user-defined character."""

    path: Path
    """The character's directory, or its TOML file if it has no directory."""
    details_path: Path | None = None
    image_paths: tuple[Path, ...] = ()
    parent_labels: tuple[str, ...] = ()
    """Parent directory names that may name this character rather than a group."""

    @property
    def label(self) -> str:
        """The directory name or TOML stem, which is the default name and id."""
        return get_toml_stem(self.path) if self.path == self.details_path else self.path.name


def find_character_entries(root: Path) -> list[CharacterEntry]:
    """Return every character below `root`, at any depth. Raises `CopywardError`."""
    entries: list[CharacterEntry] = []
    visited = {os.path.realpath(root)}
    for path in list_entries(root):
        if path.is_dir():
            entries += _scan_directory(path, visited)
        elif get_toml_stem(path):
            entries.append(CharacterEntry(path, path))
        elif has_readable_format(path):
            raise CopywardError(f"Move {path} into a directory there, named after its character.")
        elif may_contain_images(path):
            raise _build_stray_file_error(path)
    return entries


def _scan_directory(directory: Path, visited: set[str]) -> list[CharacterEntry]:
    """Return the character that `directory` is, if any, and those that it contains."""
    if (real_path := os.path.realpath(directory)) in visited:  # symlinks can form a cycle
        return []
    visited.add(real_path)
    children = list_entries(directory)
    subdirectories = [path for path in children if path.is_dir()]
    toml_paths = [path for path in children if get_toml_stem(path) and path not in subdirectories]
    image_count = sum(has_readable_format(path) for path in children if path not in subdirectories)
    details_path = _find_details_path(directory, toml_paths, image_count > 0)

    def belongs_to_directory(entry: CharacterEntry) -> bool:
        if entry.details_path:
            return False
        if details_path or _is_generic(entry.label, directory):
            return True
        return image_count >= MIN_IMAGE_COUNT and _may_be_image_category(entry)

    nested_entries = [CharacterEntry(path, path) for path in toml_paths if path != details_path]
    for subdirectory in subdirectories:
        nested_entries += filterfalse(belongs_to_directory, _scan_directory(subdirectory, visited))
    nested_images = {path for entry in nested_entries for path in entry.image_paths}
    image_paths = tuple(path for path in list_images(directory) if path not in nested_images)
    if details_path or not nested_entries or any(map(has_readable_format, image_paths)):
        return [CharacterEntry(directory, details_path, image_paths), *nested_entries]
    if image_paths:  # a document or an archive does not make a group a character
        raise _build_stray_file_error(image_paths[0])
    # `Fern/armor/1.png` has the same shape as `Acme/Fern/1.png`, so both names are guarded.
    if not _is_generic(directory.name) and all(map(_may_be_image_category, nested_entries)):
        return [
            replace(entry, parent_labels=(*entry.parent_labels, directory.name))
            for entry in nested_entries
        ]
    return nested_entries


def _build_stray_file_error(path: Path) -> CopywardError:
    return CopywardError(append_removal_advice(describe_unsupported_file(path.name), path))


def _find_details_path(directory: Path, toml_paths: list[Path], has_images: bool) -> Path | None:
    """Return the TOML file that describes `directory` itself. Any other is its own character."""
    candidates = [path for path in toml_paths if _is_generic(get_toml_stem(path), directory)]
    if has_images and not candidates:
        candidates = toml_paths
    if len(candidates) > 1:
        raise CopywardError(
            f"{directory} has both {candidates[0].name} and {candidates[1].name}. "
            "Keep only one of them."
        )
    return candidates[0] if candidates else None


def _is_generic(label: str, parent: Path | None = None) -> bool:
    """Return whether `label` has only numbers, generic words and the name of `parent`."""
    parent_words = set(_split_words(parent.name)) if parent else set()
    words = set(_split_words(label))
    if words >= parent_words:
        words -= parent_words
    return all(_GENERIC_WORD_PATTERN.fullmatch(word) for word in words)


def _may_be_image_category(entry: CharacterEntry) -> bool:
    """Return whether `entry` has no TOML file and a label of dictionary words, such as "armor"."""
    return not entry.details_path and all(map(english.is_word, _split_words(entry.label)))


def _split_words(label: str) -> list[str]:
    return re.findall("[a-z]+", slugify(label))
