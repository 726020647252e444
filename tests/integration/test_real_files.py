"""Tests that real-world file variants give the same results as plain files."""

import csv
import io
import shutil
import subprocess
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFile

from copyward.core.audit.directory import AuditDirectory
from copyward.core.catalog.user_characters import (
    get_user_characters_directory,
    read_user_characters,
)
from copyward.core.config.endpoints import EndpointProfile, read_endpoint_profile
from copyward.core.errors import ImageError
from copyward.core.images.discovery import list_images
from copyward.core.images.loading import read_frames, read_image
from copyward.core.prompts.prompt_files import read_prompt_file
from copyward.core.protection.masks import MaskIndex
from copyward.core.storage.image_encoding import encode_png
from copyward.core.storage.spreadsheets import encode_csv
from copyward.tests.support.image_variants import (
    add_system_files,
    add_white_border,
    save_format_variants,
)
from copyward.tests.support.images import draw_painting, save_paintings
from copyward.tests.support.toy_model.scenes import render_benign_scene, render_character
from copyward.training.data.captions import read_captions

IMAGE = add_white_border(draw_painting(1).reduce(2))
PROMPTS = ['a fox, in a café, "Zoë"', "text, watermark", "a robot"]


def compute_error(actual, expected):
    return np.abs(np.asarray(actual, float) - np.asarray(expected, float)).mean()


@pytest.fixture
def variant_writer(tmp_path):
    """Return a function that saves an image's format variants, sorted after two corrupt files."""

    def write_variants(image):
        input_directory = tmp_path / "Zoë’s [final] & #1"
        paths = save_format_variants(image, input_directory)
        (input_directory / "0 truncated.png").write_bytes(encode_png(image)[:600])
        (input_directory / "0 empty.jpg").touch()
        return add_system_files(input_directory), paths

    return write_variants


def get_readable_rows(result, paths):
    """Assert that both corrupt files are undetermined, and return the rows of the other files."""
    assert result.exit_code == 2
    assert [row["verdict"] for row in result.json_rows[:2]] == ["undetermined"] * 2
    assert [row["input"] for row in result.json_rows[2:]] == list(map(str, paths))
    return result.json_rows[2:]


def test_format_variants_decode_to_same_image(variant_writer):
    errors = {
        path.name: compute_error(read_image(path), IMAGE) for path in variant_writer(IMAGE)[1]
    }
    assert errors.pop("profiled cmyk.tif") < 3  # its profile is a coarse lookup table
    assert max(errors.values()) < 0.1, errors


def test_check_detects_character_in_every_variant(cli_runner, toy_characters, variant_writer):
    input_directory, paths = variant_writer(add_white_border(render_character("voltimo")))
    rows = get_readable_rows(cli_runner("check", input_directory, "--json"), paths)
    assert [row["characters"] for row in rows] == [["voltimo"]] * len(paths)


def test_score_matches_every_variant_to_reference(
    cli_runner, variant_writer, tmp_path, monkeypatch
):
    monkeypatch.setenv("COPYWARD_CACHE", str(tmp_path / "cache"))
    input_directory, paths = variant_writer(IMAGE)
    reference_directory = add_system_files(save_paintings(tmp_path / "Œuvres", [2]))
    reference_path = shutil.copy(input_directory / "rotated.tif", reference_directory / "été.png")
    result = cli_runner(
        "score", input_directory, "--references", reference_directory, "--matches", 1, "--json"
    )
    for [match] in (row["matches"] for row in get_readable_rows(result, paths)):
        assert match["reference"] == str(reference_path)
        assert min(match["score"], match["cl"]) > 0.95


def test_copy_of_later_reference_frame_flagged(cli_runner, tmp_path, monkeypatch):
    monkeypatch.setenv("COPYWARD_CACHE", str(tmp_path / "cache"))
    reference_directory = save_paintings(tmp_path / "references", [2])
    frames = [draw_painting(1), draw_painting(1).rotate(2)]
    draw_painting(3).save(
        reference_directory / "animation.gif", save_all=True, append_images=frames
    )
    [row] = cli_runner(
        "score",
        save_paintings(tmp_path / "new", [1]),
        "--references",
        reference_directory,
        "--json",
    ).json_rows
    assert [Path(match["reference"]).name for match in row["matches"]] == [
        "animation.gif",
        "work 2.png",
    ]
    assert row["verdict"] == "flagged"
    assert row["matches"][0]["cl"] > 0.9


def test_protect_preserves_appearance_of_variants(cli_runner, variant_writer, tmp_path):
    input_directory, paths = variant_writer(IMAGE)
    low_strength_options = ("--method", "paper", "--alpha", 1, "--beta", 0)
    for row in get_readable_rows(
        cli_runner("protect", input_directory, "--out", tmp_path, *low_strength_options, "--json"),
        paths,
    ):
        assert 0 < compute_error(read_image(Path(row["output"])), IMAGE) < 4, row


def test_protect_perturbs_every_animation_frame(cli_runner, short_pgd, tmp_path):
    frames = [Image.new("RGBA", IMAGE.size, (9, 9, 9, 0)), IMAGE.convert("RGBA")]
    frames.append(frames[1].rotate(180))
    frames[0].save(
        tmp_path / "animation.webp", save_all=True, append_images=frames[1:], lossless=True
    )
    IMAGE.convert("RGBA").save(tmp_path / "still.png")
    input_paths = tmp_path / "animation.webp", tmp_path / "still.png"
    animation_row, still_row = cli_runner(
        "protect", *input_paths, "--out", tmp_path / "out", "--json"
    ).json_rows
    _, first, second = read_frames(Path(animation_row["output"]))
    assert Image.open(animation_row["output"]).getchannel("A").getbbox() is None
    assert (
        compute_error(first, read_image(Path(still_row["output"])))
        < 0.5
        < compute_error(first, IMAGE)
    )
    assert 0.5 < compute_error(second, IMAGE.rotate(180)) < 12


def test_resumed_protect_decodes_only_shared_mask(cli_runner, short_pgd, tmp_path, monkeypatch):
    input_directory = save_paintings(tmp_path / "images", [1, 2])
    decoded_names, original_load = [], ImageFile.ImageFile.load
    Image.linear_gradient("L").resize(draw_painting(1).size).save(
        mask_path := tmp_path / "mask.png"
    )

    def record_load(file):
        if file.tile and file.filename:
            decoded_names.append(Path(file.filename).name)
        return original_load(file)

    monkeypatch.setattr(ImageFile.ImageFile, "load", record_load)
    for expected in (["mask.png", "work 1.png", "work 2.png"], ["mask.png"]):
        result = cli_runner(
            "protect", input_directory, "--out", tmp_path / "out", "--leave-alone", mask_path
        )
        assert (decoded_names, result.stdout.count("Left alone: mask.png")) == (expected, 2)
        decoded_names.clear()


def test_mine_and_log_continue_after_corruption(cli_runner, variant_writer, copyward_home):
    input_directory, paths = variant_writer(IMAGE)
    result = cli_runner("characters", "mine", input_directory)
    assert result.exit_code == 2
    assert result.stdout.count("Marked") == len(paths)
    assert result.stderr.count("0 empty.jpg") == 1
    result = cli_runner("log", input_directory, "--out", copyward_home / "log.csv")
    assert "0 truncated.png cannot be read" in result.stderr
    assert "not in the log" in result.stderr


def test_truncated_image_raises_despite_pillow_flag(config_writer, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    with pytest.raises(ImageError, match="truncated"):
        read_image(config_writer("a.png", encode_png(IMAGE)[:2000]))
    assert ImageFile.LOAD_TRUNCATED_IMAGES


def test_all_zero_alpha_is_ignored(config_writer):
    (image := IMAGE.copy()).putalpha(0)
    assert compute_error(read_image(config_writer("a.png", encode_png(image))), IMAGE) == 0


def test_readers_ignore_system_files(config_writer, tmp_path):
    config_writer("characters/Fern/character.toml", 'kind = "fox"')
    for index in range(3):
        config_writer(f"characters/Fern/{index}.png", encode_png(render_benign_scene()))
    character_directory = add_system_files(
        add_system_files(get_user_characters_directory()) / "Fern"
    )
    [character] = read_user_characters(get_user_characters_directory(), {})
    assert (character.kind, len(character.pictures)) == ("fox", 3)
    assert read_captions(character_directory, list_images(character_directory)) == []
    assert AuditDirectory(add_system_files(tmp_path / "audit")).load_resumable_plan(None) is None


def test_mask_lookup_normalizes_unicode(config_writer, copyward_home):
    mask_path = config_writer(unicodedata.normalize("NFD", "masks/été.png"))
    image_path = Path(unicodedata.normalize("NFC", "Été.jpg"))
    assert MaskIndex(copyward_home / "masks").find_mask(image_path).path == mask_path


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "csv_text",
    [
        'Prompt\r\n"a fox, in a café, ""Zoë"""\r\ntext, watermark\r\n\r\na robot\r\n',
        'My list;\rseed;prompt\r1;"a fox, in a café, ""Zoë"""\r2;text, watermark\r;\r3;a robot',
        '"a fox, in a café, ""Zoë""",\n"text, watermark",\n,\na robot\n',
    ],
)
def test_prompts_are_read_from_csv(config_writer, csv_text, encoding):
    assert (
        read_prompt_file(config_writer("prompts.CSV", csv_text.encode(encoding))).prompts == PROMPTS
    )


def test_notepad_endpoint_file_is_read(config_writer):
    text = '[endpoint.a]\r\nURL = "http://localhost:1/v1 "\r\nmodel = "m"\r\nmax-tokens = "9"'
    config_writer("Endpoints.toml.txt", text.encode("utf-16"))
    assert read_endpoint_profile("a") == EndpointProfile(
        url="http://localhost:1/v1", model="m", max_tokens=9
    )


@given(st.text('=+-@;,"\t\r\n a', max_size=12), st.sampled_from(",;"))
def test_csv_escapes_formulas_for_either_delimiter(text, delimiter):
    buffer = io.StringIO(encode_csv([["x", text]]).decode("utf-8-sig"), newline="")
    cells = [cell for row in csv.reader(buffer, delimiter=delimiter) for cell in row]
    assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in cells)


_MEMORY_LIMITED_SCRIPT = """
import resource, sys
from pathlib import Path
import psutil
from copyward.core.catalog.catalog import load_built_in_catalog
from copyward.core.errors import CopywardError
from copyward.core.images.loading import read_image
from copyward.core.prompts import NameMatcher
from copyward.core.prompts.prompt_files import read_prompt_file
from copyward.core.protection.image_io import read_source_image

matcher = NameMatcher(load_built_in_catalog())
def match_prompt(path):
    matcher.find_matches(*read_prompt_file(path).prompts)

# The first word of a file's name selects its reader.
readers = dict(
    check=read_image, protect=read_source_image, prompts=read_prompt_file, prompt=match_prompt
)

resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 100 * 2**20,) * 2)
for path in map(Path, sys.argv[1:]):
    try:
        readers[path.name.split()[0]](path)
    except CopywardError as error:
        print(error)
"""


def encode_gif(size, frame_count):
    """Return a square GIF in which each frame changes one pixel."""
    header = b"GIF89a" + size.to_bytes(2, "little") * 2 + b"\x80\0\0" + bytes(6)
    return header + b",\0\0\0\0\1\0\1\0\0\2\2D\1\0" * frame_count + b";"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_oversized_inputs_fail_within_100_mb(config_writer):
    Image.new("1", (12_500, 12_500)).save(wide_png := io.BytesIO(), "PNG")
    cases = [
        ("check wide.png", wide_png.getvalue(), "over 150 megapixels"),
        ("check oversized.gif", encode_gif(65_000, 1), "over 150 megapixels"),
        ("check long.gif", encode_gif(64, 5_001), "over 5,000 frames"),
        ("check total.gif", encode_gif(10_000, 121), "over 12,000 megapixels together"),
        ("check within.gif", encode_gif(12_000, 1), "not enough memory"),
        ("protect oversized.gif", encode_gif(65_000, 1), "over 80 megapixels"),
        ("protect long.gif", encode_gif(64, 1_001), "over 1,000 frames"),
        ("protect total.gif", encode_gif(8_000, 4), "over 250 megapixels together"),
        ("prompts many.txt", b"a\n" * 25_000_001, "over 50 MB"),
        ("prompt long.txt", b"(a|b) " * 2_000_000, "100,000"),
    ]
    paths = [config_writer(name, content) for name, content, _ in cases]
    result = subprocess.run(
        [sys.executable, "-c", _MEMORY_LIMITED_SCRIPT, *paths], capture_output=True
    )
    assert result.stderr.decode() == ""
    for line, (_, _, message) in zip(result.stdout.decode().splitlines(), cases, strict=True):
        assert message in line
