"""Tests of the release rule and the review store."""

import pytest
from PIL import Image

from copyward.core.checks.context import CheckContext
from copyward.core.checks.review_store import save_for_review
from copyward.core.options import CheckOptions
from copyward.core.verdict import Verdict

FRAMES = [Image.new("RGB", (8, 8), color) for color in ("red", "blue")]


@pytest.mark.parametrize(
    ("report_only", "expected"), [(False, [Verdict.CLEAR]), (True, list(Verdict))]
)
def test_releasable_verdicts(report_only, expected):
    context = CheckContext(CheckOptions(report_only=report_only))
    assert list(filter(context.can_release, Verdict)) == expected


def test_review_store_is_off_by_default(copyward_home):
    assert save_for_review(CheckContext(), FRAMES, "reason") == []
    assert list(copyward_home.rglob("*.png")) == []


def test_review_store_saves_video_frames(config_writer, copyward_home):
    config_writer("settings.toml", "review_folder = 'review'")
    [note] = save_for_review(CheckContext(), FRAMES, "reason")
    frame_directory, reason_path = sorted((copyward_home / "review").iterdir())
    assert sorted(path.name for path in frame_directory.iterdir()) == ["00001.png", "00002.png"]
    assert reason_path.read_text("utf-8") == "reason"
    assert frame_directory.name in note
