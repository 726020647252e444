"""Prompt, image and copy checkers, the release rule and the review store."""
