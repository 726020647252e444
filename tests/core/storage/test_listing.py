"""Tests that directory listings omit only system and sidecar files."""

import pytest
from PIL import Image

from copyward.core.catalog.user_characters import read_user_characters
from copyward.core.errors import CopywardError, ImageError
from copyward.core.images.discovery import list_images
from copyward.core.images.loading import read_image
from copyward.core.progress import ignore_progress
from copyward.core.protection.masks import MaskIndex
from copyward.tests.support.image_files import encode_image
from copyward.tests.support.image_variants import add_system_files
from copyward.tests.support.images import draw_painting
from copyward.training.data.dataset import load_dataset_directory

PNG_BYTES = encode_image(draw_painting(1).reduce(8), "PNG")
MASK_BYTES = encode_image(Image.new("L", (60, 45), 255), "PNG")
BINARY_BYTES = b"\3\4\0\1 opaque"


@pytest.mark.parametrize(
    "name",
    [
        *("...and then.jpg", ".cover.png", ".hack sign.webp", "~$100 commission.png"),
        *("lost+found poster.jpg", "__MACOSX wallpaper.png", "Thumbs.db.png", "image.txt"),
        *("...drafts/a.png", ".hack fan art/a.png", "lost+found series/a.png", "~$5 tier/a.png"),
    ],
)
def test_name_resembling_system_file_is_listed(config_writer, copyward_home, name):
    path = config_writer(name, PNG_BYTES)
    assert list_images(copyward_home) == [path]


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("chapter.CBZ", BINARY_BYTES, "archive.*Extract"),
        ("backup.tar.gz", BINARY_BYTES, "archive"),
        ("pitch.pptx", BINARY_BYTES, "document"),
        ("film.mpg", BINARY_BYTES, "video"),
        ("sketch.kra", BINARY_BYTES, "Export it as PNG"),
        ("logo.svg", b"<svg/>", "Export it as PNG"),
        (".sketch.jpg.icloud", BINARY_BYTES, "cloud storage"),
        ("unknown.xyz", BINARY_BYTES, "not an image"),
        ("pdf without suffix", b"%PDF-1.4 text", "not an image"),
        ("png without suffix", PNG_BYTES[:30], "not an image"),
    ],
)
def test_unsupported_file_is_listed_with_reason(
    config_writer, copyward_home, name, content, reason
):
    path = config_writer(name, content)
    assert list_images(copyward_home) == [path]
    with pytest.raises(ImageError, match=f"{name} .*{reason}"):
        read_image(path)


def test_sidecar_and_system_files_are_omitted(config_writer, copyward_home):
    for name in (
        "a.npz",
        "a.safetensors",
        "a.lnk",
        "~$pitch.pptx",
        ".~lock.a b.odt#",
        ".git/a.png",
    ):
        config_writer(name, BINARY_BYTES)
    for name in ("a.txt", "a.xmp", "README", "report.html", "a.unknown"):
        config_writer(name, "Zoë's notes\r\n")
    config_writer("notes.nfo", "notes".encode("utf-16"))
    assert list_images(add_system_files(copyward_home)) == []


def test_broken_links_are_listed(copyward_home):
    (copyward_home / "loop").symlink_to(copyward_home / "loop")
    (copyward_home / "offline").symlink_to(copyward_home / "absent")
    assert list_images(copyward_home) == [copyward_home / "loop", copyward_home / "offline"]


def test_readable_mask_precedes_its_source_file(config_writer, copyward_home):
    expected = config_writer("cat.png", MASK_BYTES)
    config_writer("cat.xcf", BINARY_BYTES)
    assert MaskIndex(copyward_home).find_mask(copyward_home / "cat.jpg").path == expected


def test_archive_is_listed_but_not_counted(config_writer, copyward_home):
    archive = config_writer("characters/Fern/poses.zip", BINARY_BYTES)
    config_writer("characters/Zorblax/character.toml", 'category = "artist"')
    config_writer("characters/Zorblax/contract.docx", BINARY_BYTES)
    characters = read_user_characters(copyward_home / "characters", {})
    assert [character.pictures for character in characters] == [(str(archive),), ()]


def test_training_omits_masks_and_names_archives(config_writer, copyward_home):
    for name in ("a-masklabel.png", "a_mask.png", "masks/a.png"):
        config_writer(name, MASK_BYTES)
    for name in ("a.png", "a-condlabel.png", "oni.png", "oni_mask.png", "masks/noh.png"):
        config_writer(name, PNG_BYTES)
    config_writer("more.zip", BINARY_BYTES)
    dataset = load_dataset_directory(copyward_home, ignore_progress)
    assert len(dataset.images) == 4
    assert [reason.split(",")[0] for reason in dataset.read_errors] == ["more.zip is an archive"]


def test_training_directory_of_masks_fails(config_writer, copyward_home):
    config_writer("a-masklabel.png", MASK_BYTES)
    with pytest.raises(CopywardError, match="only masks"):
        load_dataset_directory(copyward_home, ignore_progress)
