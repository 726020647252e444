"""Define the chat interface that the server client and the in-process client share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol


@dataclass(frozen=True)
class ChatRequest:
    """A single user message, with an optional image."""

    text: str
    image_jpeg: bytes | None = None
    expects_character_list: bool = True
    """Whether to request the JSON schema of a character list, which some servers enforce."""


@dataclass(frozen=True)
class ChatResponse:
    """A model's response.

    A server can echo the API key, so `text` and `reasoning` are parsed but never displayed.
    """

    text: str = field(default="", repr=False)
    reasoning: str = field(default="", repr=False)
    """The model's reasoning, if the server returns it separately from `text`."""
    is_truncated: bool = False
    is_refused: bool = False
    error_message: str = ""
    """Why the request failed. Error messages in this package continue "The judge “name” ..."."""


class ChatClient(Protocol):
    """A client of one chat model."""

    def send_requests(
        self, requests: Sequence[ChatRequest], on_progress: Callable[[int], None]
    ) -> list[ChatResponse]:
        """Return one response per request, in order. A failed request sets `error_message`.

        Args:
            requests: The requests to send.
            on_progress: Called on the calling thread with the number of completed requests. It may
                raise to cancel.
        """


def format_timeout_message(timeout_seconds: float) -> str:
    """Return the `error_message` of a request that timed out."""
    return (
        f"did not answer within {timeout_seconds:g} seconds. Raise `timeout` or lower "
        "`concurrency` in endpoints.toml, or choose a smaller model."
    )
