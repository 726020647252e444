"""Parse the union of ComfyUI's and the WebUI's prompt syntax.

A prompt is tokenized in one pass without recursion, so nesting depth is unlimited.
"""

import re
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from ..errors import CopywardError

MAX_PROMPT_LENGTH = 100_000

_NUMBER_PATTERN = r"[-+]?(?:\d{1,9}(?:\.\d{0,20})?|\.\d{1,20})(?:e[-+]?\d{1,3})?"
_WEIGHT_PATTERN = rf"\s*{_NUMBER_PATTERN}\s*::"
SELECTION_BOUNDS_PATTERN = r"(?:\d{1,9}(?:-\d{0,9})?|-\d{1,9})"
"""How many options Dynamic Prompts selects: the `1-2` of `{1-2$$a|b}`."""
TAG_PATTERN = r"<\w+:(?P<network>[^<>:]*)(?::[^<>]*)?>"
VARIABLE_OPENER_PATTERN = (
    r"\$\{\s*(?P<variable>[A-Za-z_-][A-Za-z0-9_-]*)\s*"
    r"(?:(?P<assignment>\??=!?)\s*|(?P<default>:)\s*|(?=\}))"
)
_SYNTAX_PATTERN = re.compile(
    rf"""
      (?P<file> {TAG_PATTERN}
              | embedding:(?P<embedding>[^\s,()\[\]{{}}|:<>]+)
              | (?<!\w)__[~!@]?(?P<wildcard>[^\W_][\w/*.-]{{0,200}}?)__ )
    | (?P<open_variable> {VARIABLE_OPENER_PATTERN} )
    | (?P<open> \\?\( | \[ | /\* | %\{{
              | \{{(?:\s*[~!@]?{SELECTION_BOUNDS_PATTERN}?\$\$)?(?:[~!@]?{_WEIGHT_PATTERN})? )
    | (?P<close> \\\) | (?P<weight>:\s*{_NUMBER_PATTERN}\s*)?[)\]] | \}} | \*/ )
    | (?P<escape> \\[\[\]{{}}|:\\] )
    | (?P<bar> \|(?:{_WEIGHT_PATTERN})? )
    | (?P<delimiter> \$\$(?:{_WEIGHT_PATTERN})? )
    | (?P<clause_break> (?:(?<!\d):\s*{_NUMBER_PATTERN}\s*)?\b(?:BREAK|AND)\b
                      | (?<!\d):\s*{_NUMBER_PATTERN}\s*$ )
    | (?P<colon> : )
    """,
    re.VERBOSE,
)
_OPENER_BY_CLOSER = {")": "(", "]": "[", "}": "{", "/": "/"}


class TokenType(Enum):
    """The role of a syntax token."""

    TEXT = auto()
    FILE = auto()
    """A LoRA, an embedding or a wildcard file."""
    VARIABLE = auto()
    """The name of a Dynamic Prompts variable, which is text where that is not installed."""
    MARKUP = auto()
    """Emphasis, which the model never reads."""
    CLAUSE_BREAK = auto()
    CHOICE_START = auto()
    """Opens alternatives, which `CHOICE_SEPARATOR` separates and `CHOICE_END` closes."""
    CHOICE_SEPARATOR = auto()
    CHOICE_END = auto()


class Span(NamedTuple):
    """A half-open range of character offsets."""

    start: int
    end: int


@dataclass(slots=True)
class SyntaxToken:
    """A token of prompt syntax, where `full_span` includes any delimiters."""

    token_type: TokenType
    span: Span
    """The token's content. For a `FILE` token, only the file name."""
    full_span: Span


@dataclass(slots=True)
class _OpenBracket:
    symbol: str
    opening_token: SyntaxToken
    separators: list[SyntaxToken]
    emphasis_depth: int
    """The number of emphasis parentheses that were open at `opening_token`."""
    expects_delimiter: bool = False
    """Whether a `$$` is expected, after the separator of a selection or the wrapper of `%{`."""
    is_assignment: bool = False


def validate_prompt_length(prompt: str) -> None:
    """Raise `CopywardError` if `prompt` is longer than `MAX_PROMPT_LENGTH`."""
    if len(prompt) > MAX_PROMPT_LENGTH:
        raise CopywardError(
            f"The prompt has {len(prompt):,} characters, and at most {MAX_PROMPT_LENGTH:,} "
            "can be checked. Shorten it."
        )


class PromptSyntax:
    """A prompt's tokens in order. Choice tokens are balanced, even for a malformed prompt."""

    def __init__(self, prompt: str) -> None:
        self.tokens: list[SyntaxToken] = []
        self.bracket_pairs: list[tuple[Span, Span]] = []
        """Each opening bracket with its closing one, which includes the weight."""
        self.assignments: list[Span] = []
        """The span of each `${name=value}`."""
        self._emphasis_stack: list[SyntaxToken] = []
        self._escaped_parenthesis_stack: list[SyntaxToken] = []
        self._bracket_stack: list[_OpenBracket] = []
        self._brace_stack: list[_OpenBracket] = []
        position = 0
        for syntax_match in _SYNTAX_PATTERN.finditer(prompt):
            if position < syntax_match.start():
                self._add_token(TokenType.TEXT, position, syntax_match.start())
            self._parse_match(syntax_match)
            position = syntax_match.end()
        self._add_token(TokenType.TEXT, position, len(prompt))

    def _add_token(self, token_type: TokenType, start: int, end: int) -> SyntaxToken:
        span = Span(start, end)
        self.tokens.append(SyntaxToken(token_type, span, span))
        return self.tokens[-1]

    def _parse_match(self, syntax_match: re.Match[str]) -> None:
        token = self._add_token(TokenType.MARKUP, *syntax_match.span())
        if syntax_match[0].startswith("\\"):
            token.token_type, token.span = (
                TokenType.TEXT,
                Span(syntax_match.start() + 1, syntax_match.end()),
            )
        enclosing_bracket = self._bracket_stack[-1] if self._bracket_stack else None
        match syntax_match.lastgroup:
            case "file":
                token.token_type = TokenType.FILE
                token.span = Span(
                    *max(map(syntax_match.span, ("network", "embedding", "wildcard")))
                )
                if syntax_match["network"] is not None:
                    start, end = syntax_match.span()
                    self.bracket_pairs.append((Span(start, start + 1), Span(end - 1, end)))
            case "open_variable":
                self._open_variable(syntax_match, token)
            case "delimiter" if self._brace_stack and self._brace_stack[-1].expects_delimiter:
                token.token_type = TokenType.CLAUSE_BREAK
                self._brace_stack[-1].expects_delimiter = False
            case "delimiter":
                token.token_type = TokenType.TEXT
            case "open" if syntax_match[0].endswith("("):
                (
                    self._emphasis_stack
                    if syntax_match[0] == "("
                    else self._escaped_parenthesis_stack
                ).append(token)
            case "open":
                expects_delimiter = syntax_match[0] == "%{" or "$$" in syntax_match[0]
                symbol = syntax_match[0].lstrip("%")[0]
                bracket = _OpenBracket(
                    symbol, token, [], len(self._emphasis_stack), expects_delimiter
                )
                self._open_bracket(bracket)
            case "close" if syntax_match[0].endswith(")"):
                if (
                    stack := self._escaped_parenthesis_stack
                    if syntax_match[0] == "\\)"
                    else self._emphasis_stack
                ):
                    self.bracket_pairs.append((stack.pop().full_span, token.full_span))
            case "close" if syntax_match[0] == "}" and self._brace_stack:
                self._drop_unclosed_brackets(self._brace_stack.pop())
                self._close_bracket(token, is_scheduled=False)
            case "close" if (
                enclosing_bracket
                and enclosing_bracket.symbol == _OPENER_BY_CLOSER[syntax_match[0][-1]]
            ):
                self._close_bracket(token, is_scheduled=bool(syntax_match["weight"]))
            case "bar":
                token.token_type = TokenType.CLAUSE_BREAK
                if enclosing_bracket:
                    enclosing_bracket.separators.append(token)
            case "colon":
                token.token_type = TokenType.TEXT
                if (
                    enclosing_bracket
                    and enclosing_bracket.symbol == "["
                    and enclosing_bracket.emphasis_depth == len(self._emphasis_stack)
                ):
                    enclosing_bracket.separators.append(token)
            case "clause_break":
                token.token_type = TokenType.CLAUSE_BREAK

    def _open_bracket(self, bracket: _OpenBracket) -> None:
        self._bracket_stack.append(bracket)
        if bracket.symbol == "{":
            self._brace_stack.append(bracket)

    def _drop_unclosed_brackets(self, brace: _OpenBracket) -> None:
        """Pop the brackets that are still open inside `brace`, and move their `|` tokens to it.

        Hosts resolve braces first, so the `|` in `{sad :[|happy}` belongs to the braces.
        """
        while (bracket := self._bracket_stack[-1]) is not brace:
            brace.separators += [
                token for token in bracket.separators if token.token_type is TokenType.CLAUSE_BREAK
            ]
            self._bracket_stack.pop()

    def _open_variable(self, syntax_match: re.Match[str], token: SyntaxToken) -> None:
        is_assignment = bool(syntax_match["assignment"])
        bracket = _OpenBracket(
            "{", token, [], len(self._emphasis_stack), is_assignment=is_assignment
        )
        self._open_bracket(bracket)
        self._add_token(TokenType.VARIABLE, *syntax_match.span("variable"))
        if is_assignment or syntax_match["default"]:
            self._add_token(TokenType.CLAUSE_BREAK, syntax_match.end(), syntax_match.end())

    def _close_bracket(self, closer: SyntaxToken, *, is_scheduled: bool) -> None:
        """Close the innermost bracket, and mark it as a choice if it has alternatives."""
        bracket = self._bracket_stack.pop()
        self.bracket_pairs.append((bracket.opening_token.full_span, closer.full_span))
        if bracket.is_assignment:
            self.assignments.append(
                Span(bracket.opening_token.full_span.start, closer.full_span.end)
            )
        # `[late:0.5]` is absent from the early steps, and only some hosts drop a /* comment */.
        may_be_absent = bracket.symbol == "/" or (is_scheduled and not bracket.separators)
        if not (bracket.separators or may_be_absent):
            return
        bracket.opening_token.token_type = TokenType.CHOICE_START
        for separator in bracket.separators:
            separator.token_type = TokenType.CHOICE_SEPARATOR
        closer.token_type = TokenType.CHOICE_SEPARATOR if may_be_absent else TokenType.CHOICE_END
        if may_be_absent:
            self._add_token(TokenType.CHOICE_END, closer.full_span.end, closer.full_span.end)


def extract_plain_text(prompt: str) -> str:
    """Return the text of `prompt` without host syntax, including every alternative.

    Raises:
        CopywardError: The prompt is longer than `MAX_PROMPT_LENGTH`.
    """
    validate_prompt_length(prompt)
    replacements = {TokenType.CHOICE_SEPARATOR: " ", TokenType.CLAUSE_BREAK: ", "}
    text = "".join(
        prompt[slice(*token.span)]
        if token.token_type is TokenType.TEXT
        else replacements.get(token.token_type, "")
        for token in PromptSyntax(prompt).tokens
    )
    clauses = (
        " ".join(clause.split()) for clause in re.split(r",(?!\d{3})", text.replace("_", " "))
    )
    return ", ".join(filter(None, clauses))
