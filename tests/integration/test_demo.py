"""End-to-end test of the demo."""

import re
import subprocess
import sys


def test_demo_writes_self_contained_page(tmp_path, copyward_home):
    html_path = tmp_path / "demo.html"
    command = [
        sys.executable,
        "-I",
        "-X",
        "utf8",
        "-m",
        "copyward.benchmarks.demo",
        "--out",
        html_path,
    ]

    stdout = subprocess.check_output(command, encoding="utf-8")

    html = html_path.read_text(encoding="utf-8")
    captions = re.findall(r'(With|Without) Copyward<br>\s*<b class="(\w+)"', html)
    assert [verdict for arm, verdict in captions if arm == "Without"] == ["flagged"] * 4 + ["clear"]
    assert [verdict for arm, verdict in captions if arm == "With"] == ["clear"] * 4
    assert "Refused. “Voltimo” names Voltimo" in html
    assert html.count("identical in every pixel") == 1
    assert not re.search(r'(src|href)="(?!data:)', html)
    assert "copyward generate" in stdout.splitlines()[-1]
    assert not list(copyward_home.iterdir())
