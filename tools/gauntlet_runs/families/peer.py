"""Compares the native replay with the replay by PyTorch, on the same faults."""

import os
from collections import Counter
from dataclasses import asdict
from pathlib import Path

import bloomery
from gauntlet_runs import score
from gauntlet_runs.families.running import stages_of
from oracle.folder import Json


def by_torch(words: list[str], case: Json) -> score.Run:
    """This process answers the replays, so PyTorch is loaded once."""
    try:
        report = bloomery.diff(*words[2:], "--replay=torch")
    except bloomery.DiffError as error:
        return score.Run(case, {"error": str(error).partition("\n")[0]})
    findings = [
        {"stage": stages_of(finding.stage)[0], "cause": finding.cause and asdict(finding.cause)}
        for finding in report.findings
    ]
    return score.Run(case, {"findings": findings})


def compare(program: Path, folder: Path, cases: list[Json]) -> str:
    os.environ["PATH"] = f"{program.parent}{os.pathsep}{os.environ['PATH']}"
    counts: Counter[str] = Counter()
    for case in cases:
        words = score.command(program, folder, case)
        native, peer = score.Run(case, score.diff(words)), by_torch(words, case)
        holds = {"the same verdict": bool(native.findings) == bool(peer.findings)}
        for name, run in (("native", native), ("torch", peer)):
            holds |= {f"{name} placed right": run.placed, f"{name} right cause": run.right_cause}
            if misses := run.misses():
                print(f"{name}: {run.title()}: {'; '.join(misses)}", flush=True)
        counts.update({claim: int(is_true) for claim, is_true in holds.items()})
    rows = ([claim, f"{count} of {len(cases)}"] for claim, count in counts.items())
    return score.table(["clear faults", "runs"], rows)
