"""Tests of the metadata that a protected file keeps and drops."""

import io
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms, ImageOps, ImageSequence, PngImagePlugin

from copyward.core.errors import ImageError
from copyward.core.images.hashing import compute_file_pixel_hash
from copyward.core.protection.attribution import read_attribution
from copyward.core.protection.image_io import encode_artwork, read_source_image
from copyward.core.storage.image_encoding import encode_png
from copyward.tests.support.images import draw_painting

IMAGE = draw_painting(1).reduce(4)
TAG = ExifTags.Base
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
RIGHTS = "© Atelier Éé 東京"
XMP = f"""<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<rdf:Description rdf:about="" xmlns:dc="http://purl.org/dc/elements/1.1/"
 xmlns:xmp="http://ns.adobe.com/xap/1.0/" xmlns:exif="http://ns.adobe.com/exif/1.0/"
 xmlns:photoshop="http://ns.adobe.com/photoshop/1.0/"
 photoshop:Credit="the credit line" exif:GPSLatitude="SECRET">
<dc:rights><rdf:Alt><rdf:li xml:lang="x-default">{RIGHTS}</rdf:li></rdf:Alt></dc:rights>
<xmp:Thumbnails>SECRET</xmp:Thumbnails>
</rdf:Description></rdf:RDF></x:xmpmeta><?xpacket end="w"?>""".encode()


def round_trip(path, as_jpeg=False):
    """Read and re-encode `path`, and return the bytes and the opened image."""
    content = encode_artwork(*read_source_image(path), as_jpeg)
    return content, Image.open(io.BytesIO(content))


@pytest.mark.parametrize("as_jpeg", [False, True])
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_keeps_attribution_and_drops_private_metadata(tmp_path, suffix, as_jpeg):
    exif, chunks, path = Image.Exif(), PngImagePlugin.PngInfo(), tmp_path / f"image.{suffix}"
    exif[TAG.Copyright], exif[TAG.Software] = RIGHTS.encode(), "SECRET"
    exif[TAG.XPAuthor] = "Atelier\0".encode("utf-16-le")
    if suffix == "tif":
        exif[TAG.XMLPacket] = XMP
    else:
        exif[TAG.GPSInfo] = {ExifTags.GPS.GPSMapDatum: "SECRET"}
    chunks.add_text("workflow", "SECRET")
    chunks.add_itxt("XML:com.adobe.xmp", XMP.decode())
    IMAGE.save(path, exif=exif, xmp=XMP, pnginfo=chunks, icc_profile=PROFILE, comment="SECRET")

    content, saved = round_trip(path, as_jpeg)

    assert saved.info["icc_profile"] == PROFILE
    assert saved.getexif()[TAG.Copyright].encode("latin-1").decode() == RIGHTS
    assert saved.getexif()[TAG.XPAuthor].decode("utf-16-le") == "Atelier\0"
    assert RIGHTS.encode() in saved.info["xmp"]
    assert b'photoshop:Credit="the credit line"' in saved.info["xmp"]
    assert b"SECRET" in path.read_bytes()
    assert b"SECRET" not in content


def test_keeps_png_text_gamma_and_dpi(tmp_path):
    chunks = PngImagePlugin.PngInfo()
    chunks.add_text("Author", RIGHTS)
    chunks.add(b"gAMA", (55_556).to_bytes(4, "big"))
    IMAGE.save(tmp_path / "image.png", pnginfo=chunks, dpi=(300, 300))
    info = round_trip(tmp_path / "image.png")[1].info
    assert (info["Author"], info["gamma"], round(info["dpi"][0])) == (RIGHTS, 0.55556, 300)
    as_jpeg = round_trip(tmp_path / "image.png", as_jpeg=True)[1]
    assert as_jpeg.getexif()[TAG.Artist].encode("latin-1").decode() == RIGHTS


def test_keeps_iptc_byline(tmp_path):
    record = b"\x1c\x02\x50\x00\x08Atelier7\0"
    segment = b"Photoshop 3.0\x008BIM\x04\x04\0\0\0\0\0\x0d" + record
    extra = b"\xff\xed" + (len(segment) + 2).to_bytes(2, "big") + segment
    IMAGE.save(tmp_path / "image.jpg", extra=extra)
    assert round_trip(tmp_path / "image.jpg", as_jpeg=True)[1].getexif()[TAG.Artist] == "Atelier7"


def test_psd_keeps_attribution_and_ignores_selection_channel(tmp_path):
    def prefix_length(block):
        return len(block).to_bytes(4, "big") + block + bytes(len(block) % 2)

    exif = Image.Exif()
    exif[TAG.Artist] = "Atelier"
    blocks = {1053: b"\0\0\0\3", 1058: exif.tobytes()[6:], 1060: XMP}
    resources = b"".join(
        b"8BIM" + struct.pack(">HH", resource_id, 0) + prefix_length(block)
        for resource_id, block in blocks.items()
    )
    header = b"8BPS" + struct.pack(">H6xHIIHH", 1, 4, IMAGE.height, IMAGE.width, 8, 3)
    planes = b"".join(band.tobytes() for band in (*IMAGE.split(), Image.new("L", IMAGE.size)))
    (tmp_path / "image.psd").write_bytes(
        header + bytes(4) + prefix_length(resources) + bytes(6) + planes
    )
    _, saved = round_trip(tmp_path / "image.psd")
    np.testing.assert_array_equal(saved, IMAGE)
    assert saved.getexif()[TAG.Artist] == "Atelier"
    assert RIGHTS.encode() in saved.info["xmp"]


@pytest.mark.parametrize(
    "texts",
    [{"Description": "SECRET", "Comment": '{"steps": 28}'}, {"Title": 'Workflow:{"a": "SECRET"}'}],
)
def test_prompt_is_not_kept_as_attribution(tmp_path, texts):
    chunks = PngImagePlugin.PngInfo()
    for name, text in (texts | {"Raw profile type xmp": f"\nxmp\n  99\n{XMP.hex()}\n"}).items():
        chunks.add_text(name, text)
    IMAGE.save(tmp_path / "image.png", pnginfo=chunks)
    content, _ = round_trip(tmp_path / "image.png")
    assert (b"SECRET" in content, RIGHTS.encode() in content) == (False, True)


def test_float_highlights_are_clipped_not_rescaled(tmp_path):
    Image.fromarray(np.tile(np.float32([0.2, 1.3]), (32, 16))).save(tmp_path / "image.tif")
    assert round_trip(tmp_path / "image.tif")[1].getextrema() == (51, 255)


@given(st.integers(0, len(XMP)), st.binary(max_size=8))
def test_corrupt_xmp_does_not_raise_or_leak(offset, corrupt_bytes):
    image = IMAGE.copy()
    image.info["xmp"] = XMP[:offset] + corrupt_bytes + XMP[offset + len(corrupt_bytes) :]
    assert b"SECRET" not in read_attribution(image).xmp


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(tmp_path, orientation):
    exif = Image.Exif()
    exif[TAG.Orientation] = orientation
    IMAGE.save(path := tmp_path / "image.png", exif=exif)
    displayed = (ImageOps.exif_transpose(file) for file in (Image.open(path), round_trip(path)[1]))
    np.testing.assert_array_equal(*displayed)


@pytest.mark.parametrize(
    ("mode", "output_mode", "note"),
    [
        ("RGBA", "RGBA", ""),
        ("LA", "LA", ""),
        ("L", "L", ""),
        ("P", "RGB", ""),
        ("I;16", "L", "Saved with 8 bits a channel."),
        ("CMYK", "RGB", "Converted from CMYK to sRGB."),
    ],
)
def test_pixel_mode_keeps_appearance(tmp_path, mode, output_mode, note):
    displayed = stored = IMAGE.convert("L" if mode == "I;16" else mode)
    if mode == "I;16":
        stored = Image.fromarray(np.asarray(displayed, np.uint16) * 257)
    if mode.endswith("A"):
        stored.putalpha(IMAGE.getchannel(0))
    stored.save(path := tmp_path / "image.tif")
    assert read_source_image(path)[1].note == note
    assert round_trip(path)[1].mode == output_mode
    np.testing.assert_array_equal(round_trip(path)[1].convert("RGBA"), displayed.convert("RGBA"))


@pytest.mark.parametrize(
    ("name", "options", "loop_count"),
    [
        ("a.gif", {}, 1),
        ("a.gif", {"loop": 0}, 0),
        ("a.webp", {"loop": 3, "lossless": True}, 3),
        ("a.png", {"loop": 2, "disposal": 1, "blend": 1}, 2),
        ("a.png", {"default_image": True}, 0),
    ],
)
def test_animation_keeps_frames_and_timing(tmp_path, name, options, loop_count):
    frames = [IMAGE.convert("RGBA").rotate(angle) for angle in (0, 40, 80)]
    durations = [50, 200, 70][options.get("default_image", 0) :]
    path = tmp_path / name
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=durations, **options)
    (saved := tmp_path / "saved.png").write_bytes(round_trip(path)[0])
    assert compute_file_pixel_hash(saved) == compute_file_pixel_hash(path)
    with Image.open(saved) as file:
        assert file.info["loop"] == loop_count
        displayed = [frame.info.get("duration") for frame in ImageSequence.Iterator(file)]
        assert list(filter(None, displayed)) == durations
    with pytest.raises(ImageError, match="Choose png"):
        round_trip(path, as_jpeg=True)


def test_keeps_hdr_png_color_chunks(tmp_path):
    chunks = io.BytesIO()
    PngImagePlugin.putchunk(chunks, b"cICP", bytes((9, 16, 0, 1)))
    PngImagePlugin.putchunk(chunks, b"cLLI", bytes(range(8)))
    plain_png = encode_png(IMAGE)
    (path := tmp_path / "image.png").write_bytes(
        plain_png[:33] + chunks.getvalue() + plain_png[33:]
    )
    content, saved = round_trip(path)
    assert chunks.getvalue() in content[: content.index(b"IDAT")]
    np.testing.assert_array_equal(saved, IMAGE)
    with pytest.raises(ImageError, match="HDR colors"):
        round_trip(path, as_jpeg=True)


def test_rejects_multipage_and_oversized_files(tmp_path):
    IMAGE.save(tmp_path / "book.tif", save_all=True, append_images=[ImageOps.flip(IMAGE)])
    Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    for name, message in (("book.tif", "several pages"), ("huge.png", "over 80 megapixels")):
        with pytest.raises(ImageError, match=message):
            read_source_image(tmp_path / name)
