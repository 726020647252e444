"""The interface that ComfyUI, the WebUI and diffusers implement for the guard loop."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from PIL import Image

from ..errors import CopywardError
from .early_stopping import PreviewChecker
from .retry_schedule import Steering

OutputT = TypeVar("OutputT", covariant=True)
NON_FINITE_OUTPUT_MESSAGE = (
    "The decoded image contains NaN or Inf values. Use another VAE, or full precision (float32)."
)


class SteeringError(CopywardError):
    """The model cannot be steered. A backend raises this instead of sampling without steering."""


@dataclass(frozen=True)
class Sample(Generic[OutputT]):
    """One sampled image or video."""

    frames: Sequence[Image.Image]
    """The image, or every frame of the video, exactly as it would be released."""
    output: OutputT
    """The host's native representation, such as a latent."""
    error_message: str = ""
    """Why `frames` do not represent `output`, such as NaN in the decode. Empty if they do."""


class Batch(Protocol):
    """One generation request for `item_count` images or videos, called its items."""

    @property
    def item_count(self) -> int: ...

    @property
    def seed(self) -> int: ...

    @property
    def uses_negative(self) -> bool:
        """False at CFG 1, where the negative prompt is never evaluated."""

    def get_inpaint_mask(self, item_index: int) -> Image.Image | None:
        """Return the item's inpainting mask, white where sampling can change it, or None."""


class SamplingBackend(Batch, Protocol[OutputT]):
    """A batch that the guard loop can sample."""

    def sample_batch(
        self, item_indices: Sequence[int], steering: Steering, preview_checker: PreviewChecker
    ) -> Sequence[Sample[OutputT]]:
        """Return one sample per item index. Without steering, they equal the stock sampler's.

        Pass `preview_checker` the previews that it requests, and let its exceptions propagate.

        Raises:
            SteeringError: If the model cannot apply `steering`.
        """
