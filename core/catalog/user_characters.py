"""User-defined characters: one directory each, with images, a `character.toml`, or both."""

import contextlib
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec
from PIL import Image, ImageOps

from ..errors import CopywardError
from ..images.discovery import has_readable_format
from ..storage.file_retry import retry_while_locked
from ..storage.files import (
    FORMAT_VERSION,
    build_config_error,
    build_temporary_path,
    convert_table,
    get_config_directory,
    read_toml_table,
    write_atomically,
)
from ..storage.image_encoding import encode_png
from ..storage.slugs import slugify
from .character import Character
from .character_layout import (
    MAX_IMAGE_COUNT,
    MIN_IMAGE_COUNT,
    CharacterEntry,
    find_character_entries,
)

_DETAILS_FILE_NAME = "character.toml"
_MAX_STORED_IMAGE_SIZE = 768
_MAX_DIRECTORY_NAME_LENGTH = 80  # Windows limits the whole path to 260 characters
# Extending these fields can only add matches, so a user entry may extend a built-in's.
_EXTENSIBLE_FIELDS = ("aliases", "tags", "keywords", "cues")
_NON_OVERRIDING_FIELDS = {"id", "name", "own", "pictures", "translations", *_EXTENSIBLE_FIELDS}


def get_user_characters_directory() -> Path:
    """Return the `characters` directory in the settings directory. It may not exist."""
    return get_config_directory() / "characters"


def read_user_characters(root: Path, built_in: Mapping[str, Character]) -> list[Character]:
    """Return the characters below `root`. An entry whose id is in `built_in` extends that one.

    Raises:
        CopywardError: An entry is invalid, or two entries have the same id.
    """
    characters: dict[str, Character] = {}
    paths: dict[str, Path] = {}
    for entry in find_character_entries(root):
        character = _read_entry(entry)
        if character.id in built_in:
            character = _merge_with_built_in(built_in[character.id], character)
        if character.id in characters:
            raise CopywardError(
                f"Two entries have the id “{character.id}”: {paths[character.id]} and "
                f"{entry.path}. Rename one."
            )
        characters[character.id], paths[character.id] = character, entry.path
    return list(characters.values())


def _read_entry(entry: CharacterEntry) -> Character:
    character = _read_details(entry.details_path or entry.path / _DETAILS_FILE_NAME, entry.label)
    _validate_image_count(
        character, str(entry.path), sum(map(has_readable_format, entry.image_paths))
    )
    # An archive or a document stays listed, so that an image check reports it as unreadable.
    image_paths = entry.image_paths if character.category == "character" else ()
    return msgspec.structs.replace(
        character,
        aliases=character.aliases + entry.parent_labels,
        pictures=tuple(map(str, image_paths)),
    )


def _read_details(path: Path, label: str) -> Character:
    table = read_toml_table(path) if path.exists() else {}
    table.pop("version", None)
    if table.get("pictures"):
        raise build_config_error(
            path, "`pictures` cannot be set here; put the images in the character's directory"
        )
    if not str(table.get("name", "")).strip():
        table["name"] = label.replace("_", " ").strip() or label
    character = convert_table(table, Character, path)
    character_id = slugify(character.id or label)
    if not character_id:
        raise CopywardError(f"“{label}” in {path.parent} needs a name with letters. Rename it.")
    return msgspec.structs.replace(character, id=character_id, own=True)


def _merge_with_built_in(built_in: Character, user_defined: Character) -> Character:
    """Return `built_in` extended with the names, cues and images of `user_defined`.

    Overriding any other field could disable detection of the built-in character, so in that case
    `user_defined` is returned as a separate entry with the id `my-<id>`.
    """
    overriding_fields = msgspec.to_builtins(user_defined).keys() - _NON_OVERRIDING_FIELDS
    if any(getattr(user_defined, field) != getattr(built_in, field) for field in overriding_fields):
        return msgspec.structs.replace(user_defined, id=f"my-{user_defined.id}")
    extended_fields = {
        field: getattr(built_in, field) + getattr(user_defined, field)
        for field in _EXTENSIBLE_FIELDS
    }
    if slugify(user_defined.name) not in (built_in.id, *map(slugify, built_in.names)):
        extended_fields["aliases"] += (user_defined.name,)
    translations = {
        language: built_in.translations.get(language, ()) + names
        for language, names in user_defined.translations.items()
    }
    return msgspec.structs.replace(
        built_in,
        **extended_fields,
        translations=built_in.translations | translations,
        pictures=user_defined.pictures,
    )


def _validate_image_count(character: Character, label: str, image_count: int) -> None:
    if image_count and character.category != "character":
        raise CopywardError(
            f"Artists and people are matched by name only. Leave the images out of {label}."
        )
    if image_count and not MIN_IMAGE_COUNT <= image_count <= MAX_IMAGE_COUNT:
        noun = "image" if image_count == 1 else "images"
        raise CopywardError(
            f"{label} has {image_count} {noun}. A character needs from "
            f"{MIN_IMAGE_COUNT} to {MAX_IMAGE_COUNT}, or none; 5 to 10 different ones work best."
        )


def _downscale_image(image: Image.Image) -> Image.Image:
    max_size = min(max(image.size), _MAX_STORED_IMAGE_SIZE)
    return ImageOps.contain(image, (max_size, max_size))


def add_character(character: Character, images: Iterable[Image.Image] = ()) -> Path:
    """Store a new character atomically, with downscaled `images`, and return its directory.

    Raises:
        CopywardError: The name or image count is invalid, the name is in use, or a write fails.
    """
    if not slugify(character.name):
        raise CopywardError(
            f"The character needs a name with letters or digits, and “{character.name}” has none."
        )
    resized_images = [_downscale_image(image) for image in images]
    _validate_image_count(character, character.name, len(resized_images))
    root = get_user_characters_directory()
    character_directory = root / slugify(character.name)
    if len(character_directory.name) > _MAX_DIRECTORY_NAME_LENGTH:
        raise CopywardError(
            f"The name needs a directory name of {len(character_directory.name)} characters, "
            f"and the limit is {_MAX_DIRECTORY_NAME_LENGTH}. Choose another name."
        )
    for entry in find_character_entries(root):
        if slugify(entry.label) == character_directory.name:
            raise CopywardError(
                f"You already have a character called {character.name}. Edit or delete "
                f"{entry.path}, or choose another name."
            )
    details = {"version": FORMAT_VERSION, **msgspec.to_builtins(character)}
    temporary_directory = build_temporary_path(root)
    try:
        write_atomically(temporary_directory / _DETAILS_FILE_NAME, msgspec.toml.encode(details))
        for index, image in enumerate(resized_images, 1):
            write_atomically(temporary_directory / f"{index}.png", encode_png(image))
        retry_while_locked(lambda: temporary_directory.rename(character_directory))
    except OSError as error:
        raise CopywardError(
            f"Cannot create the directory {character_directory}: {error.strerror}. "
            "Choose another name."
        ) from error
    finally:
        with contextlib.suppress(OSError):  # after the rename there is nothing to delete
            retry_while_locked(lambda: shutil.rmtree(temporary_directory))
    return character_directory
