"""Runs `bloomery diff` on each pair of traces, and holds the results against the targets."""

import json
import shlex
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

CASE, SKIPPED = "case.json", "skipped.txt"
REFERENCE, HEALTHY = "reference.safetensors", "healthy.safetensors"
MIN_ARCHITECTURES = 100
MIN_PERCENT = 95
AGREE, DIVERGE = 0, 1


def layer_of(name: str) -> int | None:
    """The first number in a path. bloomery may respell the rest."""
    return next((int(part) for part in name.split(".") if part.isdecimal()), None)


@dataclass(frozen=True)
class Run:
    # The damaged weight, or None for a healthy run.
    weight: str | None
    status: int
    # The first finding's stage, or the error.
    said: str = ""

    def right(self) -> bool:
        if self.weight is None:
            return self.status == AGREE
        return self.status == DIVERGE and layer_of(self.said) == layer_of(self.weight)

    def outcome(self) -> str:
        outcomes = {AGREE: "agrees", DIVERGE: f"diverges at {self.said}"}
        return outcomes.get(self.status, f"exits {self.status}, {self.said}")


def diff(command: list[str], weight: str | None) -> Run:
    done = subprocess.run([*command, "--json"], capture_output=True, text=True, check=False)
    said = done.stderr.strip().partition("\n")[0]
    if done.returncode == DIVERGE:
        said = json.loads(done.stdout)["findings"][0]["stage"]
    return Run(weight, done.returncode, said)


def runs_in(bloomery: Path, folder: Path) -> Iterator[Run]:
    faults = json.loads((folder / CASE).read_text())["faults"]
    for file, weight in [(HEALTHY, None), *((fault["file"], fault["weight"]) for fault in faults)]:
        command = [str(bloomery), "diff", str(folder / REFERENCE), str(folder / file)]
        run = diff(command, weight)
        if not run.right():
            what = Path(file).stem + (f" {weight}" if weight else "")
            print(f"MISS {folder.name}, {what}: {run.outcome()}: {shlex.join(command)}", flush=True)
        yield run


def targets(runs: Sequence[Run]) -> list[tuple[str, bool]]:
    """Each target's line, and whether it is met."""
    healthy = [run for run in runs if run.weight is None]
    faulty = [run for run in runs if run.weight is not None]
    passed = sum(run.status == AGREE for run in faulty)
    lines = [(f"faults that agree: {passed} of {len(faulty)}, target 0", passed == 0)]
    for title, group in (
        ("faults in the right layer", faulty),
        ("healthy runs that agree", healthy),
    ):
        right = sum(run.right() for run in group)
        met = bool(group) and 100 * right >= MIN_PERCENT * len(group)
        lines.append((f"{title}: {right} of {len(group)}, target {MIN_PERCENT}%", met))
    return lines


def score(bloomery: Path, out: Path, only: Sequence[str] | None) -> int:
    folders = sorted(case.parent for case in out.glob(f"*/{CASE}"))
    folders = [folder for folder in folders if not only or folder.name in only]
    if not folders:
        print(f"error: {out} holds no such traces: run `make` first", file=sys.stderr)
        return 2
    lines = targets([run for folder in folders for run in runs_in(bloomery, folder)])
    if not only:
        skipped = sorted(file.parent.name for file in out.glob(f"*/{SKIPPED}"))
        if skipped:
            print(f"SKIPPED, as they do not build or run: {', '.join(skipped)}")
        enough = len(folders) >= MIN_ARCHITECTURES
        lines.insert(0, (f"architectures: {len(folders)}, target {MIN_ARCHITECTURES}", enough))
    for line, met in lines:
        print(f"{'ok' if met else 'FAILED':6} {line}")
    return 0 if all(met for _, met in lines) else 1
