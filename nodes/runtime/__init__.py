"""ComfyUI integration that is not a node."""
