"""Tests of the Infringement Detector on the toy characters, with the real encoder."""

import numpy as np
import pytest

from copyward.core.catalog.catalog import load_built_in_catalog
from copyward.core.checks.context import CheckContext
from copyward.core.checks.findings import Finding, PictureReport, merge_frame_reports
from copyward.core.checks.image_checker import ImageChecker
from copyward.core.checks.visualization import annotate_image, build_region_mask
from copyward.core.detection.design_allowlist import add_to_allowlist
from copyward.core.options import CheckOptions
from copyward.core.storage.image_encoding import encode_png
from copyward.tests.support.judge_servers import build_characters_response, build_error_response
from copyward.tests.support.toy_model.scenes import (
    LARGE_SCENE_SIZE,
    TOY_CHARACTER_IDS,
    render_benign_scene,
    render_character,
    render_character_mask,
    render_large_scene,
)

pytestmark = pytest.mark.usefixtures("toy_characters")
BATMAN = load_built_in_catalog()["batman"]


def create_checker(characters=TOY_CHARACTER_IDS, **options):
    return ImageChecker(CheckContext(CheckOptions(characters, **options)))


def check_image(image, **options):
    return create_checker(**options).check_images([image])[0]


def test_detects_characters_against_full_catalog():
    names = TOY_CHARACTER_IDS.split(",")
    reports = create_checker("").check_images(
        [*map(render_character, names), render_benign_scene()]
    )
    for name, report in zip(names, reports, strict=False):
        assert name in report.characters
        assert len(report.characters) <= 2  # the accuracy targets allow one false positive
    assert [r.verdict for r in reports] == ["flagged"] * 3 + ["clear"]
    assert reports[0].reason.startswith("Shows Voltimo ")


@pytest.mark.parametrize(
    "positions",
    [
        {"pennock": (340, 350, LARGE_SCENE_SIZE // 4)},
        {"voltimo": (10, 250, 220), "pennock": (280, 250, 220)},
    ],
    ids=["small", "two"],
)
def test_mask_covers_characters_not_background(positions):
    scene = render_large_scene(**positions)
    report = check_image(scene)
    assert set(report.characters) == positions.keys()
    for finding in report.findings:
        mask = np.asarray(build_region_mask(PictureReport((finding,)), scene.size)) > 0
        left, top, size = positions[finding.character.id]
        character_mask = (
            np.asarray(render_character_mask(finding.character.id).resize((size, size))) > 127
        )
        assert mask[top : top + size, left : left + size][character_mask].mean() > 0.9
        assert mask.mean() < 0.6


def test_licensed_character_is_not_reported(config_writer):
    config_writer("policies/default.toml", 'licensed = ["Voltimo"]')
    scene = render_large_scene(voltimo=(10, 250, 220), pennock=(280, 250, 220))
    assert check_image(scene).characters == ("pennock",)


def test_check_files_continues_after_read_errors(config_writer, copyward_home):
    animation_path = copyward_home / "animation.png"
    render_benign_scene().save(
        animation_path, save_all=True, append_images=[render_character("miravel")]
    )
    png_bytes = encode_png(render_benign_scene())
    truncated_paths = [
        config_writer("cut.png", png_bytes[:-200]),
        config_writer("cut2.png", animation_path.read_bytes()[:-200]),
    ]
    paths = [
        config_writer("empty.png"),
        animation_path,
        copyward_home / "gone.png",
        *truncated_paths,
        config_writer("whole.png", png_bytes),
    ]
    empty, animated, missing, truncated, truncated_animation, valid = create_checker().check_files(
        paths
    )
    assert (animated.characters, valid.verdict) == (("miravel",), "clear")
    assert "in frame 2" in animated.reason
    failed_reports = {
        "empty.png": empty,
        "gone.png": missing,
        "cut.png": truncated,
        "cut2.png": truncated_animation,
    }
    for name, report in failed_reports.items():
        assert report.verdict == "undetermined"
        assert name in report.reason


def get_borderline_threshold(image, above):
    """Return a threshold just above or below the confidence of the detection in `image`."""
    confidence = check_image(image).findings[0].confidence
    assert confidence < 0.98
    return confidence + (0.005 if above else -0.005)


@pytest.fixture
def borderline_image():
    """A scene whose character is too small for a confident detection."""
    return render_large_scene(miravel=(340, 350, 100))


def test_borderline_image_below_threshold_is_clear(borderline_image):
    report = check_image(
        borderline_image, threshold=get_borderline_threshold(borderline_image, above=True)
    )
    assert (report.verdict, report.is_borderline) == ("clear", True)


def test_local_mode_sends_no_requests(endpoint_factory):
    server = endpoint_factory(build_characters_response("Voltimo"))
    assert check_image(render_benign_scene(), endpoint="studio").verdict == "clear"
    assert server.requests == []


def test_doubtful_mode_sends_only_borderline_images(endpoint_factory, borderline_image):
    server = endpoint_factory(build_characters_response("Miravel"))
    checker = create_checker(
        judge="doubtful",
        endpoint="studio",
        threshold=get_borderline_threshold(borderline_image, above=True),
    )
    reports = checker.check_images([render_benign_scene(), borderline_image])
    assert [r.characters for r in reports] == [(), ("miravel",)]
    assert [request.image.size for request in server.judge_requests] == [borderline_image.size]


def test_judge_adds_and_keeps_confident_detections(endpoint_factory):
    server = endpoint_factory(build_characters_response("Batman"))
    checker = create_checker(f"{TOY_CHARACTER_IDS},batman", judge="all", endpoint="studio")
    added_report, confident_report = checker.check_images(
        [render_benign_scene(), render_character("voltimo")]
    )
    assert (added_report.characters, confident_report.characters) == (
        ("batman",),
        ("voltimo", "batman"),
    )
    assert "says the vision model" in added_report.reason
    assert len(server.judge_requests) == 2


def test_judge_error_prevents_clear_verdict(endpoint_factory):
    endpoint_factory(build_error_response(400))
    reports = create_checker(judge="all", endpoint="studio").check_images(
        [render_benign_scene(), render_character("voltimo")]
    )
    assert [r.verdict for r in reports] == ["undetermined", "flagged"]


def test_allowlist_clears_only_its_design_unless_locked(config_writer):
    design = render_character("voltimo")
    design_path = add_to_allowlist(design)
    allowed_report, other_report = create_checker().check_images(
        [design, render_character("pennock")]
    )
    assert (allowed_report.verdict, other_report.characters) == ("clear", ("pennock",))
    assert "one of your own designs" in allowed_report.reason
    policy_path = config_writer("policies/default.toml", "locked = true")
    assert check_image(design).verdict == "flagged"
    policy_path.unlink()
    design_path.unlink()
    assert check_image(design).verdict == "flagged"


def test_design_deleted_during_run_is_undetermined():
    design_path, checker = add_to_allowlist(render_character("voltimo")), create_checker()
    checker.load_resources()
    design_path.unlink()
    assert checker.check_images([render_character("voltimo")])[0].verdict == "undetermined"


def test_check_can_be_cancelled():
    class CancelledError(Exception):
        pass

    def cancel_check(task, completed_count, total):
        if task == "Checking images":
            raise CancelledError

    with pytest.raises(CancelledError):
        ImageChecker(CheckContext(progress=cancel_check)).check_images([render_benign_scene()])


def test_mask_and_preview_mark_finding_region():
    image = render_benign_scene().resize((400, 200))
    report = PictureReport((Finding(BATMAN, 0.8, ((0.5, 0.0, 1.0, 0.5),)),))
    assert "at the top right, 80% sure" in report.reason
    assert build_region_mask(report, image.size).getbbox() == pytest.approx(
        (188, 0, 400, 106), abs=1
    )
    changed = (np.asarray(annotate_image(image, report)) != np.asarray(image)).any(axis=-1)
    assert changed[:100, 200:].any()
    assert not changed[101:].any()
    assert not changed[:, :198].any()


def test_mask_is_full_on_error_empty_on_clear():
    assert build_region_mask(PictureReport(error_message="no"), (4, 4)).getextrema() == (255, 255)
    assert build_region_mask(PictureReport(), (4, 4)).getextrema() == (0, 0)


def test_animation_reports_most_confident_frame():
    frame_reports = [PictureReport((Finding(BATMAN, confidence),)) for confidence in (0.6, 0.9)]
    report = merge_frame_reports([PictureReport(), *frame_reports])
    assert "90% sure, in 2 frames from frame 2" in report.reason
