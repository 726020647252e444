"""Read a dataset's captions from sidecar files and from JSON, JSONL, CSV and TSV tables."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

from ...core.errors import CopywardError
from ...core.storage.files import read_text
from ...core.storage.listing import is_system_entry, list_files
from ...core.storage.slugs import slugify
from ...core.storage.spreadsheets import WORKBOOK_SUFFIXES, Row, read_rows

_FILE_HEADINGS = ("file-name", "filename", "file", "image", "image-path", "path", "picture")
_TEXT_HEADINGS = ("text", "caption", "prompt", "description", "tags")
_SIDECAR_SUFFIX = re.compile(r"(?i)(\.(txt|caption))+$")
_CAPTION_FILE_STEM = re.compile(r"(?i)meta|caption")
_TABLE_FILE_NAME = re.compile(r"(?i)(\.(jsonl|csv|tsv)|^(meta|caption).*\.json)(\.txt)?$")


def read_captions(dataset_directory: Path, image_paths: Sequence[Path]) -> list[str]:
    """Return the sorted, distinct captions of `image_paths`, ignoring those of other images.

    Raises:
        CopywardError: A table is malformed, or there is a table but no image has a caption.
    """
    # Match by file name or stem: tables may hold paths from another machine, and converting an
    # image changes its suffix.
    image_keys = {
        _normalize_file_name(label) for path in image_paths for label in (path.name, path.stem)
    }
    captions: list[str] = []
    table_path = None
    for path in (dataset_directory / name for name in list_files(dataset_directory)):
        if is_system_entry(path.name):
            continue
        if table_match := _TABLE_FILE_NAME.search(path.name):
            rows = (
                _read_json_rows(path)
                if "json" in table_match[1].lower()
                else _read_spreadsheet_rows(path)
            )
            for name, text in rows:
                image_path = PureWindowsPath(name.strip())
                if image_keys & {
                    _normalize_file_name(image_path.name),
                    _normalize_file_name(image_path.stem),
                }:
                    captions.append(text)
            table_path = path
        elif path.suffix.lower() in WORKBOOK_SUFFIXES and _CAPTION_FILE_STEM.match(path.name):
            table_path = path
        elif (
            _SIDECAR_SUFFIX.search(path.name)
            and _normalize_file_name(_SIDECAR_SUFFIX.sub("", path.name)) in image_keys
        ):
            captions.append(read_text(path))
    unique_captions = sorted({" ".join(caption.split()) for caption in captions} - {""})
    if table_path and not unique_captions:
        raise CopywardError(
            f"{table_path} has no caption for any image in this directory. It needs the headings "
            "“file_name” and “text”, and the images' names, in a CSV or JSON file. Correct it, "
            "or move it away."
        )
    return unique_captions


def _normalize_file_name(name: str) -> str:
    return slugify(name) or name


def _read_json_rows(path: Path) -> Iterator[tuple[str, str]]:
    """Yield (file name, caption) from a JSON or JSONL file."""
    text = read_text(path)
    lines = text.split("\n") if ".jsonl" in path.name.lower() else [text]
    for line_number, line in enumerate(lines, 1):
        try:
            yield from _extract_captions(json.loads(line)) if line.strip() else ()
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            location = f"{path}, line {line_number}" if len(lines) > 1 else path
            raise CopywardError(
                f'{location} is not like {{"file_name": "a.png", "text": "a caption"}}. Correct it.'
            ) from error


def _extract_captions(value: Any) -> Iterator[tuple[str, str]]:
    """Yield (file name, caption) from a row, a list of rows, or kohya's rows by file name."""
    if isinstance(value, list):
        yield from (pair for row in value for pair in _extract_captions(row))
        return
    row = {slugify(key): cell for key, cell in value.items()}
    if name := next((row[key] for key in _FILE_HEADINGS if key in row), None):
        text = next((row[key] for key in _TEXT_HEADINGS if row.get(key)), "")
        yield str(name), ", ".join(text if isinstance(text, list) else [text])
        return
    for name, cell in value.items():
        if name and isinstance(cell, str | dict):
            yield from _extract_captions(
                (cell if isinstance(cell, dict) else {"text": cell}) | {"file_name": name}
            )


def _read_spreadsheet_rows(path: Path) -> Iterator[tuple[str, str]]:
    """Yield (file name, caption) from a CSV or TSV file."""
    is_file_column, is_text_column = _FILE_HEADINGS.__contains__, _TEXT_HEADINGS.__contains__
    rows = read_rows(path, is_file_column, is_text_column, is_text_column=is_text_column)
    if rows is None and _CAPTION_FILE_STEM.match(path.name):
        raise CopywardError(f"{path} needs the headings “file_name” and “text”. Add them.")
    for row in rows or ():
        names, texts = (
            _get_first_values(row, _FILE_HEADINGS),
            _get_first_values(row, _TEXT_HEADINGS),
        )
        if texts and not names and not row.is_outside_table:
            raise CopywardError(f"{row.location} has a caption but no file name. Fill it in.")
        yield from itertools.product(names, texts)


def _get_first_values(row: Row, headings: Sequence[str]) -> list[str]:
    """Return the cells under the first of `headings` that is filled in this row."""
    return next(filter(None, (row.get_values(heading.__eq__) for heading in headings)), [])
