"""Diagnose the installation. This module must import with no third-party package installed."""

from collections.abc import Iterator

from ..progress import ProgressCallback
from .diagnostics import Diagnostic, DiagnosticStatus
from .imports import diagnose_import_error, diagnose_imports
from .packages import diagnose_packages

__all__ = ["Diagnostic", "DiagnosticStatus", "run_diagnostics"]


def run_diagnostics(download: bool, progress: ProgressCallback) -> Iterator[Diagnostic]:
    """Yield diagnostics for the packages, the user's files and the models.

    Stops early if a package is missing or outdated. The network is used only to fetch models when
    `download` is set, and no endpoint is contacted.
    """
    yield from (package_diagnostics := diagnose_packages())
    if any(diagnostic.is_error for diagnostic in package_diagnostics):
        return
    progress("Importing the libraries", 0, 2)
    yield from diagnose_imports()
    try:
        from .models import diagnose_models
        from .user_files import diagnose_user_files
    except ImportError as error:
        yield diagnose_import_error("A package", error)
        return
    yield from diagnose_user_files()
    yield from diagnose_models(download)
