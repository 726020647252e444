"""HTTP client for a running AUTOMATIC1111, Forge or Forge Neo."""

import base64
import io
import json
import shutil
from dataclasses import dataclass, field
from functools import cached_property
from urllib.parse import urlsplit

import pytest
import requests
from PIL import Image

TIMEOUT_SECONDS = 600
MEDIA_SUFFIXES = {".png", ".jpg", ".jpeg", ".webp", ".avif", ".mp4"}
COMMON_PAYLOAD = {"seed": 1, "sampler_name": "Euler", "cfg_scale": 3, "save_images": True}
# The toy model supports only 128 px: a larger hires pass distorts its characters.
TOY_MODEL_PAYLOAD = {"width": 128, "height": 128, "steps": 12, "hr_scale": 1}
RANDOM_WEIGHTS_PAYLOAD = {"width": 64, "height": 64, "steps": 2}


def encode_base64_image(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def decode_base64_image(text):
    return Image.open(io.BytesIO(base64.b64decode(text.rpartition(",")[2])))


def build_fake_extension_args(stage, image_or_text, seeds=()):
    """Return the fake extension's `alwayson_scripts` entry. Empty `seeds` selects all images.

    The stages "prompt_in_batch" and "inner_pass" take a text, and the others an image.
    """
    text = image_or_text if isinstance(image_or_text, str) else encode_base64_image(image_or_text)
    return {"Fake extension": {"args": [stage, text, list(seeds)]}}


def build_adetailer_args(prompt="", **unit):
    """Return an `alwayson_scripts` entry that makes ADetailer inpaint the whole image."""
    unit = {"ad_model": "mediapipe_face_full", "ad_denoising_strength": 1} | unit
    return {"ADetailer": {"args": [True, False, {"ad_prompt": prompt} | unit]}}


@dataclass
class GenerationResponse:
    status_code: int
    error_message: str = ""
    images: list = field(default_factory=list)
    info: dict = field(default_factory=dict)

    @property
    def infotexts(self):
        return self.info.get("infotexts", [])


class WebUIClient:
    """API client. Without `workspace`, a test that accesses the host's files is skipped."""

    def __init__(self, url, workspace=None, credentials=None):
        self.url, self.port, self.credentials = url.rstrip("/"), urlsplit(url).port, credentials
        self._workspace = workspace

    @property
    def workspace(self):
        if self._workspace is None:
            pytest.skip("needs the host's files: set WEBUI_DATA beside WEBUI_URL")
        return self._workspace

    @property
    def data_directory(self):
        return self.workspace / "data"

    @property
    def copyward_home(self):
        return self.workspace / "copyward home"

    @property
    def log_path(self):
        return self.workspace / "webui.log"

    @cached_property
    def is_host(self):
        return self.send_request("GET", "/sdapi/v1/options").ok

    @cached_property
    def is_forge(self):
        return "forge_preset" in self.get("/sdapi/v1/options")

    @cached_property
    def is_neo(self):
        return self.is_host and "video_container" in self.get("/sdapi/v1/options")

    @property
    def output_directory(self):
        return self.data_directory / ("output" if self.is_neo else "outputs")

    @cached_property
    def script_titles(self):
        """The titles of the txt2img scripts, in lower case and in load order."""
        return self.get("/sdapi/v1/scripts")["txt2img"]

    def send_request(self, method, path, **kwargs):
        kwargs = {"auth": self.credentials, "timeout": TIMEOUT_SECONDS} | kwargs
        return requests.request(method, self.url + path, **kwargs)

    def get(self, path, **query):
        return _parse_response(self.send_request("GET", path, params=query))

    def post(self, path, body=None, **query):
        return _parse_response(self.send_request("POST", path, json=body, params=query))

    def select_checkpoint(self, checkpoint):
        """Select a checkpoint by its file stem, as the dropdown does."""
        titles = {model["model_name"]: model["title"] for model in self.get("/sdapi/v1/sd-models")}
        self.post("/sdapi/v1/options", {"sd_model_checkpoint": titles[checkpoint]})

    def txt2img(self, checkpoint="toy", **payload):
        return self._request_generation("txt2img", checkpoint, payload)

    def img2img(self, checkpoint="toy", **payload):
        """`init_images` and `mask` may be PIL images."""
        return self._request_generation(
            "img2img", checkpoint, {"denoising_strength": 0.5} | payload
        )

    def build_controlnet_args(self, image, **unit):
        """Return a ControlNet `alwayson_scripts` entry for the sd15 checkpoint."""
        models = self.get("/controlnet/model_list")["model_list"]
        model = next(name for name in models if name.startswith("sd15_control"))
        unit = {
            "enabled": True,
            "image": encode_base64_image(image),
            "model": model,
            "module": "None" if self.is_forge else "none",
            "save_detected_map": False,
        } | unit
        return {"ControlNet": {"args": [unit]}}

    def list_saved_files(self):
        files = self.output_directory.rglob("*")
        return sorted(file for file in files if file.suffix in MEDIA_SUFFIXES)

    def delete_config_files(self, pattern):
        """Delete the files and directories in `copyward_home` that match `pattern`."""
        for path in list(self.copyward_home.glob(pattern)):
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def pop_step_count(self):
        """Return the denoiser steps since the last call, counted once per image of a batch."""
        return self.get("/fake_extension/steps")

    def set_step_delay(self, seconds):
        self.post("/fake_extension/delay", seconds=seconds)

    def _request_generation(self, mode, checkpoint, payload):
        self.select_checkpoint(checkpoint)
        payload = (
            COMMON_PAYLOAD
            | (TOY_MODEL_PAYLOAD if checkpoint == "toy" else RANDOM_WEIGHTS_PAYLOAD)
            | payload
        )
        if payload.get("enable_hr"):
            payload = {"denoising_strength": 0.5, "hr_upscaler": "Lanczos"} | payload
            if self.is_forge:  # Forge's API fails without this key
                payload.setdefault("hr_additional_modules", ["Use same choices"])
        if overridden := payload.get("override_settings"):  # the host restores only what was set
            settings = self.get("/sdapi/v1/options")
            self.post("/sdapi/v1/options", {name: settings.get(name, False) for name in overridden})
        response = self.send_request(
            "POST",
            f"/sdapi/v1/{mode}",
            data=json.dumps(payload, default=encode_base64_image),
            headers={"Content-Type": "application/json"},
        )
        if not response.ok:
            return GenerationResponse(
                response.status_code, error_message=_extract_error_message(response)
            )
        body = response.json()
        images = [decode_base64_image(text) for text in body["images"] or []]
        return GenerationResponse(
            response.status_code, images=images, info=json.loads(body["info"])
        )


def _extract_error_message(response):
    try:
        body = response.json()
    except ValueError:
        return response.text
    return body.get("errors") or body.get("message") or response.text


def _parse_response(response):
    if not response.ok:
        raise requests.HTTPError(f"{response.status_code} {response.text}", response=response)
    return response.json()
