"""The user's imported name lists, whose entries are guarded in prompts only."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from ..errors import CopywardError, build_version_error
from ..storage.files import (
    FORMAT_VERSION,
    VersionedStruct,
    get_config_directory,
    read_text,
    write_atomically,
)
from ..storage.listing import list_entries
from ..storage.slugs import slugify
from .character import Character
from .name_tables import build_qualified_id

_MAX_LIST_ID_LENGTH = 80  # Windows limits the whole path to 260 characters


class _ListFile(VersionedStruct, frozen=True, kw_only=True):
    characters: tuple[Character, ...]


class _ListVersion(msgspec.Struct):
    version: int = FORMAT_VERSION


def get_lists_directory() -> Path:
    """Return the `lists` directory in the settings directory. It may not exist."""
    return get_config_directory() / "lists"


def read_imported_lists(directory: Path) -> Iterator[Character]:
    """Yield the entries of every list in `directory`.

    Raises:
        CopywardError: A file is not a readable list, so its names would go unguarded.
    """
    for path in list_entries(directory):
        text = read_text(path)
        try:
            if msgspec.json.decode(text, type=_ListVersion).version > FORMAT_VERSION:
                raise build_version_error(path)
            for character in msgspec.json.decode(text, type=_ListFile).characters:
                # Any other entry could replace a built-in one, and so bypass a locked policy.
                if not (character.own and character.id.endswith(".list")):
                    raise msgspec.ValidationError(f"the entry “{character.id}” was not imported")
                yield character
        except msgspec.DecodeError as error:
            raise CopywardError(
                f"{path} is not an imported list ({error}). Move it out of {directory}, and add "
                "its names with `copyward characters import`."
            ) from error


def save_imported_list(list_name: str, characters: Sequence[Character]) -> tuple[Path, int]:
    """Add `characters` to the list called `list_name`. An entry replaces one of the same name.

    Returns:
        The path of the list, and its entry count.

    Raises:
        CopywardError: `list_name` is invalid, or the list cannot be read or written.
    """
    list_id = slugify(list_name)
    if not 0 < len(list_id) <= _MAX_LIST_ID_LENGTH:
        raise CopywardError(
            f"The list name “{list_name}” needs 1 to {_MAX_LIST_ID_LENGTH} letters or digits. "
            "Choose another with --name."
        )
    group_id = f"{list_id}.list"
    directory = get_lists_directory()
    entries = {c.id: c for c in read_imported_lists(directory) if c.id.endswith(f".{group_id}")}
    for character in characters:
        character_id = build_qualified_id(f"{character.name} {character.franchise}", group_id)
        entries[character_id] = msgspec.structs.replace(
            character, id=character_id, list_name=list_name, own=True, prompt_only=True
        )
    path = directory / f"{list_id}.json"
    write_atomically(path, msgspec.json.encode(_ListFile(characters=tuple(entries.values()))))
    return path, len(entries)
