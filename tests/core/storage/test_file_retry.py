"""Tests of retries on locked files. Locks are mocked, since POSIX has no sharing violations."""

import errno
from pathlib import Path

import pytest
from PIL import Image

from copyward.core.catalog.catalog import load_catalog
from copyward.core.catalog.character import Character
from copyward.core.catalog.user_characters import add_character
from copyward.core.errors import CopywardError
from copyward.core.storage import file_retry
from copyward.core.storage.files import append_bytes, ensure_writable, write_atomically


@pytest.fixture
def lock_files(monkeypatch):
    """Return a function that makes a `Path` method fail at first, and records the called paths."""

    def patch_path_method(method_name, failure_count=3, code=errno.EACCES):
        method, paths = getattr(Path, method_name), []

        def fail_or_call(path, *arguments, **options):
            paths.append(path)
            if len(paths) <= failure_count:
                raise OSError(code, "The file is being used by another process")
            return method(path, *arguments, **options)

        monkeypatch.setattr(Path, method_name, fail_or_call)
        return paths

    return patch_path_method


def test_replace_is_retried(config_writer, copyward_home, lock_files):
    path = config_writer("a.txt", "old")
    lock_files("replace")
    write_atomically(path, b"new")
    assert (path.read_bytes(), list(copyward_home.iterdir())) == (b"new", [path])


def test_directory_rename_is_retried(lock_files):
    lock_files("rename")
    add_character(Character(name="Fern"))
    assert "fern" in load_catalog()


def test_append_is_retried(config_writer, lock_files):
    path = config_writer("log.jsonl", "1")
    lock_files("open")
    append_bytes(path, b"2")
    assert path.read_bytes() == b"12"


def test_unlink_is_retried(copyward_home, lock_files):
    lock_files("unlink", failure_count=5)
    ensure_writable(copyward_home)
    assert list(copyward_home.iterdir()) == []


def test_permanent_lock_times_out(config_writer, copyward_home, lock_files, monkeypatch):
    monkeypatch.setattr(file_retry, "RETRY_TIMEOUT_SECONDS", 0.05)
    path = config_writer("a.txt", "old")
    lock_files("replace", failure_count=1000)
    with pytest.raises(CopywardError, match=r"Close any program that has a\.txt open"):
        write_atomically(path, b"new")
    assert (path.read_bytes(), list(copyward_home.iterdir())) == (b"old", [path])


def test_full_disk_is_not_retried(copyward_home, lock_files):
    paths = lock_files("replace", code=errno.ENOSPC)
    with pytest.raises(CopywardError, match="free space"):
        write_atomically(copyward_home / "a.txt", b"new")
    assert len(paths) == 1


def test_character_paths_are_short(copyward_home, lock_files):
    temporary_paths = lock_files("replace", failure_count=0)
    add_character(Character(name="x" * 80), [Image.new("RGB", (8, 8))] * 3)
    paths = [*temporary_paths, *copyward_home.rglob("*")]
    assert max(len(str(path.relative_to(copyward_home))) for path in paths) <= 110
