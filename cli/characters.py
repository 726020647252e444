"""The `copyward characters` subcommands."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from ..core.errors import CopywardError, ImageError
from .output import EXIT_ERROR, JsonOption, stderr_console, stdout_console, strip_control_characters

_MAX_COLUMN_WIDTH = 28

app = typer.Typer(help="List the catalog, and add to it.", no_args_is_help=True)
ImagePathsArgument = Annotated[
    list[Path] | None, typer.Argument(help="Images, or directories of them.")
]


@app.command("list")
def run_list_command(
    terms: Annotated[
        list[str] | None, typer.Argument(help="Characters, franchises or owners.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """List the entries of the catalog."""
    from ..core.catalog.catalog import load_catalog
    from ..core.catalog.user_characters import get_user_characters_directory

    catalog = load_catalog()
    selected_ids = catalog.select_ids(terms or ())
    characters = [character for character in catalog if not terms or character.id in selected_ids]
    columns = ("id", "name", "franchise", "owner")
    if as_json:
        for character in characters:
            row = {column: getattr(character, column) for column in (*columns, "category", "own")}
            print(json.dumps(row | {"guarded_in_images": character.is_guarded_in_images}))
        return
    rows = [(*columns, "guarded in")] + [
        (c.id, c.name, c.franchise, c.owner_label, c.guard_scope_label) for c in characters
    ]
    # A `rich` table of thousands of rows takes seconds to lay out.
    widths = [min(max(map(len, column)), _MAX_COLUMN_WIDTH) for column in zip(*rows, strict=True)]
    for cells in rows:
        print(strip_control_characters("  ".join(map(str.ljust, cells, widths))).rstrip())
    stdout_console.print(
        f"{len(characters):,} entries. Your own are kept in {get_user_characters_directory()}"
    )


@app.command("add")
def run_add_command(
    name: str,
    pictures: ImagePathsArgument = None,
    description: Annotated[str, typer.Option(help="What the character looks like.")] = "",
    alias: Annotated[list[str] | None, typer.Option(help="Another name. Repeatable.")] = None,
    keyword: Annotated[
        list[str] | None, typer.Option(help="A trait to steer from. Repeatable.")
    ] = None,
    kind: Annotated[str, typer.Option(help="Its generic type, such as 'cartoon fox'.")] = "",
    owner: Annotated[str, typer.Option(help="Who holds the rights.")] = "",
    franchise: Annotated[str, typer.Option(help="The series that it belongs to.")] = "",
    category: Annotated[
        str,
        typer.Option(
            metavar="character|artist|person", help="Artists and people are matched by name only."
        ),
    ] = "character",
) -> None:
    """Add a character from a name, a description or 3 to 10 images."""
    from ..core.catalog.character import Character
    from ..core.catalog.user_characters import add_character
    from ..core.images.discovery import find_images
    from ..core.images.loading import read_image

    if category not in ("character", "artist", "person"):
        raise CopywardError(f"--category is “{category}”. Use one of: character, artist, person.")
    fields: dict[str, Any] = {"category": category, "owner": owner, "franchise": franchise}
    character = Character(
        name=name.strip(),
        description=description,
        aliases=tuple(alias or ()),
        keywords=tuple(keyword or ()),
        kind=kind,
        **fields,
    )
    character_directory = add_character(character, map(read_image, find_images(pictures or [])))
    stdout_console.print(
        f"Added {strip_control_characters(name)}. "
        f"To change or remove it, edit or delete {character_directory}"
    )


@app.command("import")
def run_import_command(
    file: Annotated[
        Path, typer.Argument(help="One name a line, a CSV table, or a tag-autocomplete CSV.")
    ],
    name: Annotated[
        str, typer.Option(help="The list's name, which selects it. Default: the file's name.")
    ] = "",
    category: Annotated[
        Literal["character", "artist", "person"], typer.Option(help="What the names are.")
    ] = "character",
) -> None:
    """Add a list of names, which are then guarded in prompts."""
    from ..core.catalog.imported_lists import save_imported_list
    from ..core.catalog.list_parsing import parse_name_list

    list_name = name.strip() or file.stem
    path, entry_count = save_imported_list(list_name, parse_name_list(file, category))
    stdout_console.print(
        strip_control_characters(
            f"The list “{list_name}” now has {entry_count:,} names, guarded in prompts only. "
            f"To remove it, delete {path}"
        )
    )


@app.command("mine")
def run_mine_command(
    pictures: Annotated[list[Path], typer.Argument(help="Images, or directories.")],
) -> None:
    """Mark wrongly flagged images as your own design, so that images like them pass."""
    from ..core.detection.design_allowlist import add_to_allowlist
    from ..core.images.discovery import find_images
    from ..core.images.loading import read_image

    error_count = 0
    for path in find_images(pictures):
        try:
            saved_path = add_to_allowlist(read_image(path))
        except ImageError as error:
            stderr_console.print(strip_control_characters(str(error)))
            error_count += 1
        else:
            stdout_console.print(
                f"Marked {strip_control_characters(path.name)} as yours. "
                f"To undo that, delete {saved_path}"
            )
    if error_count:
        raise typer.Exit(EXIT_ERROR)
