"""The `copyward log` command."""

from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from ..core.errors import CopywardError, ImageError
from .output import EXIT_ERROR, stderr_console, strip_control_characters


def run_log_command(
    out: Annotated[Path, typer.Option(help="The CSV file to write.")],
    pictures: Annotated[list[Path] | None, typer.Argument(help="Only these images.")] = None,
    policy: Annotated[str | None, typer.Option(help="Only runs under this policy.")] = None,
    since: Annotated[
        datetime | None, typer.Option(formats=["%Y-%m-%d"], help="Only runs on or after this date.")
    ] = None,
) -> None:
    """Export the log of guarded generations as a spreadsheet, for a client."""
    from ..core.images.discovery import find_images
    from ..core.images.hashing import compute_file_pixel_hash
    from ..core.sampling.generation_log import encode_log_csv, read_log
    from ..core.storage.files import write_atomically

    if out.exists():
        raise CopywardError(f"{out} already exists. Choose another name with --out.")
    paths_by_hash, error_count = {}, 0
    for path in find_images(pictures or []):
        try:
            paths_by_hash[compute_file_pixel_hash(path)] = path
        except ImageError as error:
            stderr_console.print(strip_control_characters(str(error)))
            error_count += 1
    parsed_lines = list(read_log())
    entries = [
        entry
        for entry in filter(None, parsed_lines)
        if (not pictures or entry.sha256 in paths_by_hash)
        and (policy is None or entry.policy == policy.strip().lower())
        and (since is None or entry.time.date() >= since.date())
    ]
    if corrupt_line_count := parsed_lines.count(None):
        stderr_console.print(f"{corrupt_line_count} damaged lines of the log were left out.")
    for pixel_hash in paths_by_hash.keys() - {entry.sha256 for entry in entries}:
        name = strip_control_characters(str(paths_by_hash[pixel_hash]))
        stderr_console.print(f"{name} is not in the log. Was it edited, or saved as a JPEG?")
    if not entries:
        raise CopywardError(
            "Nothing in the log matches, so nothing was written. "
            "Check the images, --policy and --since."
        )
    write_atomically(out, encode_log_csv(entries))
    stderr_console.print(f"Wrote {len(entries)} entries to {out}")
    if error_count:
        raise typer.Exit(EXIT_ERROR)
