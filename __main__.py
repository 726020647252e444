"""Run the command from a clone that is not installed: `python path/to/the/clone doctor`."""

import importlib
import importlib.util
import json
import os
import sys
from pathlib import Path


def _register_clone() -> None:
    """Import the clone as `copyward`, and remove it from `sys.path`.

    Python has added it there, where its subdirectories would shadow other packages.
    """
    clone_directory = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != clone_directory]
    spec = importlib.util.spec_from_file_location("copyward", clone_directory / "__init__.py")
    assert spec
    assert spec.loader
    sys.modules["copyward"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["copyward"])


def main() -> None:
    from .core.doctor.packages import diagnose_packages
    from .core.ipc import LIBRARIES_VARIABLE
    from .install import are_libraries_installed, get_libraries_directory

    libraries_directory = get_libraries_directory()
    if are_libraries_installed(libraries_directory):  # in a WebUI, whose own libraries are too old
        os.environ[LIBRARIES_VARIABLE] = str(libraries_directory)
        sys.path.insert(0, str(libraries_directory))
    try:
        from . import cli
    except ImportError:  # `doctor` cannot start either, so print its package diagnostics here
        diagnostics = diagnose_packages()
        if not any(diagnostic.is_error for diagnostic in diagnostics):
            raise
        for diagnostic in diagnostics:
            print(json.dumps(diagnostic.to_row()) if "--json" in sys.argv else diagnostic)
        sys.exit(2)
    cli.start()


if __name__ == "__main__":
    if not __package__:
        _register_clone()
    importlib.import_module("copyward.__main__").main()
