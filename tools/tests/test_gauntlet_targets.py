"""Which misses fail the gauntlet."""

import pytest

from gauntlet_runs import targets
from gauntlet_runs.score import Run

STAGE = "model.layers.1"
AGREES = {"verdict": "agree", "findings": []}


def finds(stage):
    return {"verdict": "diverge", "findings": [{"stage": stage, "cause": None}]}


def failures(seed, report, kind="unknown", moved=10.0, **fields):
    case = {"seed": seed, "kind": kind, "faulty": True, "moved": {STAGE: moved}} | fields
    return "\n".join(targets.failures([Run(case, report)]))


@pytest.fixture(autouse=True)
def one_known_miss(monkeypatch):
    monkeypatch.setattr(targets, "KNOWN_MISSES", {"000007-unknown"})


def test_a_known_miss_passes():
    assert not failures(7, AGREES)


def test_a_fault_that_is_found_passes():
    assert not failures(8, finds(STAGE))


def test_any_other_miss_fails_by_name():
    assert 'placed right" is missed by 000008-unknown' in failures(8, AGREES)


@pytest.mark.parametrize("report", [finds("model.layers.2"), {"error": "exit 2"}])
def test_a_known_miss_that_goes_wrong_in_another_way_fails(report):
    assert "is missed by 000007-unknown" in failures(7, report)


def test_a_known_miss_that_is_found_fails():
    assert "no longer a miss" in failures(7, finds(STAGE))


def test_a_known_miss_that_became_faint_fails():
    assert "no longer a miss" in failures(7, AGREES, moved=1.0)


def test_a_known_miss_whose_seed_gives_another_case_fails():
    assert "now gives 000007-residual" in failures(7, AGREES, kind="residual")


def test_a_known_miss_does_not_excuse_the_same_seed_of_another_suite():
    assert "is missed by serving-000007-unknown" in failures(7, AGREES, suite="serving")


def test_the_expected_cause_need_not_be_the_kind():
    cause = {"id": "low-rank-update", "confirmed": True}
    report = {"verdict": "diverge", "findings": [{"stage": STAGE, "cause": cause}]}
    assert not failures(8, report, cause="low-rank-update")
    assert "no wrong cause is confirmed" in failures(8, report)


def test_two_findings_fail_only_where_the_case_asks_for_one():
    report = {"verdict": "diverge", "findings": finds(STAGE)["findings"] * 2}
    assert not failures(8, report)
    assert "is one finding" in failures(8, report, one_finding=True)


def test_a_healthy_run_fails_by_a_false_alarm_and_not_by_going_unnamed():
    healthy = {"suite": "serving", "faulty": False, "healthy": "rotation"}
    assert not failures(8, AGREES, **healthy)
    assert "no healthy run diverges" in failures(8, finds(STAGE), **healthy)
