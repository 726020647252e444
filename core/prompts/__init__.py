"""Find protected names in a prompt, and rewrite the prompt without them."""

from .name_matcher import NameMatch, NameMatcher, PromptScan
from .preprocessing import unwrap_tags
from .rewriting import rewrite_prompt
from .syntax import extract_plain_text

__all__ = [
    "NameMatch",
    "NameMatcher",
    "PromptScan",
    "extract_plain_text",
    "rewrite_prompt",
    "unwrap_tags",
]
