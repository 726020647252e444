"""Read named policies and merge them with the options of a run."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import msgspec

from ..catalog.catalog import Catalog, split_terms
from ..errors import CopywardError
from ..options import CheckOptions
from ..storage.files import (
    VersionedStruct,
    build_config_error,
    find_toml,
    get_config_directory,
    get_toml_stem,
    read_toml,
)
from ..storage.listing import list_entries
from ..storage.settings_directory import require_readable_tree
from ..storage.slugs import slugify_compact

DEFAULT_POLICY = "default"
DEFAULT_THRESHOLD = 0.5
_Threshold = Annotated[float, msgspec.Meta(gt=0, lt=1)]


class Policy(VersionedStruct, frozen=True, kw_only=True):
    """The schema of a file in the `policies` directory. docs/policies.md documents each field."""

    characters: tuple[str, ...] = ()
    licensed: tuple[str, ...] = ()
    threshold: _Threshold = DEFAULT_THRESHOLD
    thresholds: dict[str, _Threshold] = msgspec.field(default_factory=dict)
    libraries: tuple[str, ...] = ()
    endpoints: tuple[str, ...] = ()
    block_franchises: bool = False
    block_artists: bool = False
    allowed_artists: tuple[str, ...] = ()
    locked: bool = False


@dataclass(frozen=True)
class ResolvedPolicy:
    """The effective options and thresholds of one run."""

    options: CheckOptions
    """The run's options, after the overrides of any locked policy."""
    thresholds: dict[str, float]
    """The detection threshold of each guarded character id."""
    name: str = ""
    libraries: tuple[str, ...] = ()
    """Reference libraries, as names from `Settings.libraries` or as directory paths."""
    copy_threshold: float = DEFAULT_THRESHOLD
    locked: bool = False
    binding_policies: tuple[Policy, ...] = ()
    """The selected policy and any locked `default`."""
    licensed_ids: frozenset[str] = frozenset()
    """The ids that every one of `binding_policies` licenses."""
    notes: tuple[str, ...] = ()
    """Messages that tell the user which options a locked policy overrode."""

    @property
    def blocks_franchises(self) -> bool:
        """Whether a guarded franchise's title refuses a prompt."""
        return any(policy.block_franchises for policy in self.binding_policies)

    def blocks_artist(self, name: str) -> bool:
        """Return whether crediting the artist `name` refuses a prompt."""
        return any(
            slugify_compact(name) not in map(slugify_compact, policy.allowed_artists)
            for policy in self.binding_policies
            if policy.block_artists
        )


def get_policies_directory() -> Path:
    """Return the directory that contains the policy files."""
    return get_config_directory() / "policies"


def list_policy_files() -> dict[str, Path]:
    """Return the policy files by lowercase name.

    Names are looked up in this listing and never joined to a path, which prevents path traversal.
    """
    require_readable_tree(get_policies_directory())
    paths = list_entries(get_policies_directory())
    return {get_toml_stem(path).lower(): path for path in paths if get_toml_stem(path)}


def resolve_policy(options: CheckOptions, catalog: Catalog) -> ResolvedPolicy:
    """Merge `options` with the selected policy and with a locked `default` policy.

    A locked `default` applies to every run, so selecting another policy cannot bypass it.

    Raises:
        CopywardError: A policy is missing or invalid, the endpoint is missing or not permitted, or
            no character remains guarded.
    """
    policy_files = list_policy_files()
    name = options.policy.strip().lower() or (
        DEFAULT_POLICY if DEFAULT_POLICY in policy_files else ""
    )
    if name and name not in policy_files:
        raise CopywardError(
            f"There is no policy called “{options.policy}”. "
            f"Yours are: {', '.join(policy_files) or 'none'}. "
            f"Choose one of those, or add it to {get_policies_directory()}."
        )
    if options.uses_endpoint and not options.endpoint:
        raise CopywardError(
            "Asking a vision or language model needs an endpoint. Choose one of the profiles in "
            f"{get_config_directory() / 'endpoints.toml'}, or check locally."
        )
    paths = {stem: find_toml(get_policies_directory(), stem) for stem in (name, DEFAULT_POLICY)}
    policies = {stem: _read_policy(path, catalog) for stem, path in paths.items() if path}
    selected_policy = policies.get(name, Policy())
    requested_policy = msgspec.structs.replace(
        selected_policy,
        characters=split_terms(options.characters) or selected_policy.characters,
        threshold=options.threshold or selected_policy.threshold,
    )
    libraries = (options.references,) if options.references else selected_policy.libraries
    resolved = ResolvedPolicy(
        options,
        _resolve_thresholds(requested_policy, catalog),
        name,
        libraries,
        requested_policy.threshold,
        licensed_ids=catalog.select_ids(selected_policy.licensed),
    )
    for policy_name, policy in policies.items():
        if policy_name == name or policy.locked:
            resolved = replace(resolved, binding_policies=(*resolved.binding_policies, policy))
            _require_permitted_endpoint(options, policy, policy_name)
        if policy.locked:
            resolved = _apply_locked_policy(policy, policy_name, resolved, catalog)
    if not resolved.thresholds:
        raise CopywardError(
            "Every selected character is licensed, so nothing would be checked. Add others to "
            "`characters`, or remove some from `licensed` in the policy."
        )
    return resolved


def _read_policy(path: Path, catalog: Catalog) -> Policy:
    policy = read_toml(path, Policy)
    if misplaced_keys := sorted(policy.thresholds.keys() & set(Policy.__struct_fields__)):
        raise build_config_error(
            path, f"`{misplaced_keys[0]}` must come before the line [thresholds]"
        )
    try:
        catalog.select_ids([*policy.characters, *policy.licensed, *policy.thresholds])
    except CopywardError as error:
        raise CopywardError(f"{path} has a mistake: {error}") from error
    return policy


def list_policy_libraries() -> set[str]:
    """Return the libraries of all policies. An invalid policy is skipped here and fails on use."""
    names: set[str] = set()
    for path in list_policy_files().values():
        with contextlib.suppress(CopywardError):
            names.update(read_toml(path, Policy).libraries)
    return names


def _resolve_thresholds(policy: Policy, catalog: Catalog) -> dict[str, float]:
    """Return the threshold of each selected, unlicensed character id."""
    selected_ids: Iterable[str] = catalog.select_ids(policy.characters) or (
        character.id for character in catalog
    )
    licensed_ids = catalog.select_ids(policy.licensed)
    # The most specific entry is applied last, so a character's threshold overrides its owner's.
    entries = [(catalog.select_ids([term]), value) for term, value in policy.thresholds.items()]
    entries.sort(key=lambda entry: -len(entry[0]))
    overrides = {character_id: value for ids, value in entries for character_id in ids}
    return {
        character_id: overrides.get(character_id, policy.threshold)
        for character_id in sorted(selected_ids)
        if character_id not in licensed_ids
    }


def _require_permitted_endpoint(options: CheckOptions, policy: Policy, name: str) -> None:
    permitted_endpoints = {endpoint.casefold() for endpoint in policy.endpoints}
    if options.uses_endpoint and options.endpoint.casefold() not in permitted_endpoints:
        raise CopywardError(
            f"The policy “{name}” does not permit the endpoint “{options.endpoint}”, so nothing "
            "was sent. Check locally, or add it to `endpoints` in the policy."
        )


def _apply_locked_policy(
    policy: Policy, name: str, resolved: ResolvedPolicy, catalog: Catalog
) -> ResolvedPolicy:
    """Return `resolved`, made at least as strict as the locked `policy`."""
    max_thresholds = _resolve_thresholds(policy, catalog)
    violations = {
        "guarding fewer characters": max_thresholds.keys() - resolved.thresholds.keys(),
        "a higher threshold": any(
            resolved.thresholds.get(character_id, 0) > max_thresholds[character_id]
            for character_id in max_thresholds
        ),
        "only reporting": resolved.options.report_only or resolved.options.on_name == "report",
    }
    overridden = " and ".join(
        description for description, is_violated in violations.items() if is_violated
    )
    note = f"The policy “{name}” is locked, so it overruled {overridden}."
    on_name = "block" if resolved.options.on_name == "report" else resolved.options.on_name
    return replace(
        resolved,
        options=replace(resolved.options, report_only=False, on_name=on_name),
        thresholds=resolved.thresholds
        | {
            character_id: min(threshold, resolved.thresholds.get(character_id, 1))
            for character_id, threshold in max_thresholds.items()
        },
        libraries=(*resolved.libraries, *policy.libraries),
        copy_threshold=min(resolved.copy_threshold, policy.threshold),
        locked=True,
        licensed_ids=resolved.licensed_ids & catalog.select_ids(policy.licensed),
        notes=(*resolved.notes, note) if overridden else resolved.notes,
    )
