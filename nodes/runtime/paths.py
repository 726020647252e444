"""Confine the paths that a workflow names to ComfyUI's directories."""

from pathlib import Path

from ...core.errors import CopywardError


def join_relative_path(root_directory: Path, relative_path: str, directory_label: str) -> Path:
    """Return `root_directory / relative_path`, where `relative_path` is untrusted workflow input.

    The path is validated without being resolved, because Windows contacts the server of a network
    path to resolve it.

    Args:
        root_directory: The directory that must contain the result.
        relative_path: The widget's value.
        directory_label: "input" or "output", for the error message.

    Raises:
        CopywardError: If `relative_path` has a drive, a root or a ".." component.
    """
    path = Path(relative_path)
    if path.anchor or ".." in path.parts:
        raise CopywardError(
            f"“{relative_path}” is not inside ComfyUI's {directory_label} directory. "
            "Use a relative path without “..”."
        )
    return root_directory / path
