"""Hyperparameters of each training method and preset."""

from dataclasses import dataclass, replace

from ..core.options import TrainOptions
from .modeling.lora import ALL_ATTENTION_PATTERN, CROSS_ATTENTION_KV_PATTERN


@dataclass(frozen=True)
class TrainingConfig:
    """Hyperparameters that `TrainOptions.method` and `TrainOptions.preset` select."""

    samples_per_iteration: int = 24
    """Forget and retain samples together."""
    group_size: int = 4
    """Samples that share a prompt and guidance scale."""
    updates_per_iteration: int = 2
    num_inference_steps: int = 10
    clip_range: float = 0.05
    target_modules: str = CROSS_ATTENTION_KV_PATTERN
    learning_rate: float = 0
    """0 selects `learning_rate_numerator / cross_attention_dim`."""
    learning_rate_numerator: float = 0.6
    """Adam's effect on a layer's output grows with its input size. 0.6 gives SDXL RLCP's rate."""
    guidance_scale: float | None = None
    """None lets `Curriculum` keep it low enough to sample both close and far images."""
    follows_paper: bool = False
    """Use the sampled action at every step, its true variance, and standardized advantages."""


_TRAINING_CONFIGS = {
    "ddpo": TrainingConfig(),
    "backprop": TrainingConfig(samples_per_iteration=12, group_size=1, learning_rate_numerator=0.3),
    "uce": TrainingConfig(),
    # RLCP gives no step count, guidance scale or target modules. These are TRL's DDPO defaults.
    "paper": TrainingConfig(
        samples_per_iteration=32,
        group_size=8,
        updates_per_iteration=4,
        num_inference_steps=50,
        clip_range=1e-4,
        target_modules=ALL_ATTENTION_PATTERN,
        learning_rate=3e-4,
        guidance_scale=5.0,
        follows_paper=True,
    ),
}


def get_training_config(options: TrainOptions, cross_attention_dim: int) -> TrainingConfig:
    """Return the config that `options` selects, with its learning rate resolved."""
    config = _TRAINING_CONFIGS["paper" if options.preset == "paper" else options.method]
    learning_rate = (
        options.learning_rate
        or config.learning_rate
        or config.learning_rate_numerator / cross_attention_dim
    )
    return replace(config, learning_rate=learning_rate)
