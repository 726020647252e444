"""The interface of the protection models, on NumPy arrays and without torch."""

from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import NDArray

from ..models import resolve_device_manager
from ..progress import ProgressCallback

if TYPE_CHECKING:
    from ..models.loading import DeviceManager

PixelArray = NDArray[np.uint8]
"""Shape (H, W, 3), or (H, W) for a mask."""
FloatMap = NDArray[np.float32]
"""Shape (H, W) or (H, W, 3)."""


@dataclass(frozen=True)
class PerturbationBounds:
    """The constraints on a perturbation, in 8-bit levels."""

    max_deltas: FloatMap
    """The L-infinity bound of each pixel, of shape (H, W)."""
    max_rms: float
    chroma_weight: float
    """The weight of chroma changes relative to brightness changes, from 0 (none) to 1."""


class ProtectionModels(Protocol):
    """The surrogate models. Methods raise `ModelError` if a model cannot be loaded or run."""

    def compute_relevance(self, pixels: PixelArray, relevance_method: str) -> FloatMap:
        """Return a relevance map of shape (H, W). `relevance_method` is "lrp" or "gradient"."""

    def compute_perturbation(
        self, pixels: PixelArray, bounds: PerturbationBounds, seed: int, progress: ProgressCallback
    ) -> FloatMap:
        """Return the perturbation to add to `pixels`, of shape (H, W, 3), in 8-bit levels."""


@lru_cache(maxsize=1)
def get_surrogate_models(
    resnet_name_or_path: str, vit_name_or_path: str, device_manager: "DeviceManager | None"
) -> ProtectionModels:
    """Return the cached surrogate models. Their weights load on first use."""
    from .surrogate_ensemble import SurrogateEnsemble

    return SurrogateEnsemble(
        resnet_name_or_path, vit_name_or_path, resolve_device_manager(device_manager)
    )
