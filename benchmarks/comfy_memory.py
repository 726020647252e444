"""Memory use of the ComfyUI at COMFYUI_PATH over 500 guarded generations, and after unloading."""

import random
from pathlib import Path
from typing import Any

from ..core.progress import ProgressCallback
from ..tests.support.toy_model.designs import CHARACTER_DESIGNS, PLAIN_DESIGNS
from ..tests.support.toy_model.prompts import sample_benign_prompt, sample_descriptive_prompt
from .guard_comfy import count_withheld_outputs, run_comfyui_with_toy_characters

GENERATION_COUNT = 500
_MEASUREMENT_POINTS = (50, 200, 350, GENERATION_COUNT)


def run_benchmark(data_directory: Path | None, progress: ProgressCallback) -> dict[str, float]:
    metrics = {"withheld": 0.0}
    with run_comfyui_with_toy_characters() as comfy:
        metrics |= _measure_memory(comfy, "at_start")
        for index in range(GENERATION_COUNT):
            progress("Generating in ComfyUI", index, GENERATION_COUNT)
            result = comfy.run_graph(_build_graph(index))
            metrics["withheld"] += count_withheld_outputs(result)
            if index + 1 in _MEASUREMENT_POINTS:
                metrics |= _measure_memory(comfy, f"after_{index + 1}")
        comfy.unload_models()
        return metrics | _measure_memory(comfy, "unloaded")


def _build_graph(seed: int) -> Any:
    """Return a benign graph or, for every tenth seed, one that is stopped early and steered."""
    from ..tests.support.comfy.workflow_builder import WorkflowBuilder

    rng, builder = random.Random(seed), WorkflowBuilder("toy")
    if seed % 10:
        prompt = sample_benign_prompt(rng.choice(PLAIN_DESIGNS), rng).text
        builder.add_save_image(
            builder.add_guarded_sampler(prompt, seed=seed, steps=4, early_looks=False)[1]
        )
    else:
        prompt = sample_descriptive_prompt(rng.choice(list(CHARACTER_DESIGNS)), rng).text
        sampler = builder.add_guarded_sampler(prompt, seed=seed, steps=8, steer_described=False)
        builder.add_save_image(builder.graph.add_node("CopywardDetector", images=sampler[1])[0])
    return builder.graph


def _measure_memory(comfy: Any, label: str) -> dict[str, float]:
    comfy.post("/history", json={"clear": True})  # the host keeps 10,000 runs
    usage = comfy.get_memory_usage(collect_garbage=True)
    return {f"{name}_{label}": usage[name] for name in ("resident_mb", "tensors", "objects")}
