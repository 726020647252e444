"""Full-size SDXL with random weights, for measuring time and memory. It generates only noise."""

import contextlib
import tempfile
from collections.abc import Iterator
from typing import Any

import diffusers
import torch
import transformers

from ...core.models.loading import get_default_device, silence_transformers
from .toy_model import TOY_MODEL_DIRECTORY

SDXL_IMAGE_SIZE = 1024


def build_sdxl_unet() -> diffusers.UNet2DConditionModel:
    """Return SDXL's UNet with random weights."""
    return diffusers.UNet2DConditionModel(
        sample_size=SDXL_IMAGE_SIZE // 8,
        block_out_channels=(320, 640, 1280),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        transformer_layers_per_block=(1, 2, 10),
        attention_head_dim=(5, 10, 20),
        cross_attention_dim=2048,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
    )


def build_sdxl_networks() -> dict[str, Any]:
    """Return the UNet, the VAE and both text encoders, by pipeline component name."""
    return {
        "unet": build_sdxl_unet(),
        "vae": diffusers.AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
            block_out_channels=(128, 256, 512, 512),
            layers_per_block=2,
            sample_size=SDXL_IMAGE_SIZE,
            scaling_factor=0.13025,
            force_upcast=True,
        ),
        "text_encoder": transformers.CLIPTextModel(_build_clip_config(768, 12, "quick_gelu")),
        "text_encoder_2": transformers.CLIPTextModelWithProjection(
            _build_clip_config(1280, 32, "gelu")
        ),
    }


def _build_clip_config(
    hidden_size: int, layer_count: int, activation: str
) -> transformers.CLIPTextConfig:
    return transformers.CLIPTextConfig(
        hidden_size=hidden_size,
        projection_dim=hidden_size,
        intermediate_size=4 * hidden_size,
        num_attention_heads=hidden_size // 64,
        num_hidden_layers=layer_count,
        hidden_act=activation,
        bos_token_id=0,
        eos_token_id=2,
    )


@contextlib.contextmanager
def save_temporary_sdxl() -> Iterator[str]:
    """Yield a temporary diffusers directory of 6.5 GB, to be loaded like a user's model."""
    with tempfile.TemporaryDirectory() as output_directory:
        _save_sdxl(output_directory)
        yield output_directory


def _save_sdxl(output_directory: str) -> None:
    torch.manual_seed(0)
    # Initialization is fast on a GPU, and in float16 the weights fit a small one.
    torch.set_default_dtype(torch.float16)
    try:
        with get_default_device():
            networks = build_sdxl_networks()
    finally:
        torch.set_default_dtype(torch.float32)
    # The vocabulary does not affect the cost, because every prompt is padded to 77 tokens.
    tokenizer = transformers.CLIPTokenizer.from_pretrained(
        TOY_MODEL_DIRECTORY / "tokenizer", model_max_length=77
    )
    scheduler = diffusers.EulerDiscreteScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        timestep_spacing="leading",
        steps_offset=1,
    )
    with silence_transformers():
        diffusers.StableDiffusionXLPipeline(
            **networks, tokenizer=tokenizer, tokenizer_2=tokenizer, scheduler=scheduler
        ).save_pretrained(output_directory)
