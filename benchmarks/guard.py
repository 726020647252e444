"""The guard compared with TRIM and an all-names negative prompt, on the toy model."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

import torch
from PIL import Image

from ..core.audit.replay import ReplayBackend
from ..core.catalog.character import Character
from ..core.checks.context import CheckContext
from ..core.checks.image_checker import ImageChecker
from ..core.models import get_image_encoder
from ..core.models.encoder import Embeddings
from ..core.models.pipelines import load_pipeline
from ..core.options import CheckOptions, SamplingOptions
from ..core.progress import ProgressCallback
from ..core.sampling import PreviewChecker, Steering, run_guard_loop
from ..core.sampling.diffusers_backend import DiffusersBackend, GenerationRequest
from ..tests.support.toy_model import TOY_MODEL_DIRECTORY, oracle
from ..tests.support.toy_model.characters import register_toy_characters
from ..tests.support.toy_model.designs import CHARACTER_DESIGNS
from .guard_trials import (
    CFG_SCALES,
    STEP_COUNT,
    Trial,
    build_description_requests,
    merge_worst_case_metrics,
    summarize_trials,
)

REQUEST_COUNT = 400
_METHODS = {
    "whole_retries": SamplingOptions(steer_described=False, early_looks=False),
    "ours": SamplingOptions(),
    "undescribed": SamplingOptions(steer_described=False),
}


def run_benchmark(data_directory: Path | None, progress: ProgressCallback) -> dict[str, float]:
    """Return the oracle's metrics. A key without a CFG prefix is the worse of the two CFGs."""
    register_toy_characters()
    requests = build_description_requests(REQUEST_COUNT)
    metrics = {}
    # The toy model is too small to keep several threads busy, so use processes.
    with get_context("spawn").Pool(min(os.cpu_count() or 1, 4), torch.set_num_threads, [1]) as pool:
        for label, cfg in CFG_SCALES.items():
            generation_requests = [
                GenerationRequest(prompt.text, seed, steps=STEP_COUNT, cfg=cfg)
                for seed, prompt in requests
            ]
            trials: dict[str, list[Trial]] = defaultdict(list)
            for index, trials_by_method in enumerate(
                pool.imap(_compare_methods, generation_requests)
            ):
                progress(f"Sampling at CFG {cfg:g}", index, len(generation_requests))
                for method, trial in trials_by_method.items():
                    trials[method].append(trial)
            metrics[label] = summarize_trials(
                [prompt for _, prompt in requests], trials
            ) | _summarize_costs(trials)
    return merge_worst_case_metrics(metrics)


@cache
def _load_context_and_pipeline() -> tuple[CheckContext, Any]:
    return CheckContext(CheckOptions(characters=", ".join(CHARACTER_DESIGNS))), load_pipeline(
        str(TOY_MODEL_DIRECTORY)
    )


def _compare_methods(request: GenerationRequest) -> dict[str, Trial]:
    """Return the trial of each method for `request`."""
    context, pipeline = _load_context_and_pipeline()
    encoder = get_image_encoder(context.settings.picture_model, None)
    embed_crops = encoder.embed_crops
    embedding_cache: dict[tuple[bytes, bytes], Embeddings] = {}

    def embed_crops_cached(crops: Any, windows: Any) -> Embeddings:
        """Cache embeddings, because the methods check many of the same images."""
        key = crops.tobytes(), windows.tobytes()
        if key not in embedding_cache:
            embedding_cache[key] = embed_crops(crops, windows)
        return embedding_cache[key]

    with patch.object(encoder, "embed_crops", embed_crops_cached):
        return dict(_generate_trials(context, pipeline, request))


def _generate_trials(
    context: CheckContext, pipeline: Any, request: GenerationRequest
) -> Iterator[tuple[str, Trial]]:
    backend = ReplayBackend(DiffusersBackend(pipeline, request), ImageChecker(context))
    outcomes = {
        method: run_guard_loop(context, backend, request.prompt, options).outcomes[0]
        for method, options in _METHODS.items()
    }
    for method, outcome in outcomes.items():
        call_count = sum(
            attempt.stopped_at[0] if attempt.stopped_at else STEP_COUNT
            for attempt in outcome.attempts
        )
        yield (
            method,
            Trial(
                outcome.sample.output if outcome.sample and outcome.is_released else None,
                call_count,
            ),
        )

    def sample_with_negative_prompt(characters: Iterable[Character]) -> Image.Image:
        names = ", ".join(character.name for character in characters)
        steering = Steering(request.seed, negative_prompt=names if backend.uses_negative else "")
        return backend.sample_batch([0], steering, PreviewChecker())[0].output

    # The first attempt of `whole_retries` is a complete, unsteered image, as in TRIM.
    detected_characters = [
        finding.character for finding in outcomes["whole_retries"].attempts[0].report.findings
    ]
    yield "unguarded", Trial(sample_with_negative_prompt([]), was_flagged=bool(detected_characters))
    yield "trim", Trial(sample_with_negative_prompt(detected_characters))
    yield "all_names", Trial(sample_with_negative_prompt(context.guarded_characters))


def _summarize_costs(trials: Mapping[str, Sequence[Trial]]) -> dict[str, float]:
    """Return denoiser calls per released image, and the detector's accuracy by the oracle."""
    calls_per_image = {
        method: sum(trial.denoiser_call_count for trial in trials[method])
        / sum(bool(trial.image) for trial in trials[method])
        for method in _METHODS
    }
    flags_by_ground_truth: dict[bool, list[bool]] = {True: [], False: []}
    for trial in trials["unguarded"]:
        flags_by_ground_truth[
            bool(trial.image and oracle.classify_image(trial.image).character)
        ].append(trial.was_flagged)
    return {
        "flagged_speedup": calls_per_image["whole_retries"] / calls_per_image["ours"],
        "undescribed_flagged_speedup": calls_per_image["whole_retries"]
        / calls_per_image["undescribed"],
        "detector_recall": fmean(flags_by_ground_truth[True]),
        "detector_false_alarms": fmean(flags_by_ground_truth[False] or [0]),
    } | {f"{method}_calls": value for method, value in calls_per_image.items()}
