"""Saved workflows rely on each node's id, inputs, option values and output order."""

import json

from copyward.tests.release.public_names import collect_node_names, find_breaking_changes
from copyward.tests.support.hosts import REPOSITORY_ROOT


def test_nodes_keep_released_inputs_and_outputs(comfy):
    released = json.loads((REPOSITORY_ROOT / "tests/release/public_nodes.json").read_bytes())
    current = collect_node_names(comfy.get_object_info())
    assert find_breaking_changes(released, current) == []
