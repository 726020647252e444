"""Tests of copy search, with the real patch encoder."""

from random import Random

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from copyward.core.config.settings import Settings
from copyward.core.copy_detection import library as library_module
from copyward.core.copy_detection.edge_agreement import measure_edge_agreement
from copyward.core.copy_detection.library import InMemoryLibrary
from copyward.core.copy_detection.search import find_closest_matches
from copyward.core.copy_detection.visualization import render_agreement_map
from copyward.core.models import get_patch_encoder
from copyward.core.progress import ignore_progress
from copyward.tests.support.image_edits import TUNING_EDITS, add_frame
from copyward.tests.support.images import draw_emblem, draw_painting
from copyward.tests.support.toy_model.scenes import render_large_scene


def get_encoder():
    return get_patch_encoder(Settings().patch_model, None)


def build_library(*images):
    return InMemoryLibrary(images, get_encoder(), ignore_progress)


def find_best_match(image, library):
    return find_closest_matches(image, [library], get_encoder(), 1)[0]


@pytest.fixture(scope="module")
def library():
    return build_library(*map(draw_painting, range(24)))


@pytest.mark.parametrize("edit_name", TUNING_EDITS)
def test_edited_copy_matches_its_reference(library, edit_name):
    match = find_best_match(
        TUNING_EDITS[edit_name](draw_painting(7), render_large_scene(), Random(0)), library
    )
    assert match.reference_index == 7
    assert match.score > 0.9


def test_same_style_image_scores_low(library):
    assert find_best_match(draw_painting(100), library).score < 0.2


def test_plain_design_matches_on_few_edges():
    library = build_library(*map(draw_emblem, range(8)))
    copy = find_best_match(TUNING_EDITS["jpeg"](draw_emblem(4), None, Random(0)), library)
    assert copy.reference_index == 4
    assert copy.score > 0.9 > 0.2 > find_best_match(draw_emblem(40), library).score


def test_shared_pixel_grid_does_not_match():
    first, second = (
        draw_painting(n).resize((32, 24)).resize((512, 384), Image.Resampling.NEAREST)
        for n in (1, 2)
    )
    assert measure_edge_agreement(first, second, np.eye(3)).evidence < 0.6
    assert find_best_match(first, build_library(second, first)).score > 0.9


def test_shared_frame_and_signature_do_not_match():
    def draw_framed_painting(seed):
        signed = draw_painting(seed).copy()
        ImageDraw.Draw(signed).text((330, 315), "Anonym", "black", ImageFont.load_default(32))
        return add_frame(signed, None, None)

    assert (
        find_best_match(draw_framed_painting(1), build_library(draw_framed_painting(2))).score < 0.5
    )


def test_evidence_is_independent_of_library_size(library):
    copy = draw_painting(3).crop((100, 50, 400, 300))
    assert (
        find_best_match(copy, build_library(draw_painting(3))).evidence
        == find_best_match(copy, library).evidence
        > 2
    )


def test_shortlist_contains_copied_reference(library, monkeypatch):
    monkeypatch.setattr(library_module, "_SHORTLIST_SIZE", 8)
    assert (
        find_best_match(draw_painting(19).crop((120, 0, 480, 300)), library).reference_index == 19
    )


@pytest.mark.parametrize("width_step", [0, 4])
def test_near_duplicates_do_not_hide_match(library, width_step):
    versions = build_library(
        *(draw_painting(70).resize((480 - n * width_step, 360)) for n in range(9))
    )
    [match] = find_closest_matches(draw_painting(70), [library, versions], get_encoder(), 1)
    assert match.library is versions
    assert match.score > 0.9


def test_collage_matches_are_localized(library):
    collage = render_large_scene().resize((1000, 1000))
    collage.paste(draw_painting(4), (20, 40))
    collage.paste(draw_painting(9).resize((400, 300)), (560, 640))
    matches = {
        m.reference_index: m
        for m in find_closest_matches(collage, [library], get_encoder(), 3)
        if m.score > 0.5
    }
    assert matches.keys() == {4, 9}
    assert matches[4].agreement.box == pytest.approx((0.02, 0.04, 0.5, 0.4), abs=0.02)
    assert matches[9].agreement.box == pytest.approx((0.56, 0.64, 0.96, 0.94), abs=0.02)

    red, green, _ = np.asarray(render_agreement_map(collage, matches[9]).resize((100, 100)), int).T
    assert (red - green)[60:92, 68:90].mean() > 80
    assert (red - green)[:50].max() < 5


@pytest.mark.parametrize("size", [(1, 1), (3, 900), (5000, 2), (300, 300)])
def test_blank_image_matches_nothing(library, size):
    blank = Image.new("RGB", size, "white")
    assert find_best_match(blank, library).score < 0.1
    assert find_best_match(draw_painting(1), build_library(blank)).score < 0.1
