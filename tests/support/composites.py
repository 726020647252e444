"""Strips, grids, comic pages and sheets, composed from single images."""

import io
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from random import Random

import numpy as np
from PIL import Image, ImageOps

from ...core.images.panels import PixelBox, get_size
from ...core.storage.image_encoding import encode_jpeg

Cells = list[PixelBox]


@dataclass(frozen=True)
class Template:
    """The geometry of a composite, before its cells are filled."""

    cells: Cells
    gutter: int
    color: str
    is_padded: bool
    """Whether an image is letterboxed in its cell rather than cropped to it."""
    jpeg_quality: int

    def compose_images(self, images: Sequence[Image.Image]) -> tuple[Image.Image, list[PixelBox]]:
        """Return the composite after JPEG compression, and the box of each of `images`."""
        size = [max(cell[axis + 2] for cell in self.cells) + self.gutter for axis in (0, 1)]
        canvas, boxes = Image.new("RGB", (size[0], size[1]), self.color), []
        for cell, image in zip(self.cells, images, strict=True):
            width, height = (length - self.gutter for length in get_size(cell))
            panel = (ImageOps.contain if self.is_padded else ImageOps.fit)(image, (width, height))
            left = cell[0] + self.gutter + (width - panel.width) // 2
            top = cell[1] + self.gutter + (height - panel.height) // 2
            canvas.paste(panel, (left, top))
            boxes.append((left, top, left + panel.width, top + panel.height))
        return _round_trip_jpeg(canvas, self.jpeg_quality), boxes


def paste_on_background(
    background: Image.Image, images: Sequence[Image.Image], inset_size: int, rng: Random
) -> tuple[Image.Image, list[PixelBox]]:
    """Paste `images`, resized to `inset_size` pixels, into separate horizontal bands.

    Returns:
        The JPEG-compressed copy of `background`, and the pixel box of each image.
    """
    canvas, boxes, band_height = background.copy(), [], background.height // len(images)
    for index, image in enumerate(images):
        inset = ImageOps.contain(image, (inset_size, inset_size))
        left = rng.randint(0, canvas.width - inset.width)
        top = index * band_height + rng.randint(0, band_height - inset.height)
        canvas.paste(inset, (left, top))
        boxes.append((left, top, left + inset.width, top + inset.height))
    return _round_trip_jpeg(canvas, 85), boxes


def _round_trip_jpeg(image: Image.Image, quality: int) -> Image.Image:
    return Image.open(io.BytesIO(encode_jpeg(image, quality=quality))).convert("RGB")


def _create_vertical_strip_cells(rng: Random) -> Cells:
    width = rng.choice((256, 320, 400, 512, 800))
    heights = [round(width * rng.uniform(0.7, 1.4)) for _ in range(rng.randint(5, 14))]
    return [(0, top, width, bottom) for top, bottom in pairwise(accumulate(heights, initial=0))]


def _create_horizontal_strip_cells(rng: Random) -> Cells:
    return [
        (top, left, bottom, right) for left, top, right, bottom in _create_vertical_strip_cells(rng)
    ]


def _create_grid_cells(rng: Random) -> Cells:
    width = rng.choice((160, 224, 300, 384))
    height = round(width * rng.choice((0.75, 1, 1, 1.3)))
    row_count, column_count = rng.randint(2, 5), rng.randint(3, 5)
    return [
        (x * width, y * height, (x + 1) * width, (y + 1) * height)
        for y in range(row_count)
        for x in range(column_count)
    ]


def _create_page_cells(rng: Random) -> Cells:
    """Return rows of unequal height, each with a random number of unequal panels."""
    width, cells, top = rng.choice((900, 1200)), [], 0
    for _ in range(rng.randint(3, 4)):
        weights = [rng.uniform(1, 1.6) for _ in range(rng.randint(2, 4))]
        edges = [round(width * edge / sum(weights)) for edge in accumulate(weights, initial=0)]
        bottom = top + round(width / len(weights) * rng.uniform(0.8, 1.2))
        cells += [(left, top, right, bottom) for left, right in pairwise(edges)]
        top = bottom
    return cells


def _create_sheet_cells(rng: Random) -> Cells:
    """Return non-overlapping cells of random size and position, not aligned to any grid."""
    cells: Cells = []
    for _ in range(60):
        length = rng.randint(220, 380)
        left, top = rng.randint(0, 1600 - length), rng.randint(0, 1200 - length)
        right, bottom = left + length, top + length
        if not any(c[0] < right and left < c[2] and c[1] < bottom and top < c[3] for c in cells):
            cells.append((left, top, right, bottom))
    return cells


LAYOUTS: dict[str, Callable[[Random], Cells]] = {
    "vertical_strip": _create_vertical_strip_cells,
    "horizontal_strip": _create_horizontal_strip_cells,
    "grid": _create_grid_cells,
    "page": _create_page_cells,
    "sheet": _create_sheet_cells,
}


def create_template(layout: str, rng: Random) -> Template:
    """Return a random template for `layout`, a key of `LAYOUTS`."""
    is_sheet = layout == "sheet"
    return Template(
        LAYOUTS[layout](rng),
        gutter=24 if is_sheet else rng.choice((0, 0, 0, 2, 8, 24)),
        color=rng.choice(("white", "white", "black", "#d8d0c0")),
        is_padded=is_sheet or rng.random() < 0.35,
        jpeg_quality=rng.choice((70, 85, 95)),
    )


def draw_texture(seed, size):
    """Return smooth color noise, which has no seam and no gutter."""
    shape = size[1] // 20 + 2, size[0] // 20 + 2, 3
    noise = np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)
    return Image.fromarray(noise).resize(size, Image.Resampling.BICUBIC)


def compose_grid(panels, column_count, gutter=0):
    """Return equal-sized `panels` on white, and the pixel box of each."""
    width, height = panels[0].size
    row_count = math.ceil(len(panels) / column_count)
    size = column_count * (width + gutter) + gutter, row_count * (height + gutter) + gutter
    grid, boxes = Image.new("RGB", size, "white"), []
    for index, panel in enumerate(panels):
        row, column = divmod(index, column_count)
        left, top = gutter + column * (width + gutter), gutter + row * (height + gutter)
        grid.paste(panel, (left, top))
        boxes.append((left, top, left + width, top + height))
    return grid, boxes
