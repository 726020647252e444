"""Read prompts from a text file or a table, without dropping text that may be a prompt."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from ..storage.files import read_lines
from ..storage.spreadsheets import (
    DELIMITERS,
    TABLE_SUFFIXES,
    WORKBOOK_SUFFIXES,
    Row,
    has_text,
    read_rows,
    read_text_lines,
    split_records,
)

_PROMPT_HEADING_PATTERN = re.compile(r"(?:positive|(?:positive-?)?prompts?(?:-text)?)(?:-?\d+)?")
_PROMPT_WORD_PATTERN = re.compile(r"prompt|\bpos(?:itive)?\b")
_NEGATIVE_WORD_PATTERN = re.compile(r"negative|\bneg(?:prompt)?\b|undesired")
_NUMERIC_WORD_PATTERN = re.compile(
    r"\b(?:id|index|no|number|count|length|strength|weight|seed|steps|cfg|scale|width|height)\b"
    r"(?!-\d)"  # "prompt no. 2" is a prompt
)
_NUMERIC_VALUE_PATTERN = re.compile(r"(?i)[-\d.,]+e[-+]?\d+|random|auto|none|n/a")  # Excel: 1E+15
# Columns that label a row, and so may name a character that its prompt does not ask for.
_LABEL_WORD_PATTERN = re.compile(
    r"\b(?:name|title|character|expected|label|category|note|comment|author|client|date|time"
    r"|file|filename|path|url|image|output|model|checkpoint|sampler|scheduler)s?\b"
)


@dataclass
class PromptFile:
    """The prompts of a file, and its text that could not be classified as a prompt."""

    prompts: list[str] = field(default_factory=list)
    ambiguous_texts: dict[str, str] = field(default_factory=dict)
    """By location, text that may be a prompt: a title, shifted cells or an unknown column."""
    unchecked_headings: dict[str, None] = field(default_factory=dict)
    """An ordered set of the label and number columns whose text is not checked."""


def is_prompt_heading(heading: str) -> bool:
    """Return whether `heading` is evidence that its row is a header."""
    return _PROMPT_HEADING_PATTERN.fullmatch(heading) is not None


def is_prompt_column(heading: str) -> bool:
    """Return whether a column holds positive prompts, as `prompt 2` and `hires prompt` do."""
    is_excluded = _NEGATIVE_WORD_PATTERN.search(heading) or _NUMERIC_WORD_PATTERN.search(heading)
    return _PROMPT_WORD_PATTERN.search(heading) is not None and not is_excluded


def read_prompt_file(path: Path) -> PromptFile:
    """Read one prompt from each line or, in a table, from each cell of a prompt column.

    Raises:
        CopywardError: The file is unreadable, or a row is malformed.
    """
    if path.suffix.lower() not in (*TABLE_SUFFIXES, *WORKBOOK_SUFFIXES):
        return PromptFile(read_lines(path))
    rows = read_rows(path, is_prompt_heading, is_text_column=is_prompt_column)
    if rows is None:
        return PromptFile(_read_headerless_table(path))
    prompt_file = PromptFile()
    for row in rows:
        if not row.is_outside_table:
            prompt_file.prompts += row.get_values(is_prompt_column)
        if ambiguous_text := _get_ambiguous_text(row):
            prompt_file.ambiguous_texts[row.location] = ambiguous_text
        for heading, cell in row.cells:
            if _is_unread_cell(heading, cell):
                prompt_file.unchecked_headings[heading] = None
    return prompt_file


def _get_ambiguous_text(row: Row) -> str:
    """Return what may be a prompt, or part of one, outside the row's prompt columns."""
    if row.is_outside_table or row.may_be_split:
        return row.source_text
    cells = [(heading, cell) for heading, cell in row.cells if any(map(str.isalpha, cell))]
    other_cells = [(heading, cell) for heading, cell in cells if _is_other_column(heading)]
    prompt_index = next(
        (index for index, (heading, _) in enumerate(cells) if is_prompt_column(heading)), None
    )
    if prompt_index is None:  # the row is shifted, or has no prompt
        return ", ".join(cell for _, cell in other_cells)
    # In "masterpiece,best quality,Batman" under "prompt,negative,seed", the seed is not numeric.
    numeric_cells = (
        cell for heading, cell in cells[prompt_index:] if _NUMERIC_WORD_PATTERN.fullmatch(heading)
    )
    if not all(map(_NUMERIC_VALUE_PATTERN.fullmatch, numeric_cells)):
        return row.source_text
    return ", ".join(
        cell
        for heading, cell in other_cells
        if not (_LABEL_WORD_PATTERN.search(heading) or _NUMERIC_WORD_PATTERN.search(heading))
    )


def _read_headerless_table(path: Path) -> list[str]:
    """Return each whole record as a prompt, since no heading identifies the prompt column."""
    lines = read_text_lines(path)
    # The delimiter matters only to find a quoted cell that spans lines.
    delimiter_match = next(
        filter(None, (re.search(f'([{DELIMITERS}])"', line) for line in lines)), None
    )
    records = split_records(
        path, lines, delimiter_match[1] if delimiter_match else ",", strict=False
    )
    return [_unquote_cell(text) for _, _, text in records if has_text(text)]


def _unquote_cell(text: str) -> str:
    cell_match = re.fullmatch(r'"((?:[^"]|"")+)"[,;|]*', text)
    return cell_match[1].replace('""', '"') if cell_match else text


def _is_unread_cell(heading: str, cell: str) -> bool:
    has_words = any(map(str.isalpha, cell)) and not _NUMERIC_VALUE_PATTERN.fullmatch(cell)
    is_skipped = _LABEL_WORD_PATTERN.search(heading) or (
        has_words and _NUMERIC_WORD_PATTERN.search(heading)
    )
    return bool(cell and is_skipped) and _is_other_column(heading)


def _is_other_column(heading: str) -> bool:
    return not (is_prompt_column(heading) or _NEGATIVE_WORD_PATTERN.search(heading))
