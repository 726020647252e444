"""Image protection: perturbs an artist's own images so that vision models misread them."""
