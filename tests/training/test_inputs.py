"""Loading of datasets, captions and prompts, and validation of a job before any model loads."""

import csv
import io
import json
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from copyward.core.errors import CopywardError
from copyward.core.options import TrainOptions
from copyward.core.progress import ignore_progress
from copyward.tests.support.random_sdxl import build_sdxl_unet
from copyward.tests.support.unlearning_task import create_small_job
from copyward.training import run
from copyward.training.data.captions import read_captions
from copyward.training.data.concept import ForgetConcept
from copyward.training.data.dataset import load_dataset_directory
from copyward.training.data.prompts import TrainingPrompts
from copyward.training.modeling.memory import require_memory

CAPTIONS = ["a café, at night", "an owl"]


@pytest.fixture
def dataset_directory(tmp_path):
    (tmp_path / "my images/more").mkdir(parents=True)
    for name in ("One.png", "more/twö.jpg"):
        Image.new("RGB", (40, 30), "red").save(tmp_path / "my images" / name)
    return tmp_path / "my images"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "files",
    [
        {"one.TXT": "a café,\r\nat night\r\n", "more/twö.jpg.txt": "an owl", "notes.txt": "no"},
        {"One.caption": CAPTIONS[0], "more/twö.txt.txt": "an owl", "prices.csv": "a,b"},
        {"metadata.json": '{"One": {"caption": "a café, at night"},\n "more/twö.jpg": "an owl"}'},
        {
            "metadata.jsonl": '{"file_name": "One.png", "text": "a café, at night"}\r\n\r\n'
            '{"Image": "more/twö.jpg", "caption": ["an owl"]}\n{"file": "gone.png", "text": "no"}'
            '\n{"file_name": "One.png"}'
        },
        {"metadata.csv": 'file_name,text\nOne.png,"a café, at night"\nmore/twö.jpg,an owl\n'},
        {"a.csv": 'One.png,"a café, at night"\nfile,text,caption\ntwö.jpg,,an owl'},
        {"a.csv": 'file,text,text\nOne.png,"a café, at night",an owl'},
        {"Mine.CSV": "Works\n\nCaption;File\na café, at night;one\n;\nan owl;D:\\a\\twö.png\n"},
    ],
)
def test_caption_formats_give_same_captions(dataset_directory, files, encoding):
    for name, text in files.items():
        (dataset_directory / name).write_bytes(text.encode(encoding))
    dataset = load_dataset_directory(dataset_directory, ignore_progress)
    assert (len(dataset.images), dataset.captions) == (2, CAPTIONS)


@given(
    st.text(st.characters(codec="utf-8", exclude_categories=["Cc"]), max_size=40).filter(str.split)
)
def test_caption_round_trips_csv_and_jsonl(tmp_path_factory, caption):
    csv_buffer = io.StringIO()
    csv.writer(csv_buffer).writerows([("file_name", "text"), ("a.png", caption)])
    row = json.dumps({"file_name": "a.png", "text": caption}, ensure_ascii=False)
    for name, text in {"m.csv": csv_buffer.getvalue(), "m.jsonl": row}.items():
        dataset_directory = tmp_path_factory.mktemp("captions")
        (dataset_directory / name).write_bytes(text.encode())
        assert " ".join(
            read_captions(dataset_directory, [dataset_directory / "a.png"])
        ) == " ".join(caption.split())


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("metadata.jsonl", '{"file_name": "One.png", "text": "a"}\n[1]', "line 2 is not like"),
        ("metadata.jsonl", "[" * 100_000, "is not like"),
        ("metadata.csv", "One.png,a cat", "needs the headings"),
        ("metadata.csv", "file,text\nother.png,a cat", "no caption for any image"),
        ("metadata.csv", "file,text,seed\nOne.png,a cat, asleep", "line 2 is ambiguous"),
        ("metadata.csv", "file,text\nOne.png,a cat\n,a dog", "line 3 has a caption but no file"),
        ("captions.xlsx", "PK", "in a CSV or JSON file"),
    ],
    ids=["not a row", "nested", "no headings", "other images", "split", "no file", "workbook"],
)
def test_malformed_caption_table_raises(dataset_directory, name, text, message):
    (dataset_directory / name).write_text(text)
    with pytest.raises(CopywardError, match=message):
        load_dataset_directory(dataset_directory, ignore_progress)


def test_unreadable_image_is_skipped_and_reported(dataset_directory):
    (dataset_directory / "corrupt.png").write_bytes(b"")
    dataset = load_dataset_directory(dataset_directory, ignore_progress)
    assert len(dataset.images) == 2
    assert "corrupt.png" in dataset.read_errors[0]


def test_catalog_character_provides_prompts_and_anchor():
    concept = ForgetConcept.from_options(TrainOptions(character="Spider-Man"))
    prompts = TrainingPrompts.from_concept(concept, [], [], ["a cat", "spidey at home"])
    assert any("Peter Parker" in prompt for prompt in prompts.forget_prompts)
    assert any("web pattern" in prompt for prompt in prompts.forget_prompts)
    assert prompts.retain_prompts == ["a cat"]
    assert concept.replace_names("SPIDER_MAN, spideyish") == "a masked superhero, spideyish"


def test_ambiguous_name_is_qualified_by_franchise():
    concept = ForgetConcept.from_options(TrainOptions(character="robin"))
    assert not any(
        re.search(r"of robin (at|in|on) ", prompt, re.I) for prompt in concept.build_named_prompts()
    )
    assert "a picture of Robin from Batman at sunset" in concept.build_named_prompts()


def test_replace_names_matches_booru_tags():
    concept = ForgetConcept.from_options(TrainOptions(name="ada (tale)", instead="a girl"))
    assert concept.replace_names(r"solo, ada_\(tale\), hat") == "solo, a girl, hat"


def test_style_captions_are_named_and_capped():
    concept = ForgetConcept.from_options(TrainOptions(name="Ada Example", subject="style"))
    prompts = TrainingPrompts.from_concept(
        concept, [f"field {n}" for n in range(3000)], ["user prompt"], ["a cat"]
    )
    assert (
        sum(
            bool(re.fullmatch(r"field \d+, by Ada Example", prompt))
            for prompt in prompts.forget_prompts
        )
        == 500
    )
    assert "user prompt" in prompts.forget_prompts
    assert prompts.retain_prompts == ["a cat"]


@pytest.mark.parametrize(
    ("job_changes", "options", "message"),
    [
        ({"forget_images_directory": ""}, {"name": ""}, "No concept to unlearn"),
        ({"forget_images_directory": "nowhere"}, {}, "no directory at nowhere"),
        ({"output_path": "lora.ckpt"}, {}, "Call it lora.safetensors"),
        ({"model_name_or_path": "gone.safetensors"}, {}, "no checkpoint at"),
        ({"model_name_or_path": "old.ckpt"}, {}, "can run code"),
        ({}, {"character": "Marvel"}, "Choose only one"),
        ({}, {"method": "uce", "name": ""}, "uce edits a name"),
        ({}, {"method": "uce", "preset": "paper"}, "needs `method` ddpo, not uce"),
        ({}, {"semantic_weight": 0, "perceptual_weight": 0}, "are both 0"),
        ({}, {"size": 500}, "multiple of 8"),
    ],
)
def test_invalid_job_raises_before_loading(tmp_path, monkeypatch, job_changes, options, message):
    monkeypatch.delattr(run, "_train_and_export")
    with pytest.raises(CopywardError, match=message):
        run.train_lora(replace(create_small_job(tmp_path, **options), **job_changes))


def test_insufficient_memory_raises_before_loading(tmp_path, monkeypatch):
    monkeypatch.delattr(run, "_train_and_export")
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=2**29))
    with pytest.raises(CopywardError, match=r"needs about .* and 0\.5 GB is free"):
        run.train_lora(create_small_job(tmp_path))


@pytest.mark.parametrize(
    ("method", "free_gb", "expects_tiled_decode"),
    [("ddpo", 7, True), ("ddpo", 11, False), ("backprop", 11, True), ("backprop", 15, False)],
)
def test_low_memory_selects_tiled_decode(
    tmp_path, monkeypatch, method, free_gb, expects_tiled_decode
):
    with torch.device("meta"):
        build_sdxl_unet().save_config(tmp_path / "unet")
    monkeypatch.setattr("torch.cuda.mem_get_info", lambda _: (free_gb * 2**30, 0))
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda _: (8, 6))
    options = TrainOptions(method=method)
    assert require_memory(str(tmp_path), options, torch.device("cuda")) is expects_tiled_decode


def test_existing_lora_is_not_overwritten(tmp_path):
    job = create_small_job(tmp_path)
    Path(job.output_path).write_bytes(b"user data")
    with pytest.raises(CopywardError, match="Choose another name"):
        run.train_lora(job)
    assert Path(job.output_path).read_bytes() == b"user data"
