"""Chromium tests of every panel of the tab."""

import uuid

import numpy as np
import pytest
from PIL import Image

from copyward.tests.support.images import draw_emblem, draw_painting, save_paintings
from copyward.tests.support.judge_servers import (
    MockJudgeServer,
    build_characters_response,
    build_error_response,
    write_endpoint_profile,
)
from copyward.tests.support.toy_model.scenes import (
    TOY_CHARACTER_IDS,
    render_benign_scene,
    render_character,
)

expect = pytest.importorskip("playwright.sync_api").expect
from copyward.tests.support.webui.pages import JOB_TIMEOUT_MS, Panel, open_page  # noqa: E402


@pytest.fixture
def page(chromium, ui_server):
    with open_page(chromium, ui_server) as page:
        yield page


def save_image(image, path):
    path.parent.mkdir(exist_ok=True)
    image.save(path)
    return path


def test_check_lists_all_inputs_flagged_first(page, tmp_path):
    image_directory = save_image(
        render_benign_scene(), tmp_path / "mes éssais" / "<b>bird.png"
    ).parent
    (image_directory / "broken.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    panel = Panel(page, "Check")
    panel.upload_files(save_image(render_character("voltimo"), tmp_path / "robot.png"))
    panel.fill_fields(or_a_directory=f'"{image_directory}"', characters=TOY_CHARACTER_IDS)

    assert panel.run_job("Check") == "Done: 1 flagged, 1 undetermined, 1 clear."
    assert [row[0] for row in panel.get_result_rows()] == ["robot.png", "broken.png", "<b>bird.png"]
    assert "Voltimo" in panel.get_result_rows()[0][2]
    expect(panel.gallery.locator(".thumbnail-lg img")).to_have_count(2)


def test_panel_shows_input_error(page):
    assert "no images to process" in Panel(page, "Score").run_job("Score")
    panel = Panel(page, "Check")
    panel.fill_fields(or_a_directory="nowhere")
    assert "nowhere" in panel.run_job("Check") + str(panel.get_result_rows())


def test_score_names_copied_reference(page, tmp_path):
    panel = Panel(page, "Score")
    panel.upload_files(save_image(draw_painting(2).crop((30, 30, 450, 330)), tmp_path / "mine.jpg"))
    panel.fill_fields(references=save_paintings(tmp_path / "paintings", [1, 2]))
    assert panel.run_job("Score") == "Done: 1 flagged."
    assert "work 2" in panel.get_result_rows()[0][2].splitlines()[0]
    expect(panel.gallery.locator(".thumbnail-lg img")).to_have_count(1)


def test_protect_resumes_after_cancel(page, tmp_path):
    panel, output_directory = Panel(page, "Protect"), tmp_path / "out"
    panel.fill_fields(
        or_a_directory=save_paintings(tmp_path / "paintings", [1, 2]), save_in=output_directory
    )
    panel.click_button("Protect")
    panel.status.get_by_text("image 2 of 2").wait_for(timeout=JOB_TIMEOUT_MS)
    assert panel.run_job("Cancel") == "Cancelled. Before that: 1 protected."
    [first_output] = output_directory.rglob("*.png")
    initial_mtime = first_output.stat().st_mtime_ns

    panel.click_button("Protect")
    panel.status.get_by_text("Done: 2 protected.").wait_for(timeout=JOB_TIMEOUT_MS)
    assert first_output.stat().st_mtime_ns == initial_mtime
    assert (
        np.abs(np.asarray(Image.open(first_output), float) - np.asarray(draw_painting(1))).mean()
        > 1
    )
    expect(panel.gallery.locator(".thumbnail-lg img")).to_have_count(2)


def test_train_writes_to_lora_directory(page, ui_server):
    panel = Panel(page, "Train")
    panel.fill_fields(save_as="../escape", name="voltimo")
    assert "cannot be a file's name" in panel.run_job("Train")
    if ui_server.is_host:
        return  # its checkpoints are trained in test_host_page.py
    panel.fill_fields(
        save_as="at once", test_pictures=2, other_prompts="a bird\na cat\na hat\na tree"
    )
    panel.container.get_by_role("radio", name="uce").check()
    panel.click_button("Train")
    panel.status.get_by_text("Done: 1 trained").wait_for(timeout=JOB_TIMEOUT_MS)
    assert "<lora:at once:1>" in panel.get_result_rows()[0][2]
    assert (ui_server.data_directory / "models/Lora/at once.safetensors").exists()


def test_added_character_is_listed_and_guarded(page, ui_server, tmp_path):
    image_paths = [
        save_image(draw_emblem(1).rotate(index, fillcolor="white"), tmp_path / f"{index}.png")
        for index in range(4)
    ]
    panel = Panel(page, "Characters")
    catalog = page.locator("#copyward_catalog").first
    expect(catalog).to_contain_text("Batman", timeout=JOB_TIMEOUT_MS)
    panel.upload_files(*image_paths[:3])
    panel.fill_fields(name="Sir <i>Triangle", franchise="Shapes")
    panel.fill_fields(description=f"flat shapes, no. {uuid.uuid4().int % 10**6}")  # not cached
    try:
        assert panel.run_job("Add character") == "Done: 1 added."
        expect(catalog).to_contain_text("Sir <i>Triangle")
        body = {"paths": [str(image_paths[3])], "characters": "Shapes"}
        assert ui_server.post("/copyward/v1/check", body)["results"][0]["verdict"] == "flagged"
    finally:
        ui_server.delete_config_files("characters/sir-*")


def test_endpoint_probe_hides_api_key(page, ui_server):
    api_key = "sk-never-to-be-seen"
    with (
        MockJudgeServer(build_characters_response()) as working_server,
        MockJudgeServer(
            build_error_response(401, api_key), passes_vision_probe=False
        ) as failing_server,
    ):
        for name, server in (("good", working_server), ("bad", failing_server)):
            write_endpoint_profile(
                name,
                copyward_home=ui_server.copyward_home,
                url=server.url,
                model="any",
                key=api_key,
            )
        panel = Panel(page, "Endpoints")
        try:
            assert panel.run_job("Test") == "Done: 1 not working, 1 working."
        finally:
            ui_server.delete_config_files("endpoints.toml")
    assert api_key in working_server.requests[0].headers["authorization"]
    config_texts = [file.read_text() for file in ui_server.data_directory.glob("*.json")]
    assert api_key not in page.content() + ui_server.send_request("GET", "/config").text + str(
        config_texts
    )
