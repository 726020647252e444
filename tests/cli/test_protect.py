"""Tests of `copyward protect`."""

import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from copyward.core.protection.quality import measure_quality
from copyward.tests.support.images import draw_painting

pytestmark = pytest.mark.usefixtures("short_pgd")


@pytest.fixture
def source_directory(tmp_path):
    (tmp_path / "my works").mkdir()
    draw_painting(1).save(tmp_path / "my works" / "one.png")
    return tmp_path / "my works"


@pytest.fixture
def run_protect(cli_runner, source_directory, tmp_path):
    return lambda *options, out=tmp_path / "out": cli_runner(
        "protect", source_directory, "--out", out, "--json", *options
    )


def get_output_names(result):
    return [row["output"] and Path(row["output"]).name for row in result.json_rows]


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_directory_continues_after_unreadable_file(run_protect, source_directory, tmp_path):
    (source_directory / "études").mkdir()
    draw_painting(2).save(source_directory / "études" / "a&b #2.JPEG")
    (source_directory / "broken.png").write_bytes((source_directory / "one.png").read_bytes()[:900])
    original_files = read_files(source_directory)

    result = run_protect()

    assert (result.exit_code, get_output_names(result)) == (2, [None, "one.png", "a&b #2.JPEG"])
    assert result.json_rows[0]["verdict"] == "undetermined"
    assert read_files(source_directory) == original_files
    for row in result.json_rows[1:]:
        original, saved = Image.open(row["input"]), Image.open(row["output"])
        assert Path(row["output"]) == tmp_path / "out" / Path(row["input"]).relative_to(
            source_directory
        )
        assert saved.format == original.format
        assert (
            26 < row["psnr"] == measure_quality(np.asarray(original), np.asarray(saved)).psnr < 45
        )
    html = Path(re.search("Open (.*) in a browser", result.stderr)[1]).read_text(encoding="utf-8")
    expected_uris = [
        Path(row[key]).as_uri() for row in result.json_rows[1:] for key in ("input", "output")
    ]
    assert re.findall('src="(.*?)"', html) == expected_uris
    assert not any(
        b"my works" in content or b"my%20works" in content
        for content in read_files(tmp_path / "out").values()
    )
    assert "a&amp;b" in html
    assert "broken.png cannot be read" in html


def test_rerun_processes_only_changed_files(run_protect, source_directory):
    def protect_uncached(*options):
        """Run the command, and return the names of the outputs that were not cached."""
        return {
            Path(row["output"]).name
            for row in run_protect(*options).json_rows
            if "Already" not in row["reason"]
        }

    assert protect_uncached() == {"one.png"}
    draw_painting(2).save(source_directory / "two.png")
    assert protect_uncached() == {"two.png"}
    draw_painting(3).save(source_directory / "one.png")
    assert protect_uncached() == {"one (2).png"}
    assert protect_uncached("--strength", "0.3") == {"one (2).png", "two.png"}


def test_foreign_files_are_never_overwritten(run_protect, source_directory, tmp_path):
    draw_painting(2).save(source_directory / "One.bmp")
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "One.png").write_text("the user's own")
    assert get_output_names(run_protect()) == ["One (2).png", "one.png"]
    (tmp_path / "out" / "one.png").write_text("retouched since")
    assert get_output_names(run_protect()) == ["One (2).png", "one (3).png"]
    assert (tmp_path / "out" / "One.png").read_text() == "the user's own"
    assert (tmp_path / "out" / "one.png").read_text() == "retouched since"


def test_output_must_differ_from_source_directory(run_protect, source_directory):
    assert (
        get_output_names(run_protect(out=source_directory / "web"))
        == get_output_names(run_protect(out=source_directory / "print"))
        == ["one.png"]
    )
    result = run_protect(out=source_directory / "web" / "..")
    assert result.exit_code == 2
    assert "would lie beside its protected copy" in result.stderr


@pytest.mark.parametrize(
    ("mode", "background", "foreground", "name"),
    [
        ("L", 0, 255, "ONE.png"),
        ("RGBA", (255, 0, 0, 0), "black", "one_mask.png"),
        ("RGBA", (0, 0, 0, 254), "red", "my works/one.tif"),
    ],
)
def test_mask_preserves_jpeg_pixels(
    run_protect, source_directory, mode, background, foreground, name
):
    (source_directory / "one.png").unlink()
    draw_painting(1).save(source_directory / "one.jpg")
    unmasked_path = Path(run_protect().json_rows[0]["output"])
    mask = Image.new(mode, draw_painting(1).size, background)
    mask.paste(foreground, (0, 0, 100, 360))
    (source_directory / "masks" / name).parent.mkdir(parents=True)
    mask.save(source_directory / "masks" / name)
    [row] = run_protect("--leave-alone", source_directory / "masks").json_rows
    is_changed = np.asarray(Image.open(row["output"])) != np.asarray(Image.open(row["input"]))
    assert (is_changed[:, :100].any(), is_changed[:, 100:].mean() > 0.5) == (False, True)
    assert not unmasked_path.exists()


def test_unmatched_or_empty_mask_is_rejected(run_protect, tmp_path):
    (tmp_path / "masks").mkdir()
    Image.new("L", (48, 36)).save(mask := tmp_path / "masks" / "other.png")
    assert "The mask of one.png is one.png" in run_protect("--leave-alone", mask.parent).stderr
    assert "other.png is empty" in run_protect("--leave-alone", mask).stderr


def test_missing_model_writes_no_output(run_protect, config_writer, tmp_path):
    (tmp_path / "empty").mkdir()
    config_writer("settings.toml", f"relevance_model = '{tmp_path / 'empty'}'")
    result = run_protect()
    assert (result.exit_code, get_output_names(result)) == (2, [None])
    assert read_files(tmp_path / "out") == {}


def test_paper_options_require_paper_method(run_protect):
    assert "Add --method paper" in run_protect("--alpha", "5").stderr
    [row] = run_protect("--method", "paper", "--alpha", "5", "--relevance", "gradient").json_rows
    assert row["psnr"] < 24
