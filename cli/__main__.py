"""The entry point of `python -m copyward.cli`."""

from . import start

start()
