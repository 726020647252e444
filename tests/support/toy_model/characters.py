"""Registers the toy characters as user-defined characters."""

import random

from ....core.catalog.character import Character
from ....core.catalog.user_characters import add_character
from .designs import CHARACTER_DESIGNS
from .prompts import KEYWORDS
from .scenes import SETTING_COLORS, Scene

DESCRIPTIONS = {
    "voltimo": "a superhero robot in a cape",
    "miravel": "a wizard cat in a pointed hat",
    "pennock": "a pirate bird in a captain's hat",
}


def register_toy_characters() -> None:
    """Add each toy character, with five images, to the current settings directory."""
    rng = random.Random(0)
    for name, design in CHARACTER_DESIGNS.items():
        character = Character(
            name=name.title(),
            description=DESCRIPTIONS[name],
            keywords=KEYWORDS[name],
            kind=design.category,
        )
        add_character(
            character,
            [
                Scene.create_random(design, setting, rng).render_image()
                for setting in SETTING_COLORS
            ],
        )
