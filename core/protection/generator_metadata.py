"""Recognizes the metadata that image generators write."""

import re

# Field names of AUTOMATIC1111, ComfyUI, InvokeAI, Fooocus, SwarmUI, Easy Diffusion and IPTC.
_FIELD_NAME = re.compile(
    r"(?i)^(parameters|postprocessing|workflow|dream|sd-metadata|generation.?(data|time))$"
    r"|^(seed|steps|sampler|cfg(.?scale)?|guidance.?scale)$"
    r"|prompt|invokeai|fooocus|AISystemUsed"
)
_SETTINGS = re.compile(
    r"""(?ix)
    \{\s*\\?["'][\w\ -]+\\?["']\s*:                             # JSON
    | \b(steps|seed|cfg\ scale)\s*:\s*\d | \bsampler\s*:\s*\w   # AUTOMATIC1111's infotext
    | \b(negative\ )?prompt\s*:
    | <(lora|lyco|hypernet):
    | \bjob\ id:\s*[0-9a-f]{8}-                                 # Midjourney
    | (^|\s)(--|—)(ar|aspect|v|version|niji|s|stylize|c|chaos|q|quality|seed|iw|weird)\s+\d
    | (^|\s)--(no|style|sref|cref|oref|profile|raw|tile|niji)\b
    | \s-s\s?\d+\s+-[SWHC]\s?\d                                 # InvokeAI's command line
    """
)
_PROMPT_SYNTAX = re.compile(
    r"""(?ix)
    \([^():]{1,80}:\s*\d\.\d+\) | \(\([^()]{1,80}\)\) | \bembedding:\w
    | \b(best\ quality|score_\d|[1-6](girl|boy)s?\b|absurdres|trending\ on\ artstation)
    | (^|,)\s*(masterpiece|highres|(highly|ultra)[\ -]detailed|[48]k|octane\ render)\s*(,|$)
    """
)
_GENERATOR_NAME = re.compile(
    r"(?i)novelai|midjourney|niji.?journey|invoke.?ai|fooocus|comfyui|automatic1111|swarmui"
    r"|stable.?diffusion|dall[-·]e|adobe.firefly|draw.things|trainedAlgorithmicMedia"
)


def contains_generation_settings(text: str) -> bool:
    """Return whether `text` is, or includes, a generator's settings."""
    return bool(_SETTINGS.search(text))


def indicates_generator(name: str, text: str) -> bool:
    """Return whether a metadata field shows that a generator wrote the file."""
    return bool(_FIELD_NAME.search(name)) or any(
        pattern.search(text) for pattern in (_SETTINGS, _PROMPT_SYNTAX, _GENERATOR_NAME)
    )
