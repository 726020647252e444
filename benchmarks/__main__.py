"""`python tasks.py bench NAME [--data DIR]`: print a table, then the metrics as one JSON line."""

import argparse
import importlib
import json
import sys
from pathlib import Path

from rich.table import Table

from ..cli.output import (
    EXIT_ERROR,
    clear_progress,
    configure_logging,
    print_message,
    show_progress,
    stdout_console,
)
from ..core.errors import CopywardError
from . import use_temporary_home

_DATA_BENCHMARKS = ("names", "detect", "score", "protect", "previews", "calibrate", "composites")
_STANDALONE_BENCHMARKS = ("guard", "overhead", "train", "train_variants", "train_memory")
_HOST_BENCHMARKS = ("guard_comfy", "comfy_memory", "webui", "speed")
_CUDA_BENCHMARKS = ("gpu_guard", "gpu_train")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python tasks.py bench")
    parser.add_argument(
        "name",
        choices=_DATA_BENCHMARKS + _STANDALONE_BENCHMARKS + _HOST_BENCHMARKS + _CUDA_BENCHMARKS,
    )
    parser.add_argument("--data", type=Path, help="labeled data, laid out as in docs/figures.md")
    arguments = parser.parse_args()
    if arguments.name in _DATA_BENCHMARKS and not (arguments.data and arguments.data.is_dir()):
        parser.error(
            f"{arguments.name} needs --data with a directory laid out as in docs/figures.md"
        )
    configure_logging()
    benchmark = importlib.import_module(f".{arguments.name}", __package__)
    try:
        with use_temporary_home():
            metrics = benchmark.run_benchmark(arguments.data, show_progress)
    except (CopywardError, FileNotFoundError) as error:
        print_message(str(error))
        sys.exit(EXIT_ERROR)
    finally:
        clear_progress()
    metrics = {name: round(float(value), 4) for name, value in metrics.items()}
    table = Table("metric", "value", title=f"bench {arguments.name}")
    for name, value in metrics.items():
        table.add_row(name, f"{value:g}")
    stdout_console.print(table)
    print(json.dumps(metrics))


if __name__ == "__main__":
    main()
