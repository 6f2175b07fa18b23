"""Runs `bloomery diff` on each case, and holds its reports against the truth."""

import json
import shlex
import subprocess
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Json = dict[str, Any]
CASE, REPORT, MANIFEST = "case.json", "report.json", "manifest.json"
UNKNOWN, LOW_RANK = "unknown", "low-rank-update"
CORE, SERVING, FAMILIES = "core", "serving", "families"
# A fault is clear if it moves a recorded stage by more than this many healthy errors.
CLEAR = 3.0
TIMEOUT_S = 900


def suite_of(case: Json) -> str:
    return str(case.get("suite", CORE))


def stem(suite: str, seed: int) -> str:
    return f"{seed:06}" if suite == CORE else f"{suite}-{seed:06}"


def name_of(case: Json) -> str:
    """Also the name of the case's folder."""
    return f"{stem(suite_of(case), case['seed'])}-{case['kind']}"


@dataclass(frozen=True)
class Run:
    case: Json
    report: Json

    @property
    def name(self) -> str:
        return name_of(self.case)

    @property
    def faulty(self) -> bool:
        return bool(self.case["faulty"])

    @property
    def movement(self) -> float:
        """A fault outside the forward pass touches no stage, and leaves no doubt."""
        return float(max(self.case["moved"].values(), default=float("inf")))

    @property
    def clear(self) -> bool:
        return self.faulty and self.movement > CLEAR

    @property
    def expected_cause(self) -> str:
        """Cases that were written without a `cause` are scored as they would be with one."""
        low_rank = self.case.get("detail", "").startswith("an update of rank")
        return str(self.case.get("cause") or (LOW_RANK if low_rank else self.case["kind"]))

    @property
    def known(self) -> bool:
        return self.faulty and self.expected_cause != UNKNOWN

    @property
    def setup_named(self) -> bool:
        return any(entry["id"] == self.case["healthy"] for entry in self.report.get("healthy", []))

    @property
    def wrongly_split(self) -> bool:
        return bool(self.case.get("one_finding")) and len(self.findings) > 1

    @property
    def findings(self) -> list[Json]:
        return list(self.report.get("findings", []))

    @property
    def cause(self) -> Json:
        return (self.findings[0]["cause"] if self.findings else None) or {}

    def is_right_place(self, stage: str | None) -> bool:
        if stage is None:
            return False
        if self.case["moved"]:
            return stage in self.case["moved"]
        return not stage.startswith(("model.layers.", "model.norm", "lm_head"))

    @property
    def placed(self) -> bool:
        return bool(self.findings) and self.is_right_place(self.findings[0]["stage"])

    @property
    def right_cause(self) -> bool:
        return bool(self.cause.get("id") == self.expected_cause)

    @property
    def among_alternatives(self) -> bool:
        return not self.right_cause and self.expected_cause in self.cause.get("alternatives", [])

    @property
    def wrong_causes(self) -> list[str]:
        causes = (finding["cause"] or {} for finding in self.findings)
        return [
            cause["id"]
            for cause in causes
            if cause.get("confirmed")
            and self.expected_cause not in (cause["id"], *cause.get("alternatives", []))
        ]

    def misses(self) -> list[str]:
        if "error" in self.report:
            return [f"ERROR {self.report['error']}"]
        found = self.findings[0]["stage"] if self.findings else None
        if not self.faulty:
            return [f"FALSE ALARM at {found}"] if found else []
        misses = [f"WRONG CAUSE {id}" for id in dict.fromkeys(self.wrong_causes)]
        if self.clear and not found:
            return ["MISSED"]
        if found and not self.placed:
            right = list(self.case["moved"])[-1:] or ["the input"]
            misses.append(
                f"{'MISPLACED' if self.clear else 'misplaced'} at {found}, not {right[0]}"
            )
        if self.clear and self.known and not self.right_cause:
            also = " (the right one is an alternative)" if self.among_alternatives else ""
            misses.append(f"cause {self.cause.get('id', 'none')}{also}")
        if len(self.findings) > 1:
            misses.append(f"{len(self.findings)} findings")
        return misses

    def title(self) -> str:
        case = self.case
        about = [case[key] for key in ("model", "form", "sides", "dtype", "taps")]
        if case["moved"]:
            about += [f"layer {case['layers']}", f"moved {self.movement:.3g}"]
        if case.get("healthy"):
            about.append(case["setup_detail"] or case["setup"])
        seed = f"{suite_of(case)} {case['seed']}".removeprefix(f"{CORE} ")
        return f"{seed} {case['kind']} [{', '.join(about)}] {case['detail']}".rstrip()


def read_cases(folder: Path) -> list[Json]:
    if (folder / MANIFEST).exists():
        return list(json.loads((folder / MANIFEST).read_bytes())["cases"])
    return [json.loads(file.read_bytes()) for file in sorted(folder.glob(f"*/{CASE}"))]


def command(bloomery: Path, folder: Path, case: Json) -> list[str]:
    """Paths in a case are relative to its gauntlet's folder, and are the only words with a `/`."""
    words = (str(folder / word) if "/" in word else word for word in case["arguments"])
    return [str(bloomery), "diff", *words]


def diff(words: Sequence[str | Path]) -> Json:
    try:
        done = subprocess.run(
            [*words, "--json"], capture_output=True, text=True, timeout=TIMEOUT_S, check=False
        )
    except subprocess.TimeoutExpired:
        return {"error": f"no answer in {TIMEOUT_S} s"}
    if done.returncode not in (0, 1):
        return {"error": f"exit {done.returncode}: {' '.join(done.stderr.split())[-300:]}"}
    report: Json = json.loads(done.stdout)
    if not done.returncode == bool(report["findings"]) == (report["verdict"] == "diverge"):
        return {"error": "the exit status, the verdict and the findings disagree"}
    return report


def run_all(bloomery: Path, folder: Path, cases: list[Json], reuse: bool) -> list[Run]:
    runs = []
    for case in cases:
        words = command(bloomery, folder, case)
        kept = folder / name_of(case) / REPORT
        report = json.loads(kept.read_bytes()) if reuse and kept.exists() else diff(words)
        if kept.with_name(CASE).exists():
            kept.write_text(json.dumps(report, indent=1), encoding="utf-8")
        runs.append(run := Run(case, report))
        if misses := run.misses():
            print(f"{run.title()}: {'; '.join(misses)}  $ {shlex.join(words)}", flush=True)
    return runs


def share(runs: Sequence[Run], holds: Callable[[Run], object]) -> str:
    return f"{sum(bool(holds(run)) for run in runs)} of {len(runs)}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def method_row(name: str, runs: list[Run], first: Callable[[Run], str | None]) -> list[str]:
    clear, faint = ([r for r in runs if r.faulty and r.clear == side] for side in (True, False))
    return [
        name,
        share(clear, first),
        share(clear, lambda run: run.is_right_place(first(run))),
        share(faint, first),
        share([run for run in runs if not run.faulty], first),
    ]


def threshold(rule: str) -> Callable[[Run], str | None]:
    return lambda run: run.case["thresholds"][rule]


def breakdown(runs: list[Run], key: str) -> str:
    rows = []
    for value in sorted({run.case[key] for run in runs}):
        some = [run for run in runs if run.case[key] == value]
        clear = [run for run in some if run.clear]
        rows.append(
            [
                f"`{value}`",
                share(clear, lambda run: run.placed),
                share([run for run in clear if run.known], lambda run: run.right_cause),
                share([run for run in some if not run.faulty], lambda run: run.findings),
            ]
        )
    cells = ([cell.replace("0 of 0", "") for cell in row] for row in rows)
    return table([key, "placed right", "right cause", "false alarms"], cells)


def summary(runs: list[Run]) -> str:
    methods = [method_row("`diff`", runs, lambda r: r.findings[0]["stage"] if r.findings else None)]
    methods += [method_row(rule, runs, threshold(rule)) for rule in runs[0].case["thresholds"]]
    faulty = [run for run in runs if run.faulty]
    known = [run for run in faulty if run.known]
    clear, caught = [run for run in known if run.clear], [run for run in faulty if run.findings]
    causes = [
        ("right cause, of clear faults of a known kind", share(clear, lambda r: r.right_cause)),
        ("and confirmed", share(clear, lambda r: r.right_cause and r.cause["confirmed"])),
        ("right cause only as an alternative", share(clear, lambda r: r.among_alternatives)),
        ("right cause, faint faults included", share(known, lambda r: r.right_cause)),
        ("a wrong confirmed cause, of all faults", share(faulty, lambda r: r.wrong_causes)),
        ("exactly one finding, of faults caught", share(caught, lambda r: len(r.findings) == 1)),
        ("no report", share(runs, lambda r: "error" in r.report)),
    ]
    header = ["method", "clear faults caught", "placed right", "faint faults caught"]
    parts = [table([*header, "false alarms"], methods), table(["`diff`", "runs"], causes)]
    return "\n\n".join(parts)


def setups(runs: list[Run]) -> str:
    """How often the report lists the way that the engine computes under `healthy`."""
    rows = []
    for id in sorted({run.case["healthy"] for run in runs} - {None}):
        some = [run for run in runs if run.case["healthy"] == id]
        healthy, clear = [r for r in some if not r.faulty], [r for r in some if r.clear]
        rows.append(
            [
                f"`{id}`",
                share(healthy, lambda run: run.findings),
                share(healthy, lambda run: run.setup_named),
                share(clear, lambda run: run.placed),
                share([run for run in clear if run.known], lambda run: run.right_cause),
            ]
        )
    return table(["healthy", "false alarms", "named", "faults placed right", "right cause"], rows)


def tables(runs: list[Run]) -> str:
    """The runs are of one suite."""
    breakdowns = [breakdown(runs, key) for key in ("model", "taps", "sides", "kind")]
    if suite_of(runs[0].case) == SERVING:
        breakdowns.append(setups(runs))
    return "\n\n".join([summary(runs), *breakdowns])
