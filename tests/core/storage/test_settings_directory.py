"""Tests that unreachable settings raise an error instead of disabling rules."""

import errno
import os
import shutil

import pytest

from copyward.core.checks.context import CheckContext, compute_user_files_signature
from copyward.core.doctor.user_files import diagnose_user_files
from copyward.core.errors import CopywardError
from copyward.core.sampling.generation_log import read_log


def get_diagnostic_errors():
    return {
        diagnostic.subject: diagnostic.reason
        for diagnostic in diagnose_user_files()
        if diagnostic.is_error
    }


def assert_unreachable(path, subject):
    for operation in CheckContext, compute_user_files_signature:
        with pytest.raises(CopywardError) as error_info:
            operation()
        assert str(path) in str(error_info.value)
    assert str(path) in get_diagnostic_errors()[subject]


@pytest.mark.parametrize(
    ("name", "subject"),
    [
        ("", "settings folder"),
        ("settings.toml", "settings"),
        ("endpoints.toml", "endpoints"),
        ("policies", "policies"),
        ("policies/default.toml", "policies"),
        ("characters", "characters"),
        ("characters/Fern", "characters"),
        ("characters/fern.toml", "characters"),
        ("characters/Acme/Fern/character.toml", "characters"),
        ("my-designs", "own designs"),
        ("my-designs/more", "own designs"),
    ],
)
def test_dangling_link_is_an_error(copyward_home, tmp_path, name, subject):
    CheckContext()  # populates the catalog cache
    link = copyward_home / name
    shutil.rmtree(copyward_home)
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(tmp_path / "offline share" / "target")
    assert_unreachable(link, subject)
    assert "Connect its drive" in get_diagnostic_errors()[subject]


@pytest.mark.parametrize("code", [errno.EACCES, errno.EHOSTDOWN])
@pytest.mark.parametrize(
    ("name", "subject"),
    [("", "settings folder"), ("policies", "policies"), ("characters/Acme", "characters")],
)
def test_unlistable_directory_is_an_error(copyward_home, monkeypatch, name, subject, code):
    """Listing is mocked, because file permissions do not stop root."""
    (directory := copyward_home / name).mkdir(parents=True, exist_ok=True)

    def fail_for_directory(list_directory):
        def list_or_fail(path):
            if os.fspath(path) == str(directory):
                raise OSError(code, os.strerror(code))
            return list_directory(path)

        return list_or_fail

    monkeypatch.setattr(os, "scandir", fail_for_directory(os.scandir))
    monkeypatch.setattr(
        type(copyward_home), "iterdir", fail_for_directory(type(copyward_home).iterdir)
    )
    assert_unreachable(directory, subject)


@pytest.mark.parametrize(
    ("name", "subject"),
    [
        ("policies", "policies"),
        ("policies - Shortcut.lnk", "settings folder"),
        ("characters/Fern.lnk", "characters"),
    ],
)
def test_file_instead_of_directory_is_rejected(config_writer, name, subject):
    assert_unreachable(config_writer(name), subject)


def test_unmounted_home_is_rejected_not_created(tmp_path, monkeypatch):
    directory = tmp_path / "unmounted" / "copyward"
    monkeypatch.setenv("COPYWARD_HOME", str(directory))
    assert_unreachable(directory, "settings folder")
    assert not directory.parent.exists()


def test_missing_home_uses_defaults(copyward_home):
    copyward_home.rmdir()
    assert not CheckContext().policy.locked
    assert get_diagnostic_errors() == {}


def test_valid_symlink_is_followed(copyward_home, config_writer):
    (copyward_home / "policies").symlink_to(
        config_writer("share/default.toml", "locked = true").parent
    )
    assert CheckContext().policy.locked


def test_unreachable_log_is_an_error(copyward_home):
    (copyward_home / "log").symlink_to(copyward_home / "offline")
    with pytest.raises(CopywardError, match="Cannot reach"):
        list(read_log())
