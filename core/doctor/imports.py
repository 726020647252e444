"""Test the library imports in a subprocess that is started like the trainer's.

Installed libraries may be incompatible with each other, and a broken one can crash Python.
"""

import importlib
import logging
import shutil
import subprocess
from typing import cast

from ..errors import CopywardError, summarize_error
from ..ipc import ChildCrashError, ChildProcess, serve_requests, wrap_entry_point
from ..progress import ProgressCallback
from .diagnostics import Diagnostic, DiagnosticStatus

logger = logging.getLogger(__name__)

# Large libraries import their submodules lazily, so one attribute of each is accessed.
_PROBED_ATTRIBUTES = {
    "torch": "Tensor",
    "torchvision.models": "resnet50",
    "transformers": "SiglipVisionModel",
    "diffusers": "AutoPipelineForText2Image",
    "peft": "LoraConfig",
    "accelerate": "Accelerator",
    "zennit.rules": "Epsilon",
    "sentencepiece": "SentencePieceProcessor",
    "tensorboardX": "SummaryWriter",
    "openai": "OpenAI",
}
_REMEDY = "Update the host and its dependencies, or install that package again."


def diagnose_imports() -> list[Diagnostic]:
    """Return the subprocess's diagnostics, or an error that names the library it crashed in."""
    library_name = "Copyward"

    def record_library(task: str, completed_count: int, total_count: int) -> None:
        nonlocal library_name
        library_name = task

    try:
        with ChildProcess("core.doctor.imports", stderr=subprocess.DEVNULL) as process:
            diagnostics = process.send_request(
                _PROBED_ATTRIBUTES, record_library, initial_task=library_name
            )
        return cast(list[Diagnostic], diagnostics)
    except (ChildCrashError, CopywardError) as error:
        logger.debug("The import probe failed while loading %s: %s", library_name, error)
        reason = f"Python crashed while loading {library_name}. {_REMEDY}"
        return [Diagnostic("libraries", DiagnosticStatus.ERROR, reason)]


def diagnose_import_error(library_name: str, error: Exception) -> Diagnostic:
    """Return the diagnostic for a library whose import raised `error`."""
    cause = summarize_error(error.__cause__ or error)
    return Diagnostic(
        "libraries",
        DiagnosticStatus.ERROR,
        f"{library_name} cannot be imported ({cause}). {_REMEDY}",
    )


@wrap_entry_point
def main() -> None:
    serve_requests(_probe_imports)


def _probe_imports(attributes: dict[str, str], progress: ProgressCallback) -> list[Diagnostic]:
    """Import each module in `attributes`, after reporting its library's name as the task."""
    for index, (module_name, attribute_name) in enumerate(attributes.items()):
        progress(library_name := module_name.partition(".")[0], index, len(attributes))
        try:
            getattr(importlib.import_module(module_name), attribute_name)
        except Exception as error:  # most of the remaining imports would fail with the same error
            return [diagnose_import_error(library_name, error)]
    progress("the device's driver", 0, 1)
    return [
        Diagnostic("libraries", DiagnosticStatus.OK, "All were imported."),
        Diagnostic("device", *_diagnose_device()),
    ]


def _diagnose_device() -> tuple[DiagnosticStatus, str]:
    import torch

    from ..models.loading import get_default_device

    device_type = get_default_device().type
    if device_type == "cuda":
        properties = torch.cuda.get_device_properties(0)
        return DiagnosticStatus.OK, f"{properties.name}, {properties.total_memory / 2**30:.0f} GB"
    if device_type == "mps":
        return DiagnosticStatus.OK, "Apple's GPU"
    has_unused_gpu = shutil.which("nvidia-smi") and not torch.version.cuda
    advice = " There is an NVIDIA driver, so a CUDA build of torch would be much faster."
    return DiagnosticStatus.OK, f"The CPU.{advice if has_unused_gpu else ''}"
