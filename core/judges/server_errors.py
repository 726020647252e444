"""Convert a failed request into an error message and a failure weight."""

import asyncio
from typing import NamedTuple

import msgspec
import openai

from ..config.endpoints import EndpointProfile
from .chat import format_timeout_message
from .response_parsing import TRUNCATED_MESSAGE

MAX_FAILURE_WEIGHT = 3
"""The total weight of consecutive failures at which the rest of a batch is aborted."""
_MAX_ERROR_TEXT_LENGTH = 2000
_MAX_DISPLAYED_LENGTH = 300
_KEY_FRAGMENT_LENGTH = 6


class RequestFailure(NamedTuple):
    """The message and severity of a failed request."""

    error_message: str
    weight: int
    """From 0, if only this request is affected, to `MAX_FAILURE_WEIGHT`, if every request is."""


def classify_error(error: Exception, profile: EndpointProfile, api_key: str) -> RequestFailure:
    """Return the message and weight for `error`. The message never contains `api_key`."""
    if isinstance(error, asyncio.TimeoutError):
        return RequestFailure(format_timeout_message(profile.timeout), 2)
    if isinstance(error, openai.APIStatusError):
        error_text = read_error_text(error)
        error_message, weight = _classify_status(error.status_code, error_text.lower(), profile)
        # Authentication errors often quote the first and last characters of the API key.
        if error_text and error.status_code >= 400 and error.status_code not in (401, 403):
            error_message += f" The server said: “{redact_error_text(error_text, api_key)}”"
        return RequestFailure(error_message, weight)
    if isinstance(error, msgspec.DecodeError | UnicodeError):
        return RequestFailure(
            "got something other than a chat answer from its server. Check `url` in "
            "endpoints.toml: it usually ends in /v1.",
            1,
        )
    return RequestFailure(
        f"could not be reached ({type(error).__name__}). Check that its server is running, and "
        "check `url` in endpoints.toml and any proxy.",
        1,
    )


def _classify_status(status_code: int, error_text: str, profile: EndpointProfile) -> RequestFailure:
    if status_code < 400:
        return RequestFailure(
            "was redirected to another address, which is never followed. Put the final address "
            "in `url` in endpoints.toml.",
            MAX_FAILURE_WEIGHT,
        )
    if status_code in (401, 403):
        # Some services return 403 to reject one image, so it does not stop the batch.
        return RequestFailure(
            f"was denied access (HTTP {status_code}). Check `key` or `key_env` in "
            "endpoints.toml, and that the key may use this model.",
            MAX_FAILURE_WEIGHT if status_code == 401 else 1,
        )
    if status_code == 404:
        return RequestFailure(
            "was not found (HTTP 404). Check that `model` in endpoints.toml is installed on the "
            "server, and that `url` ends in /v1.",
            MAX_FAILURE_WEIGHT,
        )
    if status_code in (402, 429):
        return RequestFailure(
            f"is over its rate limit or out of credit (HTTP {status_code}). Check the account, or "
            "lower `concurrency` in endpoints.toml.",
            1,
        )
    if any(f"context {keyword}" in error_text for keyword in ("length", "size", "window")):
        return RequestFailure(
            "has too little context for the question. Raise the context length in its server, "
            "or select fewer characters.",
            0,
        )
    if "output limit" in error_text:  # OpenAI's error when reasoning uses every token
        return RequestFailure(TRUNCATED_MESSAGE, 0)
    if profile.reasoning_effort and any(
        keyword in error_text for keyword in ("reasoning", "think")
    ):
        return RequestFailure(
            f"did not accept `reasoning_effort` (HTTP {status_code}). Change or remove it in "
            "endpoints.toml.",
            1,
        )
    if any(keyword in error_text for keyword in ("image", "vision", "multimodal")):
        return RequestFailure(
            f"did not accept the image (HTTP {status_code}). Check that `model` in endpoints.toml "
            "is a vision model.",
            0,
        )
    return RequestFailure(
        f"got an error from its server (HTTP {status_code}). Check `model` in "
        "endpoints.toml, look in the server's log, or try again later.",
        1 if status_code >= 500 else 0,
    )


def read_error_text(error: openai.APIStatusError) -> str:
    """Return the message in the response body, or "" for an HTML page.

    `error.message` has it only if the body is `{"error": {"message": ...}}`.
    """
    text = _extract_text(error.body).strip()
    return "" if text.startswith("<") else text[:_MAX_ERROR_TEXT_LENGTH]


def _extract_text(body: object) -> str:
    if isinstance(body, dict):  # `loc` and `msg` are FastAPI's, `param` is OpenAI's
        body = [body.get(key) for key in ("error", "message", "detail", "loc", "msg", "param")]
    if isinstance(body, list):
        return " ".join(filter(None, map(_extract_text, body)))
    return body if isinstance(body, str) else ""


def redact_error_text(text: str, api_key: str) -> str:
    """Return `text` as one short printable line, masking tokens that contain part of `api_key`."""
    fragment_length = min(len(api_key), _KEY_FRAGMENT_LENGTH)
    fragments = {
        api_key[start : start + fragment_length]
        for start in range(len(api_key) - fragment_length + 1)
    } - {""}
    printable_text = "".join(character if character.isprintable() else " " for character in text)
    tokens = (
        "[key]" if any(fragment in token for fragment in fragments) else token
        for token in printable_text.split()
    )
    return " ".join(tokens)[:_MAX_DISPLAYED_LENGTH]
