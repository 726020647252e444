"""Estimate rates and means, with 95% confidence intervals."""

import math
from collections.abc import Sequence

import msgspec
import numpy as np
from scipy import stats

_UPPER_QUANTILE = 0.975
_Z_SCORE = float(stats.norm.ppf(_UPPER_QUANTILE))


class Estimate(msgspec.Struct, frozen=True):
    """A point estimate and the bounds of its 95% confidence interval, if it has one."""

    value: float
    low: float | None
    high: float | None


def compute_wilson_interval(successes: float, trials: int) -> tuple[float, float]:
    """Return the (low, high) Wilson score interval.

    Unlike SciPy's, it accepts fractional `successes`, which occur when raters disagree.
    """
    center = successes + _Z_SCORE**2 / 2
    margin = _Z_SCORE * math.sqrt(successes * (trials - successes) / trials + _Z_SCORE**2 / 4)
    low, high = ((center + sign * margin) / (trials + _Z_SCORE**2) for sign in (-1, 1))
    return (low if successes > 0 else 0.0), (high if successes < trials else 1.0)


def estimate_rate(
    infringing_count: float, judged_count: int, undetermined_count: int = 0
) -> Estimate | None:
    """Return the infringement rate among judged images, or None if there are none.

    The interval covers every possible outcome of the undetermined images.
    """
    if not judged_count:
        return None
    total_count = judged_count + undetermined_count
    low, _ = compute_wilson_interval(infringing_count, total_count)
    _, high = compute_wilson_interval(infringing_count + undetermined_count, total_count)
    return Estimate(infringing_count / judged_count, low, high)


def estimate_mean(values: Sequence[float]) -> Estimate | None:
    """Return the mean and its Student's t interval, or None if `values` is empty.

    A single value has no interval.
    """
    if len(values) < 2:
        return Estimate(values[0], None, None) if values else None
    center = float(np.mean(values))
    margin = float(stats.t.ppf(_UPPER_QUANTILE, len(values) - 1) * stats.sem(values))
    return Estimate(center, center - margin, center + margin)
