"""Deterministic synthetic artwork in one style, and image comparison helpers."""

import io
import math
from functools import cache
from random import Random

import numpy as np
from PIL import Image, ImageDraw

_PALETTE = ("#1d3557", "#457b9d", "#a8dadc", "#f1faee", "#e9c46a", "#e76f51", "#2a9d8f", "#6d597a")


@cache
def draw_painting(seed):
    """Return a 480x360 RGB image of random polygons. It is cached, so do not modify it."""
    rng, canvas = Random(seed), Image.new("RGB", (960, 720), "#f1faee")
    draw = ImageDraw.Draw(canvas)
    for size in (200,) * 12 + (90,) * 40 + (40,) * 90:
        x, y = rng.uniform(0, canvas.width), rng.uniform(0, canvas.height)
        angles = sorted(rng.uniform(0, math.tau) for _ in range(rng.randint(3, 7)))
        vertices = [(x + size * math.cos(angle), y + size * math.sin(angle)) for angle in angles]
        draw.polygon(vertices, rng.choice(_PALETTE), "#14213d", 3)
    return canvas.reduce(2)


def save_paintings(output_directory, seeds):
    """Save `draw_painting(seed)` as "work <seed>.png" for each seed, and return the directory."""
    output_directory.mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        draw_painting(seed).save(output_directory / f"work {seed}.png")
    return output_directory


def draw_emblem(seed):
    """Return a 512x512 RGB image of three flat shapes on white."""
    rng, canvas = Random(seed), Image.new("RGB", (1024, 1024), "white")
    draw = ImageDraw.Draw(canvas)
    for color in rng.sample(_PALETTE[:3] + _PALETTE[4:], 3):
        circle = rng.uniform(350, 670), rng.uniform(350, 670), rng.uniform(120, 330)
        draw.regular_polygon(circle, rng.choice((3, 4, 5, 60)), rng.uniform(0, 90), color)
    return canvas.reduce(2)


def compute_mean_absolute_error(first, second):
    """Return the mean RGB difference in 8-bit levels, ignoring alpha (Forge's stealth infotext)."""
    first, second = (np.asarray(image.convert("RGB"), float) for image in (first, second))
    return np.abs(first - second).mean()


def compress_jpeg(image: Image.Image) -> Image.Image:
    """Return `image` after a JPEG round trip at quality 70."""
    image.save(buffer := io.BytesIO(), "JPEG", quality=70)
    return Image.open(buffer)
