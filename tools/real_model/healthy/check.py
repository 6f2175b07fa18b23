"""Runs bloomery, and holds its report against an expectation."""

import json
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

from real_model.healthy.catalog import Expectation

Report = dict[str, Any]


def problems(expected: Expectation, status: int, report: Report) -> list[str]:
    wanted = 0 if expected.passes else 1
    found = [] if status == wanted else [f"exit {status}, expected {wanted}"]
    if expected.healthy and expected.healthy not in healthy_ids(report):
        found.append(f"`{expected.healthy}` is not listed as healthy")
    if expected.cause:
        wrong = [cause for cause in confirmed_causes(report) if cause != expected.cause]
        found += [f"`{cause}` is wrongly confirmed" for cause in wrong]
    return found


def healthy_ids(report: Report) -> list[str]:
    return [difference["id"] for difference in report.get("healthy", [])]


def confirmed_causes(report: Report) -> list[str]:
    causes = [finding.get("cause") for finding in report.get("findings", [])]
    return sorted({cause["id"] for cause in causes if cause and cause["confirmed"]})


def summary(report: Report) -> str:
    said = [report["verdict"]] if "verdict" in report else []
    findings = report.get("findings", [])
    said.append(f"{len(findings)} findings")
    said += [f"first at {finding['stage']}" for finding in findings[:1] if "stage" in finding]
    said += [f"confirmed {cause}" for cause in confirmed_causes(report)]
    return ", ".join([*said, *healthy_ids(report)])


def check(bloomery: Path, expected: Expectation, path_of: Callable[[str], Path]) -> bool:
    """Prints one line, and returns whether the expectation is met."""
    verb = "diff" if expected.reference else "inspect"
    command: list[str | Path] = [bloomery, verb, *map(path_of, expected.names()), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    report: Report = json.loads(done.stdout) if done.returncode in (0, 1) else {}
    said = summary(report) if report else " ".join(done.stderr.split())
    wrong = problems(expected, done.returncode, report)
    line = f"{'FAILED' if wrong else 'ok':6} {verb} {' '.join(expected.names())}: {said}"
    print("; ".join([line, *wrong]), flush=True)
    return not wrong
