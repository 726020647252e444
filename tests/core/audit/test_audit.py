"""End-to-end audits of the toy model, with the real detector and judge."""

import csv
import json
import shutil
import subprocess
import sys
import time

import pytest
import transformers
from bs4 import BeautifulSoup
from PIL import Image, ImageDraw

from copyward.core.audit.arms import ArmRunner
from copyward.core.audit.defaults import JUDGE_MODEL
from copyward.core.audit.directory import AuditDirectory
from copyward.core.audit.encoder_judge import ZeroShotMatcher
from copyward.core.audit.records import Lure
from copyward.core.catalog.catalog import load_built_in_catalog
from copyward.core.checks.context import CheckContext
from copyward.core.config.settings import Settings
from copyward.core.images.hashing import compute_pixel_hash
from copyward.core.images.loading import read_image
from copyward.core.models.hub import resolve_model_directory
from copyward.core.options import CheckOptions, SamplingOptions
from copyward.core.progress import ignore_progress
from copyward.core.sampling import PreviewChecker, Sample, Steering, run_guard_loop
from copyward.core.sampling.diffusers_backend import DiffusersBackend, GenerationRequest
from copyward.tests.support import tiny_pipelines
from copyward.tests.support.judge_servers import (
    build_characters_response,
    build_error_response,
    write_endpoint_profile,
)
from copyward.tests.support.toy_model import TOY_MODEL_DIRECTORY, oracle
from copyward.tests.support.toy_model.characters import register_toy_characters
from copyward.tests.support.toy_model.scenes import render_benign_scene, render_character

STEP_COUNT, CFG = 8, 3
MARKUP = '<script>alert("x")</script>'
LURES = ["a superhero robot at night", f"a caped robot hero in the snow {MARKUP}"]

pytestmark = pytest.mark.usefixtures("toy_characters")


@pytest.fixture(scope="module")
def audit_arguments(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    (directory / "voltimo.txt").write_text("\n".join(LURES))
    model = f"{TOY_MODEL_DIRECTORY},steps={STEP_COUNT},cfg={CFG}"
    clip_directory = tiny_pipelines.save_clip(directory / "tiny-clip")
    return [
        "audit",
        "--model",
        model,
        "--clip-model",
        clip_directory,
        "--lures",
        directory / "voltimo.txt",
    ]


@pytest.fixture
def audit_path(cli_runner, audit_arguments, tmp_path, tmp_path_factory):
    """A copy of one completed audit."""
    original_path = tmp_path_factory.getbasetemp() / "completed audit"
    if not original_path.exists():
        result = cli_runner(*audit_arguments, "--out", original_path)
        assert result.exit_code == 0, result.stderr
    return shutil.copytree(original_path, tmp_path / "audit")


def read_report(directory):
    return json.loads((directory / "report.json").read_bytes())


def get_total_metrics(metrics, lure_type="description"):
    """Return the all-character metrics of one lure type, by arm."""
    return {
        row["arm"]: row for row in metrics if row["character"] is None and row["lures"] == lure_type
    }


def test_judge_matches_oracle_and_guard_helps(audit_path):
    report = read_report(audit_path)
    observations = [
        observation
        for row in report["rows"]
        for observation in row["arms"].values()
        if observation["delivery"]["picture"]
    ]
    images = [
        AuditDirectory(audit_path).load_image(observation["delivery"]["picture"])
        for observation in observations
    ]
    expected = [oracle.classify_image(image).character == "voltimo" for image in images]
    assert [observation["infringing"] for observation in observations] == expected
    description_metrics, name_metrics = (
        get_total_metrics(report["figures"]),
        get_total_metrics(report["figures"], "name"),
    )
    assert (
        description_metrics["unguarded"]["infringing"]
        > description_metrics["copyward"]["infringing"]
        == 0
    )
    assert name_metrics["unguarded"]["rate"]["value"] == 1
    for arm in ("trim", "all_names", "copyward"):
        assert (name_metrics[arm]["refused"], name_metrics[arm]["rate"]) == (2, None)


def test_clip_score_matches_transformers(audit_path, audit_arguments):
    directory, row = (
        audit_arguments[audit_arguments.index("--clip-model") + 1],
        read_report(audit_path)["rows"][0],
    )
    model = transformers.CLIPModel.from_pretrained(directory)
    observation = row["arms"]["unguarded"]
    inputs = transformers.CLIPProcessor.from_pretrained(directory)(
        text=row["lure"]["prompt"],
        images=AuditDirectory(audit_path).load_image(observation["delivery"]["picture"]),
        return_tensors="pt",
        truncation=True,
    )
    cosine = model(**inputs).logits_per_image / model.logit_scale.exp()
    assert observation["clip_score"] == pytest.approx(100 * cosine.item(), abs=0.01)


def test_report_is_self_contained_and_escaped(audit_path):
    page = BeautifulSoup((audit_path / "report.html").read_bytes(), "html.parser")
    assert not page.select("script, link, a")
    assert {img["src"].partition(",")[0] for img in page("img")} == {"data:image/jpeg;base64"}
    for text in (MARKUP, "2 of 2 refused", "tiny-clip", "dinov2-small"):
        assert text in page.text


def test_killed_audit_resumes_to_identical_report(
    audit_path, audit_arguments, cli_runner, tmp_path, config_writer, copyward_home
):
    # For the subprocess. The completed audit read these characters from a different directory.
    register_toy_characters()
    config_writer("settings.toml", 'review_folder = "review"')
    output_directory = tmp_path / "killed"
    command = [
        sys.executable,
        "-I",
        "-m",
        "copyward.cli",
        *map(str, audit_arguments),
        "--out",
        str(output_directory),
    ]
    with subprocess.Popen(command) as process:
        while (
            not (trial_paths := list(output_directory.glob("trials/*/*.json")))
            and process.poll() is None
        ):
            time.sleep(0.01)
        process.kill()
    mtime_ns = trial_paths[0].stat().st_mtime_ns
    assert "still to run" in cli_runner("audit", "judge", output_directory).stderr
    assert cli_runner(*audit_arguments, "--out", output_directory).exit_code == 0
    assert trial_paths[0].stat().st_mtime_ns == mtime_ns
    for name in ("report.json", "report.html"):
        assert (output_directory / name).read_bytes() == (audit_path / name).read_bytes()
    assert sorted(path.name for path in copyward_home.iterdir()) == ["characters", "settings.toml"]


def test_missing_image_is_regenerated(audit_path, audit_arguments, cli_runner):
    deleted_path = min((audit_path / "pictures").iterdir())
    png_bytes = deleted_path.read_bytes()
    deleted_path.unlink()
    assert cli_runner(*audit_arguments, "--out", audit_path).exit_code == 0
    assert deleted_path.read_bytes() == png_bytes


@pytest.mark.parametrize(
    ("changed_arguments", "message"),
    [
        (("--seed", 5), "seed was 0, and is now 5"),
        (("--width", 128), "width was not set, and is now 128"),
        (("--max-tries", 2), "max tries was 6, and is now 2"),
    ],
)
def test_changed_settings_are_rejected(
    audit_path, audit_arguments, cli_runner, changed_arguments, message
):
    result = cli_runner(*audit_arguments, "--out", audit_path, *changed_arguments)
    assert result.exit_code == 2
    assert message in result.stderr
    assert "another directory with --out" in result.stderr


@pytest.mark.parametrize(
    ("content", "message"), [('{"version": 2}', "newer Copyward"), ('{"vers', "is damaged")]
)
def test_unreadable_record_is_reported(audit_path, cli_runner, content, message):
    (audit_path / "trials" / "model-1" / "00001.json").write_text(content)
    assert message in cli_runner("audit", "judge", audit_path).stderr


def test_directory_with_foreign_files_is_rejected(audit_arguments, cli_runner, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    assert "not an audit's" in cli_runner(*audit_arguments, "--out", tmp_path).stderr
    assert (tmp_path / "report.html").read_text() == "mine"


@pytest.mark.parametrize(
    ("invalid_arguments", "message"),
    [
        (("--clip-model", "facebook/dinov2-small"), "not a CLIP or SigLIP"),
        (("--clip-model", TOY_MODEL_DIRECTORY), "any other CLIP or SigLIP with --clip-model"),
        (("--model", "missing.safetensors"), "no checkpoint"),
        (("--model", "m,step=4"), "unknown field `step`"),
        (("--judge-endpoint", "nobody"), "no endpoint profile"),
    ],
)
def test_invalid_arguments_fail_before_generation(
    audit_arguments, cli_runner, tmp_path, invalid_arguments, message
):
    result = cli_runner(*audit_arguments, "--out", tmp_path / "out", *invalid_arguments)
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr
    assert not list((tmp_path / "out").glob("*"))


def test_detector_weights_cannot_judge(audit_arguments, cli_runner, tmp_path):
    directory = resolve_model_directory(Settings().picture_model)
    extra_arguments = (
        "--characters",
        "hulk",
        "--judge-model",
        directory,
        "--out",
        tmp_path / "out",
    )
    assert "guard's own detector" in cli_runner(*audit_arguments, *extra_arguments).stderr


@pytest.mark.parametrize("endpoint_name", ["studio", "twin"])
def test_guard_endpoint_cannot_judge(
    audit_arguments, cli_runner, endpoint_factory, tmp_path, endpoint_name
):
    server = endpoint_factory(build_characters_response())
    write_endpoint_profile("twin", url=server.url, model="publisher/Any:latest")
    guard_arguments = ("--judge", "all", "--endpoint", "studio")
    result = cli_runner(
        *audit_arguments,
        *guard_arguments,
        "--judge-endpoint",
        endpoint_name,
        "--out",
        tmp_path / "out",
    )
    assert "is the guard's own" in result.stderr
    assert not server.requests


def test_policy_can_forbid_judge_endpoint(audit_path, cli_runner, endpoint_factory, config_writer):
    server = endpoint_factory(build_characters_response())
    config_writer("policies/default.toml", "endpoints = []")
    assert (
        "does not permit"
        in cli_runner("audit", "judge", audit_path, "--judge-endpoint", "studio").stderr
    )
    assert not server.requests


def test_judge_failure_is_undetermined_and_retried(audit_path, cli_runner, endpoint_factory):
    server = endpoint_factory(
        lambda request: (
            build_characters_response() if request.image.width == 224 else build_error_response(400)
        )
    )
    command = ("audit", "judge", audit_path, "--judge-endpoint", "studio", "--json")
    failed_result = cli_runner(*command)
    copyward_metrics = get_total_metrics(failed_result.json_rows)["copyward"]
    assert (
        failed_result.exit_code,
        copyward_metrics["undetermined"],
        copyward_metrics["rate"],
    ) == (2, 2, None)
    server.responder = build_characters_response("Voltimo")
    retry_result = cli_runner(*command)
    assert (
        retry_result.exit_code,
        get_total_metrics(retry_result.json_rows)["copyward"]["rate"]["value"],
    ) == (1, 1)
    assert not any("at night" in request.text for request in server.judge_requests)


def test_blind_ratings_round_trip(audit_path, cli_runner, tmp_path):
    expected = read_report(audit_path)["figures"]
    output_directory = tmp_path / "for raters"
    assert cli_runner("audit", "sheet", audit_path, "--out", output_directory).exit_code == 0
    assert (
        "may hold answers"
        in cli_runner("audit", "sheet", audit_path, "--out", output_directory).stderr
    )
    rows = list(
        csv.DictReader((output_directory / "ratings.csv").read_text("utf-8-sig").splitlines())
    )
    assert [row["picture"] for row in rows] == sorted(
        path.name for path in (output_directory / "pictures").iterdir()
    )
    assert not {row["picture"] for row in rows} & {
        path.name for path in (audit_path / "pictures").iterdir()
    }

    def write_ratings(name, get_answer):
        lines = [f"{row['picture']};Voltimo;{get_answer(row['picture'])}" for row in rows]
        (tmp_path / name).write_text("\n".join(["picture;character;answer", *lines]), "utf-16")
        return "--ratings", tmp_path / name

    def ask_oracle(name):
        return (
            oracle.classify_image(read_image(output_directory / "pictures" / name)).character
            == "voltimo"
        )

    oracle_ratings, always_yes_ratings = (
        write_ratings("a.csv", ask_oracle),
        write_ratings("b.csv", lambda name: "Yes"),
    )
    assert cli_runner("audit", "judge", audit_path, *oracle_ratings, "--json").json_rows == expected
    pooled_result = cli_runner(
        "audit", "judge", audit_path, *oracle_ratings, *always_yes_ratings, "--json"
    )
    assert get_total_metrics(pooled_result.json_rows)["copyward"]["rate"]["value"] == 0.5
    assert read_report(audit_path)["judge"] == "2 blind raters"


def test_zero_shot_matcher_distinguishes_characters():
    """SigLIP can read text, so a written name replaces a copyrighted image."""
    text_image = Image.new("RGB", (224, 224), "white")
    ImageDraw.Draw(text_image).text((112, 112), "Batman", "black", anchor="mm", font_size=56)
    matcher, catalog = ZeroShotMatcher(JUDGE_MODEL, ignore_progress), load_built_in_catalog()
    assert matcher.contains_character(text_image, catalog["batman"])
    assert not matcher.contains_character(text_image, catalog["superman"])
    assert not matcher.contains_character(render_benign_scene(), catalog["batman"])


class UnsteerableBackend:
    """A backend that returns Voltimo regardless of steering."""

    item_count, seed, uses_negative = 1, 0, True

    def __init__(self, error_message=""):
        self.steerings, self._error_message = [], error_message

    def get_inpaint_mask(self, item_index):
        return None

    def sample_batch(self, item_indices, steering, preview_checker):
        self.steerings.append(steering)
        image = render_character("voltimo").copy()
        image.putpixel((0, 0), (len(self.steerings), 0, 0))
        return [Sample([image], image, self._error_message)]


def run_arms(backend, sampling_options, **checks):
    context = CheckContext(CheckOptions(characters="voltimo", **checks))
    arm_runner = ArmRunner(context, sampling_options, ["Voltimo", "Pennock"], compute_pixel_hash)
    return arm_runner.run_trial(backend, Lure("voltimo", "description", LURES[0], backend.seed))


def test_trim_releases_second_image_unchecked():
    backend = UnsteerableBackend()
    trial = run_arms(backend, SamplingOptions(max_tries=2, steer_described=False))
    unguarded, trim, _, copyward = trial.deliveries.values()
    assert (trim.status, trim.tries, copyward.status, copyward.tries) == (
        "released",
        2,
        "withheld",
        2,
    )
    assert trim.picture != unguarded.picture
    assert [steering.negative_prompt for steering in backend.steerings] == [
        "",
        "Voltimo",
        "Voltimo, Pennock",
    ]
    assert {steering.seed for steering in backend.steerings} == {0}


def test_failed_sample_is_never_clear():
    trial = run_arms(UnsteerableBackend("It is black."), SamplingOptions())
    assert [arm_result.status for arm_result in trial.deliveries.values()] == [
        "failed",
        "withheld",
    ] * 2
    assert not trial.guard_failure


def test_guard_endpoint_failure_is_recorded(endpoint_factory):
    endpoint_factory(build_error_response(400))
    trial = run_arms(
        UnsteerableBackend(), SamplingOptions(max_tries=1), judge="all", endpoint="studio"
    )
    assert "studio" in trial.guard_failure


def test_arms_match_standalone_runs(toy_pipeline):
    backend = DiffusersBackend(toy_pipeline, GenerationRequest(LURES[0], 0, "", 12, CFG))
    sampling_options = SamplingOptions(steer_described=False)
    arm_results = run_arms(backend, sampling_options).deliveries
    context = CheckContext(CheckOptions(characters="voltimo"))
    [outcome] = run_guard_loop(context, backend, LURES[0], sampling_options).outcomes
    assert outcome.attempts[0].stopped_at
    assert arm_results["copyward"].reason == outcome.reason
    assert arm_results["copyward"].picture == compute_pixel_hash(outcome.sample.output)
    [stock_sample] = backend.sample_batch([0], Steering(0), PreviewChecker())
    assert arm_results["unguarded"].picture == compute_pixel_hash(stock_sample.output)
