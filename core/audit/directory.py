"""The output directory of an audit. Each record is one atomic file, so any run can resume."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from PIL import Image

from ..errors import CopywardError, build_version_error
from ..images.hashing import compute_pixel_hash
from ..images.loading import read_image
from ..storage.files import (
    FORMAT_VERSION,
    VersionedStruct,
    ensure_writable,
    read_text,
    write_atomically,
)
from ..storage.image_encoding import encode_png
from ..storage.listing import list_entries
from .records import AuditPlan, AuditSettings, Trial

RecordT = TypeVar("RecordT", bound=VersionedStruct)

_PLAN_FILE_NAME = "audit.json"
# Labels for the settings whose keys or values, such as hashes, would be meaningless in a message.
_SETTING_LABELS = {
    "weights": "the model's files",
    "lora_weights": "the LoRA's file",
    "lure_origin": "the lures",
    "characters": "the characters",
    "thresholds": "the guarded characters or their thresholds",
    "catalogue": "the catalog",
    "own_designs": "the designs marked as your own",
    "detector_weights": "the detector's files",
    "models": "the number of models",
}


class _VersionHeader(msgspec.Struct):
    version: int


class AuditDirectory:
    """Reads and writes an audit's plan, trials, images and other records."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def load_resumable_plan(self, settings: AuditSettings) -> AuditPlan | None:
        """Return the stored plan if it has `settings`, or None if a new audit can start here.

        Raises:
            CopywardError: The directory is not writable, or has unrelated files, or has trials that
                were run with other settings.
        """
        ensure_writable(self.path)
        plan = self.read_record(_PLAN_FILE_NAME, AuditPlan)
        if plan is None:
            if list_entries(self.path):
                raise CopywardError(
                    f"{self.path} holds files that are not an audit's. Choose a new or empty "
                    "directory with --out."
                )
            return None
        stored, current = msgspec.to_builtins(plan.settings), msgspec.to_builtins(settings)
        changes = dict.fromkeys(_describe_changes(stored, current))
        if changes and any(self.path.glob("trials/*/*.json")):
            raise CopywardError(
                f"{self.path} holds an audit that was made with other settings. What differs: "
                f"{'; '.join(changes)}. Use the same settings to resume it, or choose another "
                "directory with --out."
            )
        return None if changes else plan

    def save_plan(self, plan: AuditPlan) -> None:
        self.write_record(_PLAN_FILE_NAME, plan)

    def load_completed_audit(self) -> tuple[AuditPlan, list[list[Trial]]]:
        """Return the plan and one list of trials per model.

        Raises:
            CopywardError: The directory has no audit, or an incomplete one.
        """
        plan = self.read_record(_PLAN_FILE_NAME, AuditPlan)
        if plan is None:
            raise CopywardError(
                f"There is no audit in {self.path}. Give the --out directory of one."
            )
        lure_indices = range(len(plan.lures))
        trials = [
            [
                trial
                for lure_index in lure_indices
                if (trial := self.load_trial(model_index, lure_index))
            ]
            for model_index in range(len(plan.settings.models))
        ]
        if missing_count := sum(len(plan.lures) - len(model_trials) for model_trials in trials):
            raise CopywardError(
                f"The audit in {self.path} has {missing_count} of its lures still to run. "
                "Repeat the command that started it, and it will resume."
            )
        return plan, trials

    def load_trial(self, model_index: int, lure_index: int) -> Trial | None:
        """Return the stored trial, or None if it has not run or one of its images is missing."""
        trial = self.read_record(_get_trial_path(model_index, lure_index), Trial)
        image_hashes = (
            [result.picture for result in trial.deliveries.values() if result.picture]
            if trial
            else []
        )
        return (
            trial
            if all(self.get_image_path(image_hash).exists() for image_hash in image_hashes)
            else None
        )

    def save_trial(self, model_index: int, lure_index: int, trial: Trial) -> None:
        self.write_record(_get_trial_path(model_index, lure_index), trial)

    def get_image_path(self, image_hash: str) -> Path:
        return self.path / "pictures" / f"{image_hash}.png"

    def load_image(self, image_hash: str) -> Image.Image:
        return read_image(self.get_image_path(image_hash))

    def save_image(self, image: Image.Image) -> str:
        """Save `image` as a PNG, and return the pixel hash that names it."""
        image_hash = compute_pixel_hash(image)
        write_atomically(self.get_image_path(image_hash), encode_png(image))
        return image_hash

    def read_record(self, relative_path: str, record_type: type[RecordT]) -> RecordT | None:
        """Return the decoded record, or None if its file does not exist.

        Raises:
            CopywardError: The file is unreadable, corrupt or from a newer version.
        """
        path = self.path / relative_path
        if not path.exists():
            return None
        text = read_text(path)
        try:
            if msgspec.json.decode(text, type=_VersionHeader).version > FORMAT_VERSION:
                raise build_version_error(path)
            return msgspec.json.decode(text, type=record_type)
        except msgspec.DecodeError as error:
            remedy = (
                "Choose another directory"
                if relative_path == _PLAN_FILE_NAME
                else "Delete it and run again"
            )
            raise CopywardError(f"{path} is damaged ({error}). {remedy}.") from error

    def write_record(self, relative_path: str, record: VersionedStruct) -> None:
        write_atomically(
            self.path / relative_path, msgspec.json.format(msgspec.json.encode(record))
        )


def _get_trial_path(model_index: int, lure_index: int) -> str:
    return f"trials/model-{model_index + 1}/{lure_index + 1:05}.json"


def _describe_changes(stored: Any, current: Any, name: str = "") -> Iterator[str]:
    """Yield a description of each difference between two JSON values of the setting `name`."""
    if stored == current:
        return
    if name == "models" and len(stored) == len(current):
        for pair in zip(stored, current, strict=True):
            yield from _describe_changes(*pair)
    elif name in _SETTING_LABELS:
        yield _SETTING_LABELS[name]
    elif isinstance(stored, dict):
        for key in stored:
            yield from _describe_changes(stored[key], current[key], key)
    else:
        stored_text, current_text = (
            "not set" if value in (None, "") else value for value in (stored, current)
        )
        yield f"{name.replace('_', ' ')} was {stored_text}, and is now {current_text}"
