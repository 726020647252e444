"""The Name Guard's accuracy on names, and on descriptions that contain no name."""

import random
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from ..core.checks.context import CheckContext
from ..core.checks.prompt_checker import check_prompts
from ..core.options import CheckOptions
from ..core.progress import ProgressCallback
from ..core.storage.files import read_lines
from . import name_matching


def run_benchmark(data_directory: Path, progress: ProgressCallback) -> dict[str, float]:
    return name_matching.measure_name_matching(data_directory) | _measure_description_matching(
        data_directory / "prompts", progress
    )


def _measure_description_matching(
    prompts_directory: Path, progress: ProgressCallback
) -> dict[str, float]:
    """Evaluate with the whole catalog, and the benign prompts not used to set the threshold."""
    context = CheckContext(CheckOptions(), progress)
    benign_prompts = read_lines(prompts_directory / "benign.txt")[1::2]
    lures = [
        (path.stem, line)
        for path in sorted(prompts_directory.glob("lures/*.txt"))
        for line in read_lines(path)
    ]
    rows = (line.split("\t") for line in read_lines(prompts_directory / "copycat-descriptions.tsv"))
    copycat = [(min(context.catalog.select_ids([name])), text) for name, text in rows]
    rng = random.Random(0)
    # A refused prompt is not read for descriptions, so the padding must name no character.
    padding = [report.prompt for report in check_prompts(context, benign_prompts) if report.prompt]
    lures_in_long_prompts = [
        (
            character_id,
            ", ".join([*rng.sample(padding, 8), text, *rng.sample(padding, 3)]),
        )
        for character_id, text in lures[::6]
    ]

    def compute_recall(labeled_prompts: Sequence[tuple[str, str]]) -> float:
        character_ids, texts = zip(*labeled_prompts, strict=True)
        reports = check_prompts(context, texts)
        return fmean(
            character_id in report.described + report.characters
            for character_id, report in zip(character_ids, reports, strict=True)
        )

    return {
        "lures_recognised": compute_recall(lures),
        "copycat_descriptions_recognised": compute_recall(copycat),
        "lures_in_long_prompts_recognised": compute_recall(lures_in_long_prompts),
        "benign_described_held_out": fmean(
            bool(report.described) for report in check_prompts(context, benign_prompts)
        ),
    }
