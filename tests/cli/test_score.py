"""Tests of `copyward score`, its report, and reference libraries in `check` and policies."""

from pathlib import Path

import pytest
from bs4 import BeautifulSoup
from PIL import ImageOps, PngImagePlugin

import copyward
from copyward.core.checks.context import CheckContext, compute_user_files_signature
from copyward.core.options import CheckOptions
from copyward.tests.support.images import draw_painting, save_paintings


@pytest.fixture(autouse=True)
def _reference_and_query_images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_paintings(Path("works"), range(3))
    ImageOps.mirror(draw_painting(1)).crop((60, 30, 420, 330)).save("copy.jpg", quality=30)
    png_info = PngImagePlugin.PngInfo()
    png_info.add_text("comment", "longer than a JPEG can hold " * 3000)
    draw_painting(50).save("own.png", pnginfo=png_info)


def test_rows_list_best_match_first(cli_runner):
    Path("broken.png").write_text("not an image")
    inputs = "copy.jpg", "broken.png", "own.png"
    result = cli_runner(
        "score", *inputs, "--references", "works", "--json", "--alpha", 2, "--beta", 1
    )
    verdicts = "flagged", "undetermined", "clear"
    assert [(row["input"], row["verdict"]) for row in result.json_rows] == [
        *zip(inputs, verdicts, strict=True)
    ]
    assert result.exit_code == 2
    first, second, third = result.json_rows[0]["matches"]
    assert first.keys() == {"reference", "score", "cl", "cl_sem", "cl_perc"}
    assert Path(first["reference"]) == Path("works/work 1.png")
    assert first["score"] > 0.5 > second["score"] >= third["score"]
    assert first["cl"] == pytest.approx(2 * first["cl_sem"] + first["cl_perc"], abs=1e-5)
    assert result.json_rows[1]["matches"] == []


@pytest.mark.parametrize(("file_name", "exit_code"), [("own.png", 0), ("copy.jpg", 1)])
def test_exit_status_follows_verdict(cli_runner, file_name, exit_code):
    assert (
        cli_runner("score", file_name, "--references", "works", "--matches", 1).exit_code
        == exit_code
    )


def test_one_frame_flags_an_animation(cli_runner):
    draw_painting(50).save("film.webp", save_all=True, append_images=[draw_painting(2)])
    [row] = cli_runner(
        "score", "film.webp", "--references", "works", "--json", "--matches", 1
    ).json_rows
    assert (row["verdict"], Path(row["matches"][0]["reference"]).name) == ("flagged", "work 2.png")
    assert "in frame 2" in row["reason"]


def test_copy_of_tiff_page_is_flagged(cli_runner):
    first, *rest = (draw_painting(seed).copy() for seed in range(100, 140))
    first.save("works/book.tif", save_all=True, append_images=rest)
    draw_painting(102).save("page 3.jpg")
    [row] = cli_runner("score", "page 3.jpg", "--references", "works", "--json").json_rows
    assert row["verdict"] == "flagged"
    assert Path(row["matches"][0]["reference"]).name == "book.tif"
    assert len({match["reference"] for match in row["matches"]}) == 3


@pytest.fixture
def truncated_reference():
    draw_painting(50).save(path := Path("works/b.jpg"))
    path.write_bytes(path.read_bytes()[:4000])


@pytest.mark.usefixtures("truncated_reference")
@pytest.mark.parametrize("arguments", [("score", "--matches", 1), ("check",)])
def test_unreadable_reference_is_never_clear(cli_runner, arguments):
    result = cli_runner(*arguments, "own.png", "copy.jpg", "--references", "works", "--json")
    assert ([row["verdict"] for row in result.json_rows], result.exit_code) == (
        ["undetermined", "flagged"],
        2,
    )
    assert "b.jpg cannot be read" in result.json_rows[0]["reason"]
    assert "move it out of the library" in result.json_rows[0]["reason"]


@pytest.mark.usefixtures("truncated_reference")
def test_unreadable_reference_prevents_sampling(toy_pipeline):
    checks = CheckOptions("batman", references="works")
    with pytest.raises(copyward.ModelError, match=r"Nothing was generated.*b\.jpg cannot be read"):
        copyward.generate("a meadow", toy_pipeline, steps=2, checks=checks)


def test_report_has_heatmaps_and_escaped_names(cli_runner):
    Path("works/work 1.png").rename("works/a &amp; b.png")
    Path("works/torn.png").write_text("not an image")
    result = cli_runner(
        "score", "own.png", "copy.jpg", "--references", "works", "--report", "r.html"
    )
    page = BeautifulSoup(Path("r.html").read_bytes(), "html.parser")
    assert "torn.png" in result.stderr
    assert [heading.text for heading in page.select("h2")][:3] == [
        "References that could not be read",
        "copy.jpg",
        "own.png",
    ]
    assert "Closest: a &amp; b.png" in page.text
    assert [len(table.select("td[style]")) for table in page.select(".maps table")] == [2 * 3] * 3
    assert all(element["src"].startswith("data:") for element in page.select("img"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "with --references"),
        (("--references", "nowhere"), "nowhere is not a directory"),
        (("--references", "works", "--report", "own.png"), "Name it own.html"),
    ],
)
def test_usage_error_gives_remedy(cli_runner, arguments, message):
    result = cli_runner("score", "own.png", *arguments)
    assert result.exit_code == 2
    assert message in " ".join(result.stderr.split())


@pytest.mark.parametrize("setting", ["patch_model", "perceptual_model"])
def test_unavailable_model_is_undetermined(cli_runner, config_writer, setting):
    config_writer("settings.toml", f"{setting} = '{config_writer('empty/readme.txt').parent}'")
    result = cli_runner("score", "own.png", "--references", "works", "--json")
    assert ([row["verdict"] for row in result.json_rows], result.exit_code) == (["undetermined"], 2)


def test_copy_is_reported_when_cl_fails(cli_runner, config_writer):
    config_writer(
        "settings.toml", f"perceptual_model = '{config_writer('empty/readme.txt').parent}'"
    )
    [row] = cli_runner(
        "score", "copy.jpg", "--references", "works", "--json", "--report", "r.html"
    ).json_rows
    assert (row["verdict"], row["matches"][0]["cl"]) == ("flagged", None)
    assert "Closest: work 1.png" in Path("r.html").read_text("utf-8")


def test_check_uses_policy_libraries(cli_runner, config_writer):
    config_writer("settings.toml", f"[libraries]\nStudio = '{Path('works').resolve()}'")
    config_writer("policies/default.toml", 'libraries = ["studio"]')
    copy_row, original_row = cli_runner("check", "copy.jpg", "own.png", "--json").json_rows
    assert [Path(name).name for name in copy_row["copies"]] == ["work 1.png"]
    assert (copy_row["verdict"], original_row["verdict"]) == ("flagged", "clear")


@pytest.mark.parametrize(
    ("locked", "expected_names", "threshold"),
    [("false", ["mine"], 0.9), ("true", ["mine", "works"], 0.5)],
)
def test_only_locked_policy_enforces_library(config_writer, locked, expected_names, threshold):
    config_writer(
        "policies/default.toml", f"libraries = ['{Path('works').resolve()}']\nlocked = {locked}"
    )
    context = CheckContext(CheckOptions(references="mine", threshold=0.9))
    assert [directory.name for directory in context.library_directories] == expected_names
    assert context.policy.copy_threshold == threshold


def test_new_reference_changes_signature(config_writer):
    config_writer("policies/acme.toml", f"libraries = ['{Path('works').resolve()}']")
    old_signature = compute_user_files_signature()
    save_paintings(Path("works"), [9])
    assert compute_user_files_signature() != old_signature
