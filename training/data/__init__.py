"""Training inputs: images, captions, prompts and the curriculum."""
