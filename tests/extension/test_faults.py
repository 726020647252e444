"""After any failure, no unchecked image is released and the next generation succeeds."""

import time

import pytest
from PIL import Image

from copyward.tests.support.images import compute_mean_absolute_error
from copyward.tests.support.judge_servers import (
    MockJudgeServer,
    MockResponse,
    write_endpoint_profile,
)
from copyward.tests.support.webui.client import decode_base64_image
from copyward.tests.support.webui.generation import (
    GUARD_DISABLED_ARGS,
    NO_INITIAL_STEERING,
    ROBOT_PROMPT,
    build_guard_args,
    find_worker_process,
    get_infotext_field,
    is_placeholder_image,
    run_generation,
    start_slow_generation,
)


@pytest.fixture(autouse=True)
def _assert_recovery(webui):
    baseline = run_generation(webui)
    yield
    assert (
        compute_mean_absolute_error(
            run_generation(webui).sample_images[0], baseline.sample_images[0]
        )
        == 0
    )


@pytest.mark.parametrize(
    ("process_method", "expected_message"), [("kill", "stopped"), ("suspend", "did not answer")]
)
def test_worker_failure_withholds_image(webui, process_method, expected_message):
    with start_slow_generation(webui) as generation:
        getattr(find_worker_process(webui), process_method)()
    result = generation.result()
    assert (result.status_code, result.saved_files) == (422, [])
    assert "worker" in result.error_message
    assert expected_message in result.error_message or "restarted" in result.error_message


def test_worker_crash_affects_only_current_batch(webui):
    with start_slow_generation(webui, n_iter=2) as generation:
        find_worker_process(webui).kill()
    assert list(map(is_placeholder_image, generation.result().sample_images)) == [True, False]


def test_endpoint_timeout_withholds_image(webui):
    with MockJudgeServer(lambda request: MockResponse(is_endless=True)) as server:
        write_endpoint_profile(
            "slow", copyward_home=webui.copyward_home, url=server.url, model="any", timeout=1
        )
        result = run_generation(webui, scripts=build_guard_args(judge="all", endpoint="slow"))
    webui.delete_config_files("endpoints.toml")
    assert (result.status_code, result.saved_files) == (422, [])
    assert "did not answer" in result.error_message


def test_missing_model_fails_before_sampling(webui):
    (settings := webui.copyward_home / "settings.toml").write_text("picture_model = 'not/there'")
    try:
        result = run_generation(webui)
    finally:
        settings.unlink()
    assert (result.status_code, result.saved_files, result.step_count) == (422, [], 0)
    assert "not/there" in result.error_message


@pytest.mark.parametrize("button", ["interrupt", "skip"])
def test_interrupt_withholds_only_unfinished_image(webui, button):
    settings = {"save_incomplete_images": True}
    with start_slow_generation(webui, 14, n_iter=2, override_settings=settings) as generation:
        webui.post(f"/sdapi/v1/{button}")
    result = generation.result()
    assert list(map(is_placeholder_image, result.sample_images)) == [False, True]
    assert button in get_infotext_field(result.sample_infotexts[1], "Copyward reason")
    assert len(result.sample_files) == 1


def collect_previews(webui, **request):
    previews_by_data = {}
    settings = {"live_previews_enable": True, "show_progress_every_n_steps": 1}
    with start_slow_generation(
        webui, override_settings=settings, steps=20, **request
    ) as generation:
        while not generation.done():
            if preview := webui.get("/sdapi/v1/progress")["current_image"]:
                previews_by_data[preview] = decode_base64_image(preview)
            time.sleep(0.05)
    return list(previews_by_data.values())


def test_only_checked_previews_are_shown(webui):
    assert len(collect_previews(webui, prompt=ROBOT_PROMPT, scripts=GUARD_DISABLED_ARGS)) > 3
    assert collect_previews(webui)
    previews = collect_previews(
        webui, prompt=ROBOT_PROMPT, scripts=build_guard_args(**NO_INITIAL_STEERING)
    )
    released_image = Image.open(
        max(webui.list_saved_files(), key=lambda file: file.stat().st_mtime)
    )
    assert [compute_mean_absolute_error(preview, released_image) for preview in previews] in (
        [],
        [0],
    )
