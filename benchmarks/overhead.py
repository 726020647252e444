"""The guard's overhead on a benign prompt, relative to a random-weight UNet of SDXL's size."""

from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
from PIL import Image

from ..core.checks.context import CheckContext
from ..core.checks.image_checker import ImageChecker
from ..core.checks.prompt_checker import check_prompts
from ..core.errors import ModelError
from ..core.models.loading import get_default_device, get_inference_dtype
from ..core.progress import ProgressCallback
from ..core.sampling import PreviewChecker
from ..tests.support.random_sdxl import SDXL_IMAGE_SIZE, build_sdxl_unet
from . import measure_seconds

STEP_COUNT = 25
BENIGN_PROMPT = "a lighthouse on a cliff at dawn, oil painting"


def run_benchmark(data_directory: Path | None, progress: ProgressCallback) -> dict[str, float]:
    """Estimate generation as `STEP_COUNT` UNet steps. Omitting the VAE overstates the overhead."""
    image = Image.effect_mandelbrot(
        (SDXL_IMAGE_SIZE, SDXL_IMAGE_SIZE), (-2, -1.5, 1, 1.5), 100
    ).convert("RGB")
    preview = image.reduce(8)

    def run_guard_checks() -> None:
        context = CheckContext()
        check_prompts(context, [BENIGN_PROMPT])
        checker = ImageChecker(context)
        preview_checker = PreviewChecker(checker)
        for step in range(STEP_COUNT):
            if preview_checker.needs_preview(step, STEP_COUNT):
                preview_checker.check_previews([preview], step, STEP_COUNT)
        if error_message := checker.check_images([image])[0].error_message:
            raise ModelError(error_message)

    guard_seconds = median([measure_seconds(run_guard_checks) for _ in range(6)][1:])
    run_step = _build_sdxl_step()
    step_seconds = min(measure_seconds(run_step) for _ in range(2))
    return {
        "guard_seconds": guard_seconds,
        "sdxl_shaped_step_seconds": step_seconds,
        "share_of_generation": guard_seconds / (step_seconds * STEP_COUNT),
    }


def _build_sdxl_step() -> Callable[[], object]:
    """Return a function that runs one CFG denoising step."""
    device = get_default_device()
    with torch.device("meta"):
        unet = build_sdxl_unet()
    unet = unet.to(get_inference_dtype(device)).to_empty(device=device).requires_grad_(False)
    for weight in unet.parameters():
        weight.uniform_(-0.02, 0.02)
    latents = torch.randn(2, 4, SDXL_IMAGE_SIZE // 8, SDXL_IMAGE_SIZE // 8).to(
        unet.device, unet.dtype
    )
    prompt_embeds = torch.randn(2, 77, 2048).to(latents)
    added_cond_kwargs = {
        "text_embeds": prompt_embeds[:, 0, :1280],
        "time_ids": prompt_embeds.new_zeros(2, 6),
    }
    return lambda: unet(
        latents, 500, prompt_embeds, added_cond_kwargs=added_cond_kwargs
    ).sample.cpu()
