"""Detect prompts that describe a character without naming it.

Embedding similarity alone confuses similar characters, such as two caped heroes, and word overlap
alone misses paraphrases. The score is a weighted sum of both, minus the passage's weighted
similarity to the closest negative label.
"""

import re
from collections.abc import Iterable, Sequence
from itertools import chain, compress

import numpy as np
from scipy import sparse

from ..catalog.catalog import load_built_in_catalog, load_negative_labels
from ..catalog.character import Character
from ..models.embedding_cache import embed_with_cache
from ..models.encoder import Embeddings, TextEncoder, l2_normalize
from ..progress import ProgressCallback
from . import extract_plain_text, unwrap_tags

_NEGATIVE_LABEL_WEIGHT = 0.3
_WORD_OVERLAP_WEIGHT = 0.8
_SCORE_THRESHOLD = 0.585
_RUNNER_UP_MARGIN = 0.1  # characters within this margin of the best score also match
_PASSAGE_WORD_COUNT = 60
_BATCH_SIZE = 16
# The encoder is nearly all of the cost, and four in five harmless passages are below this word
# overlap with every character. On the evaluation prompts, no description was below 0.159.
_MIN_WORD_OVERLAP = 0.125
# A short passage has a low overlap, so it is also encoded if one character has this fraction of
# its stems.
_MIN_PASSAGE_COVERAGE = 0.5


class DescriptionMatcher:
    """Scores prompt passages against the characters' descriptions and keywords."""

    def __init__(
        self, characters: Iterable[Character], encoder: TextEncoder, progress: ProgressCallback
    ) -> None:
        self._encoder = encoder
        # A broken encoder must fail every prompt, including those that the prefilter skips.
        encoder.embed_texts([""])
        describable_characters = [
            character
            for character in characters
            if character.is_guarded_in_images and _format_traits(character)
        ]
        self._character_ids = [character.id for character in describable_characters]
        texts = [
            text
            for character in describable_characters
            for text in (
                character.description or _format_traits(character),
                _format_tags(character),
                character.name,
            )
        ]
        embeddings = embed_with_cache(encoder, [*texts, *load_negative_labels()], progress)
        description_embeddings, tag_embeddings, name_embeddings = (
            embeddings[index : len(texts) : 3] for index in range(3)
        )
        self._character_embeddings = l2_normalize(
            description_embeddings + 0.5 * tag_embeddings + 0.3 * name_embeddings
        )
        self._negative_embeddings = embeddings[len(texts) :]

        stems = [_extract_stems(_format_traits(character)) for character in describable_characters]
        vocabularies = [
            _extract_stems(f"{_format_traits(character)} {character.name}") - _STOP_WORD_STEMS
            for character in describable_characters
        ]
        all_stems = sorted(set().union(*stems, *vocabularies))
        self._column_by_stem = {stem: index for index, stem in enumerate(all_stems)}
        self._vocabulary_matrix = self._build_stem_matrix(vocabularies).T.tocsr()
        # IDF uses only built-in characters, so a user-defined one changes no other's score.
        built_in_matrix = self._build_stem_matrix(
            [_extract_stems(_format_traits(character)) for character in load_built_in_catalog()]
        )
        idf = np.log(built_in_matrix.shape[0] / np.maximum(built_in_matrix.sum(axis=0), 1))
        weights = self._build_stem_matrix(stems).multiply(idf)
        self._stem_weights = weights.multiply(
            1 / np.maximum(weights.sum(axis=1), 1)[:, None]
        ).T.tocsr()

    def find_described_ids(
        self, prompts: Sequence[str], progress: ProgressCallback
    ) -> list[list[str]]:
        """Return, for each prompt, the ids of the characters it describes, by descending score."""
        passages = [
            (index, text)
            for index, prompt in enumerate(prompts)
            for text in _split_passages(prompt)
        ]
        passages = list(compress(passages, self._select_candidates([text for _, text in passages])))
        passages.sort(key=lambda passage: len(passage[1]))  # minimizes padding within a batch
        scores_by_prompt: list[dict[str, float]] = [{} for _ in prompts]
        for start in range(0, len(passages), _BATCH_SIZE):
            progress("Reading prompts", start, len(passages))
            prompt_indexes, texts = zip(*passages[start : start + _BATCH_SIZE], strict=True)
            for prompt_index, scores in zip(
                prompt_indexes, self.compute_scores(texts), strict=True
            ):
                for column in np.flatnonzero(
                    scores >= max(_SCORE_THRESHOLD, scores.max() - _RUNNER_UP_MARGIN)
                ):
                    character_id = self._character_ids[column]
                    best_score = scores_by_prompt[prompt_index].get(character_id, 0)
                    scores_by_prompt[prompt_index][character_id] = max(best_score, scores[column])
        return [sorted(scores, key=scores.__getitem__, reverse=True) for scores in scores_by_prompt]

    def compute_scores(self, passages: Sequence[str]) -> Embeddings:
        """Return float32 match scores of shape (passage_count, character_count)."""
        embeddings = self._encoder.embed_texts(passages)
        negative_similarity = (embeddings @ self._negative_embeddings.T).max(axis=1, keepdims=True)
        word_overlap = self._compute_word_overlap(passages)
        semantic_score = (
            embeddings @ self._character_embeddings.T - _NEGATIVE_LABEL_WEIGHT * negative_similarity
        )
        return np.asarray(semantic_score + _WORD_OVERLAP_WEIGHT * word_overlap, dtype=np.float32)

    def _select_candidates(self, passages: Sequence[str]) -> list[bool]:
        """Return, for each passage, whether it shares enough words to be worth encoding."""
        overlaps = self._compute_word_overlap(passages).max(axis=1, initial=0)
        stem_sets = [_extract_stems(text) - _STOP_WORD_STEMS for text in passages]
        shared_stem_counts = (
            (self._build_stem_matrix(stem_sets) @ self._vocabulary_matrix)
            .toarray()
            .max(axis=1, initial=0)
        )
        return [
            overlap >= _MIN_WORD_OVERLAP or shared_stem_count >= _MIN_PASSAGE_COVERAGE * len(stems)
            for overlap, shared_stem_count, stems in zip(
                overlaps, shared_stem_counts, stem_sets, strict=True
            )
        ]

    def _compute_word_overlap(self, passages: Sequence[str]) -> Embeddings:
        """Return the IDF-weighted fraction of each character's stems that each passage contains.

        The shape is (passage_count, character_count).
        """
        return np.asarray(
            (
                self._build_stem_matrix([_extract_stems(text) for text in passages])
                @ self._stem_weights
            ).toarray()
        )

    def _build_stem_matrix(self, stem_sets: Sequence[set[str]]) -> sparse.csr_array:
        """Return a binary matrix of shape (len(stem_sets), stem_count), ignoring unknown stems."""
        rows = [
            sorted(self._column_by_stem[stem] for stem in stems if stem in self._column_by_stem)
            for stems in stem_sets
        ]
        indices = np.fromiter(chain.from_iterable(rows), dtype=np.int64)
        offsets = np.cumsum([0, *map(len, rows)])
        shape = (len(rows), len(self._column_by_stem))
        return sparse.csr_array((np.ones(len(indices)), indices, offsets), shape=shape)


def remove_traits(prompt: str, characters: Iterable[Character]) -> str:
    """Return `prompt` without the characters' trait words, prefixed by "an original <kind>"."""
    generic_nouns = [character.kind or "character" for character in characters]
    trait_stems = (
        _extract_stems(" ".join(_format_traits(character) for character in characters))
        - _extract_stems(" ".join(generic_nouns))
        - _STOP_WORD_STEMS
    )
    remaining_text = re.sub(
        r"[^\W\d_]+ ?",
        lambda word: "" if _extract_stems(word[0]) & trait_stems else word[0],
        prompt,
    )
    return ", ".join(
        [*(f"an original {noun}" for noun in dict.fromkeys(generic_nouns)), remaining_text.strip()]
    )


def _format_tags(character: Character) -> str:
    return ", ".join(filter(None, (character.kind, *character.keywords))) or character.description


def _format_traits(character: Character) -> str:
    return f"{character.description} {_format_tags(character)}".strip()


def _extract_stems(text: str) -> set[str]:
    """Return approximate word stems, which merge plurals and spellings such as -our and -or."""
    words = re.findall(r"[^\W\d_]{3,}", text.lower())
    return {word.replace("ou", "o")[:5].rstrip("s") for word in words}


_STOP_WORD_STEMS = _extract_stems(
    "and the with his her its who that from for over under into between through"
)


def _split_passages(prompt: str) -> list[str]:
    """Return overlapping word windows, so that a description matches anywhere in a long prompt."""
    words = extract_plain_text(unwrap_tags(prompt)).split()
    stride = _PASSAGE_WORD_COUNT // 3
    starts = range(0, max(len(words) - _PASSAGE_WORD_COUNT + stride, 1), stride)
    return [" ".join(words[start : start + _PASSAGE_WORD_COUNT]) for start in starts if words]
