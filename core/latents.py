"""Latent preview constants that all hosts share. Standard library only."""

SMALL_LATENT_SIZE = 32
"""Up to this latent size, VAE decoding is cheap and a linear preview is too coarse to check."""
