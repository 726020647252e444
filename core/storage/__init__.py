"""Paths, listing, hashing, atomic writes, TOML and CSV."""
