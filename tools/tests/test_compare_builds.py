"""tools/compare-builds, on scripts that stand in for two builds."""

import json
import os
import subprocess
from pathlib import Path

import pytest

TOOL = Path(__file__).resolve().parents[1] / "compare-builds"
REPORT = {"id": "rope-theta", "error_share": 0.5, "seconds": 1, "fix": "model.norm is 4% off"}


def build(folder, status=0, written="bytes", **changes):
    folder.mkdir()
    report = json.dumps(REPORT | changes)
    script = f"#!/bin/sh\necho {written} >out\necho '{report}'\nexit {status}\n"
    (folder / "bloomery").write_text(script)
    (folder / "bloomery").chmod(0o755)
    return folder


def compare(folder, only="dumps/own-names", **new):
    builds = [build(folder / "old"), build(folder / "new", **new)]
    command = [TOOL, *builds, "--only", only, "--cache", folder / "cache"]
    environment = os.environ | {"BLOOMERY_CORPUS": ""}
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def test_times_may_differ(tmp_path):
    done = compare(tmp_path, seconds=2)
    assert done.returncode == 0 and "SAME RESULTS" in done.stdout


def test_new_wording_is_listed_and_passes(tmp_path):
    done = compare(tmp_path, fix="the error of model.norm is 4%")
    assert done.returncode == 0 and "the error of model.norm" in done.stdout


@pytest.mark.parametrize(
    "new",
    [
        {"status": 1},
        {"written": "others"},
        {"id": "rope-scaling"},
        {"error_share": 0.5000001},
        {"another_field": None},
        {"fix": "model.norm is 5% off"},
        {"fix": "lm_head is 4% off"},
    ],
)
def test_any_other_difference_fails(tmp_path, new):
    done = compare(tmp_path, **new)
    assert done.returncode == 1 and "DIFFERENT" in done.stdout


def test_comparing_nothing_is_an_error(tmp_path):
    assert compare(tmp_path, only="no such job").returncode == 2
