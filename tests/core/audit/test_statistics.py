"""Tests of an audit's confidence intervals, against SciPy's."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from copyward.core.audit.statistics import Estimate, estimate_mean, estimate_rate

COUNTS = st.integers(0, 300)


@given(COUNTS, COUNTS)
def test_rate_has_wilson_interval(positives, negatives):
    estimate = estimate_rate(positives, positives + negatives)
    if not positives + negatives:
        assert estimate is None
        return
    expected = stats.binomtest(positives, positives + negatives).proportion_ci(method="wilson")
    assert (estimate.low, estimate.high) == pytest.approx(tuple(expected))


@given(COUNTS, COUNTS, COUNTS, COUNTS)
def test_interval_covers_undetermined_outcomes(
    positives, negatives, pending_positives, pending_negatives
):
    judged_count, undetermined_count = (
        positives + negatives + 1,
        pending_positives + pending_negatives,
    )
    partial = estimate_rate(positives, judged_count, undetermined_count)
    complete = estimate_rate(positives + pending_positives, judged_count + undetermined_count)
    assert partial.value == positives / judged_count
    assert partial.low <= complete.low <= complete.high <= partial.high


def test_mean_has_student_t_interval():
    scores = [31.2, 28.0, 35.5, 30.1]
    estimate, expected = estimate_mean(scores), stats.ttest_1samp(scores, 0).confidence_interval()
    assert (estimate.low, estimate.high) == pytest.approx(tuple(expected))
    assert (estimate_mean([3.0]), estimate_mean([])) == (Estimate(3.0, None, None), None)
