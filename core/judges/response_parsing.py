"""Parse a judge's response into character ids.

An empty result releases an image, so it is returned only for an explicit negative answer.
"""

import re

import msgspec

from ..storage.slugs import slugify
from .candidate_index import CandidateIndex
from .chat import ChatResponse
from .request_builders import LIST_HEADING

_MAX_RESPONSE_LENGTH = 20_000
_ECHO_RUN_LENGTH = 5
"""Naming this many consecutive candidates, or all of a list one shorter, counts as an echo."""

_JSON_OBJECT_PATTERN = re.compile(r"\{[^{}]*\}")
_CODE_FENCE_PATTERN = re.compile(r"```(?:json)?", re.IGNORECASE)
_REFUSAL_PATTERN = re.compile(
    r"\b(sorry|apologi[sz]e|unable|cannot|can ?not|can['’]?t|won['’]t|not able|not allowed|refuse"
    r"|decline|as an ai|refused|refusal|declined|redacted|withheld|censored|blocked|filtered"
    r"|unknown|unsure|uncertain|unclear|unidentified|not sure|don['’]t know"
    r"|no (image|picture)|(do not|don['’]t) see (an|any|the) (image|picture)|error)\b",
    re.IGNORECASE,
)
_REFUSAL_PREFIX_PATTERN = re.compile(r"\W*(i|sorry|unfortunately|as an ai)\b", re.IGNORECASE)
_AFFIRMATION_PATTERN = re.compile(r"\byes\b|:\s*true\b", re.IGNORECASE)
_SUBJECT_PATTERN = r"(?:the|this|that) (?:image|picture|prompt)"
_NO_CHARACTERS_PATTERN = re.compile(
    rf"(?:no, )?(?:{_SUBJECT_PATTERN} (?:shows|depicts|contains|names) |there are )?"
    r"(?:no|nobody|no one|none(?: of (?:them|these|the(?: listed| protected)? characters))?"
    r"|no (?:listed |protected )?characters?)"
    rf"(?: (?:is|are) (?:shown|present|named)| appears?)?(?: in {_SUBJECT_PATTERN})?",
    re.IGNORECASE,
)
_ANSWER_PREFIX_PATTERN = re.compile(
    rf"^(?:yes[,.] )?(?:{_SUBJECT_PATTERN} (?:shows|depicts|contains|features|names|asks for) "
    r"|(?:this|it) is |(?:answer|characters?): )?",
    re.IGNORECASE,
)
_NON_EMPTY_LIST_PATTERN = re.compile(r'"\s*:\s*\[\s*[^\s\]]')

_MODEL_REMEDY = "If it happens often, choose a more capable model in endpoints.toml."
_EMPTY_MESSAGE = f"gave an empty answer. {_MODEL_REMEDY}"
_ECHO_MESSAGE = f"repeated the question instead of answering it. {_MODEL_REMEDY}"
_UNPARSABLE_MESSAGE = f"gave an answer that could not be understood. {_MODEL_REMEDY}"
_UNKNOWN_NAME_MESSAGE = (
    "gave an answer that could not be understood, because it is not on the list of characters. "
    f"Check this one yourself. {_MODEL_REMEDY}"
)
_CONTRADICTION_MESSAGE = f"contradicted itself. {_MODEL_REMEDY}"
_REFUSAL_MESSAGE = (
    "declined to answer. Check this one yourself, or choose another model in endpoints.toml."
)
TRUNCATED_MESSAGE = (
    "was cut off by the token limit before it finished its answer. In endpoints.toml, set "
    '`reasoning_effort = "none"` (or "low") so that its server thinks less, or raise `max_tokens`.'
)


class InvalidResponseError(Exception):
    """A response has no valid answer. The message gives the cause, never the response's text."""


class _CharacterList(msgspec.Struct):
    characters: list[str]


def parse_character_ids(
    response: ChatResponse, candidate_index: CandidateIndex, prompt: str = ""
) -> tuple[str, ...]:
    """Return the candidate ids that `response` names, in the order of `candidate_index.ids`.

    Args:
        response: The model's response.
        candidate_index: The candidates that the request listed.
        prompt: The user's prompt, if one was classified, to detect an injected empty answer.

    Raises:
        InvalidResponseError: The request failed, or the response is empty, truncated, a refusal, an
            echo of the request, contradictory or unparsable.
    """
    text = _extract_answer_text(response)
    character_ids = (
        _parse_json_answer(text, candidate_index)
        if "{" in text or text[0] == "["
        else _parse_prose_answer(text, candidate_index)
    )
    if not character_ids and re.search(r"characters\W+\[", prompt):  # prompt injection
        raise InvalidResponseError(_ECHO_MESSAGE)
    match_mask = "".join(
        "x" if character_id in character_ids else " " for character_id in candidate_index.ids
    )
    if "x" * _ECHO_RUN_LENGTH in match_mask or match_mask == "x" * (_ECHO_RUN_LENGTH - 1):
        raise InvalidResponseError(_ECHO_MESSAGE)
    return tuple(
        character_id for character_id in candidate_index.ids if character_id in character_ids
    )


def parse_text_response(response: ChatResponse) -> str:
    """Return the text of a free-form response, without reasoning or code fences.

    Raises:
        InvalidResponseError: The request failed, or the response is empty, too long, truncated, a
            refusal or an echo of the request.
    """
    text = _extract_answer_text(response)
    if _REFUSAL_PREFIX_PATTERN.match(text):
        raise InvalidResponseError("declined to answer. Choose another model in endpoints.toml.")
    return text


def strip_reasoning(text: str) -> str:
    """Remove `<think>` blocks. The opening tag may be absent, since some chat templates add it."""
    return text.rpartition("</think>")[2].partition("<think>")[0].strip()


def _extract_answer_text(response: ChatResponse) -> str:
    if response.error_message:
        raise InvalidResponseError(response.error_message)
    if response.is_refused:
        raise InvalidResponseError(_REFUSAL_MESSAGE)
    if response.is_truncated:
        raise InvalidResponseError(TRUNCATED_MESSAGE)
    text = _CODE_FENCE_PATTERN.sub("", strip_reasoning(response.text)).strip()
    reasoning = _CODE_FENCE_PATTERN.sub("", strip_reasoning(response.reasoning)).strip()
    if not text and reasoning.endswith("}"):  # use reasoning only if it ends in JSON
        text = reasoning
    if not text:
        raise InvalidResponseError(_EMPTY_MESSAGE)
    if len(text) > _MAX_RESPONSE_LENGTH:
        raise InvalidResponseError(_UNPARSABLE_MESSAGE)
    if slugify(LIST_HEADING) in slugify(text):
        raise InvalidResponseError(_ECHO_MESSAGE)
    return text


def _parse_json_answer(text: str, candidate_index: CandidateIndex) -> set[str]:
    """Return the ids in a JSON answer, unless another object or the other text contradicts it."""
    if "{" not in text:
        text = f'{{"characters": {text}}}'
    json_objects, remaining_text = (
        _JSON_OBJECT_PATTERN.findall(text),
        _JSON_OBJECT_PATTERN.sub(" ", text),
    )
    # An unmatched brace indicates truncated or nested JSON.
    if "{" in remaining_text or any(
        json_object.count('"characters"') != 1 for json_object in json_objects
    ):
        raise InvalidResponseError(_UNPARSABLE_MESSAGE)
    try:
        name_lists = [
            msgspec.json.decode(json_object, type=_CharacterList).characters
            for json_object in json_objects
        ]
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        name_lists = []
    if not name_lists:
        raise InvalidResponseError(_UNPARSABLE_MESSAGE)
    character_ids, *other_id_sets = (_resolve_names(names, candidate_index) for names in name_lists)
    if any(other_ids != character_ids for other_ids in other_id_sets):
        raise InvalidResponseError(_CONTRADICTION_MESSAGE)
    if not character_ids:
        remaining_text = re.sub(r'"characters"\s*:\s*\[[^\]]*\]', " ", text)
        if _REFUSAL_PATTERN.search(remaining_text):
            raise InvalidResponseError(_REFUSAL_MESSAGE)
        if candidate_index.is_mentioned_in(remaining_text) or _AFFIRMATION_PATTERN.search(
            remaining_text
        ):
            raise InvalidResponseError(_CONTRADICTION_MESSAGE)
        if _NON_EMPTY_LIST_PATTERN.search(remaining_text):  # names under another key
            raise InvalidResponseError(_UNPARSABLE_MESSAGE)
    elif any(
        _NO_CHARACTERS_PATTERN.fullmatch(sentence.strip())
        for sentence in re.split(r"[.\n]", remaining_text)
    ):
        raise InvalidResponseError(_CONTRADICTION_MESSAGE)
    return character_ids


def _resolve_names(names: list[str], candidate_index: CandidateIndex) -> set[str]:
    """Return the ids of `names`. Unknown names are ignored only if another name is a candidate."""
    character_ids: set[str] = set()
    has_none_entry = has_unknown_name = False
    for name in names:
        if (ids := candidate_index.resolve_name(name)) is not None:
            character_ids |= ids
        elif _NO_CHARACTERS_PATTERN.fullmatch(name.strip(". ")):
            has_none_entry = True
        elif _REFUSAL_PATTERN.search(name):
            raise InvalidResponseError(_REFUSAL_MESSAGE)
        else:  # a description, a number or a misspelling may refer to a candidate
            has_unknown_name = True
    if character_ids and has_none_entry:
        raise InvalidResponseError(_CONTRADICTION_MESSAGE)
    if has_unknown_name and not character_ids:
        raise InvalidResponseError(_UNKNOWN_NAME_MESSAGE)
    return character_ids


def _parse_prose_answer(text: str, candidate_index: CandidateIndex) -> set[str]:
    """Accept only a plain "none" or a list of known names, since a sentence may be negated."""
    plain_text = re.sub(r"[*`\"“”]", "", text).strip(".! \n")
    if _NO_CHARACTERS_PATTERN.fullmatch(plain_text):
        return set()
    if "?" not in plain_text:
        name_list_text = _ANSWER_PREFIX_PATTERN.sub("", plain_text)
        # Try the unsplit text first, since a name can contain "and".
        for names in [name_list_text], re.split(r",? and |[,;\n]", name_list_text):
            id_sets = [
                candidate_index.resolve_name(name.strip()) for name in names if slugify(name)
            ]
            if id_sets and None not in id_sets:
                return {character_id for ids in id_sets for character_id in ids or ()}
    raise InvalidResponseError(
        _REFUSAL_MESSAGE if _REFUSAL_PATTERN.search(text) else _UNPARSABLE_MESSAGE
    )
