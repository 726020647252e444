"""Offline detection of protected characters in images."""
