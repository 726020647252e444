"""Validation of the settings directory, so that unreachable rules are not treated as absent."""

import os
import re
from pathlib import Path

from ..errors import CopywardError
from .files import get_config_directory
from .listing import list_entries, list_files, require_reachable

_SETTINGS_ENTRY_PATTERN = re.compile(
    r"(?i)(characters|lists|policies|my-designs|settings|endpoints)\b"
)


def require_settings_directory() -> None:
    """Raise `CopywardError` unless the settings directory is listable or not yet created."""
    directory = get_config_directory()
    entries = list_entries(directory)
    # On POSIX an unmounted drive is detectable only by its missing directories.
    if os.environ.get("COPYWARD_HOME") and not directory.absolute().parent.is_dir():
        raise CopywardError(
            f"Cannot reach {directory}, the settings directory that COPYWARD_HOME names. Connect "
            "its drive or network share, or create the directory."
        )
    for path in entries:
        if _SETTINGS_ENTRY_PATTERN.match(path.name):
            _reject_shortcut(path)


def require_readable_tree(root: Path) -> None:
    """Raise `CopywardError` unless `root` is absent, or everything below it can be reached."""
    list_entries(root)
    for path in (root / name for name in list_files(root)):
        _reject_shortcut(path)
        require_reachable(path)
        if path.is_dir():  # `list_files` returns a directory only if it could not list it
            list_entries(path)


def _reject_shortcut(path: Path) -> None:
    if path.suffix.lower() == ".lnk":
        raise CopywardError(
            f"{path} is a Windows shortcut, which Copyward does not follow. Replace it with the "
            "file or directory that it points to."
        )


def get_allowlist_directory() -> Path:
    """Return the directory that stores the allowlisted images."""
    return get_config_directory() / "my-designs"
