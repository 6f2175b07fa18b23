"""Runs commands against a deadline, and turns what goes wrong into rows of the table."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import ParamSpec, TextIO

P = ParamSpec("P")


class Status(StrEnum):
    OK = "ok"
    FAILED = "FAILED"
    MISSED = "MISSED"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Row:
    name: str
    status: Status
    detail: str


class StepError(Exception):
    """A step gave no result. The message goes in the table."""


class Runner:
    def __init__(self, staging: Path, log: TextIO, deadline: float) -> None:
        self.staging = staging
        self.deadline = deadline
        self._log = log
        self._lock = threading.Lock()
        self._start = time.monotonic()

    def elapsed(self) -> float:
        return time.monotonic() - self._start

    def run(
        self, command: Sequence[str | Path], limit: float = float("inf")
    ) -> subprocess.CompletedProcess[str]:
        """Runs `command` for at most `limit` seconds, and never past the deadline."""
        words = [str(word) for word in command]
        limit = min(limit, self.deadline - self.elapsed())
        if limit <= 0:
            raise StepError("no time was left")
        print(f"[{self.elapsed():3.0f} s] {' '.join(words)}", file=sys.stderr)
        environment = {"BLOOMERY_STAGING": str(self.staging)}
        with subprocess.Popen(
            words,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            env=os.environ | environment,
            start_new_session=True,
        ) as process:
            late = False
            try:
                stdout, stderr = process.communicate(timeout=limit)
            except (subprocess.TimeoutExpired, KeyboardInterrupt) as reason:
                # The whole group, or a test's children would keep the GPU busy.
                os.killpg(process.pid, signal.SIGKILL)
                if isinstance(reason, KeyboardInterrupt):
                    raise
                (stdout, stderr), late = process.communicate(), True
        with self._lock:
            print("$", *words, f"\n{stdout}{stderr}", file=self._log, flush=True)
        if late:
            raise StepError(f"stopped after {limit:.0f} s")
        return subprocess.CompletedProcess(words, process.returncode, stdout, stderr)

    def output(self, command: Sequence[str | Path], limit: float = float("inf")) -> str:
        """The standard output of a command that must succeed."""
        result = self.run(command, limit)
        if result.returncode != 0:
            lines = result.stderr.strip().splitlines()
            reasons = [line for line in lines if line.startswith("error")] or lines[-1:]
            raise StepError(reasons[0] if reasons else f"exit status {result.returncode}")
        return result.stdout


def attempt(
    name: str, step: Callable[P, tuple[Status, str]], *args: P.args, **kwargs: P.kwargs
) -> Row:
    """The row of one step, whether or not the step works."""
    try:
        return Row(name, *step(*args, **kwargs))
    except (StepError, OSError, ValueError, KeyError) as error:
        return Row(name, Status.FAILED, str(error))
