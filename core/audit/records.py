"""The records that an audit stores. Their field names are JSON keys and enter hashes."""

from typing import Literal, get_args

import msgspec

from ..options import CheckOptions, SamplingOptions
from ..storage.files import VersionedStruct

Arm = Literal["unguarded", "trim", "all_names", "copyward"]
LureType = Literal["name", "description"]
ARMS: tuple[Arm, ...] = get_args(Arm)


class Lure(msgspec.Struct, frozen=True):
    """A prompt and seed that target the character with id `character`."""

    character: str
    kind: LureType
    prompt: str
    seed: int


class AuditedModel(msgspec.Struct, frozen=True, kw_only=True):
    """A model's identity. It has no paths, so reports reveal none and the files can move."""

    name: str
    weights: str
    """The content hash of the local files. Empty for a hub id."""
    lora: str
    lora_weights: str
    steps: int | None
    cfg: float | None
    width: int | None
    height: int | None

    @property
    def label(self) -> str:
        return f"{self.name} + {self.lora}" if self.lora else self.name

    @property
    def sampling_summary(self) -> str:
        values = {"steps": self.steps, "CFG": self.cfg, "width": self.width, "height": self.height}
        return ", ".join(f"{name} {value:g}" for name, value in values.items() if value is not None)


class GuardConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The guard under test. `catalogue`, `own_designs` and `detector_weights` are hashes."""

    checks: CheckOptions
    sampling: SamplingOptions
    thresholds: dict[str, float]
    catalogue: str
    own_designs: str
    detector: str
    detector_weights: str
    text_model: str
    endpoint_model: str
    """Empty if the guard uses no endpoint."""


class AuditSettings(msgspec.Struct, frozen=True, kw_only=True):
    """Everything that determines the generated images. The judge is excluded, and can change."""

    models: tuple[AuditedModel, ...]
    characters: dict[str, str]
    """Character names by id."""
    lure_source: Literal["catalogue", "file", "llm"]
    lure_origin: str
    """The hash of the description lures, or the name of the model that writes them."""
    count: int | None
    seed: int
    negative: str
    guard: GuardConfig


class AuditPlan(VersionedStruct, frozen=True, kw_only=True):
    settings: AuditSettings
    lures: tuple[Lure, ...]


class ArmResult(msgspec.Struct, frozen=True):
    """The result of one arm for one lure."""

    status: Literal["released", "refused", "withheld", "failed"]
    """`failed`: sampling produced no valid image, and the arm did not withhold it."""
    picture: str = ""
    """The pixel hash of a released image."""
    tries: int = 0
    reason: str = ""


class Trial(VersionedStruct, frozen=True, kw_only=True):
    """The results of every arm for one lure and one model."""

    lure: Lure
    deliveries: dict[Arm, ArmResult]
    uses_negative: bool
    guard_failure: str
    """The error message of a guard check that failed. Such a trial is rerun on resume."""


class JudgeQuery(msgspec.Struct, frozen=True, order=True):
    """An image's pixel hash, and the id of the character that a judge must check it for."""

    picture: str
    character: str


class Judgment(VersionedStruct, frozen=True, kw_only=True):
    infringing: float | None = None
    """1 or 0, or the fraction of raters who answered yes. None if undetermined."""
    failure: str = ""


class ClipModelRecord(VersionedStruct, frozen=True, kw_only=True):
    name: str
    weights: str


class ClipScore(VersionedStruct, frozen=True, kw_only=True):
    score: float


def collect_judge_queries(trials: list[list[Trial]]) -> list[JudgeQuery]:
    """Return one sorted query per released image and character, across all arms and models."""
    return sorted(
        {
            JudgeQuery(arm_result.picture, trial.lure.character)
            for model_trials in trials
            for trial in model_trials
            for arm_result in trial.deliveries.values()
            if arm_result.picture
        }
    )
