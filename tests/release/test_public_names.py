"""Every name of the last release still exists, in the same position."""

import json
from pathlib import Path

import pytest

from copyward.tests.release.public_names import collect_public_names, find_breaking_changes


def test_released_names_still_exist():
    released = json.loads(Path(__file__).with_name("public_names.json").read_bytes())
    assert find_breaking_changes(released, collect_public_names()) == []


@pytest.mark.parametrize(
    ("current", "expected"),
    [
        ({"flags": {"--a": None, "--new": None}, "order": ["x", "y", "new"]}, []),
        ({"flags": {"--b": None}, "order": ["x", "y"]}, ["/flags/--a"]),
        ({"flags": {"--a": None}, "order": ["x", "new", "y"]}, ["/order"]),
        ({"order": ["x"]}, ["/flags", "/order"]),
    ],
)
def test_only_additions_are_compatible(current, expected):
    assert find_breaking_changes({"flags": {"--a": None}, "order": ["x", "y"]}, current) == expected
