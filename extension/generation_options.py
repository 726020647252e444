"""Parses options from forms and API calls, and converts them to and from infotext."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ..core.errors import CopywardError
from ..core.options import CheckOptions, Option, SamplingOptions, describe_options

T = TypeVar("T")

VERDICT_KEY, REASON_KEY, STEERING_KEY = "Copyward", "Copyward reason", "Copyward steering"
SCRIPT_ARGUMENT_NAMES = (
    "enabled",
    *describe_options(CheckOptions),
    *describe_options(SamplingOptions),
    "steering",
)
"""Arguments of the always-on script. API clients rely on the order, so append new ones."""
# Images are shared, so their infotext must not reveal the user's paths or configuration names.
_PRIVATE_OPTION_NAMES = ("references", "endpoint", "policy")
_BOOLEAN_STRINGS = {"true": True, "false": False, "1": True, "0": False}
_TYPE_DESCRIPTIONS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def parse_options(options_class: type[T], values: Mapping[str, Any]) -> T:
    """Build `options_class` from `values`. A missing or None value uses the option's default.

    Raises:
        CopywardError: A value has the wrong type or is out of range.
    """
    return options_class(
        **{
            option.name: _convert_value(option, values[option.name])
            for option in describe_options(options_class).values()
            if values.get(option.name) is not None
        }
    )


def _convert_value(option: Option, value: Any) -> Any:
    expected_type = type(option.default)
    try:
        if expected_type is bool:
            return _BOOLEAN_STRINGS[str(value).lower()]
        if expected_type is str and isinstance(value, str):
            return value
        if (
            expected_type is not str
            and expected_type(numeric_value := float(value)) == numeric_value
        ):
            return expected_type(numeric_value)
    except (KeyError, TypeError, ValueError, OverflowError):
        pass
    raise CopywardError(f"{option.name} is “{value}”. Use {_TYPE_DESCRIPTIONS[expected_type]}.")


def get_infotext_key(name: str) -> str:
    """Return the infotext key of an option, such as "Copyward max tries" for `max_tries`."""
    return f"Copyward {name.replace('_', ' ')}"


def read_infotext_option(name: str, infotext: Mapping[str, Any]) -> Any:
    """Return the `SamplingOptions` field `name` from parsed infotext.

    Returns None, which leaves the control unchanged, if the value is invalid or the infotext has no
    Copyward verdict.
    """
    with contextlib.suppress(CopywardError):
        if VERDICT_KEY in infotext:
            return getattr(
                parse_options(SamplingOptions, {name: infotext.get(get_infotext_key(name))}), name
            )
    return None


@dataclass(frozen=True)
class GenerationOptions:
    """The always-on script's arguments for one generation."""

    check_options: CheckOptions = field(default_factory=CheckOptions)
    sampling_options: SamplingOptions = field(default_factory=SamplingOptions)
    pasted_steering_text: str = ""
    """Value of `STEERING_KEY` in pasted infotext."""

    @classmethod
    def from_arguments(cls, arguments: Sequence[Any]) -> "GenerationOptions | None":
        """Parse the script's positional arguments. Return None only if `enabled` is false or 0.

        Raises:
            CopywardError: An option is invalid.
        """
        values = dict(zip(SCRIPT_ARGUMENT_NAMES, arguments, strict=False))
        if _BOOLEAN_STRINGS.get(str(values.get("enabled")).lower()) is False:
            return None
        steering_text = str(values.get("steering") or "")
        return cls(
            parse_options(CheckOptions, values),
            parse_options(SamplingOptions, values),
            steering_text,
        )

    def to_infotext(self) -> dict[str, Any]:
        """Return the infotext fields. A default maps to None, which clears an earlier value."""
        fields = {}
        for options in (self.check_options, self.sampling_options):
            for name, option in describe_options(options).items():
                if name not in _PRIVATE_OPTION_NAMES:
                    value = getattr(options, name)
                    fields[get_infotext_key(name)] = None if value == option.default else value
        return fields

    def parse_pasted_steering(self, negative_prompt: str) -> tuple[int, str] | None:
        """Return `(nag_level, negative_terms)`, or None unless `negative_prompt` has all terms."""
        match = re.fullmatch(r"push ([0-3]) from (.+)", self.pasted_steering_text.strip())
        if match and append_missing_terms(negative_prompt, match[2]) == negative_prompt:
            return int(match[1]), match[2]
        return None


def format_steering_text(nag_level: int, negative_terms: str) -> str | None:
    """Return the value of `STEERING_KEY`, or None for an unsteered image."""
    return f"push {nag_level} from {negative_terms}" if negative_terms else None


def append_missing_terms(negative_prompt: str, terms: str) -> str:
    """Append the comma-separated `terms` that `negative_prompt` lacks.

    This is idempotent, so that pasted infotext reproduces the image.
    """
    existing_terms = {term.strip() for term in negative_prompt.split(",")}
    missing_terms = [
        term for term in map(str.strip, terms.split(",")) if term and term not in existing_terms
    ]
    prefix = [negative_prompt] if negative_prompt.strip() or not missing_terms else []
    return ", ".join([*prefix, *missing_terms])
