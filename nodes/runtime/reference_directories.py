"""List and resolve the directories of reference images that a workflow may name."""

import contextlib
from pathlib import Path

import folder_paths

from ...core.config.settings import get_settings_path, read_settings
from ...core.errors import CopywardError
from ...core.storage.listing import list_entries

UNSET = "(none chosen)"


def list_reference_choices() -> list[str]:
    """Return `UNSET`, the registered libraries, and the subdirectories of ComfyUI's input."""
    with contextlib.suppress(CopywardError):  # an invalid settings.toml is reported on first use
        return [UNSET, *_list_directories()]
    return [UNSET]


def resolve_reference_directory(choice: str) -> str:
    """Return the path of the directory named `choice`, or "" if none is chosen.

    `choice` is untrusted workflow input, so it is matched against the listed names, ignoring case,
    and never used as a path.

    Raises:
        CopywardError: If `choice` is not listed.
    """
    if choice in ("", UNSET):
        return ""
    directories = {name.casefold(): directory for name, directory in _list_directories().items()}
    if choice.casefold() not in directories:
        raise CopywardError(
            f"There is no reference directory called “{choice}”. Put the directory inside "
            f"ComfyUI's input directory, or add it under [libraries] in {get_settings_path()}. "
            "Then press R in ComfyUI."
        )
    return str(directories[choice.casefold()])


def _list_directories() -> dict[str, Path]:
    settings = read_settings()
    input_paths = list_entries(Path(folder_paths.get_input_directory()))
    libraries = {name: settings.get_library_directory(name) for name in settings.libraries}
    return libraries | {f"input/{path.name}": path for path in input_paths if path.is_dir()}
