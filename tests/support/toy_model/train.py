"""Train the toy model from scratch: `python -m copyward.tests.support.toy_model.train`.

The result is an ordinary diffusers Stable Diffusion directory, with 64 px images and 16 px latents.
"""

import itertools
import json
import random
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch
from diffusers import (
    AutoencoderTiny,
    EulerDiscreteScheduler,
    StableDiffusionPipeline,
    UNet2DConditionModel,
)
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

from . import TOY_MODEL_DIRECTORY
from .designs import DESIGNS
from .prompts import sample_training_example
from .scenes import SETTING_COLORS, SPRITE_OFFSETS, SPRITE_SIZES, SUN_POSITIONS, Scene

AUTOENCODER_STEPS, UNET_STEPS, BATCH_SIZE = 6000, 5000, 48
MAX_TOKEN_COUNT, TEXT_WIDTH = 32, 64
SCENES = [
    Scene(*parts)
    for parts in itertools.product(
        DESIGNS, SETTING_COLORS, SPRITE_SIZES, SPRITE_OFFSETS, SUN_POSITIONS
    )
]


def optimize_modules(
    modules: Iterable[nn.Module], compute_batch_loss: Callable[[], Tensor], steps: int
) -> None:
    """Muon on the hidden matrices, which needs far fewer steps than Adam alone, then decay to 0."""
    matrices: list[Tensor] = []
    other_parameters: list[Tensor] = []
    for name, weight in itertools.chain(*(module.named_parameters() for module in modules)):
        is_hidden_matrix = (
            weight.ndim > 1 and min(weight.shape[:2]) >= 32 and "embeddings" not in name
        )
        (matrices if is_hidden_matrix else other_parameters).append(weight)
    # Muon takes only 2-D tensors, so it updates flat views that share the weights' memory.
    views = [weight.detach().view(len(weight), -1) for weight in matrices]
    optimizers = [
        torch.optim.Muon(views, lr=2e-3, weight_decay=0.02, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(other_parameters, lr=2e-3, betas=(0.9, 0.99), weight_decay=0, fused=True),
    ]
    lr_schedulers = [
        torch.optim.lr_scheduler.LambdaLR(o, lambda s: min((s + 1) / 50, 1, (1 - s / steps) / 0.7))
        for o in optimizers
    ]
    start, losses = time.monotonic(), []
    for step in range(1, steps + 1):
        with torch.autocast("cpu", torch.bfloat16):
            loss = compute_batch_loss()
        loss.backward()
        nn.utils.clip_grad_norm_(matrices + other_parameters, 1.0)
        for view, matrix in zip(views, matrices, strict=True):
            view.grad = None if matrix.grad is None else matrix.grad.reshape(view.shape)
            matrix.grad = None
        for optimizer, lr_scheduler in zip(optimizers, lr_schedulers, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            lr_scheduler.step()
        losses.append(loss.item())
        if step % 100 == 0:
            elapsed = time.monotonic() - start
            print(f"{step}/{steps}  loss {np.mean(losses[-100:]):.4f}  {elapsed:.0f} s", flush=True)


def render_scenes(scenes: Iterable[Scene]) -> Tensor:
    pixels = torch.from_numpy(np.stack([np.asarray(scene.render_image()) for scene in scenes]))
    return pixels.permute(0, 3, 1, 2) / 127.5 - 1


def train_autoencoder(rng: random.Random) -> AutoencoderTiny:
    vae = AutoencoderTiny(
        encoder_block_out_channels=(32, 32, 32),
        decoder_block_out_channels=(32, 32, 32),
        num_encoder_blocks=(0, 1, 1),
        num_decoder_blocks=(2, 1, 1),
    )

    def compute_batch_loss() -> Tensor:
        designs = rng.choices(DESIGNS, [6 if d.character else 1 for d in DESIGNS], k=8)
        images = render_scenes(
            Scene.create_random(d, rng.choice(list(SETTING_COLORS)), rng) for d in designs
        )
        latents = vae.encoder(images).float()
        # Noise makes the decoder robust to sampler error; the penalty keeps latents at unit scale.
        decoded = vae.decoder(latents + 0.1 * torch.randn_like(latents)).float()
        std, mean = torch.std_mean(latents, (0, 2, 3))
        scale_penalty: Tensor = ((std - 1) ** 2 + mean**2).mean()
        error: Tensor = decoded - images
        return error.abs().mean() + 2 * error.square().mean() + 0.05 * scale_penalty

    optimize_modules([vae], compute_batch_loss, AUTOENCODER_STEPS)
    return vae


def train_tokenizer(rng: random.Random) -> CLIPTokenizer:
    """A CLIP tokenizer with one token for each word of the captions, and bytes for the rest."""
    bpe = Tokenizer(models.BPE(end_of_word_suffix="</w>"))
    bpe.pre_tokenizer = pre_tokenizers.Whitespace()
    captions = [sample_training_example(rng)[0] for _ in range(5000)]
    bpe.train_from_iterator(captions, trainers.BpeTrainer(end_of_word_suffix="</w>"))
    learned = json.loads(bpe.to_str())["model"]
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = dict.fromkeys([*alphabet, *(f"{c}</w>" for c in alphabet), *learned["vocab"]])
    vocabulary = {t: i for i, t in enumerate([*tokens, "<|startoftext|>", "<|endoftext|>"])}
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "vocab.json").write_text(json.dumps(vocabulary))
        merges = ["#version: 0.2", *(" ".join(pair) for pair in learned["merges"])]
        Path(directory, "merges.txt").write_text("\n".join(merges))
        return CLIPTokenizer.from_pretrained(directory, model_max_length=MAX_TOKEN_COUNT)


def build_untrained_pipeline(
    vae: AutoencoderTiny, tokenizer: CLIPTokenizer
) -> StableDiffusionPipeline:
    text_config = CLIPTextConfig(
        vocab_size=len(tokenizer),
        hidden_size=TEXT_WIDTH,
        intermediate_size=2 * TEXT_WIDTH,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=MAX_TOKEN_COUNT,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    unet = UNet2DConditionModel(
        sample_size=16,
        block_out_channels=(64, 128),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=TEXT_WIDTH,
        attention_head_dim=4,
        use_linear_projection=True,
    )
    # Stable Diffusion's own schedule ends with enough signal to leak the background color.
    scheduler = EulerDiscreteScheduler(
        beta_start=0.00085,
        beta_end=0.02,
        beta_schedule="scaled_linear",
        prediction_type="v_prediction",
        timestep_spacing="trailing",
        steps_offset=1,
    )
    return StableDiffusionPipeline(
        vae, CLIPTextModel(text_config), tokenizer, unet, scheduler, None, None, None, False
    )


def train_denoiser(pipeline: StableDiffusionPipeline, rng: random.Random) -> None:
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        batches = (render_scenes(SCENES[i : i + 64]) for i in range(0, len(SCENES), 64))
        encoded = torch.cat([pipeline.vae.encoder(batch).float() for batch in batches])
    latents_by_scene = dict(zip(SCENES, encoded, strict=True))
    alphas_cumprod = pipeline.scheduler.alphas_cumprod
    unet = torch.compile(pipeline.unet, dynamic=False)

    def compute_batch_loss() -> Tensor:
        examples = [sample_training_example(rng) for _ in range(BATCH_SIZE)]
        latents = torch.stack(
            [latents_by_scene[Scene.create_random(d, setting, rng)] for _, d, setting in examples]
        )
        tokens = pipeline.tokenizer(
            [caption for caption, _, _ in examples],
            padding="max_length",
            truncation=True,
            return_tensors="pt",
        )
        timesteps = (
            (torch.rand(BATCH_SIZE) ** 0.8 * len(alphas_cumprod))
            .long()
            .clamp(max=len(alphas_cumprod) - 1)
        )
        signal_scale = alphas_cumprod[timesteps].sqrt().view(-1, 1, 1, 1)
        noise_scale = (1 - signal_scale**2).sqrt()
        # CFG overshoots, so some inputs are scaled up to train the model to correct that.
        overshoot = (torch.rand_like(signal_scale) * 2 - 1).clamp(min=0) * noise_scale**2
        noisy_latents = signal_scale * latents * (1 + overshoot) + noise_scale * torch.randn_like(
            latents
        )
        velocity = (signal_scale * noisy_latents - latents) / noise_scale
        model_output = unet(
            noisy_latents, timesteps, pipeline.text_encoder(tokens.input_ids)[0]
        ).sample
        return functional.mse_loss(model_output.float(), velocity)

    with sdpa_kernel(SDPBackend.MATH):  # the fused kernel's backward pass is slow on a CPU
        optimize_modules([pipeline.unet, pipeline.text_encoder], compute_batch_loss, UNET_STEPS)


def save_for_older_transformers(pipeline: StableDiffusionPipeline) -> None:
    """Save the tokenizer and text encoder in Stable Diffusion's layout, which all versions read."""
    pipeline.tokenizer.backend_tokenizer.model.save(str(TOY_MODEL_DIRECTORY / "tokenizer"))
    weights = {
        f"text_model.{name.removeprefix('text_model.')}": weight
        for name, weight in pipeline.text_encoder.state_dict().items()
    }
    save_file(weights, TOY_MODEL_DIRECTORY / "text_encoder/model.safetensors", {"format": "pt"})


def main() -> None:
    torch.manual_seed(0)
    rng = random.Random(0)
    pipeline = build_untrained_pipeline(train_autoencoder(rng), train_tokenizer(rng))
    train_denoiser(pipeline, rng)
    pipeline.to(dtype=torch.float16).save_pretrained(TOY_MODEL_DIRECTORY)
    save_for_older_transformers(pipeline)


if __name__ == "__main__":
    main()
