"""Tests of authentication and path restrictions on a shared WebUI."""

import pytest

from copyward.tests.support.images import save_paintings

pytest.importorskip("playwright.sync_api")
from copyward.tests.support.webui.pages import Panel, open_page


@pytest.fixture
def private_directory(tmp_path):
    return save_paintings(tmp_path / "private", [1])


@pytest.mark.parametrize("route", ["check", "score", "protect"])
def test_routes_require_host_password(authenticated_ui_server, route):
    for credentials in (None, ("artist", "a guess")):
        response = authenticated_ui_server.send_request(
            "POST", f"/copyward/v1/{route}", json={}, auth=credentials
        )
        assert response.status_code == 401


def test_routes_reject_outside_paths(authenticated_ui_server, private_directory):
    allowed_path = str(save_paintings(authenticated_ui_server.output_directory / "allowed", [2]))
    for route, body in [
        ("check", {"paths": [str(private_directory)]}),
        ("check", {"paths": [allowed_path], "references": str(private_directory)}),
        ("score", {"paths": [allowed_path], "references": str(private_directory)}),
        ("protect", {"paths": [allowed_path], "out": str(private_directory / "out")}),
        (
            "protect",
            {"paths": [allowed_path], "leave_alone": str(private_directory / "work 1.png")},
        ),
    ]:
        response = authenticated_ui_server.send_request("POST", f"/copyward/v1/{route}", json=body)
        assert (response.status_code, "is shared" in response.text) == (422, True), body
    assert [file.name for file in private_directory.iterdir()] == ["work 1.png"]


def test_tab_enforces_shared_restrictions(chromium, authenticated_ui_server, private_directory):
    with open_page(chromium, authenticated_ui_server) as page:
        for title in ("Check", "Protect"):
            (panel := Panel(page, title)).fill_fields(or_a_directory=private_directory)
            assert "is shared" in panel.run_job(title)
        (panel := Panel(page, "Train")).fill_fields(works=private_directory)
        assert "is shared" in panel.run_job("Train")
        (panel := Panel(page, "Characters")).fill_fields(name="A visitor's")
        assert "is shared" in panel.run_job("Add character")
