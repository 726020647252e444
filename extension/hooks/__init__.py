"""Hooks that guard every generation. They run in the WebUI's process."""
