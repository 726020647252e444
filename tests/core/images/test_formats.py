"""Tests of valid image files that Pillow alone rejects or decodes incorrectly."""

import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageDraw, ImageOps, PngImagePlugin
from psd_tools import PSDImage

import copyward
from copyward.core.errors import ImageError
from copyward.core.images.loading import flatten_alpha, read_frames, read_image
from copyward.core.protection.image_io import encode_artwork, read_source_image
from copyward.tests.support.image_files import build_png_info, encode_heic, encode_image, encode_psd
from copyward.tests.support.image_variants import build_swapped_icc_profile
from copyward.tests.support.images import draw_painting

IMAGE = draw_painting(1).reduce(5)
WHITE_PAGE = Image.new("RGB", IMAGE.size, "white")
LAYERS = [draw_painting(2).reduce(5).convert("RGBA"), IMAGE.convert("RGBA")]
TAG = ExifTags.Base


def compute_error(actual, expected):
    return np.abs(np.asarray(actual, float) - np.asarray(expected.convert("RGB"), float)).mean()


def assert_readable(path, expected=IMAGE, tolerance=0):
    """Assert that both readers, for checking and for protection, decode `path` to `expected`."""
    assert compute_error(read_image(path), expected) <= tolerance
    output_path = path.with_name("output.png")
    output_path.write_bytes(encode_artwork(*read_source_image(path), as_jpeg=False))
    assert compute_error(read_image(output_path), expected) <= tolerance


@pytest.mark.parametrize("version", [1, 2], ids=["psd", "psb"])
@pytest.mark.parametrize("depth", [8, 16])
class TestPsd:
    def test_composite(self, config_writer, depth, version):
        path = config_writer("a.psd", encode_psd(IMAGE, depth=depth, version=version))
        assert_readable(path)
        assert ("8 bits" in read_source_image(path)[1].note) == (depth == 16)

    @pytest.mark.parametrize("is_flagged", [True, False])
    def test_layers_replace_placeholder_composite(self, config_writer, depth, version, is_flagged):
        placeholder = ImageOps.flip(IMAGE) if is_flagged else WHITE_PAGE
        options = {"depth": depth, "version": version, "has_composite": not is_flagged}
        assert_readable(config_writer("a.psd", encode_psd(placeholder, LAYERS, **options)))


def test_psd_layers_composite_in_strips(config_writer, monkeypatch):
    monkeypatch.setattr("copyward.core.images.psd._PIXELS_PER_STRIP", 25 * IMAGE.width)
    top_layer = LAYERS[1].copy()
    top_layer.putalpha(Image.linear_gradient("L").resize(IMAGE.size))
    content = encode_psd(WHITE_PAGE, [LAYERS[0], top_layer], has_composite=False)
    assert_readable(
        config_writer("a.psd", content), Image.alpha_composite(LAYERS[0], top_layer), 0.5
    )


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
def test_psd_keeps_transparency(config_writer, mode):
    alpha = draw_strokes("white").getchannel("A")
    content = encode_psd(Image.new("RGB", alpha.size, "white").convert(mode), alpha=alpha)
    assert_readable(config_writer("a.psd", content), alpha)


def test_psd_without_composite_or_layers_fails(config_writer):
    with pytest.raises(ImageError, match="neither a composite nor layers"):
        read_image(config_writer("a.psd", encode_psd(WHITE_PAGE, has_composite=False)))


@pytest.mark.parametrize("fraction", [0.001, 0.3, 0.9])
def test_truncated_psd_fails(config_writer, fraction):
    PSDImage.frompil(IMAGE).save(run_length_encoded := io.BytesIO())
    layered = encode_psd(WHITE_PAGE, LAYERS, has_composite=False)
    for content in (run_length_encoded.getvalue(), encode_psd(IMAGE), layered[: len(layered) // 2]):
        with pytest.raises(ImageError, match="cannot be read"):
            read_image(config_writer("a.psd", content[: int(fraction * len(content))]))


def test_psd_limit_precedes_decoding(config_writer):
    content = encode_psd(IMAGE, version=2)
    with pytest.raises(ImageError, match="over 150 megapixels"):
        read_image(
            config_writer("a.psb", content[:14] + struct.pack(">II", 20_000, 20_000) + content[22:])
        )


def test_python_api_rejects_placeholder_composite(config_writer):
    path = config_writer("a.psd", encode_psd(WHITE_PAGE, LAYERS, has_composite=False))
    with Image.open(path) as image, pytest.raises(ImageError, match="Give the path"):
        copyward.protect_picture(IMAGE, leave_alone=image)


def test_heic_orientation_and_author(config_writer):
    exif = Image.Exif()
    exif.update({TAG.Orientation: 6, TAG.Artist: "Atelier"})
    path = config_writer("a.jpg", encode_heic(IMAGE.rotate(90, expand=True), exif=exif.tobytes()))
    assert_readable(path, tolerance=3)
    assert b"Atelier" in read_source_image(path)[1].attribution.exif
    with pytest.raises(ImageError):
        read_image(config_writer("b.heic", path.read_bytes()[:-500]))


def test_heic_yields_every_image(config_writer):
    images = [ImageOps.flip(IMAGE), IMAGE]
    path = config_writer("a.heic", encode_heic(*images, primary_index=1))
    assert max(compute_error(*pair) for pair in zip(read_frames(path), images, strict=True)) < 3
    with pytest.raises(ImageError, match="several pages"):
        read_source_image(path)


_READ_IMAGES_SCRIPT = """
import sys
from pathlib import Path
from PIL import Image, ImageFile, PngImagePlugin as png
from copyward.core.images.loading import read_image

def get_state():
    Image.init()
    return dict(Image.OPEN), dict(Image.EXTENSION), png.MAX_TEXT_CHUNK, png.MAX_TEXT_MEMORY

initial_state = get_state()
for path in sys.argv[1:]:
    read_image(Path(path))
    print(*sorted({"psd_tools", "pillow_heif"} & set(sys.modules)), get_state() == initial_state)
"""


def test_decoders_load_on_demand_and_leave_pillow_unchanged(config_writer):
    info = build_png_info({"workflow": "x" * 2**21}, compress=True)
    paths = [
        config_writer("a.png", encode_image(IMAGE, "PNG", pnginfo=info)),
        config_writer("a.psd", encode_psd(IMAGE)),
        config_writer("a.heic", encode_heic(IMAGE)),
    ]
    output = subprocess.check_output([sys.executable, "-I", "-c", _READ_IMAGES_SCRIPT, *paths])
    assert output.decode().splitlines() == ["True", "psd_tools True", "pillow_heif psd_tools True"]


def test_missing_decoder_names_remedy(config_writer, monkeypatch):
    path = config_writer("a.heic", encode_heic(IMAGE))
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ImageError, match=r"pillow_heif.*install\.py"):
        read_image(path)


@pytest.mark.parametrize("offset", [33, -12], ids=["before pixels", "after pixels"])
@pytest.mark.parametrize(
    ("chunk_type", "prefix", "size"),
    [
        (b"zTXt", b"workflow\0\0", 3 * 2**20),
        (b"iTXt", b"workflow\0\1\0\0\0", 3 * 2**20),
        (b"zTXt", b"workflow\0\0", 70 * 2**20),
        (b"zTXt", b"unknown method\0\7", 10),
    ],
)
def test_png_with_large_text(config_writer, chunk_type, prefix, size, offset):
    content = encode_image(IMAGE, "PNG", pnginfo=build_png_info({"Author": "Atelier"}))
    PngImagePlugin.putchunk(
        chunk := io.BytesIO(), chunk_type, prefix + zlib.compress(b"x" * size, 1)
    )
    path = config_writer("a.png", content[:offset] + chunk.getvalue() + content[offset:])
    assert_readable(path)
    assert read_source_image(path)[1].attribution.text_chunks == (("Author", "Atelier"),)


def test_png_with_large_profile(config_writer):
    swapped = Image.merge("RGB", IMAGE.split()[::-1])
    content = encode_image(swapped, "PNG", icc_profile=build_swapped_icc_profile() + bytes(2**21))
    assert_readable(config_writer("a.png", content), tolerance=0.5)


def test_png_checksum_matters_only_for_pixels(config_writer):
    content = encode_image(IMAGE, "PNG", pnginfo=build_png_info({"Title": "before"}))
    content = content.replace(b"before", b"edited")
    assert_readable(config_writer("a.png", content))
    with pytest.raises(ImageError, match="truncated"):
        read_image(config_writer("a.png", content[:-200]))


def build_exif():
    exif = Image.Exif()
    exif.update({TAG.Orientation: 6, TAG.Artist: "Atelier", TAG.XResolution: 300.0})
    exif.update({TAG.ResolutionUnit: 2, ExifTags.IFD.Exif: {TAG.UserComment: b"a comment"}})
    return exif.tobytes()[6:]


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "AVIF"])
def test_corrupt_exif_is_ignored(tmp_path, image_format):
    exif, image = build_exif(), IMAGE.resize((32, 32))
    original = encode_image(image, image_format, exif=b"Exif\0\0" + exif)
    start = original.index(exif[:8])

    @given(st.integers(0, len(exif) - 32), st.binary(min_size=1, max_size=4))
    def check_corruption(offset, noise):
        content = bytearray(original)
        content[start + offset : start + offset + len(noise)] = noise
        if image_format == "PNG":  # its checksum would otherwise hide the block from the parser
            corrupt_exif = b"Exif\0\0" + content[start : start + len(exif)]
            content = encode_image(image, "PNG", exif=corrupt_exif)
        (path := tmp_path / "a").write_bytes(content)
        assert read_image(path).size == read_source_image(path)[0][0].size == image.size

    check_corruption()


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
def test_orientation_survives_malformed_tag(config_writer, image_format):
    rational_tag, text_tag = (struct.pack(">HH", TAG.XResolution, code) for code in (5, 2))
    exif = b"Exif\0\0" + build_exif().replace(rational_tag, text_tag)
    content = encode_image(IMAGE.rotate(90, expand=True), image_format, exif=exif, quality=100)
    assert_readable(config_writer("a", content), tolerance=7)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_jpeg_may_lack_only_its_end_marker(config_writer, options):
    content = encode_image(IMAGE, "JPEG", **options)
    expected = Image.open(io.BytesIO(content))
    for complete in (content[:-2], content[:-1], content[:-2] + bytes(99), content + b"trailer"):
        assert_readable(config_writer("a.jpg", complete), expected)
    # Truncation before a marker leaves complete scans or complete restart intervals.
    last_marker = max(
        content.rfind(bytes((0xFF, code))) for code in range(0xD0, 0xDB) if code != 0xD9
    )
    for length in (len(content) - 4, len(content) // 2, last_marker):
        for padding in (b"", bytes(len(content))):
            with pytest.raises(ImageError):
                read_image(config_writer("a.jpg", content[:length] + padding))


def draw_strokes(*colors, size=(256, 256), width=3):
    """Return a transparent layer with a row of touching rings, one per color."""
    layer, step = Image.new("RGBA", size), size[0] // len(colors)
    for index, color in enumerate(colors):
        box = (index * step, 20, (index + 1) * step + 2, size[1] - 20)
        ImageDraw.Draw(layer).ellipse(box, outline=color, width=width)
    return layer


@pytest.mark.parametrize("size", [(256, 256), (1200, 700)])
@pytest.mark.parametrize("width", [2, 25])
@pytest.mark.parametrize(
    "colors",
    [
        ("white",),
        ("ivory", "lightyellow"),
        ("white", "black"),
        ("white", "black", "gray"),
        ("white", "navy", "navy", "navy", "red"),
    ],
)
def test_all_strokes_contrast_with_background(colors, width, size):
    layer = draw_strokes(*colors, size=size, width=width)
    ImageDraw.Draw(layer).text((2, 2), "signed", "crimson")
    background = flatten_alpha(layer).convert("L").getpixel((size[0] - 1, 0))
    for color in colors:
        assert abs(Image.new("L", (1, 1), color).getpixel((0, 0)) - background) > 50


def test_alpha_only_drawing_is_visible():
    layer = Image.new("RGBA", IMAGE.size, "white")
    layer.putalpha(IMAGE.convert("L").point(lambda value: max(value, 20)))
    layer.paste("crimson", (2, 2, 12, 6))
    assert compute_error(flatten_alpha(layer), layer.getchannel("A")) < 2


def test_small_white_shape_darkens_background():
    layer = Image.new("RGBA", (1024, 1024))
    layer.paste(draw_painting(1).resize((800, 1000)))
    ImageDraw.Draw(layer).ellipse((880, 100, 980, 200), "white")
    assert flatten_alpha(layer).getpixel((1023, 1023))[0] < 200


@pytest.mark.parametrize(("fill", "outline"), [("white", "black"), ("red", "white")])
def test_visible_cutout_stays_on_white(fill, outline):
    layer = Image.new("RGBA", (256, 256))
    ImageDraw.Draw(layer).ellipse((20, 20, 230, 230), fill, outline, 3)
    assert flatten_alpha(layer).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("is_flagged", [True, False])
@pytest.mark.parametrize("order", [1, -1], ids=["page first", "thumbnail first"])
def test_tiff_thumbnail_is_skipped(config_writer, is_flagged, order):
    thumbnail = ImageOps.pad(IMAGE, (20, 20)) if is_flagged else IMAGE.reduce(4)
    first, second = [IMAGE, thumbnail][::order]
    options = {"tiffinfo": {254: int(is_flagged)}, "append_images": [second], "save_all": True}
    [frame], metadata = read_source_image(
        config_writer("a.tif", encode_image(first, "TIFF", **options))
    )
    assert (compute_error(frame, IMAGE), metadata.timing) == (0, None)


def test_smaller_tiff_page_counts_as_page(config_writer):
    content = encode_image(
        IMAGE, "TIFF", save_all=True, append_images=[draw_painting(2).reduce(10)]
    )
    with pytest.raises(ImageError, match="several pages"):
        read_source_image(config_writer("a.tif", content))
