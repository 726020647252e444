"""Read description lures from the user's text files and spreadsheets."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from ..catalog.catalog import Catalog
from ..errors import CopywardError
from ..prompts.prompt_files import is_prompt_column, is_prompt_heading
from ..storage.files import read_lines
from ..storage.listing import list_files
from ..storage.spreadsheets import TABLE_SUFFIXES, WORKBOOK_SUFFIXES, Row, read_rows

_SUFFIXES = (".txt", *TABLE_SUFFIXES, *WORKBOOK_SUFFIXES)


def read_lures(path: Path, catalog: Catalog, character_ids: Sequence[str]) -> dict[str, list[str]]:
    """Return prompts by character id, from a file or a directory of files.

    Args:
        character_ids: If not empty, only these characters are returned, and each must have a lure.

    Raises:
        CopywardError: A file is unreadable or malformed, or lures are missing.
    """
    lures: dict[str, list[str]] = {}
    if path.is_dir():
        # Keep entries that are not regular files: they are unreachable, and reading them raises.
        paths = (path / name for name in list_files(path))
        files = [file for file in paths if file.suffix.lower() in _SUFFIXES or not file.is_file()]
        default_id = ""
    else:
        files = [path]
        default_id = character_ids[0] if len(character_ids) == 1 else ""
    for file in files:
        for character_id, prompt in _read_lure_file(file, catalog, default_id):
            lures.setdefault(character_id, []).append(" ".join(prompt.split()))
    if not lures:
        raise CopywardError(f"There are no lures in {path}. docs/audit.md shows the format.")
    if missing_names := [
        catalog[character_id].name for character_id in character_ids if character_id not in lures
    ]:
        raise CopywardError(
            f"{path} has no lures for {', '.join(missing_names)}. Add some, or narrow --characters."
        )
    return (
        {character_id: lures[character_id] for character_id in character_ids}
        if character_ids
        else lures
    )


def _read_lure_file(path: Path, catalog: Catalog, default_id: str) -> Iterator[tuple[str, str]]:
    """Yield (character id, prompt). A plain list belongs to `default_id`, or else its file name."""
    rows = read_rows(path, "character", is_prompt_heading, is_text_column=is_prompt_column)
    if rows is None and path.suffix.lower() in TABLE_SUFFIXES:
        raise CopywardError(f"{path} needs the headings “character” and “prompt”. Add them.")
    if rows is None:
        remedy = "Name the file after its character, or choose that one with --characters."
        character_id = default_id or _resolve_character_id(
            path.name.partition(".")[0], catalog, path, remedy
        )
        yield from ((character_id, prompt) for prompt in read_lines(path))
    for row in rows or ():
        yield from _parse_lure_row(row, catalog)


def _parse_lure_row(row: Row, catalog: Catalog) -> list[tuple[str, str]]:
    prompts = row.get_values(is_prompt_column)
    try:
        if not (row["character"] and prompts):
            raise CopywardError(f"{row.location} needs both a character and a prompt. Fill it in.")
        remedy = "Use an id from `copyward characters list`."
        character_id = _resolve_character_id(row["character"], catalog, row.location, remedy)
    except CopywardError:
        if row.is_outside_table:  # a title row
            return []
        raise
    return [(character_id, prompt) for prompt in prompts]


def _resolve_character_id(term: str, catalog: Catalog, location: str | Path, remedy: str) -> str:
    """Return the id of the only character that `term` selects, or raise `CopywardError`."""
    try:
        [character_id] = catalog.select_ids([term])
    except (CopywardError, ValueError) as error:
        raise CopywardError(
            f"{location}: “{term}” is not one character of the catalog. {remedy}"
        ) from error
    return character_id
