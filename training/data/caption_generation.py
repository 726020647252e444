"""Generate captions for an uncaptioned dataset with a vision-language model."""

import contextlib
import logging
import math
from collections.abc import Sequence
from pathlib import Path

import msgspec
from PIL import Image

from ...core.models.hub import TEXT_MODEL_FILES, resolve_model_directory
from ...core.models.loading import DefaultDeviceManager, silence_transformers
from ...core.models.vlm import VisionLanguageModel
from ...core.progress import ProgressCallback
from ...core.storage.files import FORMAT_VERSION, VersionedStruct, write_atomically

logger = logging.getLogger(__name__)

_MAX_CAPTIONED_IMAGES = 16
# A model input: rewording it changes the captions.
_CAPTION_PROMPT = "Describe this picture in one short sentence."
_MAX_NEW_TOKENS = 40


class _CaptionCache(VersionedStruct, frozen=True, kw_only=True):
    model: str
    captions: list[str]


def generate_captions(
    images: Sequence[Image.Image],
    model_name_or_path: str,
    run_directory: Path,
    progress: ProgressCallback,
) -> list[str]:
    """Return sorted, distinct captions for an evenly spaced subset of `images`.

    They are cached in `run_directory`, so that a resumed run trains on the same captions.
    """
    cache_path = run_directory / "captions.json"
    with contextlib.suppress(OSError, msgspec.DecodeError):
        cached = msgspec.json.decode(cache_path.read_bytes(), type=_CaptionCache)
        if (cached.version, cached.model) == (FORMAT_VERSION, model_name_or_path):
            return cached.captions
    logger.debug("No usable caption cache at %s: running %s", cache_path, model_name_or_path)
    captions = _run_caption_model(images, model_name_or_path, progress)
    write_atomically(
        cache_path, msgspec.json.encode(_CaptionCache(model=model_name_or_path, captions=captions))
    )
    return captions


def _run_caption_model(
    images: Sequence[Image.Image], model_name_or_path: str, progress: ProgressCallback
) -> list[str]:
    device_manager, selected_images = (
        DefaultDeviceManager(),
        images[:: math.ceil(len(images) / _MAX_CAPTIONED_IMAGES)],
    )
    with silence_transformers():
        model = VisionLanguageModel(
            resolve_model_directory(model_name_or_path, TEXT_MODEL_FILES),
            device_manager.get_dtype(),
        )
    captions = []
    for index, image in enumerate(selected_images):
        progress("Captioning the images", index, len(selected_images))
        text, _ = model.generate_answer(
            _CAPTION_PROMPT,
            image,
            _MAX_NEW_TOKENS,
            device_manager,
            lambda: None,
            do_image_splitting=False,
        )
        captions.append(text.strip().partition(". ")[0].rstrip("."))
    return sorted(set(captions) - {""})
