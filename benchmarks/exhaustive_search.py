"""The baseline of `bench score`: RLCP's CL between each image and every reference."""

import time
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..core.config.settings import Settings
from ..core.copy_detection.library import ReferenceLibrary
from ..core.images.boxes import crop_and_resize
from ..core.models import get_loss_model
from ..core.models.distances import Distances
from ..core.models.preprocessing import images_to_tensor
from ..core.options import ScoreOptions
from ..core.progress import ProgressCallback

_BATCH_SIZE = 4
_REFERENCE_CHUNK_SIZE = 40


@torch.no_grad()
def compute_exhaustive_cl(
    images: Sequence[Image.Image], library: ReferenceLibrary, progress: ProgressCallback
) -> tuple[np.ndarray, float]:
    """Return CL of shape (images, references), and the seconds that one query would take.

    The time covers only decoding the references and their LPIPS pass, whose features are too large
    to cache. Semantic embeddings and the distances are counted as free.
    """
    model, seconds = get_loss_model(Settings(), None), []

    def extract_features(batch: Sequence[Image.Image]) -> tuple[Tensor, Tensor]:
        """Return semantic features (B, D) and flattened perceptual features (B, P)."""
        pixels = images_to_tensor(np.stack(list(map(crop_and_resize, batch))), torch.device("cpu"))
        start_time = time.perf_counter()
        stages = [stage.cpu() for stage in model.extract_perceptual_features(pixels)]
        seconds.append(time.perf_counter() - start_time)
        return model.extract_semantic_features(pixels).cpu(), torch.cat(
            [stage.flatten(1) for stage in stages], dim=1
        )

    queries = []
    for start in range(0, len(images), _BATCH_SIZE):
        progress("Exhaustive CL: the images", start, len(images))
        semantic, perceptual = extract_features(images[start : start + _BATCH_SIZE])
        queries.append((semantic, perceptual.bfloat16()))  # still 12 MB per image

    seconds.clear()
    reference_indices, columns, options = range(len(set(library.names))), [], ScoreOptions()
    for start in reference_indices[::_REFERENCE_CHUNK_SIZE]:
        progress("Exhaustive CL: the references", start, len(reference_indices))
        start_time = time.perf_counter()
        reference_images = list(
            map(
                library.load_original_image,
                reference_indices[start : start + _REFERENCE_CHUNK_SIZE],
            )
        )
        seconds.append(time.perf_counter() - start_time)
        batches = (
            extract_features(reference_images[i : i + _BATCH_SIZE])
            for i in range(0, len(reference_images), _BATCH_SIZE)
        )
        semantic, perceptual = map(torch.cat, zip(*batches, strict=True))
        squared_norms = perceptual.square().sum(dim=1)
        rows = []
        for query_semantic, query_bfloat16 in queries:
            query_perceptual = query_bfloat16.float()
            distances = Distances(
                torch.cdist(query_semantic, semantic) ** 2 / semantic.shape[1],
                query_perceptual.square().sum(dim=1, keepdim=True)
                + squared_norms
                - 2 * query_perceptual @ perceptual.T,
            )
            rows.append(distances.compute_cl(options.alpha, options.beta))
        columns.append(torch.cat(rows))
    return torch.cat(columns, dim=1).numpy(), sum(seconds)
