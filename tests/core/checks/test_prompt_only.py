"""How policies, selections and reports treat prompt-only characters, franchises and artists."""

import pytest

from copyward import CheckOptions, Verdict, check_picture, check_prompt
from copyward.core.catalog.catalog import load_catalog
from copyward.core.catalog.character import Character
from copyward.core.catalog.imported_lists import save_imported_list
from copyward.tests.support.toy_model.scenes import render_benign_scene

CIRNO = "cirno.touhou-project"


def test_refusal_names_franchise():
    report = check_prompt(r"cirno, zorbla \(blue archive\)")
    assert (report.prompt, report.characters) == (None, (CIRNO, "blue-archive.franchise"))
    assert "names Cirno from Touhou Project" in report.reason
    assert "names a character of Blue Archive" in report.reason


def test_licensed_franchise_covers_unlisted_characters(config_writer):
    config_writer("policies/default.toml", 'licensed = ["Blue Archive"]')
    assert check_prompt(r"zorbla \(blue archive\)").verdict is Verdict.CLEAR


def test_unguarded_name_does_not_hide_guarded_one():
    assert check_prompt("Dark Samus").characters == ("dark-samus.metroid",)
    assert check_prompt("Dark Samus", CheckOptions(characters="samus")).characters == ("samus",)


def test_user_entry_does_not_hide_prompt_only_name(config_writer):
    config_writer("characters/Cirno Junior.toml")
    config_writer("policies/default.toml", 'licensed = ["Cirno Junior"]')
    assert check_prompt("Cirno Junior").characters == (CIRNO,)


def test_franchise_and_artist_are_notes_by_default():
    report = check_prompt("a castle from Elden Ring, by Ada Example")
    assert (report.verdict, report.artists) == (Verdict.CLEAR, ("Ada Example",))
    assert "mentions Elden Ring" in report.reason
    assert "credits the artist “Ada Example”" in report.reason


@pytest.mark.parametrize(
    ("policy", "prompt", "is_refused"),
    [
        ("block_franchises = true", "a castle from Elden Ring", True),
        ("block_franchises = true", "a castle by Ada Example", False),
        ('block_franchises = true\nlicensed = ["Elden Ring"]', "a castle from Elden Ring", False),
        ("block_artists = true", "a castle by Ada Example", True),
        ('block_artists = true\nallowed_artists = ["Ada Example"]', "artist:ada_example", False),
    ],
)
def test_locked_default_policy_blocks(config_writer, policy, prompt, is_refused):
    config_writer("policies/default.toml", f"locked = true\n{policy}")
    config_writer(
        "policies/other.toml", 'licensed = ["Elden Ring"]\nallowed_artists = ["Ada Example"]'
    )
    report = check_prompt(prompt, CheckOptions(policy="other", on_name="rewrite"))
    assert (report.prompt is None, report.verdict is Verdict.FLAGGED) == (is_refused, is_refused)


@pytest.mark.parametrize("prompt", ["Touhou Castle", "a lake by Bo Quix"])
def test_imported_name_does_not_bypass_locked_policy(config_writer, prompt):
    policy = 'locked = true\ncharacters = ["Touhou"]\nblock_franchises = true\nblock_artists = true'
    config_writer("policies/default.toml", policy)
    save_imported_list("cast", [Character(name="Touhou Castle"), Character(name="Bo Quix")])
    assert check_prompt(prompt).prompt is None


def test_license_covers_imported_duplicate_unless_locked(config_writer):
    save_imported_list("tags", [Character(name="cirno")])
    config_writer("policies/client.toml", f'licensed = ["{CIRNO}"]')
    assert check_prompt("cirno", CheckOptions(policy="client")).verdict is Verdict.CLEAR
    config_writer("policies/default.toml", 'locked = true\ncharacters = ["tags"]')
    assert check_prompt("cirno", CheckOptions(policy="client")).prompt is None


def test_blocked_title_applies_to_rewritten_prompt(config_writer):
    config_writer("policies/default.toml", "block_franchises = true")
    options = CheckOptions(on_name="rewrite")
    assert check_prompt("Cirno from Touhou", options).prompt == "an original ice fairy"
    report = check_prompt("Cirno in Elden Ring", options)
    assert report.prompt is None
    assert "Rewritten" not in report.reason


def test_selection_precedence(config_writer):
    config_writer("characters/Cirno.toml")
    catalog = load_catalog()
    assert catalog.select_ids(["Joker"]) == {"joker"}
    assert catalog.select_ids(["Cirno"]) == {"cirno", CIRNO}
    assert catalog.select_preferred_ids("Cirno") == ["cirno"]
    assert catalog["cirno"].is_guarded_in_images
    assert {CIRNO, "touhou-project.franchise"} <= catalog.select_ids(["Touhou"])
    assert catalog.select_ids(["franchise:Touhou"]) == catalog.select_ids(["Touhou"])
    assert {"pikachu", "pokemon.franchise"} <= catalog.select_ids(["Pokemon"])


def test_image_report_states_coverage():
    report = check_picture(render_benign_scene(), CheckOptions(characters="batman, Cirno"))
    assert report.reason == "No guarded character found. Cirno is guarded in prompts only."


def test_prompt_only_selection_never_clears_image():
    report = check_picture(render_benign_scene(), CheckOptions(characters="Touhou"))
    assert report.verdict is Verdict.UNDETERMINED
    assert "guarded in prompts only" in report.reason
