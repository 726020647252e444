"""Send concurrent chat requests to an OpenAI-compatible server."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import openai

from ..background import POLL_INTERVAL_SECONDS, THREAD_NAME, run_cancellable
from ..config.endpoints import EndpointProfile
from ..models.shared_context import shared_contextmanager
from .chat import ChatRequest, ChatResponse, format_timeout_message
from .server_capabilities import get_server_capabilities, parse_completion
from .server_errors import MAX_FAILURE_WEIGHT, classify_error, read_error_text

logger = logging.getLogger(__name__)

_CONNECT_TIMEOUT_SECONDS = 5
_MAX_RETRIES = 2
_MAX_CONSECUTIVE_TIMEOUTS = 2
_COOLDOWN_TIMEOUT_MULTIPLIER = 10
# `openai` adds headers from OPENAI_* environment variables, which are meant for other programs.
_ALLOWED_HEADERS = (
    "accept",
    "accept-encoding",
    "content-length",
    "content-type",
    "host",
    "user-agent",
)


def create_openai_client(url: str, api_key: str) -> openai.AsyncOpenAI:
    """Return a client that sends only `api_key` and the allowed headers, and follows no redirect.

    Use it on the background thread, inside `_suppress_http_logs`. It has only a connect timeout, so
    the caller must apply the response timeout.
    """

    async def set_headers(request: Any) -> None:  # the HTTP library differs between versions
        for name in [name for name in request.headers if name.lower() not in _ALLOWED_HEADERS]:
            del request.headers[name]
        if api_key:
            request.headers["Authorization"] = f"Bearer {api_key}"

    return openai.AsyncOpenAI(
        base_url=url.rstrip("/").removesuffix("/chat/completions"),
        api_key="set by the hook",
        max_retries=_MAX_RETRIES,
        timeout=openai.Timeout(None, connect=_CONNECT_TIMEOUT_SECONDS),
        http_client=openai.DefaultAsyncHttpxClient(
            follow_redirects=False,
            # A system proxy could read plain HTTP, and cannot reach the user's own machine.
            trust_env=url.lower().startswith("https:"),
            event_hooks={"request": [set_headers]},
        ),
    )


@shared_contextmanager
def _suppress_http_logs() -> Iterator[None]:
    """Drop the background threads' HTTP logs, in which a server can echo the API key.

    Enter it after creating a client, which imports the HTTP library and so creates its loggers.
    Enter it on the background thread, which outlives a cancelled caller.
    """
    http_loggers = [
        logging.getLogger(name)
        for name in list(logging.root.manager.loggerDict)
        if name.startswith(("openai", "httpx", "httpcore"))
    ]
    for http_logger in http_loggers:
        http_logger.addFilter(_is_from_another_thread)
    try:
        yield
    finally:
        for http_logger in http_loggers:
            http_logger.removeFilter(_is_from_another_thread)


def _is_from_another_thread(record: logging.LogRecord) -> bool:
    return threading.current_thread().name != THREAD_NAME


class ServerChatClient:
    """A `ChatClient` for a server. Create one per run.

    After `_MAX_CONSECUTIVE_TIMEOUTS` timeouts, requests fail immediately for a cooldown period, so
    that an unresponsive server does not delay every batch.
    """

    def __init__(self, profile: EndpointProfile, api_key: str) -> None:
        self._profile = profile
        self._api_key = api_key
        self._consecutive_timeout_count = 0
        self._cooldown_end_time = 0.0

    def send_requests(
        self, requests: Sequence[ChatRequest], on_progress: Callable[[int], None]
    ) -> list[ChatResponse]:
        """Send up to `profile.concurrency` requests at a time, and return responses in order."""
        timeout_response = ChatResponse(error_message=format_timeout_message(self._profile.timeout))
        if time.monotonic() < self._cooldown_end_time:
            return [timeout_response] * len(requests)
        batch = _RequestBatch(self._profile, self._api_key, requests)
        try:
            # Only asyncio can cancel a request in flight, and this thread may already run a loop.
            run_cancellable(
                lambda: asyncio.run(batch.send_all()), lambda: on_progress(len(batch.responses))
            )
        finally:
            batch.stop_event.set()
        for response in list(batch.responses.values()):
            if response == timeout_response:
                self._consecutive_timeout_count += 1
            else:
                self._consecutive_timeout_count = 0
        if self._consecutive_timeout_count >= _MAX_CONSECUTIVE_TIMEOUTS:
            cooldown_seconds = _COOLDOWN_TIMEOUT_MULTIPLIER * self._profile.timeout
            logger.debug("Suspending requests for %g s after repeated timeouts", cooldown_seconds)
            self._cooldown_end_time = time.monotonic() + cooldown_seconds
        skipped_response = ChatResponse(error_message=batch.last_error_message)
        return [batch.responses.get(index, skipped_response) for index in range(len(requests))]


class _RequestBatch:
    """Fills `responses` until it is complete or `stop_event` is set.

    The batch sets `stop_event` itself when consecutive failures reach `MAX_FAILURE_WEIGHT`.
    """

    def __init__(
        self, profile: EndpointProfile, api_key: str, requests: Sequence[ChatRequest]
    ) -> None:
        self.responses: dict[int, ChatResponse] = {}
        self.last_error_message = ""
        self.stop_event = threading.Event()
        self._profile = profile
        self._api_key = api_key
        self._capabilities = get_server_capabilities(profile)
        self._pending_requests: Iterator[tuple[int, ChatRequest]] = enumerate(requests)
        self._failure_weight = 0

    async def send_all(self) -> None:
        try:
            client = create_openai_client(self._profile.url, self._api_key)
        except Exception as error:  # an invalid URL, proxy or certificate setting
            failure = classify_error(error, self._profile, self._api_key)
            self.last_error_message = failure.error_message
            return
        with _suppress_http_logs():
            async with client:
                workers = {
                    asyncio.create_task(self._run_worker(client))
                    for _ in range(self._profile.concurrency)
                }
                while workers and not self.stop_event.is_set():
                    _, workers = await asyncio.wait(workers, timeout=POLL_INTERVAL_SECONDS)
                for worker in workers:
                    worker.cancel()
                await asyncio.gather(*workers, return_exceptions=True)

    async def _run_worker(self, client: openai.AsyncOpenAI) -> None:
        for index, request in self._pending_requests:
            if self.stop_event.is_set():
                return
            try:
                # The read timeout of `openai` restarts with each received byte.
                response = await asyncio.wait_for(
                    self._send_request(client, request), self._profile.timeout
                )
                self._failure_weight = 0
            except Exception as error:  # any exception can contain the API key, so none propagates
                logger.debug("Request %d failed with %s", index, type(error).__name__)
                self.last_error_message, weight = classify_error(
                    error, self._profile, self._api_key
                )
                response = ChatResponse(error_message=self.last_error_message)
                self._failure_weight += weight
                if self._failure_weight >= MAX_FAILURE_WEIGHT:
                    self.stop_event.set()
            self.responses[index] = response

    async def _send_request(self, client: openai.AsyncOpenAI, request: ChatRequest) -> ChatResponse:
        """Send `request`, and retry without each optional parameter that the server rejects."""
        while True:
            request_body = self._capabilities.build_request_body(request)
            try:
                response_body = await client.post(
                    "/chat/completions", body=request_body, cast_to=bytes
                )
            except openai.APIStatusError as error:
                is_rejection = error.status_code in (400, 422, 500, 501)
                error_text = read_error_text(error)
                if not (
                    is_rejection and self._capabilities.update_from_error(request_body, error_text)
                ):
                    raise
                logger.debug("Retrying with other parameters after status %d", error.status_code)
            else:
                response = parse_completion(response_body)
                if not self._capabilities.update_from_response(request_body, response):
                    return response
