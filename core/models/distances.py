"""Computes the RLCP paper's copyright loss (CL) from semantic and perceptual distances."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Distances:
    """Holds floats, arrays or tensors, so that reports and gradients use the same code."""

    semantic: Any
    """The mean squared difference of the embeddings (equation 2)."""
    perceptual: Any
    """The LPIPS distance (equation 3)."""

    @property
    def cl_sem(self) -> Any:
        """The semantic term of CL (equation 4)."""
        return 1 - self.semantic / (1 + self.semantic)

    @property
    def cl_perc(self) -> Any:
        """The perceptual term of CL (equation 5)."""
        return (1 - self.perceptual) / (1 + self.perceptual)

    def compute_cl(self, alpha: float, beta: float) -> Any:
        """Return CL, the weighted sum of the two terms (equation 6)."""
        return alpha * self.cl_sem + beta * self.cl_perc


class LossModel(Hashable, Protocol):
    """The array interface of `CopyrightLoss`, which does not require importing torch."""

    def measure_distances(
        self, images: NDArray[np.uint8], reference_images: NDArray[np.uint8]
    ) -> Distances:
        """Return pairwise distances, as arrays of shape (image_count, reference_count).

        Both arguments have shape (N, H, W, 3).

        Raises:
            ModelError: A model could not be loaded or run.
        """
