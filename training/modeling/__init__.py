"""The diffusion model, LoRA, reward and rollouts of a training run."""
