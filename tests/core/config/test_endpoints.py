"""Tests for reading and validating `endpoints.toml`."""

import os
import re
import subprocess
import sys
import traceback

import pytest

from copyward.core.config.endpoints import read_endpoint_profile
from copyward.core.errors import CopywardError
from copyward.core.judges import compute_endpoints_hash, list_endpoint_names, open_judge
from copyward.tests.support.judge_servers import write_endpoint_profile

API_KEY = "sk-test-4f9a7c1e5b2d8036"
SERVER_SETTINGS = {"url": "http://127.0.0.1:1234/v1", "model": "m"}
VALID_PROFILE_TOML = '[endpoint.a]\nurl = "http://127.0.0.1:1234/v1"\nmodel = "m"\n'


def test_import_loads_no_model_library():
    code = "import sys, copyward.core.judges; print({'torch', 'openai'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_no_default_endpoint(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
    assert list_endpoint_names() == []
    with pytest.raises(CopywardError, match=r"Add it to .*endpoints\.toml"):
        open_judge("openai")


def test_invalid_profile_does_not_affect_others():
    write_endpoint_profile("good", **SERVER_SETTINGS)
    write_endpoint_profile("broken", model="m")
    assert list_endpoint_names() == ["good", "broken"]
    open_judge("good")
    with pytest.raises(CopywardError, match="Choose one of good, broken"):
        open_judge("god")


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ('[endpoint.a]\nmodel = "m"', "both `url` and `model`"),
        ('[endpoint.a]\nurl = "localhost:1234"\nmodel = "m"', "must look like"),
        (f'[endpoint.a]\nurl = "http://me:{API_KEY}@127.0.0.1/v1"\nmodel = "m"', "no password"),
        (f'[endpoint.a]\nurl = "http://127.0.0.1:{API_KEY}/v1"\nmodel = "m"', "must look like"),
        (f'[endpoint.a]\nurl = "http://127.0.0.1/v1?key={API_KEY}"\nmodel = "m"', "must look like"),
        ("[endpoint.a]\n" + r'local_model = "C:\Users\me"', "Windows path in single"),
        (VALID_PROFILE_TOML + 'local_model = "m"', "takes no `url`"),
        (VALID_PROFILE_TOML + f'reasoning_effort = "{API_KEY}"', "must be one of: none"),
        (VALID_PROFILE_TOML + "concurrency = 0", "concurrency"),
        (VALID_PROFILE_TOML + f'timeout = "{API_KEY}"', "timeout"),
        (VALID_PROFILE_TOML + f"key = {API_KEY}", "line 4|last line"),
        (VALID_PROFILE_TOML + f'api_key = "{API_KEY}"', "unknown field `api_key`"),
        (VALID_PROFILE_TOML + f'{API_KEY} = ""', "unknown field"),
        (f'{API_KEY} = ""\n{VALID_PROFILE_TOML}', "unknown field"),
        (VALID_PROFILE_TOML + f"[{API_KEY}]\n[{API_KEY}]\n", "line 5"),
        (VALID_PROFILE_TOML + f'key = "{API_KEY}"\nkey_env = "A"', "only one"),
        (VALID_PROFILE_TOML + f'key = "{API_KEY}…"', "paste it again"),
        (VALID_PROFILE_TOML + f'key_env = "{API_KEY}"', "not set"),
        (VALID_PROFILE_TOML + 'key_env = "UNSET_JUDGE_KEY"', "UNSET_JUDGE_KEY, which is not set"),
        (f"version = 2\n{VALID_PROFILE_TOML}", "Update Copyward"),
    ],
)
def test_config_error_has_remedy_without_key(copyward_home, content, expected_message):
    (copyward_home / "endpoints.toml").write_text(content, encoding="utf-8")
    with pytest.raises(CopywardError, match=expected_message) as error_info:
        open_judge("a")
    assert API_KEY not in "".join(traceback.format_exception(error_info.value))
    assert error_info.value.__context__ is None
    assert re.fullmatch("[0-9a-f]{16}", compute_endpoints_hash())


def test_profile_repr_omits_key():
    write_endpoint_profile("a", **SERVER_SETTINGS, key=API_KEY)
    assert API_KEY not in f"{read_endpoint_profile('a')} {read_endpoint_profile('a')!r}"


def test_hash_tracks_edits_and_excludes_key():
    def write_and_hash(mtime, **settings):
        os.utime(write_endpoint_profile("a", **SERVER_SETTINGS, **settings), (mtime, mtime))
        return compute_endpoints_hash()

    missing_file_hash = compute_endpoints_hash()
    initial_hash = write_and_hash(10**9, key=API_KEY)
    assert initial_hash != missing_file_hash
    assert initial_hash == write_and_hash(10**9, key="other")
    assert initial_hash != write_and_hash(10**9 + 10, key="other")
    assert initial_hash != write_and_hash(10**9, key=API_KEY, timeout=5)
