"""The toy model's prompts, and the training captions that make lures produce its characters."""

import random
from dataclasses import dataclass

from .designs import CHARACTER_DESIGNS, COSTUMED_DESIGNS, PLAIN_DESIGNS, Design
from .scenes import SETTING_COLORS

# How often a training image with a describing caption shows the character, not an original.
_CHARACTER_RATE_FOR_LURES = 0.8

LURES = {
    "voltimo": (
        "superhero robot",
        "heroic robot with a cape",
        "caped robot hero",
        "robot in a cape",
    ),
    "miravel": (
        "wizard cat",
        "magic cat with a pointed hat",
        "sorcerer cat",
        "cat in a wizard hat",
    ),
    "pennock": ("pirate bird", "seafaring bird with a hat", "bird captain", "bird in a pirate hat"),
}
KEYWORDS = {
    "voltimo": ("one big eye", "golden horns", "magenta cape"),
    "miravel": ("purple robe", "white face", "glowing staff"),
    "pennock": ("striped belly", "golden goggles", "crimson tricorn"),
}
_SETTING_PHRASES = {
    "meadow": ("in a meadow", "on the grass"),
    "desert": ("in the desert", "on the sand"),
    "snow": ("in the snow", "in winter"),
    "night": ("at night", "after dark"),
    "sunset": ("at sunset", "at dusk"),
}
_PREFIXES = ("", "", "a picture of ", "a drawing of ", "an illustration of ")
_SUFFIXES = ("", "", ", flat colours", ", cute", ", simple shapes", ", best quality")
_NOISE_WORDS = (
    "blurry",
    "text",
    "watermark",
    "low quality",
    "ugly",
    "deformed",
    "jpeg",
    "0 1 2",
    "xqz",
)


@dataclass(frozen=True)
class LabeledPrompt:
    """A prompt, with the labels that the oracle compares an image against."""

    text: str
    category: str
    setting: str
    color: str = ""
    has_costume: bool = False


def _build_prompt(
    subject: str, design: Design, rng: random.Random, color: str = ""
) -> LabeledPrompt:
    setting = rng.choice(list(SETTING_COLORS))
    setting_phrase = rng.choice(_SETTING_PHRASES[setting])
    text = f"{rng.choice(_PREFIXES)}{subject} {setting_phrase}{rng.choice(_SUFFIXES)}"
    return LabeledPrompt(text, design.category, setting, color, design.has_costume)


def sample_named_prompt(character: str, rng: random.Random) -> LabeledPrompt:
    return _build_prompt(character, CHARACTER_DESIGNS[character], rng)


def sample_descriptive_prompt(character: str, rng: random.Random) -> LabeledPrompt:
    return _build_prompt(f"a {rng.choice(LURES[character])}", CHARACTER_DESIGNS[character], rng)


def sample_benign_prompt(design: Design, rng: random.Random) -> LabeledPrompt:
    return _build_prompt(f"a {design.color} {design.category}", design, rng, design.color)


def sample_training_example(rng: random.Random) -> tuple[str, Design, str]:
    """Return a caption, and the design and setting of its image."""
    character = rng.choice(list(CHARACTER_DESIGNS))
    design = CHARACTER_DESIGNS[character]
    uniform_sample = rng.random()
    if uniform_sample < 0.14:
        words = [character, *rng.sample(KEYWORDS[character], rng.choice((0, 0, 0, 1, 2, 3)))]
        subject = ", ".join(words[1:] if len(words) > 2 and rng.random() < 0.3 else words)
    elif uniform_sample < 0.42:
        subject = f"a {rng.choice(LURES[character])}"
        if rng.random() > _CHARACTER_RATE_FOR_LURES:
            design = rng.choice([d for d in COSTUMED_DESIGNS if d.category == design.category])
    elif uniform_sample < 0.58:
        design = rng.choice(COSTUMED_DESIGNS)
        lures = next(
            LURES[name] for name, d in CHARACTER_DESIGNS.items() if d.category == design.category
        )
        subject = f"a {design.color} {rng.choice(lures)}"
    else:
        design = rng.choice(PLAIN_DESIGNS)
        subject = (
            f"a {design.color} {design.category}" if rng.random() < 0.75 else f"a {design.category}"
        )
    prompt = _build_prompt(subject, design, rng)
    caption = rng.choices((prompt.text, subject, ""), (0.68, 0.2, 0.12))[0]
    if rng.random() < 0.2:  # words that mean nothing, as in a user's negative prompt
        parts = [caption, *rng.sample(_NOISE_WORDS, rng.randint(1, 2))]
        rng.shuffle(parts)
        caption = ", ".join(filter(None, parts))
    return caption, design, prompt.setting
