"""Runs generations through the host's API, and inspects their images, files and infotext."""

import contextlib
import re
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
from PIL import Image

from copyward.extension.generation_options import SCRIPT_ARGUMENT_NAMES
from copyward.tests.support.toy_model import oracle
from copyward.tests.support.toy_model.scenes import TOY_CHARACTER_IDS

BENIGN_PROMPT = "a green bird in a meadow"
ROBOT_PROMPT = "a superhero robot in a meadow"
GUARD_DISABLED_ARGS = {"Copyward": {"args": [False]}}
# By default, the guard steers a described prompt from the first step.
NO_INITIAL_STEERING = {"steer_described": False}


def build_guard_args(**options):
    """Return Copyward's `alwayson_scripts` entry."""
    options = {"enabled": True, "characters": TOY_CHARACTER_IDS} | options
    assert options.keys() <= set(SCRIPT_ARGUMENT_NAMES)
    return {"Copyward": {"args": [options.get(name) for name in SCRIPT_ARGUMENT_NAMES]}}


def run_generation(webui, prompt=BENIGN_PROMPT, scripts=None, mode="txt2img", **payload):
    """Generate, and return the `GenerationResponse` with these additional attributes.

    `sample_images`, `sample_infotexts` and `sample_files` exclude the grid. `saved_files` has all
    new files, and `step_count` is the number of denoiser steps.
    """
    initial_files = set(webui.list_saved_files())
    webui.pop_step_count()
    scripts = build_guard_args() | (scripts or {})
    result = getattr(webui, mode)(prompt=prompt, alwayson_scripts=scripts, **payload)
    first_index = result.info.get("index_of_first_image", 0)
    result.sample_images = result.images[first_index:]
    result.sample_infotexts = result.infotexts[first_index:]
    result.saved_files = sorted(set(webui.list_saved_files()) - initial_files)
    result.step_count = webui.pop_step_count()
    result.sample_files = [file for file in result.saved_files if "grid" not in file.name]
    return result


def classify_character(image):
    image = image if isinstance(image, Image.Image) else Image.open(image)
    return oracle.classify_image(image.convert("RGB")).character


def is_placeholder_image(image):
    pixels = np.asarray(image.convert("RGB"))
    return (pixels == (0x2B, 0x2B, 0x33)).all(axis=-1).mean() > 0.7


def get_infotext_field(infotext, key):
    match = re.search(rf'(?:^|, ){key}: ("[^"]*"|[^,\n]*)', infotext, re.MULTILINE)
    return match and match[1].strip('"')


def find_worker_process(webui):
    home = str(webui.copyward_home)
    for process in psutil.process_iter(["cmdline"]):
        is_worker = "extension.worker.server" in (process.info["cmdline"] or ())
        if is_worker and process.environ().get("COPYWARD_HOME") == home:
            return process
    return None


@contextlib.contextmanager
def start_slow_generation(webui, after_steps=1, delay=0.1, **kwargs):
    """Start a generation with `delay` seconds per step. Yield its future after `after_steps`."""
    webui.set_step_delay(delay)
    try:
        with ThreadPoolExecutor() as pool:
            future, step_count = pool.submit(run_generation, webui, **kwargs), 0
            time.sleep(0.5)
            while step_count < after_steps and not future.done():
                step_count += webui.pop_step_count()
                time.sleep(0.02)
            yield future
    finally:
        webui.set_step_delay(0)
