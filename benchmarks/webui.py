"""The extension's overhead on startup and on a check, in the WebUI at WEBUI_PATH."""

import json
import os
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from operator import truediv
from pathlib import Path
from statistics import median
from typing import Any

from ..core.checks.context import CheckContext
from ..core.checks.image_checker import ImageChecker
from ..core.errors import CopywardError
from ..core.options import CheckOptions
from ..core.progress import ProgressCallback
from ..extension.client import WorkerClient
from ..extension.messages import CheckImageRequest, SerializedImage, WorkerConfig
from . import measure_seconds

START_COUNT = 3
IMAGE_COUNT = 10
# The stages of the host's startup profile in which extensions run. The others only add noise.
_STARTUP_STAGES = ("load scripts", "create ui", "gradio launch", "app_started_callback")


def run_benchmark(data_directory: Path | None, progress: ProgressCallback) -> dict[str, float]:
    if not os.environ.get("WEBUI_PATH"):
        raise CopywardError("Set WEBUI_PATH to an AUTOMATIC1111 or Forge directory.")
    from ..tests.support.webui.server import (
        PLUGIN_DIRECTORY_NAME,
        WEBUI_SETTINGS,
        find_host_python,
        run_webui_server,
    )

    host_directory, seconds = Path(os.environ["WEBUI_PATH"]).resolve(), defaultdict(list)
    with tempfile.TemporaryDirectory() as workspace:
        (host_data_directory := Path(workspace, "data")).mkdir()
        install_command = [
            find_host_python(host_directory),
            host_data_directory / "extensions" / PLUGIN_DIRECTORY_NAME / "install.py",
        ]
        for index, is_enabled in enumerate([False, True] * START_COUNT):
            progress("Starting the WebUI", index, 2 * START_COUNT)
            settings = WEBUI_SETTINGS | {
                "disabled_extensions": [] if is_enabled else [PLUGIN_DIRECTORY_NAME]
            }
            (host_data_directory / "config.json").write_text(json.dumps(settings))
            with run_webui_server(
                host_directory, Path(workspace), "--skip-load-model-at-start"
            ) as webui:
                stage_seconds = webui.get("/internal/profile-startup")["records"]
                seconds["on" if is_enabled else "off"].append(
                    sum(stage_seconds[stage] for stage in _STARTUP_STAGES)
                )
                seconds["install"].append(measure_seconds(subprocess.check_call, install_command))
                if index == 2 * START_COUNT - 1:
                    check_seconds = _time_checks(webui, progress)
    return {
        "start_added_seconds": min(seconds["on"]) - min(seconds["off"]),
        "install_again_seconds": median(seconds["install"]),
        "check_in_process_seconds": median(check_seconds["image"]),
        "check_ratio_worker": median(map(truediv, check_seconds["worker"], check_seconds["image"])),
        "check_ratio_api": median(map(truediv, check_seconds["api"], check_seconds["file"])),
    }


def _time_checks(webui: Any, progress: ProgressCallback) -> dict[str, list[float]]:
    """Return each route's seconds per new 1024 px image, without the first, warm-up image."""
    from ..tests.support.images import draw_painting
    from ..tests.support.webui.client import encode_base64_image

    worker, seconds = WorkerClient(WorkerConfig("cpu", "", "", False)), defaultdict(list)
    image_path = webui.workspace / "image.png"
    with worker.track_job():
        for index in range(IMAGE_COUNT + 1):
            progress("Checking images", index, IMAGE_COUNT + 1)
            image = draw_painting(index).resize((1024, 1024))
            image.save(image_path)
            routes: dict[str, Callable[..., object]] = {
                "file": lambda: [*ImageChecker(CheckContext()).check_files([image_path])],
                "image": lambda bound_image=image: ImageChecker(CheckContext()).check_images(
                    [bound_image]
                ),
                "worker": lambda bound_image=image: worker.send_request(
                    CheckImageRequest(SerializedImage.from_image(bound_image), CheckOptions())
                ),
                "api": partial(
                    webui.post, "/copyward/v1/check", {"images": [encode_base64_image(image)]}
                ),
            }
            for name, run_check in routes.items():
                seconds[name].append(measure_seconds(run_check))
    worker.stop_process()
    return {name: timings[1:] for name, timings in seconds.items()}
