"""Extension for AUTOMATIC1111, Forge and Forge Neo.

The host pins library versions that `core` cannot run on. `core` therefore runs in a subprocess (the
`worker` package), and the rest of this package needs only the host's libraries.
"""
