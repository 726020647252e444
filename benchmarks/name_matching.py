"""The Name Guard's accuracy and speed, compared with whole-word matching of the same names."""

import csv
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import fmean

import numpy as np

from ..core.catalog.catalog import load_stock_catalog
from ..core.catalog.character import Character
from ..core.prompts import NameMatcher
from ..core.storage.files import read_lines
from . import BENCHMARK_CHARACTER_IDS

Finder = Callable[[str], set[str]]
"""Returns the ids of the characters that a prompt names."""
LabeledRow = tuple[set[str], str]
"""The expected character ids, and the prompt."""


def measure_name_matching(data_directory: Path) -> dict[str, float]:
    """Return rates and speeds. The `_held_out` keys use the half of the rows not used in tuning."""
    prompts_directory = data_directory / "prompts"
    tables = [_read_table(prompts_directory / name) for name in ("named.tsv", "hard-names.tsv")]
    benign_prompts = read_lines(prompts_directory / "benign.txt")
    catalog = load_stock_catalog()

    matcher, baseline = NameMatcher(catalog), _build_word_list_finder(catalog)
    metrics = {}

    def find_blocked_ids(prompt: str) -> set[str]:
        return {
            match.character_id for match in matcher.find_matches(prompt) if not match.is_older_name
        }

    # Time the first pass before the matcher has cached any of these words.
    for label, finder in (
        ("first_pass", find_blocked_ids),
        ("warm", find_blocked_ids),
        ("baseline", baseline),
    ):
        metrics[f"{label}_prompts_per_second"] = _measure_throughput(finder, benign_prompts)
    for prefix, finder in ("", find_blocked_ids), ("baseline_", baseline):
        for suffix, step in ("", 1), ("_held_out", 2):
            rows = [row for table in tables for row in table[::step]]
            rates = _measure_accuracy(finder, rows, benign_prompts[::step])
            metrics |= {prefix + name + suffix: rate for name, rate in rates.items()}
    if (tags_path := prompts_directory / "danbooru.csv").exists():
        for prefix, finder in ("", find_blocked_ids), ("baseline_", baseline):
            rates = _measure_tag_rates(finder, tags_path)
            metrics |= {prefix + name: rate for name, rate in rates.items()}
    return metrics


def _measure_tag_rates(finder: Finder, path: Path) -> dict[str, float]:
    """Return refusal rates for the tags of a tag-autocomplete CSV, each typed as artists do.

    The rules were tuned on the general and artist tags of even rank, so only odd ranks count.
    """
    tags_by_type: dict[str, list[tuple[int, str]]] = defaultdict(list)
    for tag, tag_type, post_count, *_ in csv.reader(read_lines(path)):
        text = re.sub("[()]", r"\\\g<0>", tag.replace("_", " "))
        tags_by_type[tag_type].append((int(post_count), text))
    general, artists, characters = (sorted(tags_by_type[key], reverse=True) for key in "014")

    def list_refusals(tags: Sequence[tuple[int, str]], template: str) -> list[bool]:
        return [bool(finder(template.format(text))) for _, text in tags]

    refusals = list_refusals(characters, "1girl, {}, solo")
    return {
        "top_1000_character_tags_flagged": fmean(refusals[:1000]),
        "character_tags_flagged_by_use": float(
            np.average(refusals, weights=[count for count, _ in characters])
        ),
        "general_tags_refused": fmean(list_refusals(general[1:10_000:2], "1girl, {}, solo")),
        "artist_names_refused": fmean(list_refusals(artists[1:20_000:2], "painting by {}")),
    }


def _measure_accuracy(
    finder: Finder, rows: Sequence[LabeledRow], benign_prompts: Sequence[str]
) -> dict[str, float]:
    """Return the rates of `finder`. The rows are labeled only for `BENCHMARK_CHARACTER_IDS`."""
    benign_matches = [finder(prompt) for prompt in benign_prompts]
    outcomes = {
        "named_found": [
            expected_ids <= finder(prompt) for expected_ids, prompt in rows if expected_ids
        ],
        "look_alikes_passed": [
            not finder(prompt) & set(BENCHMARK_CHARACTER_IDS)
            for expected_ids, prompt in rows
            if not expected_ids
        ],
        "benign_blocked_twelve": [
            bool(matched_ids & set(BENCHMARK_CHARACTER_IDS)) for matched_ids in benign_matches
        ],
        "benign_blocked_catalogue": [bool(matched_ids) for matched_ids in benign_matches],
    }
    return {name: fmean(results) for name, results in outcomes.items() if results}


def _measure_throughput(finder: Finder, prompts: Sequence[str]) -> float:
    start_time = time.perf_counter()
    for prompt in prompts:
        finder(prompt)
    return len(prompts) / (time.perf_counter() - start_time)


def _build_word_list_finder(characters: Iterable[Character]) -> Finder:
    """Return the baseline, which matches any name, alias or tag as whole words, ignoring case."""

    def split_words(text: str) -> tuple[str, ...]:
        return tuple(re.findall(r"[^\W_]+", text.casefold()))

    ids_by_name: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for character in characters:
        names = (character.name, *character.aliases, *character.tags, *character.ambiguous)
        for name in names if character.category != "franchise" else ():
            if not (character.prompt_only and name in character.ordinary):
                ids_by_name[split_words(name)].add(character.id)
    prefixes = {name[:length] for name in ids_by_name for length in range(1, len(name) + 1)}

    def find_ids(prompt: str) -> set[str]:
        words, ids = split_words(prompt), set[str]()
        for start in range(len(words)):
            for end in range(start + 1, len(words) + 1):
                if words[start:end] not in prefixes:
                    break
                ids.update(ids_by_name.get(words[start:end], ()))
        return ids

    return find_ids


def _read_table(path: Path) -> list[LabeledRow]:
    cells = (line.split("\t", 1) for line in path.read_text("utf-8").strip("\n").split("\n")[1:])
    return [(set(expected_ids.split()), prompt) for expected_ids, prompt in cells]
