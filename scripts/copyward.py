"""Entry point for the WebUI, which runs this file standalone from a clone of any name."""

import importlib.util
import sys
from pathlib import Path

if "copyward" not in sys.modules:
    spec = importlib.util.spec_from_file_location(
        "copyward", Path(__file__).parents[1] / "__init__.py"
    )
    assert spec
    assert spec.loader
    sys.modules["copyward"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["copyward"])

# Install the interlock first: after an exception in this file, the host would generate unguarded.
interlock = importlib.import_module("copyward.extension.interlock").INTERLOCK
interlock.install_hooks()
try:
    importlib.import_module("copyward.extension.compatibility").require_host_attributes()
    script = importlib.import_module("copyward.extension.script")
    interlock.attach_guard(script.register_extension())
    Copyward = script.GuardScript
except Exception as error:
    interlock.detach_guard(error)
    raise
