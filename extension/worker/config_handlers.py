"""Handlers for the user's characters, design allowlist and endpoint profiles."""

from collections.abc import Iterator
from functools import partial

import msgspec

from ...core.catalog.catalog import load_catalog, split_terms
from ...core.catalog.character import Character
from ...core.catalog.user_characters import add_character
from ...core.config.endpoints import get_endpoints_path, read_endpoint_profile
from ...core.detection.design_allowlist import add_to_allowlist
from ...core.errors import CopywardError, ImageError
from ...core.images.discovery import find_images
from ...core.images.loading import read_image
from ...core.judges import list_endpoint_names, open_chat_client
from ...core.judges.vision_probe import get_vision_probe_error
from ...core.storage.slugs import slugify
from ...core.verdict import Verdict
from ..messages import (
    AddCharacterRequest,
    AllowlistDesignsRequest,
    ListCharactersRequest,
    ProbeEndpointsRequest,
    ResultRow,
)
from .context import WorkerContext

_SUCCEEDED, _FAILED = Verdict.CLEAR.value, Verdict.UNDETERMINED.value


def handle_list_characters(request: ListCharactersRequest) -> list[list[str]]:
    """Return `[name, franchise, owner, id, scope]` of each match, prompt-only ones last."""
    query_slug = slugify(request.query)
    characters = sorted(load_catalog(), key=lambda c: (c.prompt_only, not c.own, c.id))
    return [
        [
            character.name,
            character.franchise,
            character.owner_label,
            character.id,
            character.guard_scope_label,
        ]
        for character in characters
        if not query_slug
        or any(
            query_slug in slugify(text)
            for text in (*character.names, character.franchise, character.owner)
        )
    ]


def handle_add_character(
    context: WorkerContext, request: AddCharacterRequest
) -> Iterator[ResultRow]:
    """Add a user-defined character, and yield one row. Refused on a shared WebUI."""
    context.path_sandbox.require_unshared_host("add a character")
    details: dict[str, object] = {key: text.strip() for key, text in request.details.items()}
    details |= {key: split_terms(request.details.get(key, "")) for key in ("aliases", "keywords")}
    character = msgspec.convert(details, Character)
    image_paths = find_images(context.path_sandbox.resolve_input_paths(request.image_inputs))
    character_directory = add_character(character, map(read_image, image_paths))
    yield ResultRow(
        character.name,
        _SUCCEEDED,
        f"Now guarded. To change or remove it, edit or delete {character_directory}",
    )


def handle_allowlist_designs(
    context: WorkerContext, request: AllowlistDesignsRequest
) -> Iterator[ResultRow]:
    """Add each image to the allowlist, and yield its row. Refused on a shared WebUI."""
    context.path_sandbox.require_unshared_host("mark a design as yours")
    for path in find_images(context.path_sandbox.resolve_input_paths(request.image_inputs)):
        try:
            stored_path = add_to_allowlist(read_image(path))
        except ImageError as error:
            yield ResultRow(str(path), _FAILED, str(error))
        else:
            yield ResultRow(
                str(path),
                _SUCCEEDED,
                f"Images like it will pass. To undo that, delete {stored_path}",
            )


def handle_probe_endpoints(
    context: WorkerContext, request: ProbeEndpointsRequest
) -> Iterator[ResultRow]:
    """Run the vision probe on each profile, and yield its row."""
    names = [request.name.strip()] if request.name.strip() else list_endpoint_names()
    if not names:
        raise CopywardError(
            f"You have no endpoint profile. Add one to {get_endpoints_path()}; docs/judges.md has "
            "examples."
        )
    for index, name in enumerate(names):
        try:
            chat_client = open_chat_client(
                name, context.device_manager if read_endpoint_profile(name).local_model else None
            )
            probe_error = get_vision_probe_error(
                chat_client, partial(context.progress, f"Asking {name}", index, len(names))
            )
            error_message = probe_error and f"It {probe_error}"
        except CopywardError as error:
            error_message = str(error)
        verdict = _FAILED if error_message else _SUCCEEDED
        yield ResultRow(
            name, verdict, error_message or "It answers, and it read a test image correctly."
        )
