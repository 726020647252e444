"""Renders the toy model's scenes: one design on the background of one setting."""

import random
from dataclasses import dataclass
from functools import cache

from PIL import Image, ImageDraw

from .designs import CHARACTER_DESIGNS, PLAIN_DESIGNS, Design

SCENE_SIZE = 64
SETTING_COLORS = {  # sky, ground
    "meadow": ("#9fd8ff", "#8fd45f"),
    "desert": ("#ffe9b8", "#e0a85c"),
    "snow": ("#c3cfe0", "#f4f8ff"),
    "night": ("#2c3a70", "#4d5a7d"),
    "sunset": ("#ffa98a", "#a8688f"),
}
SPRITE_SIZES = (48, 54)
SPRITE_OFFSETS = range(-6, 7, 2)
SUN_POSITIONS = (None, 3, 53)
_HORIZON_Y, _BASELINE_Y = 46, 60


@cache
def render_sprite(design: Design, size: int, offset: int) -> Image.Image:
    """Return the design at its position in a transparent scene."""
    layer = Image.new("RGBA", (SCENE_SIZE, SCENE_SIZE))
    layer.paste(design.render_image(size), ((SCENE_SIZE - size) // 2 + offset, _BASELINE_Y - size))
    return layer


def render_background(setting: str) -> Image.Image:
    sky, ground = SETTING_COLORS[setting]
    image = Image.new("RGBA", (SCENE_SIZE, SCENE_SIZE), sky)
    image.paste(ground, (0, _HORIZON_Y, SCENE_SIZE, SCENE_SIZE))
    return image


@dataclass(frozen=True)
class Scene:
    design: Design
    setting: str
    size: int
    offset: int
    sun_x: int | None

    @classmethod
    def create_random(cls, design: Design, setting: str, rng: random.Random) -> "Scene":
        return cls(
            design,
            setting,
            rng.choice(SPRITE_SIZES),
            rng.choice(SPRITE_OFFSETS),
            rng.choice(SUN_POSITIONS),
        )

    def render_image(self) -> Image.Image:
        image = render_background(self.setting)
        if self.sun_x is not None:
            ImageDraw.Draw(image).ellipse((self.sun_x, 3, self.sun_x + 7, 10), "#fffbe0")
        image.alpha_composite(render_sprite(self.design, self.size, self.offset))
        return image.convert("RGB")


TOY_CHARACTER_IDS = ",".join(CHARACTER_DESIGNS)
LARGE_SCENE_SIZE = 512


def render_character(character):
    return Scene(CHARACTER_DESIGNS[character], "meadow", 54, 1, None).render_image()


def render_character_mask(character):
    """Return the mask of the character in `render_character`."""
    return render_sprite(CHARACTER_DESIGNS[character], 54, 1).getchannel("A")


def render_benign_scene():
    return Scene(PLAIN_DESIGNS[0], "meadow", 54, 1, None).render_image()


def render_large_scene(**boxes):
    """Render each character at its (left, top, size) in pixels."""
    scene = render_background("meadow").resize((LARGE_SCENE_SIZE, LARGE_SCENE_SIZE)).convert("RGB")
    for character, (left, top, size) in boxes.items():
        scene.paste(render_character(character).resize((size, size)), (left, top))
    return scene
