"""Tests of interprocess locks when the cache directory is unusable."""

import tempfile

import pytest

from copyward.core.errors import CopywardError
from copyward.core.storage.locks import lock_path


@pytest.fixture
def regular_file(tmp_path, monkeypatch):
    """Set the cache directory to a regular file, and return its path."""
    (path := tmp_path / "cache").touch()
    monkeypatch.setenv("COPYWARD_CACHE", str(path))
    return path


def test_lock_is_exclusive_without_cache(regular_file, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with (
        lock_path(tmp_path / "out", ""),
        pytest.raises(CopywardError, match="Another job is using"),
        lock_path(tmp_path / "out", ""),
    ):
        pass
    with lock_path(tmp_path / "out", ""):
        pass


def test_job_does_not_run_unlocked(regular_file, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(regular_file))
    with pytest.raises(CopywardError, match="set COPYWARD_CACHE"), lock_path(tmp_path / "out", ""):
        pytest.fail("The block ran without a lock.")
