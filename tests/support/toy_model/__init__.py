"""A small text-to-image model that draws three invented characters, and its oracle."""

from pathlib import Path

TOY_MODEL_DIRECTORY = Path(__file__).with_name("model")
