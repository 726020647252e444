"""Detect a text-only model that accepts images, and would report every image as clear."""

import re
import secrets
from collections.abc import Callable

from PIL import Image, ImageDraw, ImageFont

from .chat import ChatClient, ChatRequest
from .request_builders import encode_request_image
from .response_parsing import TRUNCATED_MESSAGE, strip_reasoning

# Guessing passes with a probability of 1 in 30,000, and a weak model may misread two attempts.
DIGIT_COUNT = 5
MAX_ATTEMPTS = 3
PROBE_PROMPT = "What number is written in this picture? Answer with the number only."

_TEXT_ONLY_MESSAGE = (
    "could not read a test image, so its model seems to be text-only. Choose a vision model "
    "in endpoints.toml (with llama.cpp, also pass --mmproj)."
)


def get_vision_probe_error(chat_client: ChatClient, check_cancelled: Callable[[], None]) -> str:
    """Return "" if the model reads a random number from an image, or else an error message."""
    for _ in range(MAX_ATTEMPTS):
        expected_number = _generate_random_number()
        request = ChatRequest(
            PROBE_PROMPT,
            encode_request_image(draw_number(expected_number)),
            expects_character_list=False,
        )
        [response] = chat_client.send_requests([request], lambda completed_count: check_cancelled())
        if response.error_message:
            return response.error_message
        text = strip_reasoning(response.text) or response.reasoning
        ungrouped_text = re.sub(r"(?<=\d)[ ,.](?=\d)", "", text)
        # Require exactly one number, since listing many would raise the odds of guessing it.
        if set(re.findall(rf"\d{{{DIGIT_COUNT},}}", ungrouped_text)) == {expected_number}:
            return ""
    return TRUNCATED_MESSAGE if response.is_truncated else _TEXT_ONLY_MESSAGE


def draw_number(number: str) -> Image.Image:
    """Return a 448x448 RGB image of `number`, a string of up to `DIGIT_COUNT` digits."""
    image = Image.new("RGB", (448, 448), "white")
    font = ImageFont.load_default(112)
    for index, digit in enumerate(number):
        center = (224 + 64 * (index - DIGIT_COUNT // 2), 224)
        ImageDraw.Draw(image).text(center, digit, "black", font, anchor="mm")
    return image


def _generate_random_number() -> str:
    min_value = 10 ** (DIGIT_COUNT - 1)
    return str(min_value + secrets.randbelow(9 * min_value))  # hosts seed the `random` module
