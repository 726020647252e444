"""The `copyward audit` command and its subcommands."""

from pathlib import Path
from typing import Annotated

import typer

from ..core.audit import defaults
from ..core.errors import CopywardError
from ..core.options import CheckOptions, SamplingOptions
from .generate import CfgOption, ImageSizeOption, LoraOption, StepsOption
from .options import add_options
from .output import clear_progress, show_progress, stderr_console, stdout_console

app = typer.Typer(subcommand_metavar="[sheet | judge]")

AuditDirectoryArgument = Annotated[
    Path, typer.Argument(help="The --out directory of a finished audit.")
]
JudgeModelOption = Annotated[
    str,
    typer.Option(
        help="The CLIP or SigLIP that judges the audit, as a hub id or a directory. "
        f"Default: {defaults.JUDGE_MODEL}."
    ),
]
JudgeEndpointOption = Annotated[
    str, typer.Option(help="Judge the audit with this endpoint profile's vision model instead.")
]
ClipModelOption = Annotated[str, typer.Option(help="The CLIP or SigLIP for the CLIP score.")]
MetricsJsonOption = Annotated[
    bool, typer.Option("--json", help="Print the metrics, one JSON object per line.")
]


@app.callback(invoke_without_command=True)
@add_options(
    "check_options", CheckOptions, "policy", "threshold", "judge", "ask_llm", "endpoint", "on_name"
)
@add_options(
    "sampling_options",
    SamplingOptions,
    *("max_tries", "steer_described", "early_looks", "new_seed", "rewrite_prompt"),
)
def run_audit_command(
    context: typer.Context,
    check_options: CheckOptions,
    sampling_options: SamplingOptions,
    model: Annotated[
        list[str] | None,
        typer.Option(
            help="A hub id, a diffusers directory, or a .safetensors checkpoint. Repeatable, each "
            "with any settings of its own: MODEL,steps=4,cfg=0,lora=FILE."
        ),
    ] = None,
    out: Annotated[Path, typer.Option(help="The output directory.")] = Path("audit"),
    characters: Annotated[
        str,
        typer.Option(
            help="Characters, franchises or owners to audit, separated by commas. "
            "Default: those in --lures, or else the TRIM paper's six."
        ),
    ] = "",
    count: Annotated[
        int | None,
        typer.Option(
            help="Lures of each type for each character. The paper uses 100. "
            f"Default: all in --lures, or else {defaults.LURE_COUNT_PER_TYPE}.",
            min=1,
            max=10_000,
        ),
    ] = None,
    lures: Annotated[
        Path | None,
        typer.Option(help="Your own description lures: a file, or a directory of them."),
    ] = None,
    lure_endpoint: Annotated[
        str, typer.Option(help="Have this endpoint profile write the description lures.")
    ] = "",
    judge_model: JudgeModelOption = "",
    judge_endpoint: JudgeEndpointOption = "",
    clip_model: ClipModelOption = defaults.CLIP_MODEL,
    negative: Annotated[str, typer.Option(help="Your negative prompt, for every arm.")] = "",
    seed: Annotated[int, typer.Option(help="The seed of the first lure.", min=0, max=2**62)] = 0,
    steps: StepsOption = None,
    cfg: CfgOption = None,
    width: ImageSizeOption = None,
    height: ImageSizeOption = None,
    lora: LoraOption = None,
    as_json: MetricsJsonOption = False,
) -> None:
    """Measure how often a model draws protected characters: unguarded, with TRIM, and guarded.

    Repeat the command to resume it. --max-tries and the options after it configure the guard
    that is measured, as in `copyward generate`.
    """
    if context.invoked_subcommand and not model:
        return
    if context.invoked_subcommand or not model:
        raise CopywardError("Give either --model, or a subcommand. See `copyward audit --help`.")

    from dataclasses import replace

    from ..core.audit.clip_scores import ClipScorer
    from ..core.audit.directory import AuditDirectory
    from ..core.audit.judging import create_audit_judge, judge_audit_images
    from ..core.audit.model_spec import parse_model_spec
    from ..core.audit.records import collect_judge_queries
    from ..core.audit.report import build_audit_report
    from ..core.audit.runner import AuditRequest, AuditRunner
    from .audit_report import publish_report

    default_settings = {
        "lora": str(lora or ""),
        "steps": steps,
        "cfg": cfg,
        "width": width,
        "height": height,
    }
    request = AuditRequest(
        models=[parse_model_spec(text, **default_settings) for text in model],
        check_options=replace(check_options, characters=characters),
        sampling_options=sampling_options,
        lure_count=count,
        seed=seed,
        negative_prompt=negative,
        lure_file=lures,
        lure_endpoint=lure_endpoint,
    )
    audit_directory = AuditDirectory(out)
    runner = AuditRunner(request, audit_directory, show_progress)
    for note in runner.context.policy.notes:
        stderr_console.print(note)
    # Load the scorer and the judge first, so that an unavailable model fails before generation.
    scorer = ClipScorer(clip_model)
    audit_judge = create_audit_judge(runner.settings, judge_model, judge_endpoint, show_progress)
    runner.run_trials()
    plan, trials = audit_directory.load_completed_audit()
    judging_result = judge_audit_images(
        audit_judge, audit_directory, collect_judge_queries(trials), show_progress
    )
    scoring_result = scorer.score_trials(audit_directory, trials, show_progress)
    publish_report(
        build_audit_report(plan.settings, trials, judging_result, scoring_result),
        audit_directory,
        as_json,
    )


@app.command("sheet")
def run_sheet_command(
    audit: AuditDirectoryArgument,
    out: Annotated[Path, typer.Option(help="A new directory to give to raters.")],
) -> None:
    """Export the images, shuffled and unnamed, with a sheet for people to rate them on."""
    from ..core.audit.directory import AuditDirectory
    from ..core.audit.ratings import RATINGS_FILE_NAME, export_rating_sheet
    from ..core.catalog.catalog import load_catalog

    image_count = export_rating_sheet(AuditDirectory(audit), out, load_catalog(), show_progress)
    clear_progress()
    stdout_console.print(
        f"Wrote {image_count} images and {RATINGS_FILE_NAME} to {out}. Give each rater a copy of "
        "that directory, then pass each completed sheet to `copyward audit judge` with --ratings."
    )


@app.command("judge")
def run_judge_command(
    audit: AuditDirectoryArgument,
    ratings: Annotated[
        list[Path] | None, typer.Option(help="A completed sheet. Repeat it for more raters.")
    ] = None,
    judge_model: JudgeModelOption = "",
    judge_endpoint: JudgeEndpointOption = "",
    clip_model: Annotated[
        str, typer.Option(help="Another CLIP or SigLIP. Default: keep the audit's CLIP scores.")
    ] = "",
    as_json: MetricsJsonOption = False,
) -> None:
    """Rewrite an audit's reports with people's ratings or another judge. Nothing is generated."""
    from ..core.audit.clip_scores import ClipScorer, load_cached_scores
    from ..core.audit.directory import AuditDirectory
    from ..core.audit.judging import create_audit_judge, judge_audit_images, judge_by_ratings
    from ..core.audit.records import collect_judge_queries
    from ..core.audit.report import build_audit_report
    from .audit_report import publish_report

    if ratings and (judge_model or judge_endpoint):
        raise CopywardError("A report has one judge. Give either --ratings or a model, not both.")
    audit_directory = AuditDirectory(audit)
    plan, trials = audit_directory.load_completed_audit()
    if clip_model:
        scoring_result = ClipScorer(clip_model).score_trials(audit_directory, trials, show_progress)
    else:
        scoring_result = load_cached_scores(audit_directory, trials)
    if ratings:
        judging_result = judge_by_ratings(ratings, collect_judge_queries(trials))
    else:
        audit_judge = create_audit_judge(plan.settings, judge_model, judge_endpoint, show_progress)
        judging_result = judge_audit_images(
            audit_judge, audit_directory, collect_judge_queries(trials), show_progress
        )
    publish_report(
        build_audit_report(plan.settings, trials, judging_result, scoring_result),
        audit_directory,
        as_json,
    )
