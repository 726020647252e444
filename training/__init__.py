"""LoRA training. The entry point is `run.train_lora`; docs/papers.md describes the method."""
