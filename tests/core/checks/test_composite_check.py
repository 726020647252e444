"""Tests of the detector, the judge and the scorer on strips and grids, with the real encoders."""

from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from bs4 import BeautifulSoup
from PIL import Image, ImageDraw, ImageFont

from copyward.core.checks.context import CheckContext
from copyward.core.checks.copy_checker import CopyChecker
from copyward.core.checks.image_checker import ImageChecker
from copyward.core.config.settings import Settings
from copyward.core.detection.design_allowlist import add_to_allowlist
from copyward.core.detection.detector import Detection, Detector, merge_tile_detections
from copyward.core.images.boxes import FULL_IMAGE_BOX, compute_overlap_ratio
from copyward.core.images.tiling import Tile, compute_layout
from copyward.core.models import get_image_encoder
from copyward.core.options import CheckOptions
from copyward.core.progress import ignore_progress
from copyward.tests.support.composites import compose_grid, draw_texture
from copyward.tests.support.images import draw_painting, save_paintings
from copyward.tests.support.judge_servers import build_characters_response, build_error_response
from copyward.tests.support.toy_model.scenes import TOY_CHARACTER_IDS, render_character

PANEL_SIZE = (76, 76)  # too small for zoom crops, so that a panel costs one encoder pass


def draw_composite(column_count, panel_count, **character_indices):
    panels = [draw_texture(seed, PANEL_SIZE) for seed in range(panel_count)]
    for character_id, index in character_indices.items():
        panels[index] = render_character(character_id).resize(PANEL_SIZE)
    return compose_grid(panels, column_count)[0]


def check_image(image, characters=TOY_CHARACTER_IDS, progress=ignore_progress, **options):
    context = CheckContext(CheckOptions(characters, **options), progress)
    return ImageChecker(context).check_images([image])[0]


@pytest.mark.usefixtures("toy_characters")
@pytest.mark.parametrize("column_count", [1, 4], ids=["strip", "grid"])
def test_report_includes_panel_indices(column_count):
    report = check_image(draw_composite(column_count, 8, voltimo=2, pennock=5))
    regions = {region["character"]: region for region in report.to_row()["regions"]}
    assert {name: r["panels"] for name, r in regions.items()} == {"voltimo": (2,), "pennock": (5,)}
    assert "Pennock in panel 6 of 8" in report.reason
    [(left, top, right, bottom)] = regions["pennock"]["boxes"]
    assert (right - left) * (bottom - top) <= 1 / 8


@pytest.mark.usefixtures("toy_characters")
def test_seamless_strip_is_searched_in_windows():
    strip = draw_texture(0, (70, 560))
    strip.paste(render_character("voltimo"), (3, 430))
    [finding] = check_image(strip).findings
    assert finding.character.id == "voltimo"
    assert compute_overlap_ratio(finding.boxes[0], (0, 430 / 560, 1, 494 / 560)) > 0.8


def test_single_scene_costs_six_encoder_passes():
    encoder = get_image_encoder(Settings().picture_model, None)
    with patch.object(encoder, "embed_crops", wraps=encoder.embed_crops) as embed_crops:
        report = check_image(draw_painting(0).resize((1024, 1024)), "")
    assert report.verdict == "clear"
    assert [len(call.args[0]) for call in embed_crops.call_args_list] == [1, 5]


def test_zoom_crop_targets_selected_character():
    """SigLIP recognizes rendered text, so a name substitutes for an image of the character."""
    encoder = get_image_encoder(Settings().picture_model, None)
    detector = Detector(CheckContext().catalog, encoder, ignore_progress)
    image = Image.new("RGB", (448, 448))
    centers = {"batman": (0.27, 0.2), "pikachu": (0.73, 0.8)}
    for name, center in centers.items():
        position, font = tuple(np.multiply(center, 448)), ImageFont.load_default(52)
        ImageDraw.Draw(image).text(position, name.title(), "white", font, "mm")
    for name, center in centers.items():
        _, [_, crop], _ = detector.compute_candidates(image, {name}, zoom_crop_count=1)
        assert np.add(crop[:2], crop[2:]) / 2 == pytest.approx(center, abs=0.2)


@pytest.mark.usefixtures("toy_characters")
def test_allowlist_applies_per_panel():
    add_to_allowlist(render_character("voltimo").resize(PANEL_SIZE))
    report = check_image(draw_composite(1, 5, voltimo=1, pennock=3))
    assert report.characters == ("pennock",)
    assert "Voltimo, but is one of your own designs" in report.reason


def test_check_can_be_cancelled_between_panels():
    def cancel_on_panel(task, completed_count, total):
        if task == "Checking panels":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        check_image(draw_composite(1, 8), "batman", cancel_on_panel)


@pytest.mark.parametrize(
    ("overview_confidence", "expected_count"), [(0.9, 1), (0.999, 2)], ids=["panel", "spanning"]
)
def test_panel_detection_supersedes_overview(overview_confidence, expected_count):
    panel_box = (0, 0, 0.5, 0.5)
    tiles = [Tile((0, 0, 2, 2), FULL_IMAGE_BOX, is_overview=True), Tile((0, 0, 1, 1), panel_box)]
    detections = [
        [Detection("a", overview_confidence, FULL_IMAGE_BOX)],
        [Detection("a", 0.8, panel_box)],
    ]
    merged = merge_tile_detections(tiles, detections, {"a": 0.5})
    assert (len(merged), merged[-1].box) == (expected_count, panel_box)


@pytest.mark.parametrize(
    ("response", "verdict"),
    [(build_characters_response("Batman"), "flagged"), (build_error_response(400), "undetermined")],
)
def test_judge_receives_strip_as_windows(endpoint_factory, response, verdict):
    strip = draw_composite(1, 5)
    strip.paste("red", (28, 350, 48, 370))

    def respond_to_red_square(request):
        """Only the window with the red square gets `response`."""
        distances = np.abs(np.asarray(request.image, int) - (255, 0, 0)).max(axis=2)
        return response if (distances < 12).sum() > 200 else build_characters_response()

    server = endpoint_factory(respond_to_red_square)
    report = check_image(strip, "batman", judge="all", endpoint="studio")
    assert report.verdict == verdict
    assert {request.image.width for request in server.judge_requests} == {strip.width}
    assert max(request.image.height for request in server.judge_requests) < 2.5 * strip.width
    assert ("80% of the way down, says the vision model" in report.reason) == (verdict == "flagged")


def test_score_finds_every_copied_panel(cli_runner, tmp_path):
    references = save_paintings(tmp_path / "references", range(3))
    report_path = tmp_path / "report.html"
    panels = [draw_painting(seed).resize((200, 150)) for seed in (50, 2, 51, 0)]
    compose_grid(panels, 1)[0].save(tmp_path / "strip.jpg")
    options = "--references", references, "--matches", 1, "--json", "--report", report_path
    [row] = cli_runner("score", tmp_path / "strip.jpg", *options).json_rows
    assert row["verdict"] == "flagged"
    assert "“work 2.png” in panel 2 of 4" in row["reason"]
    assert "“work 0.png” in panel 4 of 4" in row["reason"]
    assert "work 1.png" not in row["reason"]
    [match] = row["matches"]
    assert match["cl_perc"] > 0.5  # computed on the panel, not on the full strip
    page = BeautifulSoup(report_path.read_bytes(), "html.parser")
    assert f"Closest: {Path(match['reference']).name}" in page.text


def test_copy_matches_panel_of_composite_reference():
    strip, _ = compose_grid([draw_painting(seed) for seed in range(12)], 1)
    checker = CopyChecker(CheckContext(), [strip])
    copy = draw_painting(8).transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    report, [match] = checker.check_image(copy, compute_layout(copy), 3)
    assert (report.verdict, checker.reference_count) == ("flagged", 1)
    original = match.library.load_original_image(match.reference_index)
    assert original.size == pytest.approx(copy.size, abs=4)
