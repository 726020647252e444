"""Tests of image loading, image discovery and video classification."""

import contextlib
import io
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFile

from copyward.core.errors import CopywardError, ImageError
from copyward.core.images.discovery import find_images
from copyward.core.images.hashing import compute_pixel_hash
from copyward.core.images.loading import open_image_file, read_frames, read_image
from copyward.core.images.video import is_probable_video
from copyward.tests.support.image_files import encode_image
from copyward.tests.support.toy_model.scenes import render_benign_scene, render_character

SCENE = render_character("pennock")


def compute_error(actual, expected):
    return np.abs(np.asarray(actual, float) - np.asarray(expected.convert("RGB"), float)).mean()


@pytest.mark.parametrize(
    ("image_format", "mode"),
    [("PNG", "RGBA"), ("PNG", "LA"), ("GIF", "P"), ("JPEG", "CMYK"), ("WEBP", "RGB"), ("BMP", "L")],
)
def test_format_is_detected_by_content(config_writer, image_format, mode):
    image = SCENE.convert(mode)
    path = config_writer("a.png", encode_image(image, image_format, quality=100))
    assert compute_error(read_image(path), image) < 8


@pytest.mark.parametrize(("dtype", "white_level"), [(np.uint16, 65535), (np.float32, 1)])
def test_high_bit_depth_is_rescaled(config_writer, dtype, white_level):
    levels = (np.asarray(SCENE.convert("L")) / 255 * white_level).astype(dtype)
    if dtype is np.float32:
        levels[0, :2] = np.nan, np.inf  # renderers can output these
    path = config_writer("a.tif", encode_image(Image.fromarray(levels), "TIFF"))
    assert compute_error(read_image(path), SCENE.convert("L")) < 0.5


def test_exif_orientation_is_applied(config_writer):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = config_writer("a.png", encode_image(SCENE.rotate(90), "PNG", exif=exif))
    assert compute_pixel_hash(read_image(path)) == compute_pixel_hash(SCENE)


@pytest.mark.parametrize("stroke_level", [0, 255])
def test_transparent_line_art_stays_visible(config_writer, stroke_level):
    layer = Image.new("RGBA", (2, 1), (stroke_level, stroke_level, stroke_level, 0))
    layer.putpixel((0, 0), (stroke_level, stroke_level, stroke_level, 255))
    flattened = read_image(config_writer("a.png", encode_image(layer, "PNG")))
    assert np.asarray(flattened)[0, :, 0].tolist() == [stroke_level, 255 - stroke_level]


@pytest.mark.parametrize("image_format", ["PNG", "GIF", "WEBP", "TIFF"])
def test_all_animation_frames_are_read(config_writer, image_format):
    frames = [render_benign_scene(), SCENE, render_character("voltimo")]
    content = encode_image(
        frames[0], image_format, save_all=True, append_images=frames[1:], lossless=True
    )
    loaded_frames = list(read_frames(config_writer("a", content)))
    assert max(compute_error(*pair) for pair in zip(loaded_frames, frames, strict=True)) < 2


def test_oversized_image_is_rejected_before_decoding(config_writer):
    with pytest.raises(ImageError, match="megapixels"):
        read_image(config_writer("a.pbm", b"P4 20000 20000 "))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "GIF", "WEBP"])
@given(data=st.data())
def test_truncated_file_raises_or_decodes_fully(tmp_path_factory, image_format, data):
    content = encode_image(SCENE, image_format)
    path = tmp_path_factory.getbasetemp() / "truncated"
    path.write_bytes(content[: data.draw(st.integers(0, len(content)))])
    with contextlib.suppress(ImageError):
        assert compute_error(read_image(path), Image.open(io.BytesIO(content))) == 0


def test_find_images_sorts_and_includes_unreadable(config_writer, copyward_home):
    expected = [
        config_writer("art/a.JPG"),
        config_writer("art/b [final]/no suffix", encode_image(SCENE, "PNG")),
        config_writer("art/c.clip", "painting"),
        config_writer("art/d.avi", "video"),
    ]
    for ignored_name in (
        "a.txt",
        "Thumbs.db",
        ".hidden/a.png",
        "__MACOSX/a.png",
        "directory.png/a.json",
    ):
        config_writer(f"art/{ignored_name}", "Pyramids at dusk")
    assert find_images([copyward_home / "art"]) == expected


def test_directory_without_images_raises(copyward_home):
    with pytest.raises(CopywardError, match="no images in"):
        find_images([copyward_home])


def test_video_is_distinguished_from_image_batch():
    assert is_probable_video([SCENE.rotate(angle) for angle in range(4)])
    assert not is_probable_video(
        [SCENE, render_benign_scene(), render_character("voltimo"), render_character("miravel")]
    )
    assert not is_probable_video([SCENE])


def test_decoding_is_exclusive_between_threads(tmp_path, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    SCENE.save(path := tmp_path / "a.png")
    with ThreadPoolExecutor(1) as executor:
        with open_image_file(path):
            future = executor.submit(read_image, path)
            assert not wait([future], timeout=0.2).done
        assert future.result().size == SCENE.size
    assert ImageFile.LOAD_TRUNCATED_IMAGES
