"""Decides which images may be saved or displayed, and checks those that have no decision."""

import hashlib
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

from ..messages import ReleaseDecision
from . import forge_neo
from .placeholder import render_placeholder_image

_RELEASED = ReleaseDecision("", is_released=True)


class OutputFilter:
    """Caches decisions by content hash, so an image that a script modifies is checked again."""

    def __init__(
        self, check_image: Callable[[Image.Image], ReleaseDecision], font_path: str
    ) -> None:
        self._check_image, self._font_path = check_image, font_path
        self._decisions: dict[bytes, ReleaseDecision] = {}
        self._placeholder_hashes: set[bytes] = set()
        self._last_grid: Image.Image | None = None

    def allow_image(self, image: Image.Image) -> None:
        """Record `image` as released, without a check."""
        self._decisions[_compute_content_hash(image)] = _RELEASED

    def has_decision(self, image: Image.Image) -> bool:
        return _compute_content_hash(image) in self._decisions

    def create_placeholder(self, size: tuple[int, int], decision: ReleaseDecision) -> Image.Image:
        """Render the placeholder for `decision`, and record it so that it is not checked."""
        placeholder = render_placeholder_image(size, decision, self._font_path)
        self._register_image(placeholder, is_placeholder=True)
        return placeholder

    def is_placeholder(self, image: Image.Image) -> bool:
        return (
            bool(self._placeholder_hashes)
            and _compute_content_hash(image) in self._placeholder_hashes
        )

    def get_decision(self, image: Image.Image) -> ReleaseDecision:
        """Return the cached decision for `image`, checking it first if there is none."""
        if (content_hash := _compute_content_hash(image)) not in self._decisions:
            if self._last_grid and forge_neo.is_wrapped_plot(image, self._last_grid):
                self._register_image(image, is_placeholder=self.is_placeholder(self._last_grid))
            else:
                self._decisions[content_hash] = self._check_image(image)
        return self._decisions[content_hash]

    def filter_image(self, image: Image.Image) -> Image.Image:
        """Return `image` if it is released, and otherwise a placeholder of the same size."""
        decision = self.get_decision(image)
        return image if decision.is_released else self.create_placeholder(image.size, decision)

    def combine_images(
        self, parts: Sequence[Image.Image], combine: Callable[[list[Image.Image]], Image.Image]
    ) -> Image.Image:
        """Filter `parts`, and return the grid that `combine` builds from them.

        The grid is not checked, because names in its annotations would be flagged. It counts as a
        placeholder if all parts are placeholders.
        """
        filtered_parts = list(map(self.filter_image, parts))
        grid = combine(filtered_parts)
        self._register_image(grid, is_placeholder=all(map(self.is_placeholder, filtered_parts)))
        self._last_grid = grid.copy()
        return grid

    def _register_image(self, image: Image.Image, is_placeholder: bool) -> None:
        self.allow_image(image)
        if is_placeholder:
            self._placeholder_hashes.add(_compute_content_hash(image))


def _compute_content_hash(image: Image.Image) -> bytes:
    """Return the SHA-256 of the pixels without bit 0, where Forge embeds infotext on saving."""
    high_bits = np.asarray(image.convert("RGBA")) >> 1
    return hashlib.sha256(repr(image.size).encode() + high_bits.tobytes()).digest()
