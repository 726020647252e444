"""Tests with a real model, in this process and behind `transformers serve`.

The model is too weak to follow the judge's answer format, so correct answers are tested with
simpler requests. Decoding is greedy, which makes its responses reproducible.
"""

import json
import shutil

import pytest
import torch
from PIL import Image, ImageDraw, ImageFont

from copyward.core.catalog.catalog import load_built_in_catalog
from copyward.core.config.endpoints import EndpointProfile
from copyward.core.judges import JudgeResult, open_judge, vision_probe
from copyward.core.judges.candidate_index import CandidateIndex
from copyward.core.judges.chat import ChatRequest
from copyward.core.judges.local import LocalChatClient
from copyward.core.judges.request_builders import encode_request_image
from copyward.core.judges.response_parsing import TRUNCATED_MESSAGE, parse_character_ids
from copyward.core.judges.server import ServerChatClient
from copyward.core.models.hub import resolve_model_directory
from copyward.core.models.loading import DefaultDeviceManager
from copyward.core.progress import ignore_progress
from copyward.tests.support.judge_servers import (
    MockJudgeServer,
    build_completion_response,
    run_transformers_server,
    write_endpoint_profile,
)

CANDIDATES = [load_built_in_catalog()[character_id] for character_id in ("batman", "pikachu")]
GREEN_IMAGE = Image.new("RGB", (64, 64), "green")
LONG_ANSWER_REQUEST = ChatRequest(
    "Write a long story about a lighthouse.", expects_character_list=False
)


class RecordingDeviceManager(DefaultDeviceManager):
    def __init__(self):
        super().__init__()
        self.models = []

    def prepare_model(self, model):
        self.models.append(model)
        return super().prepare_model(model)


@pytest.fixture(autouse=True)
def fixed_probe_numbers(monkeypatch):
    numbers = iter(["73915", "48206", "56294"] * 2)
    monkeypatch.setattr(vision_probe, "_generate_random_number", lambda: next(numbers))


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    """A copy of SmolVLM that encodes an image as 1 tile instead of 17, for speed."""
    model_directory = tmp_path_factory.mktemp("vlm") / "model"
    shutil.copytree(resolve_model_directory("HuggingFaceTB/SmolVLM-256M-Instruct"), model_directory)
    config_path = model_directory / "preprocessor_config.json"
    config_path.write_text(
        json.dumps({**json.loads(config_path.read_text()), "do_image_splitting": False})
    )
    yield model_directory
    shutil.rmtree(model_directory, ignore_errors=True)


@pytest.fixture(scope="module")
def server_url(model_directory):
    with run_transformers_server(
        model_directory, model_directory.with_name("serve.log")
    ) as server_url:
        yield server_url


@pytest.fixture(params=["server", "local"])
def profile_settings(request, model_directory):
    if request.param == "local":
        return {"local_model": str(model_directory), "max_tokens": 16}
    return {
        "url": request.getfixturevalue("server_url"),
        "model": str(model_directory),
        "max_tokens": 16,
    }


def create_chat_client(profile_settings):
    profile = EndpointProfile(**profile_settings)
    return LocalChatClient(profile, None) if profile.local_model else ServerChatClient(profile, "")


def test_real_model_passes_probe_and_fails_closed(profile_settings):
    write_endpoint_profile("real", **profile_settings)
    judge, tasks = open_judge("real"), set()
    [image_result] = judge.classify_images(
        [GREEN_IMAGE], CANDIDATES, lambda task, completed_count, total: tasks.add(task)
    )
    [prompt_result] = judge.classify_prompts(["Batman on a horse"], CANDIDATES, ignore_progress)
    assert "Asking real" in tasks  # reported only after the vision probe passes
    # For the image, the model starts a JSON object that exceeds `max_tokens`.
    assert image_result == JudgeResult(error_message=f"The judge “real” {TRUNCATED_MESSAGE}")
    # For the prompt, it copies the placeholder ["name"] from the answer format.
    assert prompt_result.character_ids == ()
    assert "not on the list of characters" in prompt_result.error_message


def test_real_answer_resolves_to_depicted_name(profile_settings):
    requests = []
    for character in CANDIDATES:
        image = Image.new("RGB", (448, 448), "white")
        font = ImageFont.load_default(96)
        ImageDraw.Draw(image).text((224, 224), character.name, "black", font, anchor="mm")
        text = "What word is written in this picture? Answer with the word only."
        requests.append(
            ChatRequest(text, encode_request_image(image), expects_character_list=False)
        )
    responses = create_chat_client(profile_settings).send_requests(
        requests, lambda completed_count: None
    )
    candidate_index = CandidateIndex(CANDIDATES)
    character_ids = [parse_character_ids(response, candidate_index) for response in responses]
    assert character_ids == [("batman",), ("pikachu",)]


def test_token_limit_marks_response_truncated(profile_settings):
    [response] = create_chat_client({**profile_settings, "max_tokens": 3}).send_requests(
        [LONG_ANSWER_REQUEST], lambda completed_count: None
    )
    assert response.text
    assert response.is_truncated


def test_probe_fails_when_server_drops_image(model_directory):
    chat_client = create_chat_client({"local_model": str(model_directory), "max_tokens": 8})

    def respond_without_image(request):
        return build_completion_response(
            chat_client.send_requests([ChatRequest(request.text)], lambda completed_count: None)[
                0
            ].text
        )

    with MockJudgeServer(respond_without_image, passes_vision_probe=False) as server:
        write_endpoint_profile("text_only", url=server.url, model="text_only")
        [result] = open_judge("text_only").classify_images(
            [GREEN_IMAGE], CANDIDATES, ignore_progress
        )
    assert "text-only" in result.error_message


@pytest.mark.parametrize("exception_type", [KeyboardInterrupt, RuntimeError])
def test_cancelled_local_model_stays_cached(model_directory, monkeypatch, exception_type):
    monkeypatch.setattr("copyward.core.judges.local.POLL_INTERVAL_SECONDS", -1)
    device_manager = RecordingDeviceManager()

    def cancel_after_model_load(task, completed_count, total):
        if device_manager.models:
            raise exception_type

    write_endpoint_profile("real", local_model=str(model_directory), max_tokens=2)
    with pytest.raises(exception_type):
        open_judge("real", device_manager).classify_prompts(
            ["a cat"], CANDIDATES, cancel_after_model_load
        )
    [result] = open_judge("real", device_manager).classify_prompts(
        ["a cat"], CANDIDATES, ignore_progress
    )
    assert result.error_message.endswith(TRUNCATED_MESSAGE)
    first_model, second_model = device_manager.models
    assert first_model is second_model


def test_local_model_times_out(model_directory):
    responses = create_chat_client(
        {"local_model": str(model_directory), "timeout": 1e-6}
    ).send_requests([LONG_ANSWER_REQUEST] * 2, lambda _: None)
    assert ["did not answer within" in response.error_message for response in responses] == [
        True,
        True,
    ]


def test_pickled_weights_are_not_loaded(model_directory, tmp_path):
    pickled_directory = shutil.copytree(
        model_directory, tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors")
    )
    torch.save({}, pickled_directory / "pytorch_model.bin")
    write_endpoint_profile("real", local_model=str(pickled_directory))
    [result] = open_judge("real").classify_prompts(["a cat"], CANDIDATES, ignore_progress)
    assert "safetensors" in result.error_message


def test_remote_code_is_not_executed(tmp_path):
    auto_map = dict.fromkeys(("AutoConfig", "AutoProcessor"), "own.Own")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": auto_map}))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    write_endpoint_profile("real", local_model=str(tmp_path))
    [result] = open_judge("real").classify_prompts(["a cat"], CANDIDATES, ignore_progress)
    assert "Could not load" in result.error_message
    assert not (tmp_path / "ran").exists()


def test_missing_model_error_names_setting(tmp_path):
    write_endpoint_profile("real", local_model=str(tmp_path / "absent"))
    [result] = open_judge("real").classify_images([GREEN_IMAGE], CANDIDATES, ignore_progress)
    assert "`local_model`" in result.error_message
