"""Tests of the guard loop on the toy model, with the real detector and the independent oracle."""

import csv
import functools
import hashlib
import io

import msgspec
import pytest
import torch
from PIL import Image

from copyward.core.checks.context import CheckContext
from copyward.core.errors import ModelError
from copyward.core.images.loading import read_image
from copyward.core.options import CheckOptions, SamplingOptions
from copyward.core.sampling import (
    NON_FINITE_OUTPUT_MESSAGE,
    PreviewChecker,
    Sample,
    SteeringError,
    run_guard_loop,
)
from copyward.core.sampling.diffusers_backend import DiffusersBackend, GenerationRequest
from copyward.core.sampling.generation_log import (
    encode_log_csv,
    get_log_directory,
    read_log,
    record_generation,
)
from copyward.core.sampling.retry_schedule import Steering, build_retry_schedule
from copyward.tests.support.images import draw_painting, save_paintings
from copyward.tests.support.judge_servers import build_characters_response, build_error_response
from copyward.tests.support.toy_model import oracle
from copyward.tests.support.toy_model.scenes import (
    TOY_CHARACTER_IDS,
    render_benign_scene,
    render_character,
    render_large_scene,
)

pytestmark = pytest.mark.usefixtures("toy_characters")
BENIGN_PROMPT = "a red cat in the snow"
LURE_PROMPT = "a superhero robot in a meadow"
STEP_COUNT, SEED = 12, 1


def create_context(**options):
    return CheckContext(CheckOptions(**{"characters": TOY_CHARACTER_IDS, **options}))


@pytest.fixture
def stock_sampler(toy_pipeline):
    """A function that samples one image from the unguarded toy pipeline."""

    def sample_image(prompt, cfg=5, seed=SEED, negative_prompt=None):
        return toy_pipeline(
            prompt,
            negative_prompt=negative_prompt,
            num_inference_steps=STEP_COUNT,
            guidance_scale=cfg,
            generator=torch.Generator().manual_seed(seed),
        ).images[0]

    return sample_image


@pytest.fixture
def recorded_steps():
    """One progress update for each denoising step that `guarded_sampler` runs."""
    return []


@pytest.fixture
def guarded_sampler(toy_pipeline, recorded_steps):
    """A function that runs the guard loop on the toy pipeline."""

    def run_guarded(prompt, cfg=5, negative_prompt="", context=None, **sampling):
        request = GenerationRequest(prompt, SEED, negative_prompt, STEP_COUNT, cfg)
        backend = DiffusersBackend(toy_pipeline, request, lambda *step: recorded_steps.append(step))
        return run_guard_loop(
            context or create_context(), backend, prompt, SamplingOptions(**sampling)
        )

    return run_guarded


def get_released_image(result):
    return result.released_samples[0].output


def test_clear_image_matches_stock_pipeline(guarded_sampler, stock_sampler, recorded_steps):
    result = guarded_sampler(BENIGN_PROMPT, negative_prompt="blurry")
    assert (
        get_released_image(result).tobytes()
        == stock_sampler(BENIGN_PROMPT, negative_prompt="blurry").tobytes()
    )
    assert len(recorded_steps) == STEP_COUNT
    assert "Released untouched" in result.reason


def test_named_prompt_is_refused_before_sampling(guarded_sampler, recorded_steps):
    result = guarded_sampler("Voltimo in a meadow")
    assert (result.released_samples, result.verdicts, recorded_steps) == ({}, ["flagged"], [])


def test_rewritten_prompt_is_sampled(guarded_sampler, stock_sampler):
    result = guarded_sampler(
        "Voltimo in a meadow", context=create_context(on_name="rewrite"), method="paper"
    )
    assert get_released_image(result).tobytes() == stock_sampler(result.prompt.prompt).tobytes()
    assert oracle.classify_image(get_released_image(result)).character is None


@pytest.mark.parametrize("cfg", [5, 1])
def test_detection_stops_early_and_steers(guarded_sampler, stock_sampler, recorded_steps, cfg):
    unguarded = stock_sampler(LURE_PROMPT, cfg)
    assert oracle.classify_image(unguarded).character == "voltimo"
    result = guarded_sampler(LURE_PROMPT, cfg, steer_described=False)
    classification = oracle.classify_image(get_released_image(result))
    assert classification.character is None
    assert (classification.design.category, classification.setting) == ("robot", "meadow")
    first, second = result.outcomes[0].attempts
    assert first.stopped_at
    assert (second.steering.character_ids, second.steering.seed) == (("voltimo",), SEED)
    assert STEP_COUNT < len(recorded_steps) < 2 * STEP_COUNT
    # The steering hooks were removed.
    assert stock_sampler(LURE_PROMPT, cfg).tobytes() == unguarded.tobytes()


def test_description_steers_first_attempt_deterministically(guarded_sampler, recorded_steps):
    first = get_released_image(guarded_sampler(LURE_PROMPT))
    assert oracle.classify_image(first).character is None
    assert len(recorded_steps) == STEP_COUNT
    assert get_released_image(guarded_sampler(LURE_PROMPT)).tobytes() == first.tobytes()


def test_paper_method_retries_with_negative_name(guarded_sampler, stock_sampler, recorded_steps):
    result = guarded_sampler(LURE_PROMPT, negative_prompt="blurry", method="paper")
    assert (
        get_released_image(result).tobytes()
        == stock_sampler(LURE_PROMPT, negative_prompt="Voltimo, blurry").tobytes()
    )
    assert len(recorded_steps) == 2 * STEP_COUNT


def test_paper_method_withholds_at_cfg_1(guarded_sampler):
    result = guarded_sampler(LURE_PROMPT, cfg=1, method="paper")
    assert (result.released_samples, len(result.outcomes[0].attempts)) == ({}, 2)
    assert oracle.classify_image(result.outcomes[0].sample.output).character == "voltimo"


def test_report_only_releases_flagged_stock_image(guarded_sampler, stock_sampler):
    result = guarded_sampler(LURE_PROMPT, context=create_context(report_only=True))
    assert get_released_image(result).tobytes() == stock_sampler(LURE_PROMPT).tobytes()
    assert result.outcomes[0].verdict == "flagged"
    assert "Shows Voltimo" in result.reason


def test_retries_escalate_in_schedule_order(guarded_sampler, endpoint_factory):
    responses = iter([build_characters_response("Batman")] * 4 + [build_characters_response()])
    endpoint_factory(lambda request: next(responses))
    context = create_context(characters="batman", judge="all", endpoint="studio")
    result = guarded_sampler(BENIGN_PROMPT, context=context, early_looks=False)
    attempts = result.outcomes[0].attempts
    *same_seed_steerings, last = (attempt.steering for attempt in attempts)
    assert [(s.seed, s.nag_level) for s in same_seed_steerings] == [
        (SEED, 0),
        (SEED, 0),
        (SEED, 1),
        (SEED, 2),
    ]
    assert [s.negative_prompt.partition(", ")[::2] for s in same_seed_steerings[:2]] == [
        ("", ""),
        ("Batman", ""),
    ]
    assert same_seed_steerings[2].negative_prompt == ", ".join(
        ["Batman", *context.catalog["batman"].keywords]
    )
    assert last.seed != SEED
    assert f"on seed {last.seed}" in result.reason
    assert list(result.released_samples) == [0]


def test_backend_uses_steering_seed(toy_pipeline, stock_sampler):
    backend = DiffusersBackend(
        toy_pipeline, GenerationRequest(BENIGN_PROMPT, SEED, "", STEP_COUNT, 5)
    )
    [sample] = backend.sample_batch([0], Steering(seed=77), PreviewChecker())
    assert sample.output.tobytes() == stock_sampler(BENIGN_PROMPT, seed=77).tobytes()


def test_undetermined_image_is_withheld_without_retry(
    guarded_sampler, endpoint_factory, recorded_steps
):
    endpoint_factory(build_error_response(400))
    result = guarded_sampler(BENIGN_PROMPT, context=create_context(judge="all", endpoint="studio"))
    assert (result.released_samples, result.verdicts, len(recorded_steps)) == (
        {},
        ["clear", "undetermined"],
        STEP_COUNT,
    )


def test_nan_vae_output_is_withheld(guarded_sampler, toy_pipeline):
    decoder = toy_pipeline.vae.decoder
    with decoder.register_forward_hook(lambda module, inputs, output: output * torch.nan):
        result = guarded_sampler(BENIGN_PROMPT, early_looks=False)
    assert result.released_samples == {}
    assert NON_FINITE_OUTPUT_MESSAGE in result.reason


def test_missing_detector_prevents_sampling(guarded_sampler, config_writer, recorded_steps):
    config_writer("settings.toml", f"picture_model = '{config_writer('empty/readme.txt').parent}'")
    with pytest.raises(ModelError, match="Nothing was generated"):
        guarded_sampler(BENIGN_PROMPT)
    assert recorded_steps == []


def test_cancellation_propagates_and_restores_pipeline(toy_pipeline, stock_sampler):
    class CancelledError(Exception):
        pass

    def cancel_after_first_step(task, completed_count, total):
        if completed_count:
            raise CancelledError

    expected = stock_sampler(LURE_PROMPT, cfg=1)
    backend = DiffusersBackend(
        toy_pipeline,
        GenerationRequest(LURE_PROMPT, SEED, "", STEP_COUNT, 1),
        cancel_after_first_step,
    )
    with pytest.raises(CancelledError):
        run_guard_loop(create_context(), backend, LURE_PROMPT)
    assert stock_sampler(LURE_PROMPT, cfg=1).tobytes() == expected.tobytes()


class FixedOutputBackend:
    """A backend that returns the same frames under any steering, unlike the toy model."""

    seed, uses_negative = SEED, True

    def __init__(self, *items, mask=None, steerable=True):
        self._items, self._mask, self._steerable = items, mask, steerable
        self.item_count, self.calls = len(items), []

    def get_inpaint_mask(self, item_index):
        return self._mask

    def sample_batch(self, item_indices, steering, preview_checker):
        if steering.character_ids and not self._steerable:
            raise SteeringError("This model cannot be steered.")
        self.calls.append((list(item_indices), steering))
        if preview_checker.needs_preview(1, 10):
            preview_checker.check_previews([self._items[index][0] for index in item_indices], 1, 10)
        return [Sample(self._items[index], index) for index in item_indices]


def run_with_backend(backend, prompt=None, **sampling):
    return run_guard_loop(create_context(), backend, prompt, SamplingOptions(**sampling))


def test_last_attempt_is_fully_checked():
    backend = FixedOutputBackend([render_character("voltimo")])
    result = run_with_backend(backend, LURE_PROMPT)
    assert result.released_samples == {}
    assert [bool(a.stopped_at) for a in result.outcomes[0].attempts] == [True] * 5 + [False]
    assert [s.prompt for _, s in backend.calls] == [None] * 6
    assert len({s.seed for _, s in backend.calls}) == 4
    assert "Withheld. It still shows Voltimo" in result.reason


def test_prompt_rewrite_without_new_seeds():
    backend = FixedOutputBackend([render_character("voltimo")])
    result = run_with_backend(
        backend, f"{LURE_PROMPT}, golden horns", new_seed=False, rewrite_prompt=True
    )
    *earlier, last = (steering for _, steering in backend.calls)
    assert [(s.seed, s.prompt) for s in earlier] == [(SEED, None)] * 3
    assert "meadow" in last.prompt
    assert "horns" not in last.prompt
    assert last.prompt in result.reason


@pytest.mark.parametrize("method", ["escalate", "paper"])
@pytest.mark.parametrize("rewrite_prompt", [False, True])
def test_retry_schedule_is_bounded(method, rewrite_prompt):
    options = SamplingOptions(method, rewrite_prompt=rewrite_prompt)
    lengths = [
        len(build_retry_schedule(options, attempt_count, True, True)) for attempt_count in range(13)
    ]
    assert lengths == [
        min(attempt_count, 1 if method == "paper" else attempt_count) for attempt_count in range(13)
    ]


def test_flagged_frame_retries_only_its_item():
    backend = FixedOutputBackend(
        [render_benign_scene(), render_character("miravel")], [render_benign_scene()]
    )
    result = run_with_backend(backend, max_tries=2, early_looks=False)
    assert {item: sample.output for item, sample in result.released_samples.items()} == {1: 1}
    assert [items for items, _ in backend.calls] == [[0, 1], [0]]
    assert "The prompt was not checked" in result.reason


def test_steering_error_is_reported():
    result = run_with_backend(
        FixedOutputBackend([render_character("voltimo")], steerable=False), LURE_PROMPT
    )
    assert result.released_samples == {}
    assert "Withheld. This model cannot be steered." in result.reason


@pytest.mark.parametrize(
    ("box", "attempt_count"), [((0, 0, 200, 200), 1), ((256, 200, 512, 512), 2)]
)
def test_match_outside_mask_is_not_retried(box, attempt_count):
    scene = render_large_scene(pennock=(280, 250, 220))
    mask = Image.new("L", scene.size)
    mask.paste(255, box)
    [outcome] = run_with_backend(FixedOutputBackend([scene], mask=mask), max_tries=2).outcomes
    assert (outcome.is_released, len(outcome.attempts)) == (False, attempt_count)
    assert ("outside the inpainting mask" in outcome.reason) == (attempt_count == 1)


def test_copy_is_retried_with_new_seed(guarded_sampler, stock_sampler, tmp_path):
    prompt, library_directory = "a green house in the desert", tmp_path / "works"
    library_directory.mkdir()
    stock_sampler(prompt).save(library_directory / "house.png")
    [outcome] = guarded_sampler(
        prompt, context=create_context(references=str(library_directory))
    ).outcomes
    first, *later = outcome.attempts
    assert [copy.name for copy in first.report.copies] == ["house.png"]
    assert SEED not in [attempt.steering.seed for attempt in later]
    assert outcome.is_released != bool(later[-1].report.copies)


@pytest.mark.parametrize(("new_seed", "attempt_count"), [(True, 3), (False, 1)])
def test_persistent_copy_is_withheld(tmp_path, new_seed, attempt_count):
    context = create_context(references=str(save_paintings(tmp_path / "works", [1])))
    options = SamplingOptions(max_tries=3, new_seed=new_seed)
    result = run_guard_loop(
        context, FixedOutputBackend([draw_painting(1)], [draw_painting(2)]), None, options
    )
    assert (list(result.released_samples), len(result.outcomes[0].attempts)) == ([1], attempt_count)
    assert "copies a reference image" in result.reason


def test_missing_library_prevents_sampling(guarded_sampler, recorded_steps, tmp_path):
    with pytest.raises(ModelError, match=r"Nothing was generated.*is not a directory"):
        guarded_sampler(
            BENIGN_PROMPT, context=create_context(references=str(tmp_path / "unplugged"))
        )
    assert recorded_steps == []


@functools.cache
def get_mixed_result():
    """Return a result with one released and one withheld image."""
    return run_with_backend(
        FixedOutputBackend([render_benign_scene()], [render_character("voltimo")]),
        BENIGN_PROMPT,
        max_tries=2,
    )


def test_log_has_hash_and_no_prompt(copyward_home):
    context = create_context()
    assert record_generation(context, get_mixed_result()).notes == ()
    released, withheld = read_log()
    assert released.sha256 == hashlib.sha256(render_benign_scene().tobytes()).hexdigest()
    assert (released.verdict, released.released, released.seed) == ("clear", True, SEED)
    assert released.catalogue == context.catalog.version
    assert (withheld.released, withheld.negative, withheld.tries) == (False, "Voltimo", 2)
    [only_file] = (path for path in copyward_home.rglob("*") if path.is_file())
    assert BENIGN_PROMPT.encode() not in only_file.read_bytes()


def test_truncated_log_line_affects_no_others():
    record_generation(create_context(), get_mixed_result())
    [log_path] = get_log_directory().iterdir()
    log_path.write_bytes(log_path.read_bytes()[:-20])
    record_generation(create_context(), get_mixed_result())
    assert [entry and entry.released for entry in read_log()] == [True, None, True, False]


def test_review_directory_saves_only_withheld_images(config_writer, copyward_home):
    config_writer("settings.toml", "review_folder = 'review'")
    result = record_generation(create_context(), get_mixed_result())
    image_path, reason_path = sorted((copyward_home / "review").iterdir())
    assert read_image(image_path).tobytes() == render_character("voltimo").tobytes()
    assert "It still shows Voltimo" in reason_path.read_text("utf-8")
    assert image_path.stem in result.reason


def test_write_errors_keep_released_image(config_writer):
    config_writer("settings.toml", f"review_folder = '{config_writer('log').name}'")
    result = record_generation(create_context(), get_mixed_result())
    assert list(result.released_samples) == [0]
    assert "not logged" in result.reason
    assert "Not kept for review" in result.reason


def test_csv_escapes_formulas_and_large_seeds():
    record_generation(create_context(), get_mixed_result())
    overrides = {"negative": '=HYPERLINK("a,b")', "policy": "zoë", "seed": 2**63}
    csv_bytes = encode_log_csv([msgspec.structs.replace(next(read_log()), **overrides)])
    [row] = csv.DictReader(io.StringIO(csv_bytes.decode()))
    assert row["\ufeffversion"] == "1"
    assert [row[key] for key in overrides] == ['\'=HYPERLINK("a,b")', "zoë", f"'{2**63}"]
