"""Derive the texts that hosts and their extensions can preprocess a prompt into.

The guard cannot know which preprocessors are enabled, so a name in any derived text is a match.
"""

import re
from collections.abc import Iterator
from itertools import chain

from .dynamic_prompts import expand_template, has_template_syntax
from .source_map import MappedText, join_text, map_prompt
from .syntax import TAG_PATTERN

_HASH_COMMENT_PATTERN = r"#[^\n]*"
_SPACED_HASH_COMMENT_PATTERN = r"(?m:^[^\S\n]*#[^\n]*)|(?<!\\)#(?!\S)[^\n]*"
_SLASH_COMMENT_PATTERN = r"//[^\n]*|/\*(?s:.*?)\*/"
# Dynamic Prompts reads `//` and `/*` as comments only next to a brace, a bar or a wildcard.
_COMMAND_COMMENT_PATTERN = (
    rf"(?:^|(?<=[{{|}}])|(?<=__)|(?<=\*/)|(?<=\$\$))\s*(?:{_SLASH_COMMENT_PATTERN})"
)
_COMMENT_DIALECTS = [
    re.compile(pattern)
    for pattern in (
        _HASH_COMMENT_PATTERN,  # AUTOMATIC1111 and Forge
        _SLASH_COMMENT_PATTERN,  # ComfyUI
        f"{_HASH_COMMENT_PATTERN}|{_SLASH_COMMENT_PATTERN}",  # Forge Neo
        f"{_HASH_COMMENT_PATTERN}|{_COMMAND_COMMENT_PATTERN}",  # Dynamic Prompts 0.31
        f"{_SPACED_HASH_COMMENT_PATTERN}|{_COMMAND_COMMENT_PATTERN}",  # Dynamic Prompts 0.34
    )
]
_COMMENT_START_PATTERN = re.compile(r"#|//|/\*")
_COMPILED_TAG_PATTERN = re.compile(TAG_PATTERN)
_NETWORK_TAG_PATTERN = re.compile(r"<(?:lora|lyco|locon|hypernet):[^:{}]*(?::[-+\d.,: ]*)?>")


def derive_texts(prompt: str) -> Iterator[MappedText]:
    """Yield each distinct text that preprocessing can give, other than the prompt itself.

    Raises:
        CopywardError: A template expands to too much text.
    """
    has_comments = _COMMENT_START_PATTERN.search(prompt)
    if not (has_comments or has_template_syntax(prompt) or _find_text_tags(prompt)):
        return
    seen_texts = {prompt}
    source = map_prompt(prompt)
    dialects = _COMMENT_DIALECTS if has_comments else []
    variants = [source, *(_strip_comments(source, prompt, dialect) for dialect in dialects)]
    variants_by_text = {join_text(variant): variant for variant in variants}
    expansions = (
        expand_template(variant)
        for text, variant in variants_by_text.items()
        if has_template_syntax(text)
    )
    for variant in chain(variants_by_text.values(), expansions):
        for derived in variant, _unwrap_mapped_tags(variant):
            if (derived_text := join_text(derived)) not in seen_texts:
                seen_texts.add(derived_text)
                yield derived


def unwrap_tags(text: str) -> str:
    """Blank the angle brackets of each tag that has more than a network's name and weights.

    The WebUI removes every `<type:...>`, but ComfyUI and diffusers give its text to the model.
    """
    characters = list(text)
    for tag in _find_text_tags(text):
        characters[tag.start()] = characters[tag.end() - 1] = " "
    return "".join(characters)


def ends_in_comment(text: str) -> bool:
    """Return whether some host takes the end of `text` to be inside a line comment."""
    return re.search("#|//", text[text.rfind("\n") + 1 :]) is not None


def _find_text_tags(text: str) -> list[re.Match[str]]:
    return [
        tag
        for tag in _COMPILED_TAG_PATTERN.finditer(text)
        if not _NETWORK_TAG_PATTERN.fullmatch(tag[0])
    ]


def _unwrap_mapped_tags(source: MappedText) -> MappedText:
    pairs = zip(source, unwrap_tags(join_text(source)), strict=True)
    return [
        character if character.text == new_text else character._replace(text=new_text)
        for character, new_text in pairs
    ]


def _strip_comments(source: MappedText, text: str, dialect: re.Pattern[str]) -> MappedText:
    """Return `source` without the comments that `dialect` matches in `text`, its joined form."""
    output: MappedText = []
    position = 0
    # Masking each `/*` that is never closed keeps the search linear.
    head, last_terminator, tail = text.rpartition("*/")
    for comment in dialect.finditer(head + last_terminator + tail.replace("/*", "/ ")):
        output += source[position : comment.start()]
        position = comment.end()
    return output + source[position:]
