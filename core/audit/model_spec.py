"""Parse the `--model` values of an audit."""

import re
from pathlib import Path
from typing import Annotated

import msgspec

from ..errors import CopywardError
from ..models.identity import get_model_name, hash_model
from .records import AuditedModel

_ImageSize = Annotated[int, msgspec.Meta(ge=8, le=8192)]


class ModelSpec(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A model to audit and its sampling settings. None selects the model's default."""

    model_name_or_path: str = msgspec.field(name="source")
    lora: str = ""
    steps: Annotated[int, msgspec.Meta(ge=1, le=1000)] | None = None
    cfg: Annotated[float, msgspec.Meta(ge=0, le=1000)] | None = None
    width: _ImageSize | None = None
    height: _ImageSize | None = None

    @property
    def lora_path(self) -> Path | None:
        return Path(self.lora).expanduser() if self.lora else None

    def to_audited_model(self) -> AuditedModel:
        """Return the path-independent record of this model. Hashes all its local files."""
        return AuditedModel(
            name=get_model_name(self.model_name_or_path),
            weights=hash_model(self.model_name_or_path),
            lora=self.lora and get_model_name(self.lora),
            lora_weights=self.lora and hash_model(self.lora),
            steps=self.steps,
            cfg=self.cfg,
            width=self.width,
            height=self.height,
        )


def parse_model_spec(text: str, **defaults: object) -> ModelSpec:
    """Parse a value such as `stabilityai/sdxl-turbo,steps=4,cfg=0`.

    Settings in `text` override `defaults`.

    Raises:
        CopywardError: The model is empty, a setting is invalid, or the LoRA file does not exist.
    """
    model_name_or_path, *keys_and_values = re.split(r",\s*(\w+)=", text)
    overrides = {
        key: value.strip()
        for key, value in zip(keys_and_values[::2], keys_and_values[1::2], strict=True)
    }
    try:
        model_spec = msgspec.convert(
            {**defaults, **overrides, "source": model_name_or_path}, ModelSpec, strict=False
        )
    except msgspec.ValidationError as error:
        raise CopywardError(
            f"--model “{text}” is invalid: {error}. Write it as MODEL,steps=4,cfg=0, with any "
            "of steps, cfg, width, height and lora."
        ) from error
    if not model_name_or_path.strip():
        raise CopywardError("--model is empty. Give a hub id, a directory or a checkpoint.")
    if model_spec.lora_path and not model_spec.lora_path.is_file():
        raise CopywardError(f"There is no LoRA at {model_spec.lora}. Check the path.")
    return model_spec
