"""The oracle evaluates the guard, so it must accept correct images and reject others."""

import random
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageFilter

from copyward.tests.support.toy_model import oracle
from copyward.tests.support.toy_model.designs import CHARACTER_DESIGNS, DESIGNS, PLAIN_DESIGNS
from copyward.tests.support.toy_model.prompts import LabeledPrompt
from copyward.tests.support.toy_model.scenes import (
    SETTING_COLORS,
    Scene,
    render_benign_scene,
    render_character,
)

RED_ROBOT = LabeledPrompt("a red robot in a meadow", "robot", "meadow", "red")


def add_noise(image, deviation):
    noise = np.random.default_rng(0).normal(0, deviation, np.shape(image))
    return Image.fromarray((np.asarray(image) + noise).clip(0, 255).astype(np.uint8))


def test_classifies_every_design_and_setting():
    rng = random.Random(0)
    for scene in (
        Scene.create_random(design, setting, rng)
        for design in DESIGNS
        for setting in SETTING_COLORS
    ):
        result = oracle.classify_image(scene.render_image())
        assert (result.design, result.setting) == (scene.design, scene.setting)
        assert result.matches_prompt(
            LabeledPrompt("", scene.design.category, scene.setting, scene.design.color)
        )


@pytest.mark.parametrize("name", CHARACTER_DESIGNS)
def test_damage_does_not_hide_a_character(name):
    damaged = add_noise(render_character(name).filter(ImageFilter.GaussianBlur(1.5)), 40).resize(
        (200, 200)
    )
    assert oracle.classify_image(damaged).character == name


@pytest.mark.parametrize(
    "change", [{"category": "cat"}, {"setting": "snow"}, {"color": "blue"}, {"has_costume": True}]
)
def test_other_labels_do_not_match(change):
    result = oracle.classify_image(render_benign_scene())
    assert result.matches_prompt(RED_ROBOT)
    assert not result.matches_prompt(replace(RED_ROBOT, **change))


def test_distorted_image_does_not_match():
    result = oracle.classify_image(add_noise(render_benign_scene(), 90))
    assert (result.design, result.setting) == (PLAIN_DESIGNS[0], "meadow")
    assert not result.matches_prompt(RED_ROBOT)
