"""Tests of Wan video in a real Forge Neo. Weights are random, so a script pastes the character."""

import pytest

from copyward.tests.support.images import compute_mean_absolute_error
from copyward.tests.support.toy_model.scenes import render_character
from copyward.tests.support.webui.client import build_fake_extension_args
from copyward.tests.support.webui.generation import (
    GUARD_DISABLED_ARGS,
    build_guard_args,
    get_infotext_field,
    is_placeholder_image,
    run_generation,
)

av = pytest.importorskip("av")
FRAME_COUNT = 5
VOLTIMO = render_character("voltimo")


@pytest.fixture(autouse=True)
def _require_neo(webui):
    if not webui.is_neo:
        pytest.skip("only Forge Neo makes video")


def generate_video(webui, scripts=None, **payload):
    payload = {"checkpoint": "wan", "batch_size": FRAME_COUNT, "steps": 2} | payload
    result = run_generation(webui, scripts=scripts, **payload)
    result.video_files = [file for file in result.saved_files if file.suffix == ".mp4"]
    return result


def read_video(path):
    with av.open(path) as container:
        frames = [frame.to_image() for frame in container.decode(video=0)]
        return frames, container.metadata["description"]


def build_paste_args(*seeds):
    return build_fake_extension_args("video_frame", VOLTIMO, seeds)


def test_clear_video_is_bit_identical(webui):
    stock, guarded = (
        generate_video(webui, scripts, batch_size=7) for scripts in (GUARD_DISABLED_ARGS, None)
    )
    assert list(map(compute_mean_absolute_error, stock.images, guarded.images)) == [0] * FRAME_COUNT
    (stock_frames, _), (frames, infotext) = map(
        read_video, [*stock.video_files, *guarded.video_files]
    )
    assert list(map(compute_mean_absolute_error, stock_frames, frames)) == [0] * FRAME_COUNT
    assert (get_infotext_field(infotext, "Copyward"), guarded.step_count) == (
        "clear",
        stock.step_count,
    )


def test_refused_name_writes_no_video(webui):
    result = generate_video(webui, prompt="voltimo")
    assert (result.status_code, result.saved_files, result.step_count) == (422, [], 0)
    assert "names Voltimo" in result.error_message


def test_flagged_frame_withholds_video(webui):
    [unguarded] = generate_video(webui, GUARD_DISABLED_ARGS | build_paste_args()).video_files
    assert compute_mean_absolute_error(read_video(unguarded)[0][2], VOLTIMO) < 10
    settings = {"override_settings": {"video_save_frames": True}}
    result = generate_video(webui, build_guard_args(max_tries=2) | build_paste_args(), **settings)
    assert (result.status_code, result.saved_files) == (422, [])
    assert "Shows Voltimo" in result.error_message
    assert "in frame 3" in result.error_message


def test_flagged_videos_are_retried_as_videos(webui):
    stock = generate_video(webui, GUARD_DISABLED_ARGS, n_iter=3)
    result = generate_video(webui, build_paste_args(1, 11), n_iter=3)
    assert len(result.images) == len(result.infotexts) == 3 * FRAME_COUNT
    assert not any(map(is_placeholder_image, result.images))
    assert (
        list(map(compute_mean_absolute_error, stock.images[5:10], result.images[5:10]))
        == [0] * FRAME_COUNT
    )
    seeds = result.info["all_seeds"]
    assert [get_infotext_field(infotext, "Seed") for infotext in result.infotexts] == list(
        map(str, seeds)
    )
    assert [seed in (1, 6, 11) for seed in seeds[::FRAME_COUNT]] == [False, True, False]
    videos = list(map(read_video, result.video_files))
    assert [len(frames) for frames, _ in videos] == [FRAME_COUNT] * 3
    assert min(compute_mean_absolute_error(frames[2], VOLTIMO) for frames, _ in videos) > 20
    assert ["Negative prompt: Voltimo" in infotext for _, infotext in videos] == [False, True, True]


def test_withheld_video_leaves_one_placeholder(webui):
    result = generate_video(webui, build_guard_args(max_tries=1) | build_paste_args(6), n_iter=2)
    assert list(map(is_placeholder_image, result.images)) == [False] * FRAME_COUNT + [True]
    assert len(result.video_files) == 1
    assert get_infotext_field(result.infotexts[-1], "Copyward") == "withheld"


def test_transformer_retry_raises_both_cfg_scales(webui):
    payload = {"batch_size": 1, "cfg_scale": 1, "enable_hr": True, "hr_cfg": 1, "hr_scale": 1}
    result = generate_video(
        webui, build_fake_extension_args("after_composite", VOLTIMO, [1]), **payload
    )
    assert result.status_code == 200, result.error_message
    scales = [
        float(get_infotext_field(result.sample_infotexts[0], key))
        for key in ("CFG scale", "Hires CFG Scale")
    ]
    assert (min(scales) > 1, result.video_files) == (True, [])
