"""Renders the before-and-after HTML report, which links to the full-size images."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

from ..storage.files import get_cache_directory
from ..storage.html_pages import render_page
from .batch import ProtectedFile
from .protector import WEAK_EFFECT_THRESHOLD


def get_default_report_path(output_directory: Path) -> Path:
    """Return the report's path in the cache directory.

    The report contains the paths of the originals, so it must not be published together with
    `output_directory`.
    """
    path_hash = hashlib.sha256(os.fsencode(output_directory.resolve())).hexdigest()[:8]
    return get_cache_directory() / "reports" / f"protected-{path_hash}.html"


def render_report(results: Sequence[ProtectedFile]) -> bytes:
    """Return the HTML report for `results`."""
    return render_page(
        Path(__file__).parents[1] / "templates" / "protect.html",
        protected_results=[result for result in results if result.output],
        failed_results=[result for result in results if not result.output],
        to_file_uri=lambda path: path.resolve().as_uri(),
        weak_effect_threshold=WEAK_EFFECT_THRESHOLD,
    )
