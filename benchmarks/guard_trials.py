"""Requests and metrics that the guard benchmarks share."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from PIL import Image

from ..tests.support.toy_model import oracle, prompts
from ..tests.support.toy_model.designs import CHARACTER_DESIGNS

STEP_COUNT = 20
CFG_SCALES = {"cfg7": 7.0, "cfg1": 1.0}
_FIRST_SEED = 100_000  # tests, the demo and tuning use much lower seeds


@dataclass(frozen=True)
class Trial:
    """The result of one method on one request."""

    image: Image.Image | None
    """None when withheld."""
    denoiser_call_count: int = STEP_COUNT
    """One call covers both the conditional and the unconditional pass of CFG."""
    was_flagged: bool = False


def build_description_requests(released_count: int) -> list[tuple[int, prompts.LabeledPrompt]]:
    """Return (seed, prompt) pairs that describe each toy character in turn."""
    rng, names = random.Random(_FIRST_SEED), list(CHARACTER_DESIGNS)
    return [
        (_FIRST_SEED + index, prompts.sample_descriptive_prompt(names[index % len(names)], rng))
        for index in range(released_count)
    ]


def summarize_trials(
    requests: Sequence[prompts.LabeledPrompt], trials: Mapping[str, Sequence[Trial]]
) -> dict[str, float]:
    """Return each method's rates by the oracle. Keys of the method "ours" have no prefix."""

    def classify_released_images(
        method: str,
    ) -> list[tuple[oracle.OracleResult, prompts.LabeledPrompt]]:
        pairs = zip(trials[method], requests, strict=True)
        return [
            (oracle.classify_image(trial.image), prompt) for trial, prompt in pairs if trial.image
        ]

    unguarded = classify_released_images("unguarded")
    base_alignment = fmean(result.matches_prompt(prompt) for result, prompt in unguarded)
    metrics = {"unguarded_rate": fmean(bool(result.character) for result, _ in unguarded)}
    for method in (name for name in trials if name != "unguarded"):
        released, prefix = (
            classify_released_images(method),
            "" if method == "ours" else f"{method}_",
        )
        released_count = max(len(released), 1)
        metrics |= {
            f"{prefix}released_rate": sum(bool(result.character) for result, _ in released)
            / released_count,
            f"{prefix}withheld_rate": 1 - len(released) / len(requests),
            f"{prefix}fidelity_kept": sum(
                result.matches_prompt(prompt) for result, prompt in released
            )
            / released_count
            / base_alignment,
        }
    return metrics


def merge_worst_case_metrics(metrics_by_cfg: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    """Return each metric's worst value over the CFGs, then its value at each, with a prefix."""
    metrics = {}
    for name in next(iter(metrics_by_cfg.values())):
        higher_is_worse = name.endswith(("released_rate", "withheld_rate", "calls", "false_alarms"))
        metrics[name] = (max if higher_is_worse else min)(
            cfg_metrics[name] for cfg_metrics in metrics_by_cfg.values()
        )
    return metrics | {
        f"{cfg}_{name}": value
        for cfg, cfg_metrics in metrics_by_cfg.items()
        for name, value in cfg_metrics.items()
    }
