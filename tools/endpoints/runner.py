"""Runs one diff, and says whether its verdict is the expected one."""

import json
import re
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class Runner:
    bloomery: Path
    model: Path
    folder: Path
    llama_cpp: Path | None
    ollama: Path | None
    only: str
    results: list[bool] = field(default_factory=list)

    def wants(self, name: str) -> bool:
        return bool(re.search(self.only, name))

    def run(self, *arguments: str | Path) -> None:
        subprocess.run([self.bloomery, *arguments], check=True, capture_output=True)

    def diff(self, *arguments: str | Path, model: Path | None = None) -> dict[str, Any]:
        command: list[str | Path] = [
            self.bloomery,
            "diff",
            model or self.model,
            "--json",
            "--python",
            sys.executable,
        ]
        done = subprocess.run([*command, *arguments], capture_output=True, text=True, check=False)
        return dict(json.loads(done.stdout or json.dumps({"error": done.stderr})))

    def check(
        self, name: str, expected: str | None, *arguments: str | Path, model: Path | None = None
    ) -> None:
        """`expected` is a pattern for the findings, as `said` writes them. None must agree."""
        if str(arguments[0]).startswith("http"):
            arguments += ("--save", self.folder / f"{name.replace('/', '-')}.json")
        started = time.monotonic()
        report = self.diff(*arguments, model=model)
        seconds, text = time.monotonic() - started, said(report)
        is_right = report.get("verdict") == ("diverge" if expected else "agree")
        is_right &= bool(re.fullmatch(expected or ".*", text))
        print(f"{'ok' if is_right else 'FAILED':6} {name}, {seconds:.0f} s: {text}", flush=True)
        self.results.append(is_right)


def said(report: dict[str, Any]) -> str:
    """The findings, with a line for each, or else what an agreement rests on."""
    if "error" in report:
        return f"error: {report['error']}"

    def line(finding: dict[str, Any]) -> str:
        cause = finding["cause"]
        named = cause and f"{cause['id']}{'' if cause['confirmed'] else '?'}: {cause['detail']}"
        return f"{named or finding['stage']}; {finding['evidence']}"

    if report["findings"]:
        return "\n       ".join(map(line, report["findings"]))
    used = max(stage["error"] / stage["limit"] for stage in report["stages"])
    kl = f", KL {report['logits']['kl']:.2g}" if report["logits"] else ""
    return "; ".join(
        [f"agree at {used:.2f} of a limit{kl}", *(h["detail"] for h in report["healthy"])]
    )
