"""Tests of the library index: incremental updates, interruption, corruption and concurrency."""

import contextlib
import errno
import os
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock, patch

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

from copyward.core.config.settings import Settings
from copyward.core.copy_detection.index import IndexEntry, LibraryIndex
from copyward.core.copy_detection.library import get_library_index, open_library
from copyward.core.copy_detection.references import downscale_to_area
from copyward.core.errors import CopywardError
from copyward.core.models import get_patch_encoder
from copyward.core.models.hub import resolve_model_directory
from copyward.core.progress import ignore_progress
from copyward.core.storage.image_encoding import encode_jpeg
from copyward.tests.support.images import draw_painting, save_paintings

INDEXER_SCRIPT = """
import os, sys
from pathlib import Path
from copyward.core.copy_detection import library
from copyward.core.models import get_patch_encoder

def exit_at_index(task, completed_count, total):
    if completed_count == int(sys.argv[3]):
        os._exit(9)

library._SAVE_INTERVAL_SECONDS = -1
encoder = get_patch_encoder(sys.argv[2], None)
print(len(library.open_library(Path(sys.argv[1]), encoder, exit_at_index).names))
"""
VERSION_2_WITHOUT_SECOND_PAGE = """
CREATE TABLE files AS SELECT name, stamp, digest, problem FROM new.files;
CREATE TABLE summaries AS SELECT digest, frame, parts, summary FROM new.summaries WHERE frame != 1;
CREATE TABLE works AS
    SELECT digest, frame, height, width, codes, thumbnail FROM new.works WHERE frame != 1;
"""


@pytest.fixture(autouse=True)
def _isolated_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("COPYWARD_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def library_directory(tmp_path):
    return save_paintings(tmp_path / "références", range(4))


@pytest.fixture
def decoded_names(monkeypatch):
    """The names of the files that were opened as images."""
    names, original_open = [], Image.open

    def record_open(file, *args, **kwargs):
        if isinstance(file, Path):
            names.append(file.name)
        return original_open(file, *args, **kwargs)

    monkeypatch.setattr(Image, "open", record_open)
    return names


def get_encoder(model_name_or_path=""):
    return get_patch_encoder(model_name_or_path or Settings().patch_model, None)


def open_directory(library_directory, progress=ignore_progress):
    return open_library(library_directory, get_encoder(), progress)


def contains_paintings(library, seeds):
    """Return whether `library` contains exactly the paintings of `seeds`, in order."""
    thumbnails = [
        reference.thumbnail for reference in library.load_references(range(len(library.names)))
    ]
    return thumbnails == [
        encode_jpeg(downscale_to_area(draw_painting(seed), 384), quality=85) for seed in seeds
    ]


def start_indexer(library_directory, exit_at_index=-1):
    """Start a subprocess that indexes the directory and is killed at file `exit_at_index`."""
    command = [
        sys.executable,
        "-I",
        "-c",
        INDEXER_SCRIPT,
        library_directory,
        Settings().patch_model,
        str(exit_at_index),
    ]
    thread_environment = {"OMP_NUM_THREADS": "1"}
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | thread_environment
    )


def test_indexing_reports_progress_and_is_cached(library_directory, decoded_names):
    (library_directory / "notes.txt").write_text("not an image")
    (library_directory / "broken.png").write_text("nor this")
    progress_updates = []
    open_directory(library_directory, lambda task, *update: progress_updates.append(update))
    assert progress_updates == [(completed_count, 6) for completed_count in range(6)]
    decoded_names.clear()
    assert contains_paintings(open_directory(library_directory), range(4))
    assert decoded_names == []


def test_only_new_and_changed_files_are_decoded(library_directory, decoded_names):
    open_directory(library_directory)
    (library_directory / "work 0.png").unlink()
    save_paintings(library_directory / "zz", [5])
    (library_directory / "work 3.png").rename(library_directory / "zz" / "zz.PNG")
    draw_painting(8).save(library_directory / "work 1.png")
    decoded_names.clear()
    assert contains_paintings(open_directory(library_directory), [8, 2, 5, 3])
    assert decoded_names == ["work 1.png", "work 5.png"]


def save_frames(path, seeds):
    path.parent.mkdir(exist_ok=True)
    # Copies, because Pillow leaves one format's encoder settings on the cached paintings.
    first, *rest = (draw_painting(seed).copy() for seed in seeds)
    first.save(path, save_all=True, append_images=rest)
    return path


def test_each_distinct_frame_is_indexed_once(tmp_path):
    library = open_directory(
        save_frames(tmp_path / "films" / "film.png", [0, 1, 0, 2, 1, 3]).parent
    )
    assert contains_paintings(library, range(4))
    assert library.load_original_image(3).tobytes() == draw_painting(3).tobytes()


def test_frames_before_corrupt_frame_are_indexed(tmp_path):
    path = save_frames(tmp_path / "films" / "film.png", range(3))
    path.write_bytes(path.read_bytes()[:-2000])
    assert contains_paintings(open_directory(path.parent), [0, 1])
    renamed = path.rename(path.with_name("renamed.png"))
    assert list(open_directory(path.parent).read_errors) == [str(renamed)]


def test_cancelled_file_is_fully_reindexed(tmp_path):
    directory = save_frames(tmp_path / "books" / "book.tif", range(3)).parent
    progress = Mock(side_effect=[None, None, KeyboardInterrupt])
    with pytest.raises(KeyboardInterrupt):
        open_directory(directory, progress)
    assert contains_paintings(open_directory(directory), range(3))


def test_version_2_index_is_reused_and_completed(tmp_path):
    directory = save_frames(tmp_path / "books" / "book.tif", range(3)).parent
    library, old_path = (
        open_directory(directory),
        get_library_index(directory, get_encoder(), 2).path,
    )
    with contextlib.closing(sqlite3.connect(old_path)) as database:
        database.execute("ATTACH ? AS new", [str(library.index.path)])
        database.executescript(VERSION_2_WITHOUT_SECOND_PAGE)
    library.index.path.unlink()
    with patch.object(
        get_encoder(), "embed_patches", wraps=get_encoder().embed_patches
    ) as embed_patches:
        assert contains_paintings(open_directory(directory), range(3))
    assert embed_patches.call_count == 1
    assert not old_path.exists()


def test_deleted_file_is_removed_from_index(library_directory):
    content_hash = open_directory(library_directory).entries["work 0.png"].content_hash
    (library_directory / "work 0.png").unlink()
    assert not open_directory(library_directory).index.load_grids(content_hash)


def test_read_errors_persist_until_fixed(library_directory):
    content = (library_directory / "work 1.png").read_bytes()
    (library_directory / "work 1.png").write_bytes(content[:500])
    (library_directory / "layers.kra").write_bytes(b"PK")
    for _ in range(2):
        assert [Path(path).name for path in open_directory(library_directory).read_errors] == [
            "layers.kra",
            "work 1.png",
        ]
    (library_directory / "work 1.png").write_bytes(content)
    assert contains_paintings(open_directory(library_directory), range(4))


@pytest.mark.parametrize(
    ("name", "message"),
    [("missing", "is not a directory"), ("empty", "no images that can be read")],
)
def test_missing_or_empty_directory_raises(tmp_path, name, message):
    (tmp_path / "empty").mkdir()
    with pytest.raises(CopywardError, match=message):
        open_directory(tmp_path / name)


@pytest.mark.skipif(os.name == "nt", reason="symlinks require elevated privileges")
def test_offline_symlink_raises_and_keeps_index(library_directory, tmp_path, decoded_names):
    drive_directory = save_paintings(tmp_path / "drive", [7])
    (library_directory / "zz").symlink_to(drive_directory)
    open_directory(library_directory)
    offline_directory = drive_directory.rename(tmp_path / "unplugged")
    with pytest.raises(CopywardError, match="Reconnect it"):
        open_directory(library_directory)
    offline_directory.rename(drive_directory)
    decoded_names.clear()
    assert contains_paintings(open_directory(library_directory), [0, 1, 2, 3, 7])
    assert decoded_names == []


def test_transient_read_error_is_retried(library_directory, monkeypatch):
    def raise_io_error(*args, **kwargs):
        raise OSError(errno.EIO, "Input/output error")

    open_directory(library_directory)
    save_paintings(library_directory, [4])
    with monkeypatch.context() as scoped_patch:
        scoped_patch.setattr(Image, "open", raise_io_error)
        assert len(open_directory(library_directory).read_errors) == 1
    assert contains_paintings(open_directory(library_directory), range(5))


def test_each_encoder_has_separate_index(library_directory, tmp_path, decoded_names):
    first = open_directory(library_directory).index
    copied_model_directory = shutil.copytree(
        resolve_model_directory(Settings().patch_model), tmp_path / "other"
    )
    decoded_names.clear()
    assert (
        open_library(
            library_directory, get_encoder(str(copied_model_directory)), ignore_progress
        ).index
        != first
    )
    assert len(decoded_names) == 4


def test_cancellation_keeps_indexed_files(library_directory, decoded_names):
    def cancel_at_fourth_file(task, completed_count, total):
        if completed_count == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        open_directory(library_directory, cancel_at_fourth_file)
    decoded_names.clear()
    assert contains_paintings(open_directory(library_directory), range(4))
    assert decoded_names == ["work 3.png"]


def test_indexing_resumes_after_kill(library_directory, decoded_names):
    with start_indexer(library_directory, exit_at_index=2) as process:
        assert process.wait() == 9
    assert contains_paintings(open_directory(library_directory), range(4))
    assert decoded_names == ["work 2.png", "work 3.png"]


def test_two_processes_index_concurrently(library_directory, decoded_names):
    save_paintings(library_directory, range(4, 10))
    with start_indexer(library_directory) as first, start_indexer(library_directory) as second:
        assert (first.stdout.read(), second.stdout.read()) == ("10\n", "10\n")
    assert contains_paintings(open_directory(library_directory), range(10))
    assert decoded_names == []


@pytest.mark.parametrize("corrupt", [lambda content: b"junk" * 999, lambda content: content[:9000]])
def test_corrupt_index_is_rebuilt(library_directory, corrupt):
    open_directory(library_directory)
    index_path = get_library_index(library_directory, get_encoder()).path
    index_path.write_bytes(corrupt(index_path.read_bytes()))
    assert contains_paintings(open_directory(library_directory), range(4))


@given(st.dictionaries(st.text(min_size=1), st.text(), max_size=3))
@example({"caf\udce9.kra": "caf\udce9.kra cannot be read"})
def test_file_names_and_errors_round_trip(tmp_path_factory, error_messages):
    index = LibraryIndex(tmp_path_factory.mktemp("index") / "index.sqlite")
    entries = {
        name: IndexEntry("signature", error_message=error_message)
        for name, error_message in error_messages.items()
    }
    index.add_files((name, entry, {}) for name, entry in entries.items())
    assert index.load_entries() == entries
