"""User directories, text and TOML reading, atomic writes and content hashes."""

import codecs
import contextlib
import ctypes
import hashlib
import itertools
import os
import re
import sys
import time
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import platformdirs

from ..errors import CopywardError, build_version_error
from .file_retry import retry_while_locked
from .listing import list_entries, require_reachable
from .toml_validation import describe_validation_error, normalize_keys, normalize_table

FORMAT_VERSION = 1
SHORT_HASH_LENGTH = 20
MAX_TEXT_BYTES = 50_000_000
_ENCODINGS = ["utf_8", "utf_16"]
if sys.platform == "win32":  # the system's code page, in which Excel saves plain CSV
    _ENCODINGS.append(codecs.lookup(f"cp{ctypes.windll.kernel32.GetACP()}").name)
_ENCODING_HINT = (
    "Save it as UTF-8: in Notepad, choose Save As and the encoding UTF-8; in Excel, choose Save "
    "As and the type CSV UTF-8."
)
_STALE_TEMPORARY_FILE_SECONDS = 3600
_TOML_SYNTAX_HINT = (
    'Write each line as name = "text", with straight quotes. Put a Windows path in single quotes, '
    "write a decimal number like 0.5, and write true and false in lowercase"
)


class VersionedStruct(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Base class of settings files. Unknown keys are errors, so a typo cannot disable a rule."""

    version: int = FORMAT_VERSION


StructT = TypeVar("StructT", bound=msgspec.Struct)


def get_config_directory() -> Path:
    """Return the directory of the user's characters, policies and endpoints.

    It is `COPYWARD_HOME` if set. The default is outside every host's directory tree.
    """
    override = os.environ.get("COPYWARD_HOME")
    return (
        Path(override) if override else platformdirs.user_config_path("copyward", appauthor=False)
    )


def get_cache_directory() -> Path:
    """Return the directory of recomputable data, which is safe to delete."""
    override = os.environ.get("COPYWARD_CACHE")
    return Path(override) if override else platformdirs.user_cache_path("copyward", appauthor=False)


def read_text(path: Path) -> str:
    """Return the text of a file in one of `_ENCODINGS`, with universal newlines.

    Raises:
        CopywardError: The file is unreadable, binary, in another encoding or over `MAX_TEXT_BYTES`.
    """
    from charset_normalizer import from_bytes  # lazy: not needed at host startup

    require_reachable(path)
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise CopywardError(f"{path} is over {MAX_TEXT_BYTES // 10**6} MB. Split it up.")
        content = path.read_bytes()
    except OSError as error:
        raise build_read_error(path, error) from error
    # chunk_size=0 disables statistical detection. Precedence: BOM, valid UTF-8, code page.
    match = from_bytes(
        content, steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if match is None or "\0" in (text := str(match)):
        raise CopywardError(
            f"{path} is not a text file, or its encoding is not supported. {_ENCODING_HINT}"
        )
    return re.sub(r"\r\n?", "\n", text)


def read_lines(path: Path) -> list[str]:
    """Return the stripped non-empty lines, split only at CR and LF so that prompts stay intact."""
    return [line.strip() for line in read_text(path).split("\n") if line.strip()]


def read_toml_table(path: Path) -> dict[str, Any]:
    """Return the top-level table of a TOML file, with normalized keys.

    Raises:
        CopywardError: The file is unreadable, invalid or newer than `FORMAT_VERSION`.
    """
    text = read_text(path).replace("\N{NO-BREAK SPACE}", " ")  # pasted from a web page or Word
    try:
        table = normalize_keys(msgspec.toml.decode(text))
    except (msgspec.DecodeError, RecursionError) as error:
        raise build_config_error(path, f"{error}. {_TOML_SYNTAX_HINT}") from error
    version = table.get("version", FORMAT_VERSION)
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise build_version_error(path)
    return table


def convert_table(table: dict[str, Any], struct_type: type[StructT], path: Path) -> StructT:
    """Validate `table` as `struct_type`. Raises a `CopywardError` that names `path`."""
    try:
        return msgspec.convert(normalize_table(table, struct_type), struct_type, strict=False)
    except msgspec.ValidationError as error:
        raise build_config_error(path, describe_validation_error(error, struct_type)) from error


def read_toml(path: Path, struct_type: type[StructT]) -> StructT:
    """Read a TOML file as `struct_type`. Raises `CopywardError` if it is unreadable or invalid."""
    return convert_table(read_toml_table(path), struct_type, path)


def build_config_error(path: Path, message: str) -> CopywardError:
    """Return the error for an invalid configuration file. `message` has no final period."""
    return CopywardError(f"{path} has a mistake: {message}. Correct it and run again.")


def get_toml_stem(path: Path) -> str:
    """Return the file name without `.toml`, or "" if it is not a TOML file.

    `.toml.txt` is accepted, because Notepad appends `.txt` and Windows hides it.
    """
    match = re.fullmatch(r"(?i)([^.].*?)(\.toml)+(\.txt)?", path.name)
    return match[1] if match else ""


def find_toml(directory: Path, name: str | None = None) -> Path | None:
    """Return the only TOML file in `directory`, or None if there is none.

    Args:
        directory: The directory to search, without recursion.
        name: If set, only files with this lowercase stem match.

    Raises:
        CopywardError: Several files match, or the path is unreachable.
    """
    toml_paths = [path for path in list_entries(directory) if get_toml_stem(path)]
    toml_paths = [
        path for path in toml_paths if name is None or get_toml_stem(path).lower() == name
    ]
    if len(toml_paths) > 1:
        raise CopywardError(
            f"{directory} has both {toml_paths[0].name} and {toml_paths[1].name}. "
            "Keep only one of them."
        )
    for path in toml_paths:
        require_reachable(path)
    return toml_paths[0] if toml_paths else None


def build_temporary_path(directory: Path) -> Path:
    """Return a unique hidden path, short enough to nest within Windows' 260-character limit."""
    return directory / f".copyward-{uuid.uuid4().hex[:12]}.part"


def discard_file(path: Path) -> None:
    """Delete a file that is no longer needed. If it stays locked, it is left behind."""
    with contextlib.suppress(OSError):
        retry_while_locked(path.unlink)


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` so that a crash leaves either the old file or the complete new one.

    Raises:
        CopywardError: The parent directory cannot be created, or the write fails.
    """
    temporary_path = build_temporary_path(path.parent)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = temporary_path.open("wb")
        try:
            with file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())  # otherwise a power loss could leave `path` empty
            retry_while_locked(lambda: temporary_path.replace(path))
        finally:
            discard_file(temporary_path)
    except OSError as error:
        raise build_write_error(path, error) from error


def append_bytes(path: Path, content: bytes) -> None:
    """Append `content` in one write. Raises `OSError`."""

    def append_content() -> None:
        with path.open("ab") as file:
            file.write(content)

    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists():
        retry_while_locked(append_content)
    else:  # a nonexistent file cannot be locked, so a PermissionError is permanent
        append_content()


def build_read_error(path: Path, error: OSError) -> CopywardError:
    """Convert the `OSError` from reading `path` to a user-facing error."""
    return CopywardError(f"Cannot read {path}: {error.strerror}. Check the path.")


def build_write_error(path: Path, error: OSError) -> CopywardError:
    """Convert the `OSError` from writing `path` to a user-facing error."""
    remedy = "Check the directory and the free space."
    if isinstance(error, PermissionError) and os.path.lexists(path):  # open file on Windows
        remedy = f"Close any program that has {path.name} open, or choose another directory."
    return CopywardError(f"Cannot write in {path.parent}: {error.strerror}. {remedy}")


def iterate_numbered_paths(path: Path) -> Iterator[Path]:
    """Yield `path`, then "stem (2)", "stem (3)" and so on, indefinitely."""
    yield path
    yield from (path.with_stem(f"{path.stem} ({index})") for index in itertools.count(2))


def ensure_writable(directory: Path) -> None:
    """Create `directory`, delete its stale temporary files and test a write.

    Raises:
        CopywardError: It is not writable. Call this before a long job, to fail early.
    """
    for temporary_path in directory.glob(".copyward-*.part"):  # left by a process killed mid-write
        with contextlib.suppress(OSError):
            if time.time() - temporary_path.stat().st_mtime > _STALE_TEMPORARY_FILE_SECONDS:
                temporary_path.unlink()
    probe_path = build_temporary_path(directory)
    write_atomically(probe_path, b"non-empty, since an empty file fits on a full disk")
    discard_file(probe_path)


def compute_content_hash(path: Path) -> str:
    """Return the SHA-256 hex digest of the file's bytes. Raises `OSError`."""
    hasher = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            hasher.update(block)
    return hasher.hexdigest()


def hash_files(paths: Iterable[Path]) -> str:
    """Return a hash of the files' contents in path order. Raises `CopywardError` if unreadable."""
    hasher = hashlib.sha256()
    for path in sorted(paths):
        try:
            hasher.update(compute_content_hash(path).encode())
        except OSError as error:
            raise build_read_error(path, error) from error
    return hasher.hexdigest()[:SHORT_HASH_LENGTH]
