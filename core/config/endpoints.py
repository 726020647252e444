"""Read judge endpoint profiles from `endpoints.toml`.

The file can contain API keys, so error messages do not quote its values.
"""

import contextlib
import hashlib
import os
import re
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

import msgspec

from ..errors import CopywardError
from ..storage.files import VersionedStruct, find_toml, get_config_directory, read_toml
from ..storage.toml_validation import normalize_keys, normalize_table

_REASONING_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max", "default")


class EndpointProfile(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The configuration of one judge. docs/judges.md documents each field."""

    url: str = ""
    model: str = ""
    local_model: str = ""
    key_env: str = ""
    key: str = ""
    timeout: Annotated[float, msgspec.Meta(gt=0, le=3600)] = 120
    concurrency: Annotated[int, msgspec.Meta(ge=1, le=64)] = 2
    max_tokens: Annotated[int, msgspec.Meta(ge=1)] = 2048
    reasoning_effort: str = ""

    def __post_init__(self) -> None:
        # Not a Literal, whose validation error would quote the value.
        if self.reasoning_effort.lower() not in ("", *_REASONING_EFFORTS):
            raise ValueError(f"`reasoning_effort` must be one of: {', '.join(_REASONING_EFFORTS)}")
        if self.local_model:
            if self.url or self.model or self.key or self.key_env or self.reasoning_effort:
                raise ValueError("`local_model` takes no `url`, `model`, `reasoning_effort` or key")
        elif not (self.url and self.model):
            raise ValueError("it needs both `url` and `model`, or else `local_model`")
        elif self.key and self.key_env:
            raise ValueError("it has both `key` and `key_env`, and takes only one")
        elif not _is_valid_base_url(self.url):
            raise ValueError(
                "`url` must look like http://localhost:11434/v1, with no password or ? part"
            )

    def __repr__(self) -> str:
        return f"EndpointProfile({self.local_model or self.model!r})"


class _EndpointsFile(VersionedStruct, frozen=True, kw_only=True):
    endpoint: dict[str, dict[str, Any]] = msgspec.field(default_factory=dict)
    """Profile tables by name, validated separately so that an invalid one affects no other."""


def get_endpoints_path() -> Path:
    """Return the path of `endpoints.toml`, whether or not the file exists."""
    return (
        find_toml(get_config_directory(), "endpoints") or get_config_directory() / "endpoints.toml"
    )


def list_endpoint_names() -> list[str]:
    """Return the profile names in file order.

    Raises:
        CopywardError: The file is unreadable or malformed.
    """
    return list(_read_profile_tables())


def compute_endpoints_hash() -> str:
    """Return a hash that changes with every edit of `endpoints.toml`. Never raises.

    Hosts save the hash in image metadata, so it excludes API keys. A changed key is detected
    through the file's mtime.
    """
    state: list[object] = []
    with contextlib.suppress(OSError, CopywardError):
        state.append(get_endpoints_path().stat().st_mtime_ns)
        for name in list_endpoint_names():
            with contextlib.suppress(CopywardError):
                state += name, msgspec.structs.replace(read_endpoint_profile(name), key="")
    return hashlib.sha256(msgspec.json.encode(state)).hexdigest()[:16]


def read_endpoint_profile(name: str) -> EndpointProfile:
    """Read and validate the profile `name`.

    Raises:
        CopywardError: The file is unreadable, or the profile is missing or invalid.
    """
    tables = _read_profile_tables()
    if name not in tables:
        remedy = f"Choose one of {', '.join(tables)}, or add" if tables else "Add"
        raise CopywardError(
            f"There is no endpoint profile “{name}”. {remedy} it to {get_endpoints_path()}; "
            "docs/judges.md has examples."
        )
    try:
        return msgspec.convert(
            normalize_table(normalize_keys(tables[name]), EndpointProfile),
            EndpointProfile,
            strict=False,
        )
    except msgspec.ValidationError as error:
        error_message = _redact_decode_error(error)
    raise CopywardError(  # outside `except`: a chained exception could contain a key
        f"The profile “{name}” in {get_endpoints_path()} has a mistake: {error_message}. "
        "Correct it and run again."
    )


def read_api_key(name: str, profile: EndpointProfile) -> str:
    """Return the API key from `profile.key` or `profile.key_env`, or "" if neither is set.

    Raises:
        CopywardError: The environment variable is unset, or the key is not printable ASCII.
    """
    api_key = (os.environ.get(profile.key_env, "") if profile.key_env else profile.key).strip()
    if profile.key_env and not api_key:
        # `key_env` may contain a pasted API key, so quote it only if it resembles a variable name.
        is_variable_name = re.fullmatch(r"[A-Z]+(_[A-Z]+)+", profile.key_env)
        variable_name = profile.key_env if is_variable_name else "named by `key_env`"
        raise CopywardError(
            f"The profile “{name}” takes its key from the environment variable "
            f"{variable_name}, which is not set. Set it and restart the program, or replace "
            f'`key_env` with key = "..." in {get_endpoints_path()}.'
        )
    if not (api_key.isascii() and api_key.isprintable()):
        raise CopywardError(
            f"The key of the profile “{name}” has a line break or a special character in it. "
            "Copy and paste it again."
        )
    return api_key


def _read_profile_tables() -> dict[str, dict[str, Any]]:
    path = get_endpoints_path()
    try:
        return read_toml(path, _EndpointsFile).endpoint if path.exists() else {}
    except CopywardError as error:
        message = str(error)
        if isinstance(error.__cause__, msgspec.DecodeError):
            message = (
                f"{path} has a mistake: {_redact_decode_error(error.__cause__)}. Each profile "
                "starts with a line like [endpoint.name], text goes in straight quotes, and a "
                "Windows path in single ones. docs/judges.md has examples."
            )
    raise CopywardError(message)  # outside `except`: a chained exception could contain a key


def _redact_decode_error(error: msgspec.DecodeError) -> str:
    """Describe `error` without values. Parsers quote a misplaced API key as a field name."""
    if isinstance(error, msgspec.ValidationError):
        return re.sub(r"(?s)unknown field `(?![A-Za-z_-]{1,14}`$).*", "unknown field", str(error))
    line_match = re.search(r"\(at (line \d+), column \d+\)$", str(error))
    return f"{line_match[1] if line_match else 'the last line'} cannot be read"


def _is_valid_base_url(url: str) -> bool:
    """Return whether `url` is HTTP(S) and has no credentials, query, fragment or whitespace."""
    try:
        parts = urlsplit(url)
        has_valid_host = bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return has_valid_host and parts.scheme in ("http", "https") and not re.search(r"[@?#\s]", url)
