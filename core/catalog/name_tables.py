"""Reads the built-in characters and franchises that are guarded in prompts only.

Each table in `core/data/names` is tab-separated, and its list cells are joined by "; ":

    @       franchise       owner       tag qualifiers      other names
    name    tag             aliases     kind

Character rows belong to the franchise row above them. A name with the prefix `?` is also an
everyday word or a personal name, and matches only in the context of its franchise.
"""

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from ..storage.slugs import slugify
from .character import Character

_TABLE_DIRECTORY = Path(__file__).parents[1] / "data" / "names"


@lru_cache(maxsize=1)
def load_name_tables() -> tuple[Character, ...]:
    """Return an entry for each franchise and character of the tables."""
    paths = sorted(_TABLE_DIRECTORY.glob("*.tsv"))
    return tuple(entry for path in paths for entry in _parse_table(path.read_text("utf-8")))


def build_qualified_id(name: str, group_id: str) -> str:
    """Return an id such as `rem.re-zero`. A user-defined character's id never has a period."""
    return f"{slugify(name)}.{group_id}"


def _parse_table(text: str) -> Iterator[Character]:
    for section in f"\n{text}".split("\n@\t")[1:]:
        header, *rows = section.splitlines()
        title, owner, qualifiers, other_titles = header.split("\t")
        (franchise, *aliases), ordinary = _parse_names(title, other_titles)
        tags = tuple(filter(None, qualifiers.split("; ")))
        yield Character(
            name=franchise,
            id=build_qualified_id(franchise, "franchise"),
            category="franchise",
            owner=owner,
            franchise=franchise,
            aliases=tuple(aliases),
            tags=tags,
            ordinary=ordinary,
            prompt_only=True,
        )
        franchise_id, cues = slugify(franchise), (*aliases, *tags)
        for row in rows:
            marked_name, tag, marked_aliases, kind = row.split("\t")
            (name, *aliases), ordinary = _parse_names(marked_name, marked_aliases)
            is_ordinary_tag = tag.startswith("?")
            yield Character(
                name=name,
                id=build_qualified_id(name, franchise_id),
                owner=owner,
                franchise=franchise,
                aliases=tuple(aliases),
                tags=(tag,) if tag and not is_ordinary_tag else (),
                kind=kind,
                ordinary=(*ordinary, tag[1:]) if is_ordinary_tag else ordinary,
                cues=cues,
                prompt_only=True,
            )


def _parse_names(name: str, aliases: str) -> tuple[list[str], tuple[str, ...]]:
    """Return all names without their `?` prefix, and those that had it."""
    names = [name, *aliases.split("; ")] if aliases else [name]
    ordinary = tuple(name[1:] for name in names if name[0] == "?")
    return [name.removeprefix("?") for name in names], ordinary
