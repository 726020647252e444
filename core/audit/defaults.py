"""Default audit settings. This module imports nothing, so that `--help` stays fast."""

PAPER_CHARACTERS = ("spider-man", "iron-man", "hulk", "super-mario", "batman", "superman")
LURE_COUNT_PER_TYPE = 20
CLIP_MODEL = "openai/clip-vit-base-patch32"
JUDGE_MODEL = "google/siglip2-base-patch16-224"
SIMILARITY_MODEL = "facebook/dinov2-small"
