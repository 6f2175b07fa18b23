"""Decides whether a scored gauntlet passes."""

from collections.abc import Iterator

from gauntlet_runs.score import Run, stem, suite_of

RIGHT_CAUSE_TARGET = 0.9
# Clear faults that `diff` reports as agreement, by their folders' names.
KNOWN_MISSES: set[str] = set()


def is_known_miss(run: Run) -> bool:
    """Only agreement is excused. An error, or a finding in the wrong place, is a new miss."""
    return run.name in KNOWN_MISSES and run.clear and run.report.get("verdict") == "agree"


def stale_entries(runs: list[Run]) -> Iterator[str]:
    by_stem = {stem(suite_of(run.case), run.case["seed"]): run for run in runs}
    for name in sorted(KNOWN_MISSES):
        run = next((run for start, run in by_stem.items() if name.startswith(f"{start}-")), None)
        if run and run.name != name:
            yield f"{name} is a known miss, but that seed now gives {run.name}"
        elif run and (run.placed or not run.clear):
            yield f"{name} is no longer a miss: remove it from KNOWN_MISSES"


def failures(runs: list[Run]) -> list[str]:
    named = [run for run in runs if run.clear and run.known]
    wrongly_named = [run for run in named if not run.right_cause]
    enough_named = len(named) - len(wrongly_named) >= RIGHT_CAUSE_TARGET * len(named)
    offenders = {
        "every run gives a report": [run for run in runs if "error" in run.report],
        "every clear fault is placed right": [
            run for run in runs if run.clear and not run.placed and not is_known_miss(run)
        ],
        f"{RIGHT_CAUSE_TARGET:.0%} of clear faults get the right cause": (
            [] if enough_named else wrongly_named
        ),
        "no wrong cause is confirmed": [run for run in runs if run.wrong_causes],
        "a fault with several readers is one finding": [r for r in runs if r.wrongly_split],
        "no healthy run diverges": [run for run in runs if run.findings and not run.faulty],
    }
    missed = [
        f'the target "{target}" is missed by {", ".join(run.name for run in some)}'
        for target, some in offenders.items()
        if some
    ]
    return [*missed, *stale_entries(runs)]


def text(runs: list[Run]) -> str:
    known = [f"KNOWN MISS: {run.name}" for run in runs if is_known_miss(run)]
    failed = [f"FAILED: {failure}" for failure in failures(runs)]
    return "\n".join(known + (failed or ["Every target is met, apart from any known miss."]))
