"""Reads and edits the prompts of the host's `p`, which stores each prompt in several lists."""

from collections.abc import Mapping, Sequence
from typing import Any

from modules import extra_networks

from ..generation_options import append_missing_terms
from ..messages import ReleaseDecision, SamplingAttempt
from .guard_client import GenerationItem, GuardClient

_LIST_ATTRIBUTES = (
    *("all_prompts", "all_negative_prompts", "all_seeds", "all_subseeds"),
    *("all_hr_prompts", "all_hr_negative_prompts"),
    *("_all_prompts_c", "_all_negative_prompts_c"),  # Forge Neo's, with comments, for infotext
)
_LATE_NAME_REFUSAL = ReleaseDecision(
    "Refused. A script put a guarded name in the prompt, too late for it to be rewritten.",
    verdict="flagged",
    is_refused=True,
)


def copy_prompt_lists(p: Any) -> None:
    """Copy the lists of `p`, since scripts may alias them to each other or to the caller's."""
    for name in _LIST_ATTRIBUTES:
        if getattr(p, name, None):
            setattr(p, name, list(getattr(p, name)))


def get_list_entries(p: Any, index: int) -> dict[str, Any]:
    """Return entry `index` of each prompt and seed list of `p`, keyed by attribute name."""
    lists = {name: getattr(p, name, None) or () for name in _LIST_ATTRIBUTES}
    return {name: values[index] for name, values in lists.items() if index < len(values)}


def has_hires(p: Any, index: int) -> bool:
    """Return whether hires fix is enabled and has a prompt for image `index`."""
    return getattr(p, "enable_hr", False) and index < len(p.all_hr_prompts or ())


def apply_steering(
    p: Any, row: int, index: int, item: GenerationItem, attempt: SamplingAttempt
) -> None:
    """Write the prompt and negative terms of `attempt` to batch row `row` of `p`.

    Entry `index` of the `all_*` lists is updated too, since infotext and later scripts read it.
    """
    original_prompt = p.prompts[row]
    p.prompts[row] = (
        item.approved_prompts.get(original_prompt, original_prompt)
        if attempt.prompt is None
        else attempt.prompt
    )
    if p.prompts[row] != original_prompt:
        _set_prompt(p, "all_prompts", index, p.prompts[row])
    if attempt.negative_terms:
        p.negative_prompts[row] = append_missing_terms(
            p.negative_prompts[row], attempt.negative_terms
        )
        negative_prompt = append_missing_terms(
            p.all_negative_prompts[index], attempt.negative_terms
        )
        _set_prompt(p, "all_negative_prompts", index, negative_prompt)
    if has_hires(p, index):
        hires_prompt = p.all_hr_prompts[index]
        p.all_hr_prompts[index] = (
            p.prompts[row]
            if hires_prompt == original_prompt
            else item.approved_prompts[hires_prompt]
        )
        p.all_hr_negative_prompts[index] = append_missing_terms(
            p.all_hr_negative_prompts[index], attempt.negative_terms
        )


def _set_prompt(p: Any, list_name: str, index: int, prompt: str) -> None:
    """Set a prompt, and Forge Neo's commented copy, from which it builds the infotext."""
    getattr(p, list_name)[index] = prompt
    if commented_prompts := getattr(p, f"_{list_name}_c", None):
        commented_prompts[index] = prompt


def repeat_first_row(p: Any) -> None:
    """Give each frame of a video the prompts of row 0, the only ones that are checked."""
    start_index = p.iteration * p.batch_size
    for name in ("prompts", "negative_prompts", "hr_prompts"):
        if rows := getattr(p, name, None):
            rows[:] = rows[:1] * len(rows)
    for name in _LIST_ATTRIBUTES:
        if "prompts" in name and (rows := getattr(p, name, None)):
            rows[start_index : start_index + p.batch_size] = (
                rows[start_index : start_index + 1] * p.batch_size
            )
    # The video file's infotext is made from these.
    p.main_prompt, p.main_negative_prompt = (
        p.all_prompts[start_index],
        p.all_negative_prompts[start_index],
    )


def get_parsed_prompts(p: Any, row: int, index: int) -> list[str]:
    """Return the row's prompt and hires prompt, without extra-network tags like `<lora:…>`."""
    hires_prompts = [p.all_hr_prompts[index]] if has_hires(p, index) else []
    return [extra_networks.parse_prompt(prompt)[0] for prompt in (p.prompts[row], *hires_prompts)]


def recheck_prompts(
    p: Any, guard: GuardClient, row: int, item: GenerationItem, expected: Sequence[str]
) -> None:
    """Check prompts that a script changed in `process_batch`, and so are not in `expected`.

    A prompt that needs rewriting is refused, because the host has already parsed it.
    """
    hires_prompts = p.hr_prompts[row : row + 1] if getattr(p, "enable_hr", False) else []
    for prompt in (p.prompts[row], *hires_prompts):
        if prompt not in expected and guard.approve_prompt(item, prompt) != prompt:
            item.state = _LATE_NAME_REFUSAL


def replace_refused_prompts(
    prompts: list[str],
    start_index: int,
    refused_rows: Sequence[int],
    active_items: Mapping[int, GenerationItem],
) -> None:
    """Copy the first active row's prompt, and so its LoRAs, to each refused row of the batch.

    `start_index` is the index in `prompts` of the batch's row 0.
    """
    if active_items:
        for row in refused_rows:
            prompts[start_index + row] = prompts[start_index + min(active_items)]
