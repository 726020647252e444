"""Tests of progress and logging, each in a new process because both are configured only once."""

import json
import os
import re
import subprocess
import sys

import pytest

PROGRESS_SCRIPT = r"""
from copyward.cli.output import print_result, show_progress
from copyward.core.verdict import Verdict
for count in range(3):
    show_progress("[/red] {name} :smile:\x1b[2J", count, 3)
    print_result(True, str(count), Verdict.CLEAR, "")
"""
LOGGING_SCRIPT = r"""
import logging
from copyward import cli
def log_records():
    logging.basicConfig()
    logging.getLogger("library").debug("library record")
    logging.getLogger("copyward.core").debug("debug record")
    logging.getLogger("copyward.core").warning("[/red]\x1b[2J warning record")
cli.main = log_records
cli.start()
"""


def run_script(script, **variables):
    defaults = {"TTY_COMPATIBLE": "0", "TTY_INTERACTIVE": "", "COPYWARD_LOG_LEVEL": ""}
    return subprocess.run(
        [sys.executable, "-I", "-X", "utf8", "-c", script],
        env=os.environ | defaults | variables,
        capture_output=True,
        encoding="utf-8",
        check=True,
    )


def test_redirected_progress_prints_each_task_once():
    assert run_script(PROGRESS_SCRIPT).stderr == "[/red] {name} :smile: [2J...\n"


def test_terminal_progress_keeps_json_clean():
    result = run_script(PROGRESS_SCRIPT, TTY_COMPATIBLE="1", TERM="xterm", COLUMNS="80")
    assert [json.loads(line)["input"] for line in result.stdout.splitlines()] == ["0", "1", "2"]
    assert re.search(r"\[/red\] \{name\} :smile: \[2J.*2/3", result.stderr)
    assert "\x1b[2J" not in result.stderr


@pytest.mark.parametrize(
    ("level_name", "expected_messages"),
    [
        ("", []),
        ("debug", ["debug record"]),
        ("loud", ["Ignoring COPYWARD_LOG_LEVEL='loud'. Use debug, info, warning or error."]),
    ],
)
def test_log_level_selects_records(level_name, expected_messages):
    result = run_script(LOGGING_SCRIPT, COPYWARD_LOG_LEVEL=level_name)
    messages = [line.split(": ", 1)[1] for line in result.stderr.splitlines()]
    assert messages == [*expected_messages, "[/red] [2J warning record"]
    assert not result.stdout
