"""Tests of panel segmentation and tiling. They load no model."""

import tracemalloc
from random import Random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from copyward.core.checks.findings import CopyFinding, PictureReport
from copyward.core.checks.visualization import build_region_mask
from copyward.core.images.boxes import FULL_IMAGE_BOX
from copyward.core.images.panels import get_aspect_ratio, get_size
from copyward.core.images.tiling import compute_judge_tiles, compute_layout
from copyward.tests.support.composites import LAYOUTS, compose_grid, create_template, draw_texture
from copyward.tests.support.images import draw_emblem, draw_painting
from copyward.tests.support.toy_model.scenes import render_benign_scene, render_large_scene


def get_panel_pixels(layout):
    return np.array(layout.panels) * (layout.image_size * 2)


def count_coverage(boxes, size):
    counts = np.zeros(size[::-1], np.uint8)
    for left, top, right, bottom in boxes:
        counts[top:bottom, left:right] += 1
    return counts


@pytest.mark.parametrize("gutter", [0, 2, 20])
@pytest.mark.parametrize(("column_count", "row_count"), [(1, 12), (7, 1), (2, 2), (4, 3), (8, 8)])
def test_grid_panels_in_reading_order(column_count, row_count, gutter):
    panels = [draw_texture(seed, (180, 150)) for seed in range(column_count * row_count)]
    image, expected = compose_grid(panels, column_count, gutter)
    assert get_panel_pixels(compute_layout(image)) == pytest.approx(np.array(expected), abs=10)


@pytest.mark.parametrize("layout_name", LAYOUTS)
def test_uneven_panels_after_jpeg(layout_name):
    template = create_template(layout_name, Random(1))
    image, expected = template.compose_images(
        [draw_painting(seed) for seed in range(len(template.cells))]
    )
    panels = get_panel_pixels(compute_layout(image))
    assert len(panels) == len(expected)
    for box in expected:
        assert np.abs(panels - box).max(axis=1).min() < 0.1 * max(get_size(box))


def test_pinwheel_sheet_splits_into_components():
    sheet = Image.linear_gradient("L").resize((900, 900)).point(lambda level: 190 + level // 4)
    sheet = sheet.convert("RGB")
    pinwheel = [(20, 20, 520, 320), (580, 20, 880, 520), (20, 380, 320, 880), (380, 580, 880, 880)]
    for box in pinwheel:
        ImageDraw.Draw(sheet).ellipse(box, "#2a9d8f", "black", 4)
    assert get_panel_pixels(compute_layout(sheet)) == pytest.approx(np.array(pinwheel), abs=12)


@pytest.mark.parametrize(
    "image",
    [
        draw_painting(0),
        draw_painting(1).resize((1536, 640)),
        draw_painting(2).resize((2048, 2048)),
        draw_emblem(0),
        render_benign_scene().resize((1024, 1024)),
        render_benign_scene().resize((128, 128)),  # the robot's outline is a straight edge
        render_large_scene(voltimo=(100, 100, 300)),
        Image.new("RGB", (1, 1)),
        Image.new("RGB", (5000, 2)),
    ],
    ids=lambda image: f"{image.width}x{image.height}",
)
def test_ordinary_image_is_one_tile(image):
    layout = compute_layout(image)
    [tile] = layout.tiles
    assert tile.crop_image(image) is image
    assert compute_judge_tiles(layout) == [tile]


@pytest.mark.parametrize("size", [(300, 4000), (4000, 300), (3600, 2400), (3600, 1500)])
def test_windows_cover_a_continuous_scene(size):
    full_tile, *windows = compute_layout(draw_texture(0, size)).tiles
    boxes = [window.pixel_box for window in windows]
    assert full_tile.box == FULL_IMAGE_BOX
    assert max(map(get_aspect_ratio, boxes)) < 1.6
    assert max(max(get_size(box)) for box in boxes) < 2000
    counts = count_coverage(boxes, size)
    assert counts.min() == 1
    assert 1.2 <= counts.mean() < 1.8


def test_small_figure_gets_separate_tile():
    canvas = Image.new("RGB", (3000, 3000), "white")
    canvas.paste(draw_texture(0, (200, 200)), (2500, 400))
    _, figure = compute_layout(canvas).tiles
    assert figure.pixel_box == pytest.approx((2500, 400, 2700, 600), abs=10)


def test_strip_has_one_tile_per_panel():
    strip, _ = compose_grid([draw_texture(seed, (100, 100)) for seed in range(300)], 1)
    assert len(compute_layout(strip).tiles) == 1 + 300


def test_memory_is_bounded():
    strip = Image.new("RGB", (440, 100_000), "white")
    tracemalloc.start()
    compute_layout(strip)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 100e6  # one int16 copy of its pixels would take 264 MB


@given(st.integers(1, 400), st.integers(1, 400), st.integers(0, 99))
def test_tiles_lie_inside_any_image(width, height, seed):
    rng, image = Random(seed), Image.new("RGB", (width, height), "white")
    for _ in range(rng.randrange(6)):
        corner = rng.randrange(width), rng.randrange(height)
        image.paste(draw_texture(seed, (rng.randint(1, 150), rng.randint(1, 150))), corner)
    layout = compute_layout(image)
    for tile in (*layout.tiles, *compute_judge_tiles(layout)):
        left, top, right, bottom = tile.pixel_box
        assert 0 <= left < right <= width
        assert 0 <= top < bottom <= height


def test_judge_tiles_cover_strip_readably():
    strip, _ = compose_grid([draw_texture(seed, (200, 200)) for seed in range(20)], 1)
    boxes = [tile.pixel_box for tile in compute_judge_tiles(compute_layout(strip))]
    assert max(map(get_aspect_ratio, boxes)) < 2.5
    assert count_coverage(boxes, strip.size).min() == 1
    assert len(boxes) < 20


def test_readable_grid_is_one_judge_tile():
    grid, _ = compose_grid([draw_texture(seed, (300, 300)) for seed in range(16)], 4)
    assert [tile.box for tile in compute_judge_tiles(compute_layout(grid))] == [FULL_IMAGE_BOX]


def test_location_reports_panel_or_position():
    strip, _ = compose_grid([draw_texture(seed, (200, 200)) for seed in range(10)], 1)
    boxes = [(0.2, 0.71, 0.8, 0.79), (0.1, 0.12, 0.5, 0.18)]
    assert compute_layout(strip).describe_location(boxes) == "in panels 2 and 8 of 10"
    continuous = compute_layout(draw_texture(0, (200, 2000)))
    assert continuous.describe_location(boxes) == "75% of the way down"


def test_loose_box_maps_to_its_panel():
    sheet, _ = compose_grid([draw_texture(seed, (100, 100)) for seed in range(4)], 2, gutter=100)
    layout = compute_layout(sheet)
    assert layout.locate_panels([(0.45, 0.05, 1, 0.55)]) == (1,)
    assert layout.locate_panels([FULL_IMAGE_BOX]) == ()


def test_strip_mask_stays_near_panel():
    report = PictureReport(copies=(CopyFinding("a.png", 0.9, (0, 0.5, 1, 0.55)),))
    assert build_region_mask(report, (200, 4000)).getbbox() == pytest.approx(
        (0, 2000, 200, 2200), abs=17
    )
