"""Tests that a protected image holds no prompt in its metadata or its pixels' low bits."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

import copyward
from copyward.core.options import ProtectOptions
from copyward.core.protection.image_io import encode_artwork, read_source_image
from copyward.core.protection.stealth import remove_stealth_payload
from copyward.tests.support.image_files import (
    build_png_info,
    embed_stealth_payload,
    encode_image,
    read_low_bits,
)
from copyward.tests.support.images import draw_painting

IMAGE = draw_painting(1).reduce(4)
TAG = ExifTags.Base
PROMPT = "SECRET lighthouse, oil on canvas"
INFOTEXT = f"{PROMPT}\nNegative prompt: blurry\nSteps: 20, Sampler: Euler, Seed: 1"
MIDJOURNEY = f"{PROMPT} --ar 1:1 --v 6.1 Job ID: 0a1b2c3d-1111-2222-3333-444455556666"
SOURCE_TYPE = "http://cv.iptc.org/newscodes/digitalsourcetype/"


def build_xmp(elements="", attributes=""):
    return f"""<x:xmpmeta xmlns:x="adobe:ns:meta/">
<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#"><rdf:Description
 xmlns:dc="http://purl.org/dc/elements/1.1/" xmlns:ps="http://ns.adobe.com/photoshop/1.0/"
 xmlns:ext="http://iptc.org/std/Iptc4xmpExt/2008-02-29/" {attributes}>
<dc:rights>All rights reserved</dc:rights>{elements}</rdf:Description></rdf:RDF></x:xmpmeta>"""


def build_iptc_segment(caption):
    record = b"\x1c\x02\x78" + len(caption).to_bytes(2, "big") + caption.encode()
    segment = b"Photoshop 3.0\x008BIM\x04\x04\0\0" + len(record).to_bytes(4, "big") + record
    return b"\xff\xed" + (len(segment) + 2).to_bytes(2, "big") + segment


def encode_with_metadata(image_format, texts=None, tags=None, xmp=None, image=IMAGE, **options):
    exif, xmp = Image.Exif(), xmp or build_xmp()
    exif.update({TAG.Artist: "Atelier", TAG.Copyright: "Not for Midjourney", **(tags or {})})
    info = build_png_info(texts or {})
    info.add_itxt("XML:com.adobe.xmp", xmp, zip=True)
    return encode_image(image, image_format, exif=exif, pnginfo=info, xmp=xmp.encode(), **options)


USER_COMMENT = {ExifTags.IFD.Exif: {TAG.UserComment: b"UNICODE\0" + INFOTEXT.encode("utf-16-be")}}
BARE_DESCRIPTION = {TAG.ImageDescription: PROMPT}
GENERATED_FILES = {
    "automatic1111 png": ("PNG", {"texts": {"parameters": PROMPT, "Title": PROMPT}}),
    "automatic1111 jpeg": ("JPEG", {"tags": USER_COMMENT | BARE_DESCRIPTION}),
    "automatic1111 comment": ("JPEG", {"comment": INFOTEXT, "tags": BARE_DESCRIPTION}),
    "infotext in utf-16": ("JPEG", {"tags": {TAG.XPComment: INFOTEXT.encode("utf-16-le")}}),
    "comfyui webp": ("WEBP", {"tags": {TAG.Model: 'prompt:{"3": {}}'} | BARE_DESCRIPTION}),
    "novelai": ("PNG", {"texts": {"Description": PROMPT, "Software": "NovelAI"}}),
    "invokeai": ("PNG", {"texts": {"invokeai_metadata": "{}", "description": PROMPT}}),
    "fooocus": ("JPEG", {"tags": {TAG.Software: "Fooocus v2.5.5"} | BARE_DESCRIPTION}),
    "booru tags": ("PNG", {"texts": {"Description": f"1girl, {PROMPT}"}}),
    "quality tags": ("JPEG", {"tags": {TAG.ImageDescription: f"{PROMPT}, highly detailed"}}),
    "setting per field": ("PNG", {"texts": {"Description": PROMPT, "Seed": "12"}}),
    "midjourney png": ("PNG", {"texts": {"Description": MIDJOURNEY}}),
    "midjourney flags": ("PNG", {"texts": {"Description": f"{PROMPT} --niji 6"}}),
    "midjourney iptc": ("JPEG", {"extra": build_iptc_segment(MIDJOURNEY)}),
    "xmp element": ("WEBP", {"xmp": build_xmp(f"<dc:title>{MIDJOURNEY}</dc:title>")}),
    "xmp attribute": ("PNG", {"xmp": build_xmp(attributes=f'ps:Headline="{MIDJOURNEY}"')}),
    "xmp source type": (
        "PNG",
        {
            "xmp": build_xmp(
                f"<dc:description>{PROMPT}</dc:description>",
                f'ext:DigitalSourceType="{SOURCE_TYPE}trainedAlgorithmicMedia"',
            )
        },
    ),
    "settings in attribution": ("PNG", {"texts": {"Disclaimer": json.dumps({"a": PROMPT})}}),
    "stealth payload": (
        "PNG",
        {"image": embed_stealth_payload(IMAGE, PROMPT, "png"), "texts": {"Title": PROMPT}},
    ),
}


@pytest.mark.parametrize("as_jpeg", [False, True])
@pytest.mark.parametrize("name", GENERATED_FILES)
def test_prompt_is_dropped_and_attribution_kept(config_writer, name, as_jpeg):
    image_format, options = GENERATED_FILES[name]
    frames, metadata = read_source_image(
        config_writer("a", encode_with_metadata(image_format, **options))
    )
    content = encode_artwork([frames[0].convert("RGB")], metadata, as_jpeg)
    assert b"SECRET" not in content.replace(b"\0", b"")
    output = Image.open(io.BytesIO(content))
    assert dict(output.getexif()) == {TAG.Artist: "Atelier", TAG.Copyright: "Not for Midjourney"}
    assert b"All rights reserved" in output.info["xmp"]


def test_artists_description_is_kept(config_writer):
    texts = {"Title": "Steps to the sea", "Description": "Oil (2024) -- no reproductions"}
    _, metadata = read_source_image(config_writer("a", encode_with_metadata("PNG", texts)))
    assert (dict(metadata.attribution.text_chunks), metadata.note) == (texts, "")


@pytest.mark.parametrize("value", ["digitalCreation", "trainedAlgorithmicMedia"])
@pytest.mark.parametrize(
    "template",
    [
        {"attributes": 'ext:DigitalSourceType="{}"'},
        {"elements": '<ext:DigitalSourceType rdf:resource="{}"/>'},
        {"elements": "<ext:DigitalSourceType>{}</ext:DigitalSourceType>"},
    ],
)
def test_digital_source_type_is_kept(config_writer, template, value):
    xmp = build_xmp(**{key: text.format(SOURCE_TYPE + value) for key, text in template.items()})
    _, metadata = read_source_image(config_writer("a", encode_with_metadata("JPEG", xmp=xmp)))
    assert b"Iptc4xmpExt:DigitalSourceType" in metadata.attribution.xmp
    assert (SOURCE_TYPE + value).encode() in metadata.attribution.xmp


def test_rights_survive_large_xmp(config_writer):
    xmp = build_xmp(f"<ps:DocumentAncestors>{'0' * 2**21}</ps:DocumentAncestors>")
    _, metadata = read_source_image(config_writer("a", encode_with_metadata("PNG", xmp=xmp)))
    assert b"All rights reserved" in metadata.attribution.xmp
    assert len(metadata.attribution.xmp) < 1000


@pytest.mark.parametrize("transposition", [None, *Image.Transpose])
@pytest.mark.parametrize("carrier", ["png", "rgb"])
def test_stealth_removal_leaves_no_trace_of_payload(carrier, transposition):
    base = IMAGE.copy()
    if carrier == "png":
        base.putalpha(Image.linear_gradient("L").resize(base.size))
    results = []
    for text in (INFOTEXT, INFOTEXT.swapcase()):
        image = embed_stealth_payload(base, text, carrier)
        assert text.encode() in read_low_bits(image)
        image = image if transposition is None else image.transpose(transposition)
        results.append(np.asarray(remove_stealth_payload(image), int))
        assert np.abs(results[-1] - np.asarray(image)).max() == 1
    np.testing.assert_array_equal(*results)


def test_alpha_payload_is_removed_without_its_signature():
    image = embed_stealth_payload(IMAGE, INFOTEXT * 3, "png", compress=True).crop((2, 5, 90, 90))
    assert remove_stealth_payload(image).getchannel("A").getextrema() == (255, 255)


def test_stealth_removal_changes_only_the_payloads_columns():
    image = embed_stealth_payload(IMAGE, PROMPT, "rgb")
    np.testing.assert_array_equal(
        *(np.asarray(candidate)[:, 2:] for candidate in (remove_stealth_payload(image), IMAGE))
    )
    translucent = IMAGE.copy()
    translucent.putalpha(IMAGE.getchannel(0).resize((40, 30)).resize(IMAGE.size))
    assert remove_stealth_payload(translucent) is translucent


def test_masked_pixels_leak_nothing_through_python_api(config_writer, tmp_path):
    image = embed_stealth_payload(embed_stealth_payload(IMAGE, PROMPT, "rgb"), PROMPT, "png")
    path = config_writer(
        "a.png", encode_with_metadata("PNG", {"parameters": INFOTEXT}, image=image)
    )
    mask, options = Image.new("L", IMAGE.size), ProtectOptions(method="paper")
    mask.paste(255, (0, 0, 40, IMAGE.height))
    mask.save(mask_path := tmp_path / "mask.png")

    result = copyward.protect_picture(Image.open(path), options, mask)
    [protected_file] = copyward.protect_files(path, tmp_path / "out", options, mask_path)

    assert result.picture.info == result.relevance.info == {}
    assert b"SECRET" not in protected_file.output.read_bytes()
    assert read_low_bits(image).count(b"SECRET") == 2
    for output in (result.picture, Image.open(protected_file.output)):
        assert b"SECRET" not in read_low_bits(output)
        assert np.abs(np.asarray(output, int) - np.asarray(image))[:, :40].max() == 1


class TestRecords:
    @pytest.fixture
    def protect(self, cli_runner, tmp_path):
        def run_protect(source, *options):
            """Return the output's filename, and whether the output was already up to date."""
            arguments = ("--out", tmp_path / "out", "--method", "paper", "--json", *options)
            [row] = cli_runner("protect", source, *arguments).json_rows
            return Path(row["output"]).name, "Already" in row["reason"]

        return run_protect

    @staticmethod
    def downgrade_records(output_directory):
        for path in output_directory.glob(".copyward/*.json"):
            record = json.loads(path.read_bytes())
            del record["content_hash"]
            path.write_text(json.dumps(record))

    @pytest.mark.parametrize(("second_format", "is_legacy"), [("PNG", True), ("JPEG", False)])
    def test_reused_name_keeps_both(
        self, protect, config_writer, tmp_path, second_format, is_legacy
    ):
        source = config_writer("export.png", encode_image(IMAGE, "PNG"))
        assert protect(source) == ("export.png", False)
        first_content = (tmp_path / "out" / "export.png").read_bytes()
        if is_legacy:
            self.downgrade_records(tmp_path / "out")
        config_writer("export.png", encode_image(draw_painting(2).reduce(4), second_format))
        expected = "export (2).png" if second_format == "PNG" else "export.jpg"
        assert [protect(source), protect(source)] == [(expected, False), (expected, True)]
        assert (tmp_path / "out" / "export.png").read_bytes() == first_content

    def test_legacy_record_resumes_and_is_upgraded(self, protect, config_writer, tmp_path):
        protect(source := config_writer("a.png", encode_image(IMAGE, "PNG")))
        self.downgrade_records(tmp_path / "out")
        assert protect(source) == ("a.png", True)
        assert protect(source, "--alpha", 5) == ("a.png", False)

    def test_legacy_result_of_generated_image_is_redone(self, protect, config_writer, tmp_path):
        protect(
            source := config_writer("a.png", encode_with_metadata("PNG", {"Title": MIDJOURNEY}))
        )
        self.downgrade_records(tmp_path / "out")
        assert [protect(source), protect(source)] == [("a.png", False), ("a.png", True)]

    def test_identical_output_is_not_duplicated(self, protect, config_writer):
        for seed in (1, 2):
            source = config_writer(
                "a.png", encode_with_metadata("PNG", {"parameters": f"Seed: {seed}"})
            )
            assert protect(source) == ("a.png", False)
