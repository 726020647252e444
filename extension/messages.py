"""Messages between the WebUI and the worker, which unpickle them on different library versions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from PIL import Image

from ..core.options import (
    CheckOptions,
    PaperOptions,
    ProtectOptions,
    SamplingOptions,
    ScoreOptions,
    TrainOptions,
)

T = TypeVar("T")


class WorkerRequest(Generic[T]):
    """Base class of requests. `T` is the type of the worker's result."""


@dataclass(frozen=True)
class SerializedImage:
    """Raw pixel data, which is portable between Pillow versions."""

    mode: str
    size: tuple[int, int]
    content: bytes = field(repr=False)

    @classmethod
    def from_image(cls, image: Image.Image) -> "SerializedImage":
        """Serialize `image`. Modes other than RGB, RGBA and L are converted to RGBA."""
        if image.mode not in ("RGB", "RGBA", "L"):
            image = image.convert("RGBA")
        return cls(image.mode, image.size, image.tobytes())

    def to_image(self) -> Image.Image:
        return Image.frombytes(self.mode, self.size, self.content)


@dataclass(frozen=True)
class WorkerConfig:
    """The worker's settings, which are sent with each request and read from the first."""

    device: str
    data_directory: str
    """Base directory of relative paths."""
    output_directory: str
    is_shared: bool
    """Whether other users can access the WebUI, which restricts paths (see `PathSandbox`)."""


@dataclass(frozen=True)
class ResultRow:
    """The result for one input, which the worker streams."""

    input: str
    verdict: str
    reason: str
    json_fields: Mapping[str, Any] = field(default_factory=dict)
    """The fields that the corresponding CLI command prints with `--json`."""
    preview: SerializedImage | None = None
    file_path: str = ""
    """Path of the input image, or of the output file if the request writes one."""


# Guard messages. The worker runs one guard loop for each image, identified by `loop_id`.


@dataclass(frozen=True)
class SamplingAttempt:
    """Parameters with which the host must sample an image next."""

    seed: int
    prompt: str | None = None
    """A replacement prompt, or None to keep the original."""
    negative_terms: str = ""
    nag_level: int = 0


@dataclass(frozen=True)
class ReleaseDecision:
    """The final result for an image: released, withheld or refused."""

    reason: str
    is_released: bool = False
    verdict: str = "undetermined"
    is_refused: bool = False
    """Whether the prompt was refused."""
    cause: str = ""
    """`reason` without its headline, if `withheld_for` has added one."""

    @classmethod
    def withheld_for(cls, cause: str) -> "ReleaseDecision":
        """Return the result for an image whose check could not be completed."""
        return cls(f"Withheld. {cause}", cause=cause)


@dataclass(frozen=True)
class StartLoopRequest(WorkerRequest[SamplingAttempt | ReleaseDecision]):
    """Check the prompt and start a guard loop. Returns the first attempt, or a refusal."""

    loop_id: int
    prompt: str
    seed: int
    uses_negative: bool
    mask: SerializedImage | None
    check_options: CheckOptions
    sampling_options: SamplingOptions


@dataclass(frozen=True)
class ShouldCheckPreviewRequest(WorkerRequest[bool]):
    """Return whether every loop in `loop_ids` needs a preview at `step`."""

    loop_ids: Sequence[int]
    step: int
    step_count: int


@dataclass(frozen=True)
class CheckPreviewRequest(WorkerRequest[bool | list[SamplingAttempt | ReleaseDecision]]):
    """Check the previews of one batch, keyed by loop id.

    Returns each loop's next state if all loops stop early, and otherwise whether the previews may
    be displayed.
    """

    previews: Mapping[int, SerializedImage]
    step: int
    step_count: int


@dataclass(frozen=True)
class SubmitFramesRequest(WorkerRequest[SamplingAttempt | ReleaseDecision]):
    """Check a finished image or video. Returns the next attempt, or the decision."""

    loop_id: int
    frames: Sequence[SerializedImage]
    """A single frame for a still image."""


@dataclass(frozen=True)
class CheckPromptRequest(WorkerRequest[str | ReleaseDecision]):
    """Check a prompt. Returns the prompt to generate from, or the refusal."""

    prompt: str
    check_options: CheckOptions


@dataclass(frozen=True)
class CheckImageRequest(WorkerRequest[ReleaseDecision]):
    """Check an image that belongs to no guard loop."""

    image: SerializedImage
    check_options: CheckOptions


@dataclass(frozen=True)
class ReleaseGpuRequest(WorkerRequest[bool]):
    """Discard unfinished loops and move models to the CPU. Returns whether CUDA is initialized."""


@dataclass(frozen=True)
class WarmUpRequest(WorkerRequest[None]):
    """Load the detector on the CPU."""


# Requests of the tab and the API. A `WorkerRequest[None]` streams its results as `ResultRow`s.


@dataclass(frozen=True)
class ImageInputs:
    """The input images of a request."""

    uploads: Sequence[str] = ()
    """Paths of files that were uploaded to the WebUI. `PathSandbox` does not restrict them."""
    paths: Sequence[str] = ()
    """File or directory paths as the user entered them."""


@dataclass(frozen=True)
class CheckFilesRequest(WorkerRequest[None]):
    """Check images for protected characters and copies."""

    image_inputs: ImageInputs
    check_options: CheckOptions
    with_previews: bool = False


@dataclass(frozen=True)
class ScoreFilesRequest(WorkerRequest[None]):
    """Rank the reference images by similarity to each image."""

    image_inputs: ImageInputs
    check_options: CheckOptions
    score_options: ScoreOptions
    with_previews: bool = False


@dataclass(frozen=True)
class ProtectFilesRequest(WorkerRequest[None]):
    """Write protected copies of images."""

    image_inputs: ImageInputs
    options: ProtectOptions
    paper_options: PaperOptions
    output_directory: str = ""
    exclusion_mask_path: str = ""
    force_png: bool = False
    temporary_directory: str = ""
    """If set, replaces `output_directory`. The caller creates and deletes it."""


@dataclass(frozen=True)
class TrainRequest(WorkerRequest[None]):
    """Train a LoRA. `forget_prompts` and `retain_prompts` hold one prompt per line."""

    checkpoint_path: str
    lora_directory: str
    lora_name: str
    forget_images_path: str
    forget_prompts: str
    retain_prompts: str
    options: TrainOptions
    clip_skip: int = 1


@dataclass(frozen=True)
class ListCharactersRequest(WorkerRequest[list[list[str]]]):
    """Search the catalog. Returns `[name, franchise, owner, id]` for each match."""

    query: str = ""


@dataclass(frozen=True)
class AddCharacterRequest(WorkerRequest[None]):
    """Add a user-defined character. `details` holds the fields of `Character`."""

    details: Mapping[str, str]
    image_inputs: ImageInputs


@dataclass(frozen=True)
class AllowlistDesignsRequest(WorkerRequest[None]):
    """Add images to the allowlist of the user's own designs."""

    image_inputs: ImageInputs


@dataclass(frozen=True)
class ProbeEndpointsRequest(WorkerRequest[None]):
    """Send a test image to endpoint profiles."""

    name: str = ""
    """The profile to probe, or "" for all profiles."""
