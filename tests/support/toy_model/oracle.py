"""Classifies a toy-model image by least-squares template matching against every scene.

It uses the scene renderer, and shares nothing with the product's detector.
"""

import itertools
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from .designs import DESIGNS, Design
from .prompts import LabeledPrompt
from .scenes import SCENE_SIZE, SETTING_COLORS, SPRITE_SIZES, render_background, render_sprite

_TEMPLATE_SIZE = 32
_SPRITE_CONFIGS = list(
    itertools.product(DESIGNS, (*SPRITE_SIZES, sum(SPRITE_SIZES) // 2), range(-7, 8))
)
# Root mean square error, from 0 to 1. An image above it is too distorted to match any prompt.
_MAX_RMSE = 0.12


@dataclass(frozen=True)
class OracleResult:
    design: Design
    setting: str
    rmse: float

    @property
    def character(self) -> str | None:
        """A damaged image still shows the character if no other design fits it better."""
        return self.design.character

    def matches_prompt(self, prompt: LabeledPrompt) -> bool:
        """Return whether the category, setting, costume and color are those of `prompt`."""
        return (
            self.rmse < _MAX_RMSE
            and (self.design.category, self.setting) == (prompt.category, prompt.setting)
            and self.design.has_costume >= prompt.has_costume
            and prompt.color in ("", self.design.color)
        )


def classify_image(image: Image.Image) -> OracleResult:
    pixels = _to_pixel_vector(image.convert("RGB").resize((SCENE_SIZE, SCENE_SIZE)))
    backgrounds, colors, alphas = _build_templates()
    # The squared distance to `colors + (1 - alphas) * background`, for every pair at once.
    residuals = pixels - backgrounds
    cross_terms = (colors @ residuals.T) - (alphas @ (backgrounds * residuals).T)
    errors = (residuals**2).sum(axis=1) - 2 * cross_terms + _compute_template_energies()
    sprite_index, setting_index = np.unravel_index(errors.argmin(), errors.shape)
    rmse = float(np.sqrt(max(errors.min(), 0) / pixels.size))
    return OracleResult(_SPRITE_CONFIGS[sprite_index][0], list(SETTING_COLORS)[setting_index], rmse)


def _to_pixel_vector(image: Image.Image) -> NDArray[np.float32]:
    reduced = image.reduce(SCENE_SIZE // _TEMPLATE_SIZE)
    return np.asarray(reduced, dtype=np.float32).ravel() / np.float32(255)


@cache
def _build_templates() -> tuple[NDArray[np.float32], ...]:
    """Return the backgrounds, premultiplied sprite colors and sprite alphas, each (N, pixels)."""
    black = Image.new("RGBA", (SCENE_SIZE, SCENE_SIZE), "black")
    sprites = [render_sprite(*sprite_config) for sprite_config in _SPRITE_CONFIGS]
    return (
        np.stack(
            [
                _to_pixel_vector(render_background(setting).convert("RGB"))
                for setting in SETTING_COLORS
            ]
        ),
        np.stack(
            [_to_pixel_vector(Image.alpha_composite(black, s).convert("RGB")) for s in sprites]
        ),
        np.stack([_to_pixel_vector(s.getchannel("A").convert("RGB")) for s in sprites]),
    )


@cache
def _compute_template_energies() -> NDArray[np.float32]:
    backgrounds, colors, alphas = _build_templates()
    return np.stack([((colors - alphas * b) ** 2).sum(axis=1) for b in backgrounds], axis=1)
