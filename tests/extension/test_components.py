"""Unit tests of the script arguments, `OutputFilter`, `wrap_function` and `PathSandbox`."""

import threading
from dataclasses import asdict
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFont

from copyward.core.errors import CopywardError
from copyward.core.options import CheckOptions, SamplingOptions
from copyward.extension.generation_options import (
    SCRIPT_ARGUMENT_NAMES,
    GenerationOptions,
    append_missing_terms,
    format_steering_text,
)
from copyward.extension.hooks.output_filter import OutputFilter
from copyward.extension.hooks.patching import wrap_function
from copyward.extension.messages import ReleaseDecision, WorkerConfig
from copyward.extension.worker.path_sandbox import PathSandbox
from copyward.tests.support.toy_model.scenes import render_benign_scene, render_character

ANY_VALUE = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.just([{}])
TERMS = st.lists(st.text("ab ():1.", min_size=1).map(str.strip).filter(bool), min_size=1)


def test_argument_order_is_stable():
    assert (
        *("enabled", "characters", "policy", "references", "threshold", "judge", "ask_llm"),
        *("endpoint", "on_name", "report_only", "method", "max_tries", "steer_described"),
        *("early_looks", "new_seed", "rewrite_prompt", "steering"),
    ) == SCRIPT_ARGUMENT_NAMES


@given(ANY_VALUE)
def test_only_explicit_false_disables_guard(enabled):
    is_off = str(enabled).lower() in ("false", "0")
    assert GenerationOptions.from_arguments([enabled]) == (None if is_off else GenerationOptions())


@given(st.lists(ANY_VALUE, max_size=20))
def test_arguments_parse_or_raise_named_error(arguments):
    try:
        options = GenerationOptions.from_arguments([True, *arguments])
    except CopywardError as error:
        assert str(error).split()[0] in SCRIPT_ARGUMENT_NAMES  # noqa: PT017
    else:
        actual_types = [
            type(value)
            for option_group in (options.check_options, options.sampling_options)
            for value in asdict(option_group).values()
        ]
        assert actual_types == [
            type(value) for value in (asdict(CheckOptions()) | asdict(SamplingOptions())).values()
        ]


@given(st.text("ab ,():1.\n"), TERMS, st.integers(0, 3))
def test_pasted_steering_round_trips(negative_prompt, terms, nag_level):
    negative_terms = ", ".join(terms)
    steered_prompt = append_missing_terms(negative_prompt, negative_terms)
    assert append_missing_terms(steered_prompt, negative_terms) == steered_prompt
    options = GenerationOptions(
        pasted_steering_text=format_steering_text(nag_level, negative_terms)
    )
    assert options.parse_pasted_steering(steered_prompt) == (nag_level, negative_terms)
    assert options.parse_pasted_steering("other") is None


def test_infotext_omits_private_options():
    check_options = CheckOptions("hulk", "client", "D:/works", endpoint="studio")
    fields = {
        key: value for key, value in GenerationOptions(check_options).to_infotext().items() if value
    }
    assert fields == {"Copyward characters": "hulk"}


@pytest.fixture
def output_filter(tmp_path):
    """An `OutputFilter` that flags any image whose top-left pixel is red."""
    (font_path := tmp_path / "font.ttf").write_bytes(ImageFont.load_default(10).font_bytes)
    checked_images = []

    def check_image(image):
        checked_images.append(image)
        return ReleaseDecision(
            "", is_released=image.getpixel((0, 0))[:3] != (255, 0, 0), verdict="flagged"
        )

    image_filter = OutputFilter(check_image, str(font_path))
    image_filter.checked_images = checked_images
    return image_filter


def test_filter_rechecks_modified_image(output_filter):
    output_filter.allow_image(image := render_benign_scene().convert("RGB"))
    assert (output_filter.filter_image(image) is image, output_filter.checked_images) == (True, [])
    image.paste("red", (0, 0, 1, 1))
    assert output_filter.is_placeholder(output_filter.filter_image(image))


def test_grid_filters_each_part(output_filter):
    (flagged_image := render_character("voltimo").convert("RGB")).paste("red", (0, 0, 1, 1))

    def build_grid(parts):
        grid = parts[0].resize((flagged_image.width * len(parts), flagged_image.height))
        for index, part in enumerate(parts):
            grid.paste(part, (flagged_image.width * index, 0))
        return grid

    mixed_grid = output_filter.combine_images([flagged_image, render_benign_scene()], build_grid)
    assert not output_filter.is_placeholder(mixed_grid)
    assert output_filter.is_placeholder(mixed_grid.crop((0, 0, *flagged_image.size)))
    assert output_filter.is_placeholder(
        output_filter.combine_images([flagged_image, flagged_image], build_grid)
    )
    assert len(output_filter.checked_images) == 2


def test_wrapped_grid_is_checked_only_if_modified(output_filter):
    grid = output_filter.combine_images(
        [render_benign_scene()], lambda parts: parts[0].convert("RGB").resize((90, 30))
    )
    wrapped_grid = Image.new("RGB", (60, 60), "white")
    wrapped_grid.paste(grid, (0, 0))
    wrapped_grid.paste(grid, (-60, 30))
    assert (
        output_filter.filter_image(wrapped_grid) is wrapped_grid,
        len(output_filter.checked_images),
    ) == (True, 1)
    wrapped_grid.putpixel((59, 59), (0, 0, 0))
    output_filter.filter_image(wrapped_grid)
    assert len(output_filter.checked_images) == 2


def test_wrapper_is_thread_local_and_restored():
    host, return_values = SimpleNamespace(save=(save := lambda: "saved")), []
    with pytest.raises(KeyError), wrap_function(host, "save", lambda original: "wrapped"):  # noqa: PT012
        (other_thread := threading.Thread(target=lambda: return_values.append(host.save()))).start()
        other_thread.join()
        return_values.append(host.save())
        raise KeyError
    assert (return_values, host.save) == (["saved", "wrapped"], save)


@pytest.fixture
def sandbox(tmp_path, config_writer):
    for directory in (
        "data/outputs/allowed",
        "data/outputs/has_link",
        "data/outputs-2",
        "works/sub",
    ):
        (tmp_path / directory).mkdir(parents=True)
    (tmp_path / "secret.png").touch()
    (tmp_path / "data/outputs/has_link/image.png").symlink_to(tmp_path / "secret.png")
    (tmp_path / "data/outputs/link").symlink_to(tmp_path / "works")
    config_writer("settings.toml", f"[libraries]\nStudio = '{tmp_path / 'works/sub'}'")
    return PathSandbox(
        WorkerConfig("cpu", str(tmp_path / "data"), str(tmp_path / "data/outputs"), True)
    )


@pytest.mark.parametrize(
    "path_text",
    [
        "",
        "/",
        "~",
        "outputs/..",
        "outputs-2",
        "outputs/has_link",
        "outputs/link",
        "outputs/link/../x",
    ],
)
def test_sandbox_rejects_outside_paths(sandbox, path_text):
    for resolve_path in (sandbox.resolve_readable_path, sandbox.resolve_writable_path):
        with pytest.raises(CopywardError, match="is shared"):
            resolve_path(path_text)


def test_sandbox_allows_outputs_and_read_only_libraries(sandbox, tmp_path):
    assert (
        sandbox.resolve_writable_path(' "outputs/allowed/new" ')
        == tmp_path / "data/outputs/allowed/new"
    )
    assert sandbox.resolve_readable_path("studio") == tmp_path / "works/sub"
    with pytest.raises(CopywardError, match="is shared"):
        sandbox.resolve_writable_path(str(tmp_path / "works/sub"))
