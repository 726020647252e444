"""Directory listing, reachability checks and change detection by stat signature."""

import contextlib
import hashlib
import os
import re
from pathlib import Path

from ..errors import CopywardError
from .file_types import IMAGE_SUFFIXES, MEDIA_SUFFIXES, get_suffix

_SYSTEM_NAMES = (
    *("thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r"),
    *("__macosx", "$recycle.bin", "system volume information", "@eadir", "lost+found"),
)
_APPLE_DOUBLE, _LIBREOFFICE_LOCK, _OFFICE_LOCK = "._", ".~lock.", "~$"
_DOTFILE = re.compile(r"\.[^.\s]\S*")  # such as .git, .DS_Store, .Trash-1000


def is_system_entry(name: str) -> bool:
    """Return whether the OS or an editor created this entry, such as `Thumbs.db`.

    A media file whose name only has a similar prefix, such as `.cover.png`, is not one.
    """
    if name.lower() in _SYSTEM_NAMES or name.startswith((_APPLE_DOUBLE, _LIBREOFFICE_LOCK)):
        return True
    if name.startswith(_OFFICE_LOCK):
        return bool(get_suffix(name)) and get_suffix(name) not in IMAGE_SUFFIXES
    return bool(_DOTFILE.fullmatch(name)) and get_suffix(name) not in MEDIA_SUFFIXES


def list_entries(directory: Path) -> list[Path]:
    """Return the directory's sorted non-system entries, or [] if it does not exist.

    Raises:
        CopywardError: It cannot be reached or listed.
    """
    require_reachable(directory)
    try:
        return sorted(path for path in directory.iterdir() if not is_system_entry(path.name))
    except FileNotFoundError:
        return []
    except OSError as error:
        raise build_unreachable_error(directory, error) from error


def list_files(directory: Path) -> list[str]:
    """Return the sorted relative paths of all files below `directory`, without system entries.

    A directory that cannot be listed is returned instead of its files, so that reading it raises
    the error. For `directory` itself, that relative path is "".
    """
    relative_paths, visited = [], set()

    def visit_directory(path: str, prefix: str) -> None:
        if (real_path := os.path.realpath(path)) in visited:  # symlinks can form a cycle
            return
        visited.add(real_path)
        try:
            entries = sorted(os.scandir(path), key=lambda entry: entry.name)
        except OSError:
            relative_paths.append(prefix.removesuffix(os.sep))
            return
        for entry in (entry for entry in entries if not is_system_entry(entry.name)):
            if os.path.isdir(entry):  # noqa: PTH112 (DirEntry.is_dir raises on a symlink cycle)
                visit_directory(entry.path, prefix + entry.name + os.sep)
            elif entry.is_symlink() or entry.is_file():
                relative_paths.append(prefix + entry.name)

    visit_directory(str(directory), "")
    return relative_paths


def get_stat_signatures(path: Path) -> dict[str, str]:
    """Map each name from `list_files(path)` to its size, mtime and ctime ("" if `stat` fails)."""
    signatures = dict.fromkeys(list_files(path), "")
    for name in signatures:
        with contextlib.suppress(OSError):  # absent, or unreadable: its reader reports that
            stat_result = os.stat(f"{path}{os.sep}{name}" if name else path)  # noqa: PTH116
            signatures[name] = (
                f"{stat_result.st_size} {stat_result.st_mtime_ns} {stat_result.st_ctime_ns}"
            )
    return signatures


def compute_stat_signature(*paths: Path) -> str:
    """Return a hash that changes when any file at or below `paths` changes."""
    return hashlib.sha256(
        repr([(path, get_stat_signatures(path)) for path in paths]).encode()
    ).hexdigest()


def require_reachable(path: Path) -> None:
    """Return if `path` exists, or is absent from a directory that exists.

    Raises:
        CopywardError: It is behind a dangling link, an offline drive or a denied permission.
    """
    absolute_path = path.absolute()
    for candidate in (absolute_path, *absolute_path.parents):
        try:
            candidate.stat()
        except FileNotFoundError as error:
            # Windows also reports an offline share, or an unmapped drive, as "not found".
            if os.path.lexists(candidate) or candidate == candidate.parent:
                raise build_unreachable_error(candidate, error) from error
        except OSError as error:
            raise build_unreachable_error(candidate, error) from error
        else:
            return


def build_unreachable_error(path: Path, error: OSError) -> CopywardError:
    """Convert the `OSError` from accessing `path` to a user-facing error with a remedy."""
    target = os.path.realpath(path)
    link_note = f", a link to {target}" if Path(target) != path.absolute() else ""
    if isinstance(error, NotADirectoryError):
        remedy = "The path has a file where a directory is expected. Rename or delete that file."
    elif isinstance(error, PermissionError):
        remedy = "Give your account permission to read it."
    else:
        link_remedy = ", or correct the link" if link_note else ""
        remedy = f"Connect its drive or network share{link_remedy}."
    return CopywardError(f"Cannot reach {path}{link_note}: {error.strerror}. {remedy}")
