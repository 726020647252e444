"""Skip tests whose dependencies are not installed."""

import os

import pytest


def skip_except_in_ci(reason):
    """Skip the test with `reason`, or fail it if $CI is set."""
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)
