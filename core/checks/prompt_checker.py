"""The Name Guard: checks whether a prompt names or describes a guarded character."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ..catalog.catalog import is_user_entry, load_built_in_catalog, load_stock_catalog
from ..catalog.character import Character, format_character_names
from ..errors import CopywardError
from ..judges import JudgeResult
from ..models import get_text_encoder
from ..prompts import NameMatch, NameMatcher, PromptScan, rewrite_prompt
from ..verdict import Verdict
from .context import CheckContext

NO_NAME_REASON = "No guarded name in the prompt."
_STREAM_BATCH_SIZE = 1024
_MAX_JUDGED_PROMPT_ONLY_COUNT = 200


@dataclass(frozen=True)
class PromptReport:
    """The result of checking one prompt."""

    verdict: Verdict
    reason: str
    prompt: str | None
    """The prompt to generate from: the original or its rewrite. None if it is refused."""
    characters: tuple[str, ...] = ()
    """The ids of the characters that the prompt names."""
    described: tuple[str, ...] = ()
    """The ids that it describes without naming. They never cause a refusal. Empty if refused."""
    public_domain: tuple[str, ...] = ()
    """The ids that it names only by a public-domain name. They never cause a refusal."""
    franchises: tuple[str, ...] = ()
    """The ids of the guarded franchises whose titles it has."""
    artists: tuple[str, ...] = ()
    """The names that it credits as artists."""

    @property
    def is_routine(self) -> bool:
        """Whether the check finished and found nothing to report."""
        return self.verdict is Verdict.CLEAR and not (
            self.described or self.public_domain or self.franchises or self.artists
        )

    @property
    def summary(self) -> str:
        """`reason`, with the headline "Refused." if the prompt is refused."""
        return f"Refused. {self.reason}" if self.prompt is None else self.reason


def check_prompts(context: CheckContext, prompts: Sequence[str]) -> list[PromptReport]:
    """Return one report for each prompt. Pass only positive prompts: negatives may use any name."""
    reports = [_check_names(context, prompt) for prompt in prompts]
    if context.judge and context.options.ask_llm:
        accepted_indices = [i for i, report in enumerate(reports) if report.prompt is not None]
        texts = [reports[i].prompt or "" for i in accepted_indices]
        # Thousands of prompt-only names would not fit in the judge's context.
        candidates = [c for c in context.guarded_characters if c.category != "franchise"]
        if sum(c.prompt_only for c in candidates) > _MAX_JUDGED_PROMPT_ONLY_COUNT:
            candidates = [c for c in candidates if not c.prompt_only]
        judge_results = context.judge.classify_prompts(texts, candidates, context.progress)
        for index, judge_result in zip(accepted_indices, judge_results, strict=True):
            reports[index] = _apply_judge_result(context, reports[index], judge_result)
    return _add_description_matches(context, prompts, reports)


def stream_prompt_reports(context: CheckContext, prompts: Sequence[str]) -> Iterator[PromptReport]:
    """Yield the reports of `check_prompts` in order, holding one batch of them at a time."""
    for start in range(0, len(prompts), _STREAM_BATCH_SIZE):
        context.progress("Checking prompts", start, len(prompts))
        yield from check_prompts(context, prompts[start : start + _STREAM_BATCH_SIZE])


def _check_names(context: CheckContext, prompt: str) -> PromptReport:
    guarded_ids = context.policy.thresholds
    try:
        scan = _scan_prompt(context, prompt)
        matches = _select_guarded_matches(context, scan.matches)
        if protected_matches := [match for match in matches if not match.is_older_name]:
            report = _apply_name_policy(context, prompt, protected_matches)
        else:
            report = _report_older_names(context, prompt, matches)
        if report.prompt not in (None, prompt):  # the rewrite may have removed titles and credits
            scan = _scan_prompt(context, report.prompt or "")
    except CopywardError as error:
        return _mark_failed(context, PromptReport(Verdict.CLEAR, "", prompt), str(error))
    franchise_ids = tuple(dict.fromkeys(i for i in scan.franchise_ids if i in guarded_ids))
    artist_names = tuple(dict.fromkeys(scan.artist_names))
    return _apply_credit_policy(
        context, replace(report, franchises=franchise_ids, artists=artist_names)
    )


def _select_guarded_matches(context: CheckContext, matches: Sequence[NameMatch]) -> list[NameMatch]:
    """Return the guarded `matches`, except imported duplicates of a licensed built-in name."""
    catalog, policy = context.catalog, context.policy
    licensed_spans = {
        (match.start, match.end)
        for match in matches
        if match.character_id in policy.licensed_ids and not catalog[match.character_id].own
    }
    return [
        match
        for match in matches
        if match.character_id in policy.thresholds
        and not (
            catalog[match.character_id].list_name and (match.start, match.end) in licensed_spans
        )
    ]


def _report_older_names(
    context: CheckContext, prompt: str, matches: Sequence[NameMatch]
) -> PromptReport:
    notes = dict.fromkeys(
        f"“{match.matched_text}” is an old name that anyone may use, but the design of "
        f"{context.catalog[match.character_id].name_with_owner} is protected."
        for match in matches
    )
    ids = tuple(dict.fromkeys(match.character_id for match in matches))
    reason = " ".join([NO_NAME_REASON, *notes])
    return PromptReport(Verdict.CLEAR, reason, prompt, public_domain=ids)


def _apply_credit_policy(context: CheckContext, report: PromptReport) -> PromptReport:
    """Add a note for each franchise and artist, and refuse the prompt if the policy blocks one."""
    policy = context.policy
    notes = {
        f"It mentions {context.catalog[i].name_with_owner}.": policy.blocks_franchises
        for i in report.franchises
    } | {f"It credits the artist “{name}”.": policy.blocks_artist(name) for name in report.artists}
    if not any(notes.values()):
        # A refusal's reason stays short, and a rewrite's ends with the new prompt.
        return (
            report
            if report.characters
            else replace(report, reason=" ".join([report.reason, *notes]))
        )
    blocked_notes = [note for note, is_blocked in notes.items() if is_blocked]
    prompt = report.prompt if _is_report_only(context) else None
    is_rewrite_discarded = prompt is None and report.prompt is not None
    reason_parts = [report.reason] if report.characters and not is_rewrite_discarded else []
    reason_parts += [*blocked_notes, "Your policy does not allow that, so take it out."]
    return replace(report, verdict=Verdict.FLAGGED, reason=" ".join(reason_parts), prompt=prompt)


def _scan_prompt(context: CheckContext, prompt: str) -> PromptScan:
    """Scan `prompt` against the whole catalog.

    The longest name wins, so the built-in characters are matched again if a user-defined or
    unguarded prompt-only name may hide one of them.
    """
    catalog = context.catalog
    scan = context.get_or_build(NameMatcher, lambda: NameMatcher(catalog)).scan_prompt(prompt)
    characters = [catalog[match.character_id] for match in scan.matches]
    has_user_entry = any(map(is_user_entry, characters))
    if has_user_entry:
        entries = load_stock_catalog()
    elif any(c.prompt_only and c.id not in context.policy.thresholds for c in characters):
        entries = load_built_in_catalog()
    else:
        return scan
    matcher = context.get_or_build((NameMatcher, has_user_entry), lambda: NameMatcher(entries))
    rescan = matcher.scan_prompt(prompt)
    matches = sorted(dict.fromkeys(scan.matches + rescan.matches), key=lambda match: match.start)
    # A user-defined name must not hide a title or a credit from a locked policy either.
    return replace(rescan if has_user_entry else scan, matches=matches)


def _apply_name_policy(
    context: CheckContext, prompt: str, protected_matches: Sequence[NameMatch]
) -> PromptReport:
    """Rewrite, report or refuse a prompt that names a guarded character, according to `on_name`."""
    matched_texts = {
        match.character_id: match.matched_text for match in reversed(protected_matches)
    }
    ids = tuple(dict.fromkeys(match.character_id for match in protected_matches))
    reason = " ".join(
        f"“{matched_texts[i]}” names {_describe_entry(context.catalog[i])}." for i in ids
    )
    if context.options.on_name == "rewrite":
        rewritten = rewrite_prompt(prompt, protected_matches, context.catalog)
        return PromptReport(Verdict.FLAGGED, f"{reason} Rewritten as: {rewritten}", rewritten, ids)
    if _is_report_only(context):
        return PromptReport(Verdict.FLAGGED, reason, prompt, ids)
    remedy = "Take the name out of the prompt, or list it as licensed in your policy."
    return PromptReport(Verdict.FLAGGED, f"{reason} {remedy}", None, ids)


def _describe_entry(character: Character) -> str:
    if character.category == "franchise":
        return f"a character of {character.name_with_owner}"
    if character.list_name:
        return f"{character.name} from the imported list “{character.list_name}”"
    if character.prompt_only and character.franchise:
        return f"{character.name} from {character.franchise}"
    return character.name_with_owner


def _apply_judge_result(
    context: CheckContext, report: PromptReport, judge_result: JudgeResult
) -> PromptReport:
    """Return `report` updated with the judge's detections or error."""
    if judge_result.error_message:
        return _mark_failed(context, report, judge_result.error_message)
    if not judge_result.character_ids:
        return report
    # The judge returns no text spans, so the prompt cannot be rewritten.
    names = format_character_names(context.catalog[i] for i in judge_result.character_ids)
    reason_prefix = f"{report.reason} " if report.characters else ""
    return PromptReport(
        Verdict.FLAGGED,
        f"{reason_prefix}The endpoint “{context.options.endpoint}” "
        f"reads the prompt as asking for {names}.",
        report.prompt if _is_report_only(context) else None,
        tuple(dict.fromkeys(report.characters + judge_result.character_ids)),
    )


def _add_description_matches(
    context: CheckContext, prompts: Sequence[str], reports: list[PromptReport]
) -> list[PromptReport]:
    """Fill in `described`. Refused prompts are skipped, so a refusal does not load the encoder."""
    texts = [
        "" if report.prompt is None or report.verdict is Verdict.UNDETERMINED else prompt
        for prompt, report in zip(prompts, reports, strict=True)
    ]
    if not any(texts):
        return reports
    from ..prompts.descriptions import DescriptionMatcher  # lazy, so that a refusal skips SciPy

    try:
        encoder = get_text_encoder(context.settings.text_model, context.device_manager)
        matcher = context.get_or_build(
            encoder, lambda: DescriptionMatcher(context.catalog, encoder, context.progress)
        )
        described_ids = matcher.find_described_ids(texts, context.progress)
    except CopywardError as error:
        return [r if r.prompt is None else _mark_failed(context, r, str(error)) for r in reports]
    for index, (report, ids) in enumerate(zip(reports, described_ids, strict=True)):
        described = [
            i for i in ids if i in context.policy.thresholds and i not in report.characters
        ]
        if described:
            names = format_character_names(context.catalog[i] for i in described)
            reason = f"{report.reason} It reads like a description of {names}."
            reports[index] = replace(report, reason=reason, described=tuple(described))
    return reports


def _mark_failed(context: CheckContext, report: PromptReport, error_message: str) -> PromptReport:
    """Return `report` as a failed check, which refuses the prompt unless only reporting."""
    reason_prefix = f"{report.reason} " if report.characters else ""
    return replace(
        report,
        verdict=Verdict.FLAGGED if report.characters else Verdict.UNDETERMINED,
        reason=f"{reason_prefix}The prompt could not be checked. {error_message}",
        prompt=report.prompt if _is_report_only(context) else None,
    )


def _is_report_only(context: CheckContext) -> bool:
    return context.options.on_name == "report" or context.options.report_only
