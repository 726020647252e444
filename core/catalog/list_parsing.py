"""Parses a user's list of names: plain text, a table with headings, or a tag-autocomplete CSV."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

from ..errors import CopywardError
from ..storage.slugs import slugify
from ..storage.spreadsheets import (
    DELIMITERS,
    TABLE_SUFFIXES,
    has_text,
    read_rows,
    read_text_lines,
    split_records,
)
from . import english
from .character import Character

ListCategory = Literal["character", "artist", "person"]

MAX_ENTRY_COUNT = 200_000
_MAX_NAME_LENGTH = 200
_NAME_HEADINGS = ("name", "names", "character", "characters", "character-name", "tag", "artist")
_ALIAS_HEADINGS = ("alias", "aliases", "other-names")
_FRANCHISE_HEADINGS = ("franchise", "series", "copyright")
# The second column of a tag-autocomplete CSV, on Danbooru and e621.
_TAG_TYPES = {"character": "4", "artist": "1"}
_TAG_ROW_PATTERN = re.compile(r'.+?(?P<delimiter>[,;\t])"?\d{1,2}"?(?P=delimiter)"?\d')
_LIST_MARKER_PATTERN = re.compile(r"^(?:\d{1,6}[.)]|[-*•])\s+")
_SEPARATOR_PATTERN = re.compile(r"[,;\t|，、]| [-–—/] ")


def parse_name_list(path: Path, category: ListCategory) -> list[Character]:
    """Return an entry without an id for each name in the file at `path`.

    Raises:
        CopywardError: The file is unreadable, ambiguous, empty or too long.
    """
    lines = read_text_lines(path)
    is_table = path.suffix.lower() in TABLE_SUFFIXES
    text_lines = [line for line in lines if has_text(line)]
    tag_rows = [match for line in text_lines[:100] if (match := _TAG_ROW_PATTERN.match(line))]
    if len(tag_rows) * 2 >= len(text_lines[:100]) > 0 and not any(
        map(_is_table_header, text_lines[:10])
    ):
        entries = _parse_tag_rows(path, lines, tag_rows[0]["delimiter"], category)
    elif is_table and (rows := read_rows(path, _NAME_HEADINGS.__contains__)) is not None:
        entries = (
            _build_entry(
                row.location,
                [*names, *_split_aliases(row.get_values(_ALIAS_HEADINGS.__contains__))],
                category,
                franchise=" ".join(row.get_values(_FRANCHISE_HEADINGS.__contains__)[:1]),
                owner=row["owner"],
            )
            for row in rows
            if not row.is_outside_table
            and has_text(row.source_text)
            and (names := row.get_values(_NAME_HEADINGS.__contains__))
        )
    else:
        entries = _parse_name_lines(path, lines, category)
    characters = []
    for entry in entries:
        characters.append(entry)
        if len(characters) > MAX_ENTRY_COUNT:
            raise CopywardError(f"{path} has more than {MAX_ENTRY_COUNT:,} names. Shorten it.")
    if not characters:
        raise CopywardError(
            f"{path} has no {category} names. Write one name a line, or a column headed “name”."
        )
    return characters


def _is_table_header(line: str) -> bool:
    """Return True for `name,age,height`, whose numeric rows resemble a tag-autocomplete CSV's."""
    first, *others = map(slugify, re.split(f"[{DELIMITERS}]", line))
    return (
        first in _NAME_HEADINGS
        and any(others)
        and not re.search(r"^\d+$|^cat|categor|type", others[0])
    )


def _parse_tag_rows(
    path: Path, lines: list[str], delimiter: str, category: ListCategory
) -> Iterator[Character]:
    """Yield the tags of `category` from rows of tag, type, post count and aliases."""
    for line_index, cells, _ in split_records(path, lines, delimiter, strict=False):
        if len(cells) > 2 and cells[1] == _TAG_TYPES.get(category) and slugify(cells[0]):
            # A one-word alias is usually an abbreviation or a bare given name.
            aliases = [alias for alias in _split_aliases(cells[3:]) if "_" in alias]
            location = f"{path}, line {line_index + 1}"
            yield _build_entry(location, [cells[0], *aliases], category, is_tag=True)


def _parse_name_lines(path: Path, lines: list[str], category: ListCategory) -> Iterator[Character]:
    for line_index, line in enumerate(lines):
        location = f"{path}, line {line_index + 1}"
        name = _LIST_MARKER_PATTERN.sub("", line.partition(" # ")[0].strip())
        name = name.strip(DELIMITERS).strip()
        if not has_text(name) or name.startswith("#") or slugify(name) in _NAME_HEADINGS:
            continue
        if quoted := re.fullmatch(r'"((?:[^"]|"")*)"', name):
            name = quoted[1].replace('""', '"')
        elif _SEPARATOR_PATTERN.search(re.sub(r"\([^()]*\)", "", name)):
            raise CopywardError(
                f"{location} has several names or columns. Write one name a line, in double "
                "quotes if it has a separator, or save a CSV file with the heading “name”."
            )
        # "Vexmora (My Show)" also stands for "Vexmora". The tag `vexmora \(my show\)` does not.
        yield _build_entry(location, [name, *re.findall(r"^(\w[^()]*) \(.*\)$", name)], category)


def _split_aliases(cells: Iterable[str]) -> list[str]:
    aliases = (alias.strip() for cell in cells for alias in re.split("[,;|]", cell))
    return list(filter(slugify, aliases))


def _build_entry(
    location: str,
    names: list[str],
    category: ListCategory,
    franchise: str = "",
    owner: str = "",
    is_tag: bool = False,
) -> Character:
    """Build an entry. A name that is an ordinary word matches only as a whole tag."""
    if not slugify(names[0]) or max(map(len, names)) > _MAX_NAME_LENGTH:
        raise CopywardError(
            f"{location} is not a name of 1 to {_MAX_NAME_LENGTH} letters. Correct or delete it."
        )
    # Prompts write the tag `rem_(re:zero)` as `rem \(re:zero\)`, and lists do both.
    names = [re.sub(r"[ _]*\\?\(", "_(", name).replace("\\)", ")") for name in names]
    display_name, *aliases = (name.replace("_", " ").strip() for name in names)
    ordinary = tuple(
        name
        for name in (display_name, *aliases)
        if _is_ordinary_word(name) or (is_tag and _is_ordinary_phrase(name))
    )
    return Character(
        name=display_name,
        category=category,
        owner=owner,
        franchise=franchise,
        aliases=tuple(aliases),
        tags=tuple(name for name in names if "_(" in name) + ordinary,
        ordinary=ordinary,
    )


def _is_ordinary_word(name: str) -> bool:
    word = name.lower()
    if not word.isascii():
        return len(word) == 1
    return len(word) < 4 or english.is_word(word) or word in english.PERSONAL_NAMES


def _is_ordinary_phrase(name: str) -> bool:
    return all(map(english.is_common_word, name.lower().split()))
