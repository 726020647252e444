"""The settings, catalog, policy and judge shared by the checks of one run."""

import contextlib
import os
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakKeyDictionary

from ..catalog.catalog import Catalog, load_catalog
from ..catalog.character import Character
from ..catalog.imported_lists import get_lists_directory
from ..catalog.user_characters import get_user_characters_directory
from ..config.endpoints import get_endpoints_path
from ..config.policies import get_policies_directory, list_policy_libraries, resolve_policy
from ..config.settings import get_settings_path, read_settings
from ..errors import CopywardError
from ..judges import compute_endpoints_hash, open_judge
from ..options import CheckOptions
from ..progress import ProgressCallback, ignore_progress
from ..storage.listing import compute_stat_signature
from ..storage.settings_directory import (
    get_allowlist_directory,
    require_readable_tree,
    require_settings_directory,
)
from ..verdict import Verdict

if TYPE_CHECKING:
    from ..models.loading import DeviceManager

T = TypeVar("T")
_object_cache: WeakKeyDictionary[Catalog, dict[Hashable, Any]] = WeakKeyDictionary()


class CheckContext:
    """A snapshot of the user's configuration, with the policy resolved against `options`.

    It is cheap to construct. Create one for each run, so that changes to the files take effect.

    Raises:
        CopywardError: If a configuration file is unreachable or invalid, or `options` is invalid.
    """

    def __init__(
        self,
        options: CheckOptions | None = None,
        progress: ProgressCallback = ignore_progress,
        device_manager: "DeviceManager | None" = None,
    ) -> None:
        self.progress = progress
        self.device_manager = device_manager
        _require_reachable_settings()
        self.settings = read_settings()
        self.catalog = load_catalog()
        self.policy = resolve_policy(options or CheckOptions(), self.catalog)
        self.options = self.policy.options
        uses_endpoint = self.options.uses_endpoint
        self.judge = open_judge(self.options.endpoint, device_manager) if uses_endpoint else None

    @property
    def guarded_characters(self) -> list[Character]:
        """The catalog entries that the policy guards."""
        return [self.catalog[character_id] for character_id in self.policy.thresholds]

    @property
    def library_directories(self) -> list[Path]:
        """The policy's reference library directories, deduplicated by real path."""
        directories = map(self.settings.get_library_directory, self.policy.libraries)
        return list({os.path.realpath(directory): directory for directory in directories}.values())

    def can_release(self, verdict: Verdict) -> bool:
        """Return whether an image or video with `verdict` may be output.

        This is the release rule of every host: only `clear` is, unless `report_only` is set.
        """
        return verdict is Verdict.CLEAR or self.options.report_only

    def get_or_build(self, key: Hashable, build: Callable[[], T]) -> T:
        """Return the object cached under `key` for this catalog, calling `build` on a miss.

        The cache is shared between runs until the catalog changes.
        """
        cache = _object_cache.setdefault(self.catalog, {})
        if key not in cache:
            cache[key] = build()
        cached: T = cache[key]
        return cached


def _list_settings_trees() -> list[Path]:
    return [
        get_user_characters_directory(),
        get_lists_directory(),
        get_allowlist_directory(),
        get_policies_directory(),
    ]


def _require_reachable_settings() -> None:
    require_settings_directory()
    get_endpoints_path()
    for root in _list_settings_trees():
        require_readable_tree(root)


def clear_cache() -> None:
    """Release every object cached by `CheckContext.get_or_build`."""
    _object_cache.clear()


def compute_user_files_signature(references: str = "") -> str:
    """Return a cache key that changes with any user file that a verdict depends on.

    Args:
        references: The name or path of a library to include besides those of the policies.

    Raises:
        CopywardError: If a file is unreachable, so that a host does not reuse a cached verdict.
    """
    _require_reachable_settings()
    paths = [*_list_settings_trees(), get_settings_path()]
    with contextlib.suppress(CopywardError):  # an invalid file is reported when it is used
        library_names = sorted({*list_policy_libraries(), references} - {""})
        paths += map(read_settings().get_library_directory, library_names)
    return compute_stat_signature(*paths) + compute_endpoints_hash()
