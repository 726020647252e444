"""Collects the names that users' programs and workflows rely on, and compares two collections.

`public_names.json` and `public_nodes.json` hold the last release's.
"""

import dataclasses
import inspect
import typing

import msgspec
import typer

import copyward
from copyward.cli import app
from copyward.core.catalog.catalog import load_stock_catalog
from copyward.core.catalog.character import Character
from copyward.core.config.endpoints import EndpointProfile
from copyward.core.config.policies import Policy
from copyward.core.config.settings import Settings
from copyward.core.sampling.generation_log import LogEntry
from copyward.extension import generation_options
from copyward.tests.support.hosts import REPOSITORY_ROOT

# The attributes of the Python API's results that docs/python.md names, by class.
DOCUMENTED_ATTRIBUTES = {
    "PromptReport": "verdict reason characters described prompt",
    "PictureReport": "verdict reason characters findings copies",
    "Scores": "report matches",
    "Generated": "verdict reason picture characters seed steered_from",
    "Protected": "picture measures relevance mask",
    "ProtectedFile": "source output measures reason",
    "Verdict": "CLEAR FLAGGED UNDETERMINED",
}
# Node inputs that list the host's samplers or the user's files.
HOST_DEFINED_CHOICES = (
    *("sampler_name", "scheduler", "checkpoint", "image", "references", "works", "substitutes"),
    *("policy", "endpoint"),
)


def collect_public_names():
    """Return nested dictionaries, whose keys may grow, and lists, which may grow at the end."""
    infotext_keys = [
        generation_options.VERDICT_KEY,
        generation_options.REASON_KEY,
        generation_options.STEERING_KEY,
    ]
    stored_types = {"settings": Settings, "policy": Policy, "endpoint": EndpointProfile}
    stored_types |= {"character": Character, "log": LogEntry}
    return {
        "python": {name: _describe_python_name(name) for name in copyward.__all__},
        "commands": _describe_command(typer.main.get_command(app)),
        "webui_arguments": list(generation_options.SCRIPT_ARGUMENT_NAMES),
        "infotext_keys": dict.fromkeys(
            [*infotext_keys, *generation_options.GenerationOptions().to_infotext()]
        ),
        "stored_keys": {
            name: dict.fromkeys(field.encode_name for field in msgspec.structs.fields(struct))
            for name, struct in stored_types.items()
        },
        "templates": dict.fromkeys(
            sorted(f.name for f in REPOSITORY_ROOT.glob("workflows/*.json"))
        ),
        "catalog_ids": dict.fromkeys(character.id for character in load_stock_catalog()),
    }


def collect_node_names(object_info):
    """The same for Copyward's nodes, from ComfyUI's /object_info."""
    nodes = {}
    for node_id, node in object_info.items():
        if node_id.startswith("Copyward"):
            inputs = node["input"].get("required", {}) | node["input"].get("optional", {})
            nodes[node_id] = {
                "input_order": list(inputs),
                "inputs": {name: _describe_input(name, spec[0]) for name, spec in inputs.items()},
                "outputs": [*map(list, zip(node["output_name"], node["output"], strict=True))],
            }
    return nodes


def find_breaking_changes(released, current, path=""):
    """Return the path of each released name that is missing, has moved or has another value."""
    if isinstance(released, dict) and isinstance(current, dict):
        return [
            change
            for key, value in released.items()
            for change in (
                find_breaking_changes(value, current[key], f"{path}/{key}")
                if key in current
                else [f"{path}/{key}"]
            )
        ]
    if isinstance(released, list) and isinstance(current, list):
        current = current[: len(released)]
    return [] if released == current else [path]


def _describe_python_name(name):
    value = getattr(copyward, name)
    if name in DOCUMENTED_ATTRIBUTES:
        attributes = {*dir(value), *inspect.get_annotations(value)}
        return dict.fromkeys(a for a in DOCUMENTED_ATTRIBUTES[name].split() if a in attributes)
    if dataclasses.is_dataclass(value):
        hints = typing.get_type_hints(value)
        values = {name: dict.fromkeys(typing.get_args(hint)) for name, hint in hints.items()}
        return {"parameters": list(inspect.signature(value).parameters), "values": values}
    return list(inspect.signature(value).parameters) if inspect.isfunction(value) else None


def _describe_command(command):
    flags = [flag for p in command.params for flag in (*p.opts, *p.secondary_opts)]
    subcommands = getattr(command, "commands", {})
    return dict.fromkeys(flag for flag in flags if flag.startswith("-")) | {
        name: _describe_command(subcommand) for name, subcommand in subcommands.items()
    }


def _describe_input(name, input_type):
    if not isinstance(input_type, list):
        return input_type
    return {} if name in HOST_DEFINED_CHOICES else dict.fromkeys(input_type)
