"""ASCII slugs for ids and lookup keys."""

import re

from anyascii import anyascii


def slugify(text: str) -> str:
    """Return a lowercase hyphenated ASCII slug: `Mr. Incredible` becomes `mr-incredible`."""
    return "-".join(re.findall(r"[a-z0-9]+", anyascii(text).lower()))


def slugify_compact(text: str) -> str:
    """Return a slug without hyphens: both `Spider-Man` and `spider man` become `spiderman`."""
    return slugify(text).replace("-", "")
