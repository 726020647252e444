"""Option dataclasses with help texts and limits, from which every interface is generated."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeVar, get_args, get_origin

from .errors import CopywardError

T = TypeVar("T")


def _define_option(
    default: T, help_text: str, limits: tuple[float, float] | None = None, step: float = 0
) -> T:
    return field(default=default, metadata={"help": help_text, "limits": limits, "step": step})


@dataclass(frozen=True)
class Option:
    """The description of one field of an options dataclass."""

    name: str
    default: Any
    help: str
    choices: tuple[str, ...]
    limits: tuple[float, float] | None
    step: float
    """The increment of a numeric widget. 0 selects the interface's default."""


def describe_options(options: Any, *names: str) -> dict[str, Option]:
    """Describe the fields `names` (by default, all) of an options dataclass or instance."""
    options_by_name = {
        option_field.name: Option(
            option_field.name,
            option_field.default,
            option_field.metadata["help"],
            get_args(option_field.type) if get_origin(option_field.type) is Literal else (),
            option_field.metadata["limits"],
            option_field.metadata["step"],
        )
        for option_field in fields(options)
    }
    return {name: options_by_name[name] for name in names or options_by_name}


class _ValidatedOptions:
    """Raises `CopywardError` on construction if a field is outside its choices or limits."""

    def __post_init__(self) -> None:
        for option in describe_options(self).values():
            value = getattr(self, option.name)
            if option.choices and value not in option.choices:
                allowed = ", ".join(option.choices)
                raise CopywardError(f"{option.name} is “{value}”. Use one of: {allowed}.")
            if option.limits and not option.limits[0] <= value <= option.limits[1]:
                minimum, maximum = option.limits
                raise CopywardError(
                    f"{option.name} is {value}. Use a number from {minimum} to {maximum}."
                )


@dataclass(frozen=True)
class CheckOptions(_ValidatedOptions):
    """Selects the characters and references to guard, and the checkers to run."""

    characters: str = _define_option(
        "",
        "Characters, franchises or owners to guard, separated by commas. "
        "Empty: what the policy selects, or else the whole catalog.",
    )
    policy: str = _define_option(
        "", "One of your policies. Empty: the one called “default”, if any."
    )
    references: str = _define_option(
        "",
        "A directory of reference images that must not be copied. "
        "Empty: the policy's libraries, if any.",
    )
    threshold: float = _define_option(
        0.0,
        "The confidence at which an image is flagged; lower is stricter. "
        "0: the policy's, or else 0.5.",
        (0, 0.99),
    )
    judge: Literal["local", "doubtful", "all"] = _define_option(
        "local",
        "Which images go to the endpoint's vision model: none (local), "
        "those with a borderline detection (doubtful), or all.",
    )
    ask_llm: bool = _define_option(
        False, "Also ask the endpoint whether a prompt names a character."
    )
    endpoint: str = _define_option("", "One of the endpoint profiles in your endpoints.toml.")
    on_name: Literal["block", "rewrite", "report"] = _define_option(
        "block",
        "What to do with a prompt that names a protected character: refuse it (block), "
        "ask for an original character instead (rewrite), or only report it (report).",
    )
    report_only: bool = _define_option(
        False, "Only report. Flagged and unchecked images are then released like the rest."
    )

    @property
    def uses_endpoint(self) -> bool:
        return self.judge != "local" or self.ask_llm


@dataclass(frozen=True)
class SamplingOptions(_ValidatedOptions):
    """Controls steering and retries during guarded sampling."""

    method: Literal["escalate", "paper"] = _define_option(
        "escalate",
        "escalate: stop early, and increase the steering until the image is clear. "
        "paper: generate once more with the name as the negative, as TRIM does.",
    )
    max_tries: int = _define_option(
        6, "The maximum number of sampling attempts before an image is withheld.", (1, 12)
    )
    steer_described: bool = _define_option(
        True, "Steer from the first step when the prompt describes a protected character."
    )
    early_looks: bool = _define_option(
        True, "Check previews during sampling, and restart as soon as one is clearly flagged."
    )
    new_seed: bool = _define_option(
        True, "As a last resort, try other seeds. The report gives the seed."
    )
    rewrite_prompt: bool = _define_option(
        False, "If all else fails, remove the character's traits from the prompt."
    )


@dataclass(frozen=True)
class ScoreOptions(_ValidatedOptions):
    """Controls the CL Scorer's report."""

    matches: int = _define_option(3, "How many of the closest reference images to list.", (1, 20))
    alpha: float = _define_option(
        0.5, "The weight of the semantic term in the copyright loss (CL).", (0, 10)
    )
    beta: float = _define_option(
        0.5, "The weight of the perceptual term in the copyright loss (CL).", (0, 10)
    )


@dataclass(frozen=True)
class TrainOptions(_ValidatedOptions):
    """The concept that a LoRA unlearns, and the training hyperparameters."""

    character: str = _define_option(
        "",
        "One character, artist or person from the catalog. It can replace the images to unlearn.",
    )
    name: str = _define_option(
        "", "The name that triggers the subject in a prompt. Separate several spellings by commas."
    )
    subject: Literal["character", "style", "person"] = _define_option(
        "character", "What the images to unlearn have in common."
    )
    instead: str = _define_option(
        "",
        "What the name should generate after training, such as “a cartoon mouse”. "
        "Empty: a generic term.",
    )
    method: Literal["ddpo", "backprop", "uce"] = _define_option(
        "ddpo",
        "ddpo: learn from rewards, as RLCP does. backprop: follow the reward's gradient, which "
        "needs more memory. uce: edit only the name, with no training loop.",
    )
    preset: Literal["default", "paper"] = _define_option(
        "default", "paper: DDPO with the RLCP paper's settings."
    )
    iterations: int = _define_option(
        60,
        "The maximum number of training iterations. Training stops early once the generated "
        "images reach the target distance.",
        (1, 9999),
    )
    distance: float = _define_option(
        0.6,
        "The target distance from the images to unlearn: 0 is the model's distance before "
        "training, and 1 is the distance of unrelated images.",
        (0.05, 1),
    )
    cfg: float = _define_option(7.0, "The guidance scale that you generate with.", (1, 30))
    seed: int = _define_option(0, "The same seed gives the same LoRA.", (0, 2**32))
    protected_share: float = _define_option(
        0.65,
        "The fraction of training samples whose prompts trigger the subject. The rest train the "
        "LoRA to leave other prompts unchanged.",
        (0.1, 1),
    )
    far_enough: float = _define_option(
        0.0, "The target distance in raw reward units. 0: derive it from `distance`.", (0, 100)
    )
    semantic_weight: float = _define_option(
        0.5, "The reward's weight on semantic distance (what an image shows).", (0, 10)
    )
    perceptual_weight: float = _define_option(
        0.5, "The reward's weight on perceptual distance (how an image looks).", (0, 10)
    )
    kl_weight: float = _define_option(
        0.05,
        "The weight of the KL penalty, which keeps the model close to the base model.",
        (0, 100),
    )
    learning_rate: float = _define_option(0.0, "0: chosen to suit the model.", (0, 1), 1e-5)
    rank: int = _define_option(8, "The LoRA's rank.", (1, 128))
    lora_alpha: float = _define_option(0.0, "The LoRA's alpha. 0: its rank.", (0, 1024))
    size: int = _define_option(
        0,
        "The width and height of training images, in pixels. 0: the model's native size.",
        (0, 2048),
        8,
    )
    test_pictures: int = _define_option(
        12,
        "How many validation images are checked and reported, for the subject's prompts and "
        "again for other prompts.",
        (2, 500),
    )
    precision: Literal["auto", "fp16", "bf16", "fp32"] = _define_option(
        "auto", "auto: fp16 on CUDA, and fp32 elsewhere. fp32 applies to the reward too."
    )
    prediction: Literal["auto", "epsilon", "v_prediction"] = _define_option(
        "auto", "Set it only for a v-prediction checkpoint that is not marked as one."
    )


@dataclass(frozen=True)
class ProtectOptions(_ValidatedOptions):
    """The method and strength of image protection."""

    strength: float = _define_option(
        0.6,
        "How much the image may change. Higher protects better and is more visible.",
        (0, 1),
        0.05,
    )
    seed: int = _define_option(0, "The same seed gives the same image.", (0, 2**32))
    relevance: Literal["lrp", "gradient"] = _define_option(
        "lrp",
        "How to find the regions that models rely on. lrp: layer-wise relevance propagation in "
        "a convolutional network, as in the PIS paper. gradient: gradients in a transformer, "
        "which avoids LRP, said to be patented.",
    )
    method: Literal["disguise", "paper"] = _define_option(
        "disguise",
        "disguise: an adversarial perturbation that makes models misread the image. "
        "paper: replace and blur parts of it, as PIS does, which visibly degrades it.",
    )


@dataclass(frozen=True)
class PaperOptions(_ValidatedOptions):
    """The parameters of Algorithm 1 of the PIS paper."""

    alpha: float = _define_option(
        10.0,
        "Paper's method: the percentage of pixels to replace, most relevant first.",
        (0, 100),
        1,
    )
    replace: Literal["noise", "texture", "picture"] = _define_option(
        "picture", "Paper's method: what replaces the most relevant pixels."
    )
    beta: float = _define_option(
        90.0,
        "Paper's method: the percentage of pixels to soften, least relevant first.",
        (0, 100),
        1,
    )
    soften: Literal["blur", "mosaic", "recolour"] = _define_option(
        "blur", "Paper's method: how the least relevant pixels are softened."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.alpha + self.beta > 100:
            raise CopywardError(
                f"alpha ({self.alpha:g}) and beta ({self.beta:g}) are percentages of the image's "
                "pixels, and add up to more than 100. "
                f"Lower beta to {100 - self.alpha:g} or less."
            )
