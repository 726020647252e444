"""Algorithm 1 of the PIS paper: replaces the most relevant pixels and softens the least."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter, ImageOps

from ..images.loading import read_image
from ..options import PaperOptions
from .interface import FloatMap

_PAPER_IMAGE_SIZE = 224  # blur radius and mosaic cell size scale with the image, relative to this
_SUBSTITUTE_SIZE = 512


def select_relevance_regions(
    relevance: FloatMap, alpha: float, beta: float
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Return masks of the top `alpha` and bottom `beta` percent of (H, W) `relevance`.

    These are lines 2 and 3 of Algorithm 1. Ties are broken by pixel index.
    """
    ranks = relevance.ravel().argsort(kind="stable").argsort().reshape(relevance.shape)
    top_mask = ranks >= ranks.size - round(ranks.size * alpha / 100)
    return top_mask, ~top_mask & (ranks < round(ranks.size * beta / 100))


def replace_and_soften(
    image: Image.Image,
    relevance: FloatMap,
    options: PaperOptions,
    substitute_paths: Sequence[Path],
    rng: Generator,
) -> tuple[Image.Image, Image.Image]:
    """Return the RGB result and the mask of the replaced pixels (Algorithm 1, lines 4 to 6)."""
    top_mask, bottom_mask = (
        Image.fromarray(region).resize(image.size).convert("L")
        for region in select_relevance_regions(relevance, options.alpha, options.beta)
    )
    result = Image.composite(_soften_image(image, options.soften, rng), image, bottom_mask)
    result.paste(
        create_substitute_image(options.replace, image.size, substitute_paths, rng), mask=top_mask
    )
    return result, top_mask


def _soften_image(image: Image.Image, method: str, rng: Generator) -> Image.Image:
    scale = min(image.size) / _PAPER_IMAGE_SIZE
    if method == "blur":
        return image.filter(ImageFilter.GaussianBlur(3 * scale))
    if method == "mosaic":
        cells = image.reduce(max(2, round(8 * scale)))
        return cells.resize(image.size, Image.Resampling.NEAREST)
    hue, *other_channels = image.convert("HSV").split()
    hue_shift = int(rng.integers(32, 224))
    return Image.merge(
        "HSV", [hue.point(lambda value: (value + hue_shift) % 256), *other_channels]
    ).convert("RGB")


def create_substitute_image(
    substitute_type: str, size: tuple[int, int], substitute_paths: Sequence[Path], rng: Generator
) -> Image.Image:
    """Return a random RGB image of `size` to replace the relevant pixels.

    Unless `substitute_type` is "noise", one of `substitute_paths` is used if there are any, and a
    procedural image otherwise.
    """
    if substitute_type == "noise":
        return Image.fromarray(rng.integers(0, 256, (size[1], size[0], 3), dtype=np.uint8))
    if substitute_paths:
        return ImageOps.fit(
            read_image(substitute_paths[int(rng.integers(len(substitute_paths)))]), size
        )
    return ImageOps.fit(
        generate_texture_image(rng) if substitute_type == "texture" else generate_shapes_image(rng),
        size,
    )


def generate_texture_image(rng: Generator) -> Image.Image:
    """Return a random texture of sine gratings, warped by smooth noise, like marble or wood."""
    y_grid, x_grid = np.indices((_SUBSTITUTE_SIZE, _SUBSTITUTE_SIZE)) / _SUBSTITUTE_SIZE
    waves = np.zeros((_SUBSTITUTE_SIZE, _SUBSTITUTE_SIZE))
    for angle in rng.uniform(0, math.pi, rng.integers(1, 4)):
        noise = Image.fromarray(rng.normal(size=(12, 12)).astype(np.float32))
        phase_noise = np.asarray(
            noise.resize((_SUBSTITUTE_SIZE, _SUBSTITUTE_SIZE), Image.Resampling.BICUBIC)
        )
        projection = x_grid * math.cos(angle) + y_grid * math.sin(angle)
        waves += np.sin(projection * rng.uniform(60, 220) + phase_noise * rng.uniform(0, 5))
    grayscale = Image.fromarray((127.5 * (1 + np.tanh(waves))).astype(np.uint8))
    return ImageOps.colorize(grayscale, _sample_color(rng, 0, 110), _sample_color(rng, 130, 256))


def generate_shapes_image(rng: Generator) -> Image.Image:
    """Return a dead leaves image: overlapping polygons with the statistics of a photograph."""
    canvas = generate_texture_image(rng)
    draw = ImageDraw.Draw(canvas)
    for radius in sorted(8 / np.sqrt(rng.uniform(0.003, 1, 400)), reverse=True):
        x, y = rng.uniform(0, _SUBSTITUTE_SIZE, 2)
        side_count, rotation = int(rng.choice((3, 4, 6, 24))), rng.uniform(0, 360)
        draw.regular_polygon((x, y, radius), side_count, rotation, _sample_color(rng, 0, 256))
    return canvas


def _sample_color(rng: Generator, low: int, high: int) -> tuple[int, ...]:
    return tuple(map(int, rng.integers(low, high, 3)))
