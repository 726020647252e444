"""Check that the user's directories are writable and their configuration files are valid."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from ..catalog.catalog import load_catalog
from ..config.endpoints import list_endpoint_names, read_api_key, read_endpoint_profile
from ..config.policies import list_policy_files, resolve_policy
from ..config.settings import get_settings_path, read_settings
from ..errors import CopywardError
from ..options import CheckOptions
from ..storage.files import ensure_writable, get_cache_directory, get_config_directory
from ..storage.listing import list_entries, require_reachable
from ..storage.settings_directory import (
    get_allowlist_directory,
    require_readable_tree,
    require_settings_directory,
)
from .diagnostics import Diagnostic


def diagnose_user_files() -> Iterator[Diagnostic]:
    """Yield a diagnostic for each directory, configuration file, library, policy and endpoint."""
    yield Diagnostic.from_check("settings folder", _check_settings_directory)
    yield Diagnostic.from_check("cache folder", partial(_check_writable, get_cache_directory()))
    settings_result = Diagnostic.from_check("settings", _check_settings)
    yield settings_result
    if not settings_result.is_error:
        if read_settings().review_folder:
            yield Diagnostic.from_check(
                "review folder", partial(_check_writable, read_settings().review_path)
            )
        for name in read_settings().libraries:
            yield Diagnostic.from_check(f"library {name}", partial(_check_library, name))
    characters_result = Diagnostic.from_check("characters", _check_characters)
    yield characters_result
    yield Diagnostic.from_check("own designs", _check_design_allowlist)
    policies_result = Diagnostic.from_check("policies", lambda: _format_names(list_policy_files()))
    yield policies_result
    if not (settings_result.is_error or characters_result.is_error or policies_result.is_error):
        for name in list_policy_files():
            yield Diagnostic.from_check(f"policy {name}", partial(_check_policy, name))
    endpoints_result = Diagnostic.from_check(
        "endpoints", lambda: _format_names(list_endpoint_names())
    )
    yield endpoints_result
    if not endpoints_result.is_error:
        for name in list_endpoint_names():
            yield Diagnostic.from_check(f"endpoint {name}", partial(_check_endpoint, name))


def _format_names(names: Iterable[str]) -> str:
    return ", ".join(names) or "None."


def _check_settings_directory() -> str:
    require_settings_directory()  # first, or the write test would create an unmounted drive's path
    return _check_writable(get_config_directory())


def _check_design_allowlist() -> str:
    directory = get_allowlist_directory()
    require_readable_tree(directory)
    return str(directory) if list_entries(directory) else "None."


def _check_writable(directory: Path) -> str:
    require_reachable(directory)
    ensure_writable(directory)
    return str(directory)


def _check_settings() -> str:
    read_settings()
    return str(get_settings_path()) if get_settings_path().exists() else "The defaults."


def _check_library(name: str) -> str:
    library_directory = read_settings().get_library_directory(name)
    list_entries(library_directory)
    if not library_directory.is_dir():
        raise CopywardError(
            f"{library_directory} is not a directory. Connect its drive, or correct [libraries] in "
            "settings.toml."
        )
    return str(library_directory)


def _check_characters() -> str:
    user_defined_flags = [character.own for character in load_catalog()]
    return f"{len(user_defined_flags)}, of which you added {sum(user_defined_flags)}."


def _check_policy(name: str) -> str:
    policy = resolve_policy(CheckOptions(policy=name), load_catalog())
    for library in policy.libraries:
        _check_library(library)
    summary = f"Guards {len(policy.thresholds)} of the characters."
    return f"{summary} Locked." if policy.locked else summary


def _check_endpoint(name: str) -> str:
    profile = read_endpoint_profile(name)
    read_api_key(name, profile)
    return profile.local_model or f"{profile.model}. The server was not contacted."
