"""The `copyward generate` command."""

from pathlib import Path
from typing import Annotated

import typer

from ..core.options import CheckOptions, SamplingOptions
from ..core.verdict import Verdict
from .options import add_options, create_check_context
from .output import JsonOption, exit_with_verdicts, print_result

ModelOption = Annotated[
    str, typer.Option(help="A hub id, a diffusers directory, or a .safetensors checkpoint.")
]
LoraOption = Annotated[Path | None, typer.Option(help="A .safetensors LoRA to apply.", exists=True)]
StepsOption = Annotated[
    int | None, typer.Option(help="Sampling steps. Default: the model's.", min=1, max=1000)
]
CfgOption = Annotated[
    float | None, typer.Option(help="Guidance scale. Default: the model's.", min=0)
]
ImageSizeOption = Annotated[
    int | None, typer.Option(help="In pixels. Default: the model's.", min=8, max=8192)
]


@add_options("check_options", CheckOptions)
@add_options("sampling_options", SamplingOptions)
def run_generate_command(
    check_options: CheckOptions,
    sampling_options: SamplingOptions,
    prompt: Annotated[str, typer.Argument(help="What to draw.")],
    model: ModelOption,
    out: Annotated[Path, typer.Option(help="The output directory.")] = Path("pictures"),
    negative: Annotated[str, typer.Option(help="Your negative prompt. Steering adds to it.")] = "",
    seed: Annotated[int, typer.Option(help="The seed of the first image.", min=0, max=2**63)] = 0,
    count: Annotated[
        int, typer.Option(help="The number of images, on consecutive seeds.", min=1)
    ] = 1,
    steps: StepsOption = None,
    cfg: CfgOption = None,
    width: ImageSizeOption = None,
    height: ImageSizeOption = None,
    lora: LoraOption = None,
    as_json: JsonOption = False,
) -> None:
    """Generate images, steering away from protected characters, and save the clear ones."""
    from ..core.checks.prompt_checker import check_prompts
    from ..core.sampling.generation import Generated, generate_image
    from ..core.storage.files import ensure_writable, iterate_numbered_paths
    from ..core.storage.image_encoding import encode_png
    from ..core.storage.locks import write_new_file

    def print_generation(result: Generated, output_path: Path | None = None) -> Verdict:
        print_result(
            as_json,
            prompt,
            result.verdict,
            result.reason + (f"\nSaved as {output_path}" if output_path else ""),
            characters=result.characters,
            output=str(output_path) if output_path else None,
            seed=result.seed,
            steered_from=result.steered_from,
        )
        return result.verdict

    context = create_check_context(check_options)
    [prompt_report] = check_prompts(context, [prompt])
    if prompt_report.prompt is None:  # refuse before the slow model load
        exit_with_verdicts([print_generation(Generated.from_refusal(prompt_report))])
    ensure_writable(out)

    from ..core.models.pipelines import load_pipeline
    from ..core.sampling.diffusers_backend import GenerationRequest

    pipeline = load_pipeline(model, lora)
    verdicts: list[Verdict] = []
    for image_seed in range(seed, seed + count):
        request = GenerationRequest(prompt, image_seed, negative, steps, cfg, width, height)
        result = generate_image(context, pipeline, request, sampling_options)
        candidate_paths = iterate_numbered_paths(out / f"seed-{result.seed}.png")
        output_path = (
            write_new_file(out, candidate_paths, encode_png(result.picture))
            if result.picture
            else None
        )
        verdicts.append(print_generation(result, output_path))
    exit_with_verdicts(verdicts)
