"""Holds the results of the replays by PyTorch against their targets."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

HEALTHY, RESULTS = "healthy", "results.json"
MIN_ARCHITECTURES = 150
MIN_AGREEING, MIN_PLACED, MIN_NAMED = 98, 98, 90


@dataclass(frozen=True)
class Result:
    model_type: str
    # `healthy`, or the kind of fault.
    kind: str
    said: str
    agrees: bool
    # A run that bloomery refused counts as a clear fault that it missed.
    clear: bool = True
    placed: bool = False
    named: bool = False
    # Whether a cause is confirmed that is not the planted one.
    misnamed: bool = False
    truth: str = ""

    def miss(self) -> str | None:
        if self.kind == HEALTHY:
            problem = None if self.agrees else "ACCUSED"
        elif self.misnamed:
            problem = "MISNAMED"
        elif self.clear and not (self.placed and self.named):
            problem = "UNNAMED" if self.placed else "MISPLACED"
        else:
            problem = None
        return problem and f"{problem} {self.model_type}, {self.kind} {self.truth}: {self.said}"


def targets(results: Sequence[Result]) -> list[tuple[str, bool]]:
    """Each target's line, and whether it is met."""
    healthy = [result for result in results if result.kind == HEALTHY]
    clear = [result for result in results if result.kind != HEALTHY and result.clear]
    accused = sum(result.misnamed for result in healthy)
    lines = [(f"healthy runs with a confirmed cause: {accused}, target 0", accused == 0)]
    for title, right, group, least in (
        ("healthy runs that agree", sum(r.agrees for r in healthy), healthy, MIN_AGREEING),
        ("clear faults placed, as one finding", sum(r.placed for r in clear), clear, MIN_PLACED),
        ("clear faults named", sum(r.named for r in clear), clear, MIN_NAMED),
    ):
        met = bool(group) and 100 * right >= least * len(group)
        lines.append((f"{title}: {right} of {len(group)}, target {least}%", met))
    return lines


def score(out: Path, only: Sequence[str] | None) -> int:
    files = [
        file for file in sorted(out.glob(f"*/{RESULTS}")) if not only or file.parent.name in only
    ]
    results = [Result(**each) for file in files for each in json.loads(file.read_text())]
    lines, wanted = targets(results), len(only) if only else MIN_ARCHITECTURES
    lines.insert(0, (f"architectures: {len(files)}, target {wanted}", len(files) >= wanted))
    faulty = [result for result in results if result.kind != HEALTHY]
    clear = [result for result in faulty if result.clear]
    for kind, count in Counter(result.kind for result in clear).items():
        own = [result for result in clear if result.kind == kind]
        placed, named = sum(r.placed for r in own), sum(r.named for r in own)
        print(f"{kind:12} {count} clear, {placed} placed, {named} named")
    print(f"clear faults that agree: {sum(result.agrees for result in clear)}")
    print(
        f"faults with a wrong confirmed cause: {sum(r.misnamed for r in faulty)} of {len(faulty)}"
    )
    for line, met in lines:
        print(f"{'ok' if met else 'FAILED':6} {line}")
    return 0 if all(met for _, met in lines) else 1
