"""What a command costs. It needs GNU time."""

import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_mib: float
    """The most that was resident, mapped files included."""
    stdout: str


def cost(command: Sequence[str | Path]) -> Cost:
    # A child's peak starts from its parent's, so a small program stands between.
    timed = ["time", "-f", "%M", *command]
    start = time.perf_counter()
    done = subprocess.run(timed, capture_output=True, stdin=subprocess.DEVNULL, check=False)
    seconds = time.perf_counter() - start
    said, complaints = (text.decode(errors="replace") for text in (done.stdout, done.stderr))
    if done.returncode:
        raise RuntimeError(f"{command} exited {done.returncode}: {said[:999]}{complaints[-1500:]}")
    return Cost(seconds, int(complaints.split()[-1]) / 1024, said)
