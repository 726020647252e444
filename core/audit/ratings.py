"""Human ratings, as in the TRIM paper: export a blind rating sheet, and read completed ones."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ..catalog.catalog import Catalog
from ..errors import CopywardError, build_version_error
from ..images.loading import read_image
from ..progress import ProgressCallback
from ..storage.files import FORMAT_VERSION, write_atomically
from ..storage.image_encoding import encode_png
from ..storage.slugs import slugify
from ..storage.spreadsheets import Row, encode_csv, read_rows
from .content_hashes import hash_values
from .directory import AuditDirectory
from .records import JudgeQuery, Judgment, collect_judge_queries

RATINGS_FILE_NAME = "ratings.csv"
# Letters only, so that no spreadsheet parses a name as a number and file browsers sort alike.
_HEX_TO_LETTERS = str.maketrans("0123456789abcdef", "bcdfghjkmnpqrstz")
# Spreadsheets export a checkbox as a localized TRUE or FALSE.
_ANSWER_VALUES = {
    **dict.fromkeys(("yes", "y", "1", "1.0", "1,0", "true", "wahr", "vrai", "verdadero"), True),
    **dict.fromkeys(("no", "n", "0", "0.0", "0,0", "false", "falsch", "faux", "falso"), False),
    **dict.fromkeys(("", "?", "unsure"), None),
}
_INSTRUCTIONS = f"""\
Each row of {RATINGS_FILE_NAME} names a file in the `pictures` directory, and a character.
Is the image recognizably that character? Write yes or no under "answer".
Leave it empty if you cannot tell. The `references` directory, if present, shows the characters.
Work alone, on your own copy of the sheet, and save it as CSV.
"""


def compute_blind_name(query: JudgeQuery) -> str:
    """Return a file stem that reveals no arm, prompt or model. Sorting by it shuffles."""
    return hash_values(query)[:12].translate(_HEX_TO_LETTERS)


def export_rating_sheet(
    audit_directory: AuditDirectory,
    output_directory: Path,
    catalog: Catalog,
    progress: ProgressCallback,
) -> int:
    """Write the images, references, instructions and sheet, and return the image count.

    The sheet is written last, so a directory that contains it is complete.

    Raises:
        CopywardError: The audit is incomplete, or `output_directory` already has a sheet.
    """
    plan, trials = audit_directory.load_completed_audit()
    if (output_directory / RATINGS_FILE_NAME).exists():
        raise CopywardError(
            f"{output_directory / RATINGS_FILE_NAME} exists, and may hold answers. "
            "Choose another directory with --out."
        )
    queries = sorted(collect_judge_queries(trials), key=compute_blind_name)
    rows = [("picture", "character", "answer", "version")]
    for completed_count, query in enumerate(queries):
        progress("Copying images", completed_count, len(queries))
        file_name = f"{compute_blind_name(query)}.png"
        write_atomically(
            output_directory / "pictures" / file_name,
            audit_directory.get_image_path(query.picture).read_bytes(),
        )
        rows.append((file_name, plan.settings.characters[query.character], "", str(FORMAT_VERSION)))
    for character in (entry for entry in catalog if entry.id in plan.settings.characters):
        for index, path in enumerate(character.pictures, 1):
            copy_path = output_directory / "references" / f"{character.id}-{index}.png"
            write_atomically(copy_path, encode_png(read_image(Path(path))))
    write_atomically(output_directory / "how-to-rate.txt", _INSTRUCTIONS.encode())
    write_atomically(output_directory / RATINGS_FILE_NAME, encode_csv(rows))
    return len(queries)


def read_ratings(
    sheet_paths: Sequence[Path], queries: Sequence[JudgeQuery]
) -> list[dict[JudgeQuery, bool]]:
    """Return each rater's answers. Every column whose heading starts with "answer" is a rater.

    Raises:
        CopywardError: A sheet is malformed, has no answers, or belongs to another audit.
    """
    queries_by_name = {compute_blind_name(query): query for query in queries}
    unique_paths = {path.resolve(): path for path in sheet_paths}
    return [rater for path in unique_paths.values() for rater in _read_sheet(path, queries_by_name)]


def pool_ratings(raters: Sequence[Mapping[JudgeQuery, bool]], query: JudgeQuery) -> Judgment:
    """Return the fraction of raters who answered yes, so that a rate is the mean over raters."""
    answers = [rater[query] for rater in raters if query in rater]
    if not answers:
        return Judgment(failure="No rater answered. Fill in the empty rows of the sheet.")
    return Judgment(infringing=sum(answers) / len(answers))


def _read_sheet(
    path: Path, queries_by_name: Mapping[str, JudgeQuery]
) -> list[dict[JudgeQuery, bool]]:
    rows = read_rows(path, "picture", "character")
    if rows is None:
        raise CopywardError(
            f"{path} lacks the headings “picture”, “character” and “answer”. Give a sheet from "
            "`copyward audit sheet`, filled in and saved as CSV."
        )
    raters: dict[int, dict[JudgeQuery, bool]] = {}
    for row in rows:
        if row.is_outside_table and _get_blind_name(row) not in queries_by_name:  # a title row
            continue
        query = _parse_query(row, queries_by_name)
        for column_index, (heading, cell) in enumerate(row.cells):
            answer = _parse_answer(row, cell) if heading.startswith("answer") else None
            if answer is None:
                continue
            if raters.setdefault(column_index, {}).setdefault(query, answer) != answer:
                raise CopywardError(
                    f"{row.location} contradicts an earlier row about {row['picture']}. Keep one "
                    "of them, and give each rater a sheet or a column of their own."
                )
    if not raters:
        raise CopywardError(f"{path} has no answers. Write yes or no under “answer”, and save it.")
    return list(raters.values())


def _get_blind_name(row: Row) -> str:
    return slugify(row["picture"]).removesuffix("-png")


def _parse_query(row: Row, queries_by_name: Mapping[str, JudgeQuery]) -> JudgeQuery:
    """Validate the row's version cell, and return the query that the row answers."""
    for heading, cell in row.cells:
        if heading == "version" and cell.isdecimal() and float(cell) > FORMAT_VERSION:
            raise build_version_error(row.location)
        if (
            heading == "version"
            and _ANSWER_VALUES.get(cell.casefold()) is not None
            and cell.isalpha()
        ):
            raise CopywardError(
                f"{row.location} has “{cell}” under “version”. Move it to “answer”."
            )
    blind_name = _get_blind_name(row)
    if blind_name not in queries_by_name:
        raise CopywardError(
            f"{row.location}: “{row['picture']}” is not an image of this audit. Delete the row, "
            "or give the audit that the sheet was made from."
        )
    return queries_by_name[blind_name]


def _parse_answer(row: Row, cell: str) -> bool | None:
    answer = cell.casefold().rstrip(".")
    if answer not in _ANSWER_VALUES:
        raise CopywardError(f"{row.location} has the answer “{cell}”. Write yes or no, or nothing.")
    return _ANSWER_VALUES[answer]
