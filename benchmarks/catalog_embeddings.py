"""Write the embeddings that ship in `core/data`. Run it after a change to the catalog."""

import os
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from safetensors.numpy import load_file, save_file

from ..cli.output import show_progress
from ..core.catalog.catalog import load_built_in_catalog
from ..core.config.settings import Settings
from ..core.detection.detector import Detector
from ..core.models import embedding_cache, get_image_encoder, get_text_encoder
from ..core.models.embedding_cache import BUNDLED_CACHE_DIRECTORY
from ..core.models.loading import DefaultDeviceManager
from ..core.prompts.descriptions import DescriptionMatcher


def main() -> None:
    catalog, settings = load_built_in_catalog(), Settings()
    device_manager = DefaultDeviceManager(torch.float32)
    with (
        tempfile.TemporaryDirectory() as cache_directory,
        patch.dict(os.environ, COPYWARD_CACHE=cache_directory),
        patch.object(embedding_cache, "BUNDLED_CACHE_DIRECTORY", Path(cache_directory, "missing")),
    ):
        Detector(catalog, get_image_encoder(settings.picture_model, device_manager), show_progress)
        DescriptionMatcher(
            catalog, get_text_encoder(settings.text_model, device_manager), show_progress
        )
        for stale_path in BUNDLED_CACHE_DIRECTORY.glob("texts-*"):
            stale_path.unlink()
        for path in Path(cache_directory).glob("texts-*"):
            float16_embeddings = {
                key: embedding.astype(np.float16) for key, embedding in load_file(path).items()
            }
            save_file(float16_embeddings, BUNDLED_CACHE_DIRECTORY / path.name)


if __name__ == "__main__":
    main()
