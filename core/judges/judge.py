"""Classify images and prompts with a chat model, and cache the valid results."""

import hashlib
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import msgspec
from cachetools import LRUCache
from PIL import Image

from ..catalog.character import Character
from ..config.endpoints import EndpointProfile
from ..progress import ProgressCallback
from .candidate_index import CandidateIndex
from .chat import ChatClient, ChatRequest
from .request_builders import (
    MAX_JUDGED_PROMPT_LENGTH,
    build_image_request,
    build_prompt_request,
    sort_candidates,
)
from .response_parsing import InvalidResponseError, parse_character_ids
from .vision_probe import get_vision_probe_error

MAX_CACHE_ENTRIES = 10_000


@dataclass(frozen=True)
class JudgeResult:
    """A judge's classification of one image or prompt."""

    character_ids: tuple[str, ...] = ()
    """The detected characters, as a subset of the candidates' ids."""
    error_message: str = ""
    """The cause and the remedy if there is no valid response, and otherwise empty."""


class ResponseCache:
    """A thread-safe, in-memory LRU cache of one profile's results and vision probe status."""

    def __init__(self) -> None:
        self.is_vision_verified = False
        self._results: LRUCache[bytes, JudgeResult] = LRUCache(MAX_CACHE_ENTRIES)
        self._lock = threading.Lock()

    def get_results(self, keys: Sequence[bytes]) -> dict[bytes, JudgeResult]:
        """Return the cached results by key, omitting cache misses."""
        with self._lock:
            return {key: self._results[key] for key in keys if key in self._results}

    def store_result(self, key: bytes, result: JudgeResult) -> None:
        """Cache `result`, and evict the least recently used entry beyond `MAX_CACHE_ENTRIES`."""
        with self._lock:
            self._results[key] = result


@lru_cache(maxsize=8)
def get_response_cache(profile: EndpointProfile) -> ResponseCache:
    """Return the cache that all judges with an equal `profile` share."""
    return ResponseCache()


class Judge:
    """Returns one `JudgeResult` per input, in order. Failures set `error_message`, never raise."""

    def __init__(self, profile_name: str, chat_client: ChatClient, cache: ResponseCache) -> None:
        self._profile_name = profile_name
        self._chat_client = chat_client
        self._cache = cache
        self._progress_label = f"Asking {profile_name}"

    def classify_images(
        self,
        images: Sequence[Image.Image],
        candidates: Sequence[Character],
        progress: ProgressCallback,
    ) -> list[JudgeResult]:
        """Return the candidates that each image shows, once the model passes the vision probe."""
        if not (images and candidates):
            return [JudgeResult()] * len(images)
        if not self._cache.is_vision_verified:
            probe_label = f"Checking that {self._profile_name} can read images"
            if error_message := get_vision_probe_error(
                self._chat_client, lambda: progress(probe_label, 0, 1)
            ):
                return [self._build_error_result(error_message)] * len(images)
            self._cache.is_vision_verified = True
        requests = []
        for image in images:
            progress(self._progress_label, 0, len(images))
            requests.append(build_image_request(image, candidates))
        return self._classify_requests(requests, [""] * len(requests), candidates, progress)

    def classify_prompts(
        self, prompts: Sequence[str], candidates: Sequence[Character], progress: ProgressCallback
    ) -> list[JudgeResult]:
        """Return the candidates that each prompt requests by name."""
        if not candidates:
            return [JudgeResult()] * len(prompts)
        valid_prompts = [prompt for prompt in prompts if len(prompt) <= MAX_JUDGED_PROMPT_LENGTH]
        requests = [build_prompt_request(prompt, candidates) for prompt in valid_prompts]
        results = self._classify_requests(requests, valid_prompts, candidates, progress)
        results_by_prompt = dict(zip(valid_prompts, results, strict=True))
        too_long_result = self._build_error_result(
            f"accepts prompts of at most {MAX_JUDGED_PROMPT_LENGTH:,} characters. "
            "Shorten the prompt."
        )
        return [results_by_prompt.get(prompt, too_long_result) for prompt in prompts]

    def _classify_requests(
        self,
        requests: Sequence[ChatRequest],
        prompts: Sequence[str],
        candidates: Sequence[Character],
        progress: ProgressCallback,
    ) -> list[JudgeResult]:
        """Send each distinct uncached request once, and cache the results that are valid.

        `prompts` has the user's prompt for each request, or "" for an image request.
        """
        candidates_hash = hashlib.sha256(msgspec.json.encode(sort_candidates(candidates))).digest()
        keys = [
            hashlib.sha256(msgspec.msgpack.encode((candidates_hash, request))).digest()
            for request in requests
        ]
        results = self._cache.get_results(keys)
        uncached_indexes = {key: index for index, key in enumerate(keys) if key not in results}
        if uncached_indexes:
            total, cached_count = len(keys), len(keys) - len(uncached_indexes)
            progress(self._progress_label, cached_count, total)
            responses = self._chat_client.send_requests(
                [requests[index] for index in uncached_indexes.values()],
                lambda completed_count: progress(
                    self._progress_label, cached_count + completed_count, total
                ),
            )
            candidate_index = CandidateIndex(
                candidates, include_variants=bool(requests[0].image_jpeg)
            )
            for (key, index), response in zip(uncached_indexes.items(), responses, strict=True):
                try:
                    results[key] = JudgeResult(
                        parse_character_ids(response, candidate_index, prompts[index])
                    )
                except InvalidResponseError as error:
                    results[key] = self._build_error_result(str(error))
                else:
                    self._cache.store_result(key, results[key])
            progress(self._progress_label, total, total)
        return [results[key] for key in keys]

    def _build_error_result(self, error_message: str) -> JudgeResult:
        return JudgeResult(error_message=f"The judge “{self._profile_name}” {error_message}")
