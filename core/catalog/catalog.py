"""The catalog of built-in and user-defined characters, and selection by search term."""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, lru_cache
from pathlib import Path

import msgspec
from rapidfuzz import process

from ..errors import CopywardError
from ..storage.files import VersionedStruct, read_toml
from ..storage.listing import compute_stat_signature
from ..storage.settings_directory import require_readable_tree
from ..storage.slugs import slugify_compact
from .character import Character
from .imported_lists import get_lists_directory, read_imported_lists
from .name_tables import load_name_tables
from .user_characters import get_user_characters_directory, read_user_characters

BUILT_IN_DIRECTORY = Path(__file__).parents[1] / "data"


class _CatalogFile(VersionedStruct, frozen=True, kw_only=True):
    owner: str = ""
    franchise: str = ""
    character: tuple[Character, ...] = ()


class Catalog:
    """An immutable mapping from id to character. If an id repeats, the last entry is used."""

    def __init__(self, characters: Iterable[Character]) -> None:
        self._characters_by_id = {character.id: character for character in characters}

    def __iter__(self) -> Iterator[Character]:
        return iter(self._characters_by_id.values())

    def __len__(self) -> int:
        return len(self._characters_by_id)

    def __contains__(self, character_id: str) -> bool:
        return character_id in self._characters_by_id

    def __getitem__(self, character_id: str) -> Character:
        return self._characters_by_id[character_id]

    @cached_property
    def version(self) -> str:
        """A short hash of all entries."""
        return hashlib.sha256(msgspec.json.encode(list(self))).hexdigest()[:12]

    def select_ids(self, terms: Iterable[str]) -> frozenset[str]:
        """Return the ids that `terms` select. A term is an id, a name, a franchise or an owner.

        Raises:
            CopywardError: A term matches nothing.
        """
        return frozenset().union(*(self._resolve_term(term) for term in terms))

    def select_preferred_ids(self, term: str) -> list[str]:
        """Return the ids that `term` selects, without prompt-only ones if it selects others."""
        ids = sorted(self._resolve_term(term))
        return [i for i in ids if not self[i].prompt_only] or ids

    def _resolve_term(self, term: str) -> set[str]:
        matched_ids = self._find_ids(term)
        # User-defined entries never change which built-in characters a term selects.
        if self._has_user_entries and (built_in_ids := load_stock_catalog()._find_ids(term)):
            matched_ids = built_in_ids | {i for i in matched_ids if self[i].own}
        if matched_ids:
            return matched_ids
        known_labels = {
            label
            for character in self
            for label in (
                character.name if character.prompt_only else character.id,
                character.franchise,
                character.owner,
            )
            if label
        }
        closest = process.extractOne(
            term, sorted(known_labels), processor=slugify_compact, score_cutoff=75
        )
        hint = f" Did you mean “{closest[0]}”?" if closest else ""
        raise CopywardError(
            f"“{term}” is not a character, franchise or owner in the catalog.{hint} "
            "`copyward characters list` shows them all."
        )

    def _find_ids(self, term: str) -> set[str]:
        """Return the matches. A prompt-only entry joins a group, but takes no other's name."""
        if term.strip() in self:
            return {term.strip()}
        key = slugify_compact(term)
        names, groups, aliases = self._indexes
        if key in names:
            return names[key]
        if key in groups:
            return groups[key] | self._prompt_only_groups.get(key, set())
        return (
            aliases.get(key)
            or self._prompt_only_groups.get(key)
            or self._prompt_only_names.get(key, set())
        )

    @cached_property
    def _has_user_entries(self) -> bool:
        return any(map(is_user_entry, self))

    @cached_property
    def _indexes(self) -> list[dict[str, set[str]]]:
        """Maps from compact slug to ids, in order of precedence: names, groups, aliases.

        So "Batman" selects the character, and "franchise:Batman" the whole franchise.
        """
        characters = [character for character in self if not character.prompt_only]
        return [
            _build_index(characters, lambda c: map(slugify_compact, (c.id, c.name))),
            _build_index(characters, _list_group_keys),
            _build_index(characters, _list_name_keys),
        ]

    @cached_property
    def _prompt_only_groups(self) -> dict[str, set[str]]:
        return _build_index((c for c in self if c.prompt_only), _list_group_keys)

    @cached_property
    def _prompt_only_names(self) -> dict[str, set[str]]:
        """Built only for a term that nothing else matches. A franchise's alias selects it all."""
        index = _build_index((c for c in self if c.prompt_only), _list_name_keys)
        for entry in (c for c in self if c.prompt_only and c.category == "franchise"):
            key = slugify_compact(f"franchise:{entry.name}")
            ids = self._prompt_only_groups.get(key, set()) | self._indexes[1].get(key, set())
            terms = (prefix + alias for alias in entry.aliases for prefix in ("", "franchise:"))
            index |= dict.fromkeys(map(slugify_compact, terms), ids)
        return index


def is_user_entry(character: Character) -> bool:
    """Return whether the user added `character`, or extended the built-in entry with its id."""
    built_in = load_built_in_catalog()
    return character.own or (character.id in built_in and character is not built_in[character.id])


def _build_index(
    characters: Iterable[Character], list_keys: Callable[[Character], Iterable[str]]
) -> dict[str, set[str]]:
    index: dict[str, set[str]] = {}
    for character in characters:
        for key in filter(None, list_keys(character)):
            index.setdefault(key, set()).add(character.id)
    return index


def _list_name_keys(character: Character) -> Iterable[str]:
    return map(slugify_compact, character.names)


def _list_group_keys(character: Character) -> tuple[str, ...]:
    return _slugify_groups(character.franchise, character.owner, character.list_name)


@lru_cache(maxsize=4096)
def _slugify_groups(franchise: str, owner: str, list_name: str) -> tuple[str, ...]:
    groups = {"franchise": franchise, "owner": owner, "list": list_name}
    labels = (text for kind, name in groups.items() if name for text in (name, f"{kind}:{name}"))
    return tuple(map(slugify_compact, labels))


def split_terms(text: str) -> tuple[str, ...]:
    """Split user input into terms at commas (ASCII or CJK), semicolons, tabs and newlines."""
    terms = re.split(r"(?i),(?!\s*inc\b)|[;\n\t，、]", text)  # "Monsters, Inc." is one term
    return tuple(filter(None, map(str.strip, terms)))


def load_catalog() -> Catalog:
    """Return the current catalog, which is the same cached object until a user file changes.

    Raises:
        CopywardError: The user's `characters` or `lists` directory is unreachable or invalid.
    """
    directories = get_user_characters_directory(), get_lists_directory()
    # Checked on every call, since an absent and an offline directory have the same stat signature.
    for directory in directories:
        require_readable_tree(directory)
    return _load_cached_catalog(*directories, compute_stat_signature(*directories))


@lru_cache(maxsize=1)
def _load_cached_catalog(
    user_directory: Path, lists_directory: Path, stat_signature: str
) -> Catalog:
    """Build the catalog. `stat_signature` is only a cache key."""
    built_in = load_built_in_catalog()
    built_in_by_id = {character.id: character for character in built_in}
    user_defined = read_user_characters(user_directory, built_in_by_id)
    imported = read_imported_lists(lists_directory)
    return Catalog([*built_in, *user_defined, *load_name_tables(), *imported])


@lru_cache(maxsize=1)
def load_stock_catalog() -> Catalog:
    """Return the catalog as it is without user-defined entries."""
    return Catalog([*load_built_in_catalog(), *load_name_tables()])


@lru_cache(maxsize=1)
def load_built_in_catalog() -> Catalog:
    """Return the built-in characters that have descriptions, and are guarded in images."""
    files = [read_toml(path, _CatalogFile) for path in sorted(BUILT_IN_DIRECTORY.glob("*.toml"))]
    return Catalog(
        msgspec.structs.replace(
            character,
            owner=character.owner or file.owner,
            franchise=character.franchise or file.franchise,
        )
        for file in files
        for character in file.character
    )


def load_negative_labels() -> list[str]:
    """Return labels of unprotected subjects, which a character must outscore to be detected."""
    return (BUILT_IN_DIRECTORY / "ordinary_things.txt").read_text("utf-8").splitlines()
