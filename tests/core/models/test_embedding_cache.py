"""Tests of the on-disk embedding cache and the bundled embeddings."""

import numpy as np
import pytest

from copyward.core.catalog.catalog import load_built_in_catalog, load_negative_labels
from copyward.core.config.settings import Settings
from copyward.core.detection.zero_shot import ZeroShotClassifier
from copyward.core.errors import ImageError
from copyward.core.models import get_image_encoder, get_text_encoder
from copyward.core.models.embedding_cache import embed_with_cache, open_file_embedder
from copyward.core.progress import ignore_progress
from copyward.core.prompts.descriptions import DescriptionMatcher
from copyward.core.storage.image_encoding import encode_png
from copyward.tests.support.toy_model.scenes import render_benign_scene, render_character

SETTINGS = Settings()


@pytest.fixture(autouse=True)
def _empty_cache(copyward_home, monkeypatch):
    monkeypatch.setenv("COPYWARD_CACHE", str(copyward_home / "cache"))


class RecordingEncoder:
    def __init__(self, model_name_or_path):
        self.model_name_or_path, self.inputs = str(model_name_or_path), []

    def embed_texts(self, texts):
        self.inputs += texts
        return np.array([[len(text), 1] for text in texts], np.float32)

    def embed_crops(self, crops, windows):
        self.inputs.append(crops)
        return crops.mean(axis=(1, 2), dtype=np.float32)[:, None]


def test_text_cache_misses_after_corruption_or_model_change(config_writer, copyward_home):
    weights_path = config_writer("model/model.safetensors", "old")

    def embed_and_record(*texts):
        encoder = RecordingEncoder(weights_path.parent)
        embeddings = embed_with_cache(encoder, texts, ignore_progress)
        assert embeddings[:, 0].tolist() == list(map(len, texts))
        return encoder.inputs

    assert embed_and_record("a", "bb", "a") == ["a", "bb"]
    assert embed_and_record("ccc", "bb") == ["ccc"]
    [cache_path] = (copyward_home / "cache").iterdir()
    cache_path.write_bytes(cache_path.read_bytes()[:-3])
    assert embed_and_record("a") == ["a"]
    weights_path.write_text("another")
    assert embed_and_record("a") == ["a"]


def test_image_cache_is_keyed_by_content(config_writer):
    image_path = config_writer("a.png", encode_png(render_benign_scene()))

    def embed_and_record(path):
        with open_file_embedder(encoder := RecordingEncoder("any")) as embed:
            return embed(path).tolist(), len(encoder.inputs)

    embedding, forward_count = embed_and_record(image_path)
    assert forward_count == 1
    image_path = image_path.rename(image_path.with_name("b.png"))
    assert embed_and_record(image_path) == (embedding, 0)
    image_path.write_bytes(encode_png(render_character("voltimo")))
    assert embed_and_record(image_path)[0] != embedding
    image_path.write_bytes(image_path.read_bytes()[:200])
    with pytest.raises(ImageError):
        embed_and_record(image_path)


def test_bundled_cache_covers_built_in_catalog(copyward_home):
    """If this fails, run `python -m copyward.benchmarks.catalog_embeddings`."""

    def fail_on_progress(task, completed_count, total):
        pytest.fail(task)

    characters = [entry for entry in load_built_in_catalog() if entry.category == "character"]
    ZeroShotClassifier(characters, RecordingEncoder(SETTINGS.picture_model), fail_on_progress)
    DescriptionMatcher(characters, RecordingEncoder(SETTINGS.text_model), fail_on_progress)
    assert not (copyward_home / "cache").exists()


@pytest.mark.parametrize(
    ("get_encoder", "model_name_or_path"),
    [(get_image_encoder, SETTINGS.picture_model), (get_text_encoder, SETTINGS.text_model)],
)
def test_bundled_embeddings_match_model(get_encoder, model_name_or_path):
    texts = ["Batman", "Pikachu", *load_negative_labels()[::50]]
    bundled = embed_with_cache(RecordingEncoder(model_name_or_path), texts, ignore_progress)
    assert (bundled * get_encoder(model_name_or_path, None).embed_texts(texts)).sum(
        axis=1
    ).min() > 0.998


def test_unreadable_file_error_names_its_directory(config_writer):
    path = config_writer("characters/Fern/bio.docx", "PK")
    with open_file_embedder(RecordingEncoder("any")) as embed, pytest.raises(ImageError) as error:
        embed(path)
    assert str(error.value).startswith("bio.docx is a document")
    assert str(error.value).endswith(f"out of {path.parent}.")
