"""TRIM's evaluation (sections 3 and 5) on the user's own model. See docs/audit.md."""
