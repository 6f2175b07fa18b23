"""Which reports fail the check of real producers' output."""

from pathlib import Path

from real_model.healthy.catalog import FOLDED, GPT2, SMOLLM2, Expectation, expectations, outputs
from real_model.healthy.check import problems

FINE_TUNE = Expectation("a", "b", passes=False, cause="low-rank-update")


def finds(cause, confirmed):
    return {"findings": [{"cause": None}, {"cause": {"id": cause, "confirmed": confirmed}}]}


def test_an_error_is_not_the_expected_divergence():
    assert problems(FINE_TUNE, 2, {}) == ["exit 2, expected 1"]


def test_only_another_confirmed_cause_fails():
    assert not problems(FINE_TUNE, 1, finds("low-rank-update", True))
    assert not problems(FINE_TUNE, 1, finds("missing-bias", False))
    assert problems(FINE_TUNE, 1, finds("missing-bias", True))


def test_a_rotation_must_be_named():
    rotated = Expectation("a", "b", healthy="rotation")
    assert not problems(rotated, 0, {"healthy": [{"id": "rotation"}]})
    assert problems(rotated, 0, {"healthy": []})


def test_what_is_made_is_what_is_checked():
    checked = {name for expected in expectations() for name in expected.names()}
    assert checked == {*outputs(Path(), Path()), *FOLDED, SMOLLM2, GPT2}
