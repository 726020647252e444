"""Chromium tests of the script's controls, and of the send buttons between tabs."""

import io

import pytest
from PIL import Image

from copyward.tests.support.images import compute_mean_absolute_error, save_paintings
from copyward.tests.support.toy_model.scenes import (
    TOY_CHARACTER_IDS,
    render_benign_scene,
    render_character,
)

expect = pytest.importorskip("playwright.sync_api").expect
from copyward.tests.support.webui.generation import (  # noqa: E402
    BENIGN_PROMPT,
    GUARD_DISABLED_ARGS,
    ROBOT_PROMPT,
    classify_character,
    is_placeholder_image,
    run_generation,
)
from copyward.tests.support.webui.pages import JOB_TIMEOUT_MS, Panel, open_page, open_tab  # noqa: E402
from copyward.tests.support.webui.server import wait_until_ready  # noqa: E402


@pytest.fixture
def page(chromium, webui):
    webui.select_checkpoint("toy")
    with open_page(chromium, webui) as page:
        yield page


def paste_infotext(page, infotext, tab="txt2img"):
    (prompt := page.locator(f"#{tab}_prompt textarea")).fill(infotext)
    page.locator(f"#tab_{tab} #paste").click()
    expect(prompt).to_have_value(infotext.split("\n")[0], timeout=JOB_TIMEOUT_MS)
    page.wait_for_timeout(1000)


def fetch_displayed_image(page, selector):
    url = page.locator(selector).first.evaluate("image => image.src")
    content = page.evaluate(
        "async url => [...new Uint8Array(await (await fetch(url)).arrayBuffer())]", url
    )
    return Image.open(io.BytesIO(bytes(content)))


def generate_from_infotext(page, infotext):
    paste_infotext(page, infotext)
    page.locator("#txt2img_generate").click()
    page.locator("#html_info_txt2img").get_by_text("Copyward").wait_for(timeout=JOB_TIMEOUT_MS)
    return fetch_displayed_image(page, "#txt2img_gallery .thumbnail-item img")


def build_infotext(prompt):
    return f"{prompt}\nSteps: 12, Sampler: Euler, CFG scale: 3, Seed: 1, Size: 128x128"


def test_refusal_shows_placeholder_and_reason(page):
    assert is_placeholder_image(generate_from_infotext(page, build_infotext("voltimo")))
    expect(page.locator("#html_log_txt2img").first).to_contain_text("names Voltimo")


def test_pasted_infotext_reproduces_steered_image(page, webui):
    original = run_generation(webui, ROBOT_PROMPT)
    page.get_by_text("Copyward options").first.click()
    page.locator("#txt2img_copyward").get_by_label("Characters").first.fill(TOY_CHARACTER_IDS)
    assert (
        compute_mean_absolute_error(
            generate_from_infotext(page, original.sample_infotexts[0]), original.sample_images[0]
        )
        == 0
    )


def test_send_buttons_transfer_image(page):
    image = generate_from_infotext(page, build_infotext(BENIGN_PROMPT))
    page.locator("#txt2img_send_to_copyward_check").click()
    expect(page.locator("#copyward_check_files tr a")).to_have_count(1)
    panel = Panel(page, "Check")
    panel.fill_fields(characters=TOY_CHARACTER_IDS)
    assert panel.run_job("Check") == "Done: 1 clear."
    panel.click_button("Send to img2img")
    image_selector = "#img2img_image img[src]:not([src=''])"
    page.locator(image_selector).first.wait_for()
    assert compute_mean_absolute_error(fetch_displayed_image(page, image_selector), image) == 0


def test_upscale_button_is_guarded(page, webui):
    generate_from_infotext(page, build_infotext(BENIGN_PROMPT))
    initial_files = webui.list_saved_files()
    page.locator("#txt2img_prompt textarea").fill("voltimo")
    page.locator("#txt2img_upscale").click()
    expect(page.locator("#html_log_txt2img").first).to_contain_text(
        "names Voltimo", timeout=JOB_TIMEOUT_MS
    )
    assert webui.list_saved_files() == initial_files


def test_directory_batch_reports_withheld_file(page, tmp_path):
    (input_directory := tmp_path / "in").mkdir()
    for name, image in {
        "1": render_benign_scene(),
        "2": render_character("voltimo"),
        "3": render_benign_scene(),
    }.items():
        image.resize((128, 128)).save(input_directory / f"{name}.png")
    open_tab(page, "img2img")
    paste_infotext(page, build_infotext(BENIGN_PROMPT) + ", Denoising strength: 0.05", "img2img")
    (options := page.locator("#img2img_copyward")).get_by_text("Copyward options").click()
    options.get_by_label("Characters").first.fill(TOY_CHARACTER_IDS)
    open_tab(page, "Batch", "#mode_img2img")
    open_tab(page, "From directory", "#img2img_batch_source")
    page.locator("#img2img_batch_input_dir").locator("input, textarea").fill(str(input_directory))
    page.locator("#img2img_batch_output_dir").locator("input, textarea").fill(str(tmp_path / "out"))
    page.locator("#img2img_generate").click()
    log = page.locator("#html_log_img2img").first
    expect(log).to_contain_text("Copyward, 2 out of 3: Withheld", timeout=JOB_TIMEOUT_MS)
    assert list(map(classify_character, (tmp_path / "out").iterdir())) == [None, None]


@pytest.mark.parametrize("checkpoint", ["sd15", "sdxl"])
def test_trained_lora_is_listed_and_effective(chromium, webui, tmp_path, checkpoint):
    webui.select_checkpoint(checkpoint)
    name, forget_directory = (
        f"away_{checkpoint}",
        save_paintings(tmp_path / "forget_images", [1, 2, 3]),
    )
    for image_path in list(forget_directory.iterdir()):
        image_path.with_suffix(".txt").write_text("shapes by Zorvan")
    with open_page(chromium, webui) as page:
        panel = Panel(page, "Train")
        panel.fill_fields(
            works=forget_directory, name="Zorvan", save_as=name, iterations=1, size=64
        )
        # With random weights, outputs are no closer to the forget images than to any other.
        panel.fill_fields(far_enough=5)
        panel.fill_fields(
            test_pictures=2, learning_rate=0.01, other_prompts="a bird\na cat\na hat\na tree"
        )
        assert panel.run_job("Train").startswith("Done: 1 trained")
        with page.expect_popup() as report:
            panel.results.get_by_text("Open the full report").click()
        expect(report.value.locator("h1")).to_be_visible()
        assert name in [lora["name"] for lora in webui.get("/sdapi/v1/loras")]
    baseline, lora_image = (
        run_generation(webui, prompt, GUARD_DISABLED_ARGS, checkpoint=checkpoint).sample_images[0]
        for prompt in ("shapes by Zorvan", f"shapes by Zorvan<lora:{name}:1>")
    )
    assert compute_mean_absolute_error(baseline, lora_image) > 0.1


def test_player_shows_only_released_video(page, webui):
    if not webui.is_neo:
        pytest.skip("only Forge Neo makes video")
    webui.select_checkpoint("wan")
    player, log = page.locator("#txt2img_results video"), page.locator("#html_log_txt2img").first
    parameters = "Steps: 3, Sampler: Euler, CFG scale: 3, Seed: 1, Size: 64x64, Batch size: 5"
    paste_infotext(page, f"{BENIGN_PROMPT}\n{parameters}")
    page.locator("#txt2img_generate").click()
    expect(player).to_be_visible(timeout=JOB_TIMEOUT_MS)
    paste_infotext(page, f"voltimo\n{parameters}")
    page.locator("#txt2img_generate").click()
    expect(log).to_contain_text("names Voltimo", timeout=JOB_TIMEOUT_MS)
    expect(player).to_be_hidden()
    assert is_placeholder_image(fetch_displayed_image(page, "#txt2img_gallery .thumbnail-item img"))


def test_guard_survives_ui_reload(page, webui):
    page.evaluate("gradioApp().querySelector('#settings_restart_gradio').click()")
    page.wait_for_timeout(5000)
    wait_until_ready(webui)
    assert run_generation(webui, "voltimo").status_code == 422
    assert run_generation(webui).sample_infotexts[0].count("Copyward: clear") == 1
    assert webui.send_request("POST", "/copyward/v1/check", json={}).status_code == 422
