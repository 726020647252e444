"""Interprocess locks on paths. The OS releases a lock when its process exits or is killed."""

import contextlib
import hashlib
import logging
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..errors import CopywardError, summarize_error
from .files import get_cache_directory, write_atomically

logger = logging.getLogger(__name__)

_WRITE_LOCK_TIMEOUT_SECONDS = 120


@contextlib.contextmanager
def lock_path(path: Path, remedy: str, timeout: float = 0) -> Iterator[None]:
    """Hold an exclusive lock on `path`.

    The lock file is in the cache directory, since `path` may be published or on a drive without
    locking. If the cache is full or read-only, it is in the temporary directory.

    Args:
        path: The file or directory to lock. It need not exist.
        remedy: The sentence that ends the error message.
        timeout: Seconds to wait for the lock.

    Raises:
        CopywardError: Another job still holds the lock after `timeout` seconds, or neither
            directory can store a lock file.
    """
    import filelock  # lazy: it imports asyncio, which would slow host startup

    normalized_path = os.path.normcase(os.path.realpath(path))
    path_hash = hashlib.sha256(os.fsencode(normalized_path)).hexdigest()[:24]
    with contextlib.ExitStack() as stack:

        def acquire_lock(lock_file: Path) -> None:
            lock_file.parent.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(filelock.FileLock(lock_file, timeout=timeout))
            except filelock.Timeout as error:
                raise CopywardError(f"Another job is using {path}. {remedy}") from error

        try:
            acquire_lock(get_cache_directory() / "locks" / path_hash)
        except (OSError, NotImplementedError) as cache_error:
            logger.debug("Locking %s in the temporary directory: %s", path, cache_error)
            try:
                acquire_lock(Path(tempfile.gettempdir(), f"copyward-{path_hash}.lock"))
            except (OSError, NotImplementedError) as error:
                raise CopywardError(
                    f"Cannot lock {path}: neither {get_cache_directory()} nor the temporary "
                    f"directory can store a lock file ({summarize_error(cache_error)}). Free disk "
                    "space, or set COPYWARD_CACHE to a writable local directory."
                ) from error
        yield


def lock_file_names(directory: Path) -> contextlib.AbstractContextManager[None]:
    """Lock `directory` from choosing an unused file name until that file is written."""
    return lock_path(directory, "Run again when it has ended.", _WRITE_LOCK_TIMEOUT_SECONDS)


def write_new_file(directory: Path, paths: Iterable[Path], content: bytes) -> Path:
    """Write `content` to the first of `paths` in `directory` that does not exist, and return it."""
    with lock_file_names(directory):
        path = next(path for path in paths if not os.path.lexists(path))
        write_atomically(path, content)
    return path
