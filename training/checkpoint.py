"""Save and load the training checkpoint, one safetensors file that is replaced atomically."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from ..core.errors import CopywardError, build_version_error
from ..core.storage.files import FORMAT_VERSION, write_atomically
from .data.curriculum import Curriculum
from .modeling.lora import StateDict
from .validation import ValidationMetrics


class TrainingHistory(msgspec.Struct):
    """The non-tensor training state. Its field names are part of the checkpoint format."""

    iterations: list[dict[str, float]] = []
    """Training metrics of each completed iteration."""
    checks: list[ValidationMetrics] = []
    """Metrics of each validation, in order."""
    best: ValidationMetrics | None = None
    """Validation metrics of the weights that will be exported."""
    curriculum: Curriculum = msgspec.field(default_factory=Curriculum)
    seconds: float = 0.0
    scaler: dict[str, Any] = {}
    """State dict of the `GradScaler`."""


def save_checkpoint(
    path: Path, history: TrainingHistory, state_dicts: Mapping[str, StateDict]
) -> None:
    """Write `history` as metadata, and each tensor under the key `<group>/<name>`."""
    tensors = {
        f"{group}/{name}": tensor
        for group, state_dict in state_dicts.items()
        for name, tensor in state_dict.items()
    }
    metadata = {"version": str(FORMAT_VERSION), "history": msgspec.json.encode(history).decode()}
    write_atomically(path, save(tensors, metadata))


def load_checkpoint(path: Path) -> tuple[TrainingHistory, dict[str, dict[str, Tensor]]]:
    """Return the history and the state dicts, by group, that `save_checkpoint` wrote.

    Raises:
        CopywardError: The file is unreadable, or has a newer format version.
    """
    state_dicts: dict[str, dict[str, Tensor]] = {}
    try:
        with safe_open(path, "pt") as file:
            if int(file.metadata()["version"]) > FORMAT_VERSION:
                raise build_version_error(path)
            for key in file.keys():  # noqa: SIM118
                group, name = key.split("/")
                # Clone the tensor, because Windows cannot replace a memory-mapped file.
                state_dicts.setdefault(group, {})[name] = file.get_tensor(key).clone()
            return msgspec.json.decode(
                file.metadata()["history"], type=TrainingHistory
            ), state_dicts
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise CopywardError(
            f"The training checkpoint {path} is damaged. Delete it to train from the start."
        ) from error
