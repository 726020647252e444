"""Tests for merging policies with the options of a run."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from copyward.core.catalog.catalog import (
    load_catalog,
    load_stock_catalog,
)
from copyward.core.config.policies import resolve_policy
from copyward.core.errors import CopywardError
from copyward.core.options import CheckOptions, SamplingOptions

CATALOG = load_stock_catalog()
ALL_IDS = {character.id for character in CATALOG}
MARVEL_IDS = CATALOG.select_ids(["Marvel"])
LOCKED_POLICY_TOML = 'characters = ["Marvel"]\nthreshold = 0.4\nlocked = true'


def resolve_options(**options):
    return resolve_policy(CheckOptions(**options), load_catalog())


def test_all_characters_are_guarded_by_default():
    assert resolve_options().thresholds == dict.fromkeys(ALL_IDS, 0.5)
    assert resolve_options(characters="Hulk; batman", threshold=0.2).thresholds == {
        "hulk": 0.2,
        "batman": 0.2,
    }


def test_policy_sets_characters_licenses_and_thresholds(config_writer):
    config_writer(
        "policies/Acme Ltd.toml.txt",
        'characters = ["Marvel", "Batman"]\nlicensed = ["Hulk"]\nthreshold = 0.6\n'
        '[thresholds]\n"Iron Man" = 0.2\nMarvel = 0.3',
    )
    expected = dict.fromkeys(MARVEL_IDS - {"hulk"}, 0.3) | {"iron-man": 0.2, "batman": 0.6}
    assert resolve_options(policy=" ACME ltd").thresholds == expected
    assert resolve_options().thresholds.keys() == ALL_IDS


def test_unlocked_default_can_be_overridden(config_writer):
    config_writer("policies/default.toml", 'characters = ["Marvel"]')
    config_writer("policies/acme.toml", 'characters = ["Batman"]')
    assert resolve_options().thresholds.keys() == MARVEL_IDS
    assert resolve_options(policy="acme").thresholds == {"batman": 0.5}
    assert resolve_options(characters="sonic", threshold=0.9).thresholds == {"sonic": 0.9}


@pytest.mark.parametrize("name", ["acne", "../outside"])
def test_missing_policy_error_lists_policies(config_writer, name):
    config_writer("policies/acme.toml")
    config_writer("outside.toml")
    with pytest.raises(CopywardError, match=r"no policy called .* Yours are: acme\."):
        resolve_options(policy=name)


@pytest.mark.parametrize(
    ("policy_toml", "expected_message"),
    [
        ('licensed = ["Hulck"]', r"default\.toml has a mistake: “Hulck” .* Did you mean “hulk”"),
        ("[thresholds]\nhulk = 0.3\nthreshold = 0.4", "`threshold` must come before"),
        ('characters = ["Hulk"]\nlicensed = ["Marvel"]', "nothing would be checked"),
    ],
)
def test_invalid_policy_raises(config_writer, policy_toml, expected_message):
    config_writer("policies/default.toml", policy_toml)
    with pytest.raises(CopywardError, match=expected_message):
        resolve_options()


def test_locked_policy_reports_overrides(config_writer):
    config_writer("policies/acme.toml", LOCKED_POLICY_TOML)
    resolved = resolve_options(
        policy="acme", characters="hulk, batman", threshold=0.9, report_only=True
    )
    assert resolved.thresholds == dict.fromkeys(MARVEL_IDS, 0.4) | {"batman": 0.9}
    [note] = resolved.notes
    assert all(
        fragment in note for fragment in ("acme", "fewer characters", "threshold", "reporting")
    )


def test_locked_policy_allows_stricter_options(config_writer):
    config_writer("policies/acme.toml", LOCKED_POLICY_TOML)
    resolved = resolve_options(policy="acme", threshold=0.1)
    assert (resolved.thresholds, resolved.notes) == (dict.fromkeys(MARVEL_IDS, 0.1), ())


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])  # the files are constant
@given(
    policy=st.sampled_from(["", "default", "loose"]),
    characters=st.sampled_from(["", "batman", "hulk, sonic", "marvel", " , "]),
    threshold=st.floats(0, 0.99),
    on_name=st.sampled_from(["block", "rewrite", "report"]),
    report_only=st.booleans(),
)
def test_locked_default_cannot_be_loosened(
    config_writer, copyward_home, policy, characters, threshold, on_name, report_only
):
    if not (copyward_home / "policies").exists():
        config_writer("policies/default.toml", LOCKED_POLICY_TOML)
        config_writer(
            "policies/loose.toml", 'licensed = ["Marvel"]\nthreshold = 0.99\nlocked = true'
        )
        config_writer("characters/Marvel.toml")
    options = CheckOptions(characters, policy, threshold, on_name=on_name, report_only=report_only)
    resolved = resolve_policy(options, load_catalog())
    assert all(0 < resolved.thresholds[character_id] <= 0.4 for character_id in MARVEL_IDS)
    assert not resolved.options.report_only
    assert resolved.options.on_name != "report"


@pytest.mark.parametrize(
    "judge_options", [{"judge": "doubtful"}, {"judge": "all"}, {"ask_llm": True}]
)
def test_endpoint_must_be_permitted(config_writer, judge_options):
    config_writer("policies/acme.toml", 'endpoints = ["Studio", "cloud"]')
    assert (
        resolve_options(policy="acme", endpoint="studio", **judge_options).options.endpoint
        == "studio"
    )
    with pytest.raises(CopywardError, match="“acme” does not permit the endpoint “other”"):
        resolve_options(policy="acme", endpoint="other", **judge_options)
    with pytest.raises(CopywardError, match="needs an endpoint"):
        resolve_options(**judge_options)
    config_writer("policies/default.toml", LOCKED_POLICY_TOML)
    with pytest.raises(CopywardError, match="“default” does not permit"):
        resolve_options(policy="acme", endpoint="cloud", **judge_options)


@pytest.mark.parametrize(
    ("options_type", "option", "expected_message"),
    [
        (CheckOptions, {"threshold": 1.0}, "from 0 to 0.99"),
        (CheckOptions, {"threshold": float("nan")}, "from 0 to 0.99"),
        (CheckOptions, {"on_name": "allow"}, "block, rewrite, report"),
        (SamplingOptions, {"max_tries": 0}, "from 1 to 12"),
    ],
)
def test_out_of_range_option_raises(options_type, option, expected_message):
    with pytest.raises(CopywardError, match=expected_message):
        options_type(**option)
