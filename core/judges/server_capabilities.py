"""Build chat completion requests that a given server accepts, and parse its responses."""

import base64
from functools import lru_cache
from typing import Annotated, Any

import msgspec

from ..config.endpoints import EndpointProfile
from .chat import ChatRequest, ChatResponse
from .request_builders import RESPONSE_SCHEMA

# For each optional parameter, substrings of the error messages that reject it.
_REJECTION_KEYWORDS = {
    "response_format": ("response_format", "json_schema", "json_object", "grammar", "structured"),
    "max_tokens": ("max_completion_tokens", "'max_tokens' is not supported"),
    "temperature": ("temperature",),
}


class ServerCapabilities:
    """Tracks which optional request parameters a server rejects, and omits them afterward."""

    def __init__(self, profile: EndpointProfile) -> None:
        self._profile = profile
        self._rejected_parameters: set[str] = set()

    def build_request_body(self, request: ChatRequest) -> dict[str, Any]:
        """Return the JSON body for `/chat/completions`, without the rejected parameters."""
        content: str | list[dict[str, Any]] = request.text
        if request.image_jpeg:
            data_url = f"data:image/jpeg;base64,{base64.b64encode(request.image_jpeg).decode()}"
            content = [
                {"type": "image_url", "image_url": {"url": data_url}},
                {"type": "text", "text": request.text},
            ]
        request_body: dict[str, Any] = {
            "model": self._profile.model,
            "messages": [{"role": "user", "content": content}],  # not every model has a system role
            "temperature": 0,
            "max_tokens": self._profile.max_tokens,
        }
        if self._profile.reasoning_effort:  # set by the user, so never omitted
            request_body["reasoning_effort"] = self._profile.reasoning_effort.lower()
        if request.expects_character_list:
            schema = {"name": "answer", "strict": True, "schema": RESPONSE_SCHEMA}
            request_body["response_format"] = {"type": "json_schema", "json_schema": schema}
        if "max_tokens" in self._rejected_parameters:
            request_body["max_completion_tokens"] = self._profile.max_tokens
        return {
            name: value
            for name, value in request_body.items()
            if name not in self._rejected_parameters
        }

    def update_from_error(self, request_body: dict[str, Any], error_text: str) -> bool:
        """Record the parameter that `error_text` rejects, and return whether to retry.

        Each retry omits one more parameter, so the number of retries is bounded.
        """
        for name, keywords in _REJECTION_KEYWORDS.items():
            if name in request_body and any(keyword in error_text.lower() for keyword in keywords):
                self._rejected_parameters.add(name)
                return True
        return False

    def update_from_response(self, request_body: dict[str, Any], response: ChatResponse) -> bool:
        """Disable `response_format` after a whitespace loop, and return whether to retry.

        A model constrained to a schema can emit whitespace until it reaches the token limit.
        """
        is_whitespace_loop = (
            response.is_truncated
            and response.text[-20:].isspace()
            and "response_format" in request_body
        )
        if is_whitespace_loop:
            self._rejected_parameters.add("response_format")
        return is_whitespace_loop


@lru_cache(maxsize=8)
def get_server_capabilities(profile: EndpointProfile) -> ServerCapabilities:
    """Return the capabilities that all clients with an equal `profile` share."""
    return ServerCapabilities(profile)


class _ContentPart(msgspec.Struct):
    text: str = ""


class _Message(msgspec.Struct):
    content: str | list[_ContentPart] | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    thinking: str | None = None


class _Choice(msgspec.Struct):
    message: _Message
    finish_reason: str | None = None


class _Completion(msgspec.Struct):
    choices: Annotated[list[_Choice], msgspec.Meta(min_length=1)]


def parse_completion(body: bytes) -> ChatResponse:
    """Parse and validate a chat completion body, which the `openai` package does not validate.

    Raises:
        msgspec.DecodeError: `body` is not a chat completion.
    """
    choice = msgspec.json.decode(body, type=_Completion).choices[0]
    message, content = choice.message, choice.message.content or ""
    return ChatResponse(
        text=content if isinstance(content, str) else "".join(part.text for part in content),
        reasoning=message.reasoning or message.reasoning_content or message.thinking or "",
        is_truncated=choice.finish_reason in ("length", "abort", "error"),
        is_refused=bool(message.refusal) or choice.finish_reason == "content_filter",
    )
