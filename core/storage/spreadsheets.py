"""Tolerant CSV parsing, and CSV encoding that is safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, zip_longest
from pathlib import Path

from ..errors import CopywardError
from .files import read_text
from .slugs import slugify

TABLE_SUFFIXES = (".csv", ".tsv")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 8
_MAX_HEADER_LENGTH = 2000
_ARTICLE_PATTERN = re.compile(r"(?:an?|the)-")
# In many European locales, Excel also starts a cell at a semicolon, whatever the delimiter.
_FORMULA_START_PATTERN = re.compile(r'(?:^|(?<=[;\t\r\n]))(?=[\s"]*[=+\-@＝＋－＠])')
_LONG_INTEGER_PATTERN = re.compile(r"^(?=\d{16,}$)")


ColumnFilter = Callable[[str], object]
"""A predicate on a slugified column heading."""


@dataclass(frozen=True, slots=True)
class Row:
    """One non-empty CSV row, indexed by slugified column heading."""

    location: str
    """The file and line, for messages."""
    cells: list[tuple[str, str]]
    """(heading, value) pairs. Headings may repeat."""
    source_text: str
    """The unparsed text of the row."""
    is_outside_table: bool = False
    """True for a title or a second header. It may be a data row moved by sorting or pasting."""
    may_be_split: bool = False
    """Whether an unquoted text cell precedes ", ", so that it may continue in the next cells."""

    def __getitem__(self, heading: str) -> str:
        """Return the cell under `heading`. Raises `CopywardError` if several differ."""
        values = self.get_values(heading.__eq__)
        if len(values) > 1:
            raise CopywardError(
                f"{self.location} has different values in two columns called “{heading}”. "
                "Rename or delete one of them."
            )
        return values[0] if values else ""

    def get_values(self, is_selected: ColumnFilter) -> list[str]:
        """Return the distinct non-empty cells of the selected columns."""
        return list(dict.fromkeys(cell for name, cell in self.cells if cell and is_selected(name)))


@dataclass(frozen=True)
class _Header:
    names: list[str]
    delimiter: str
    is_spaced: bool
    """Whether a space follows a delimiter, as in a handwritten table."""


def read_rows(
    path: Path, *required: str | ColumnFilter, is_text_column: ColumnFilter = lambda name: False
) -> Iterator[Row] | None:
    """Return every non-empty row but the headers, or None if the file has no header.

    Args:
        path: A CSV file with any of `DELIMITERS`.
        required: For each column that a header must have, its heading or a predicate.
        is_text_column: Selects the columns of free text, which may contain the delimiter.

    Raises:
        CopywardError: The file is unreadable or, while iterating, a row is ambiguous.
    """
    lines = read_text_lines(path)
    filters = [column.__eq__ if isinstance(column, str) else column for column in required]
    headers = ((index, _parse_header(line, filters)) for index, line in enumerate(lines))
    for index, header in headers:
        if header is None:
            continue
        # A one-column row above a header, such as "Prompts" above "id,prompt", is a title.
        next_index = next((i for i in range(index + 1, len(lines)) if has_text(lines[i])), None)
        if next_index and len(header.names) == 1:
            next_header = _parse_header(lines[next_index], filters)
            if next_header and len(next_header.names) > 1:
                continue
        return _parse_rows(path, lines, index, header, filters, is_text_column)
    return None


def read_text_lines(path: Path) -> list[str]:
    """Return the lines with their line ends, for `split_records`."""
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        raise CopywardError(f"{path} is a workbook. Save it as CSV UTF-8, and use that file.")
    return re.findall(r".*\n|.+", read_text(path))


def split_records(
    path: Path, lines: list[str], delimiter: str, start: int = 0, *, strict: bool = True
) -> Iterator[tuple[int, list[str], str]]:
    """Yield each record's line index, its cells and its source text, from line `start`."""
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=strict)
    index = start
    try:
        for cells in reader:
            end = start + reader.line_num
            yield index, [cell.strip() for cell in cells], "".join(lines[index:end]).strip()
            index = end
    except csv.Error as error:
        raise CopywardError(
            f"{path}, line {index + 1} cannot be read as CSV ({error}). Check its quotation marks, "
            "or save it again from a spreadsheet."
        ) from error


def has_text(line: str) -> bool:
    """Return whether a line has more than whitespace, delimiters and quotation marks."""
    return re.search(f'[^\\s"{DELIMITERS}]', line) is not None


def _parse_header(line: str, filters: Sequence[ColumnFilter]) -> _Header | None:
    if len(line) > _MAX_HEADER_LENGTH:
        return None
    candidates = []
    for delimiter in [delimiter for delimiter in DELIMITERS if delimiter in line] or ["\t"]:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        names = [slugify(cell) for cell in cells]
        while names and not names[-1]:
            names.pop()
        is_spaced = re.search(f'[{delimiter}] +[^\\s"]', line) is not None
        # An article marks a prompt, such as "a terminal, prompt, at night", and not a header.
        is_prose = is_spaced and any(map(_ARTICLE_PATTERN.match, names))
        if not is_prose and all(any(map(is_required, names)) for is_required in filters):
            candidates.append(_Header(names, delimiter, is_spaced))
    return max(candidates, key=lambda header: len(header.names), default=None)


def _parse_rows(
    path: Path,
    lines: list[str],
    header_index: int,
    header: _Header,
    filters: Sequence[ColumnFilter],
    is_text_column: ColumnFilter,
) -> Iterator[Row]:
    title_records = split_records(path, lines[:header_index], header.delimiter, strict=False)
    titles = [record for record in title_records if any(record[1])]
    if len(titles) > _MAX_TITLE_ROWS:
        raise CopywardError(
            f"{path}, line {header_index + 1} looks like the headings, but has {len(titles)} rows "
            "above it. Move it to the top, or delete it."
        )
    for index, cells, text in titles:
        yield Row(
            f"{path}, line {index + 1}", _label_cells(cells, header), text, is_outside_table=True
        )

    follows_empty_row = False
    for index, cells, text in split_records(path, lines, header.delimiter, header_index + 1):
        location = f"{path}, line {index + 1}"
        # Concatenated files repeat the header, and may have other columns below it.
        may_be_header = any(cells) and (follows_empty_row or slugify(cells[0]) in header.names)
        if may_be_header and "\n" not in text and (next_header := _parse_header(text, filters)):
            if len(next_header.names) > 1 and next_header.delimiter != header.delimiter:
                raise CopywardError(
                    f"{location} looks like the headings of a second table. Save each table as "
                    "its own file."
                )
            if set(next_header.names) != set(header.names):
                yield Row(location, _label_cells(cells, header), text, is_outside_table=True)
            header = replace(next_header, delimiter=header.delimiter)
        elif any(cells):
            yield _build_row(location, header, cells, text, is_text_column)
        follows_empty_row = not any(cells)


def _build_row(
    location: str, header: _Header, cells: list[str], text: str, is_text_column: ColumnFilter
) -> Row:
    remedy = f"Put text that holds a “{header.delimiter}” in double quotes."
    if any(cells[len(header.names) :]):
        raise CopywardError(f"{location} has more cells than there are headings. {remedy}")
    labeled_cells = _label_cells(cells, header)
    split_heading = _find_split_column(labeled_cells, text, header.delimiter, is_text_column)
    # Under a header that has no such spaces, the space belongs to the text.
    if split_heading and not header.is_spaced:
        raise CopywardError(
            f"{location} is ambiguous: the text under “{split_heading}” may continue in the next "
            f"column. {remedy} If they are separate cells, remove the space between them."
        )
    return Row(location, labeled_cells, text, may_be_split=bool(split_heading))


def _find_split_column(
    cells: list[tuple[str, str]], text: str, delimiter: str, is_text_column: ColumnFilter
) -> str:
    """Return the heading of an unquoted text cell that ", " and more words follow, or ""."""
    if delimiter == "\t":
        return ""

    def normalize_whitespace(text: str) -> str:
        return " ".join(text.split()).replace(f" {delimiter}", delimiter)

    for index, ((heading, cell), (_, next_cell)) in enumerate(pairwise(cells)):
        if not (cell and next_cell and is_text_column(heading)):
            continue
        # If either cell were quoted, a quotation mark would be adjacent to the delimiter.
        is_split = normalize_whitespace(f"{cell}{delimiter} {next_cell}") in normalize_whitespace(
            text
        )
        if is_split and any(
            char.isalpha() for _, later_cell in cells[index + 1 :] for char in later_cell
        ):
            return heading
    return ""


def _label_cells(cells: list[str], header: _Header) -> list[tuple[str, str]]:
    """Pair each heading with its cell, padding a short row with empty cells."""
    return list(zip_longest(header.names, cells[: len(header.names)], fillvalue=""))


def encode_csv(rows: Iterable[Sequence[str]]) -> bytes:
    """Return UTF-8 CSV bytes with a BOM, which Excel needs for non-ASCII text."""
    buffer = io.StringIO()
    csv.writer(buffer).writerows(map(_escape_cell, row) for row in rows)
    return buffer.getvalue().encode("utf-8-sig", "replace")


def _escape_cell(cell: str) -> str:
    """Insert an apostrophe where a spreadsheet would evaluate a formula or round a long seed."""
    return _LONG_INTEGER_PATTERN.sub("'", _FORMULA_START_PATTERN.sub("'", cell))
