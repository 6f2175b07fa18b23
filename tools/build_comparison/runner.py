"""Runs a job's commands with one build, and keeps what does not depend on time or place."""

import gzip
import hashlib
import json
import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from build_comparison import inputs

# A command's `exit` code, its JSON `report`, and the `files` that it wrote.
Result = dict[str, Any]

# Fields that hold a time, or the program's version.
VARYING = re.compile(r".*_per_s|(prefill|decode)_range|latency_s|seconds|bloomery")
TIMEOUT_S = 900
# The cache knows a larger input by its size and date, as hashing it would take longer than a diff.
MAX_HASHED_BYTES = 4 << 20


@dataclass(frozen=True)
class Job:
    """Commands that run in turn in one empty folder, so that each can read what the last wrote."""

    name: str
    commands: list[list[str]]
    # Writes further inputs into that folder.
    prepare: Callable[[Path], object] | None = None
    skip_unknown_family: bool = False
    # A gauntlet's case, which says what the report should find.
    truth: dict[str, Any] | None = None


def sha256(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def files_in(path: Path) -> list[Path]:
    return [path] if path.is_file() else sorted(p for p in path.rglob("*") if p.is_file())


def without_times(value: Any) -> Any:
    if isinstance(value, dict):
        return {k: None if VARYING.fullmatch(k) else without_times(v) for k, v in value.items()}
    return [without_times(item) for item in value] if isinstance(value, list) else value


@dataclass(frozen=True)
class Build:
    program: Path
    input_folders: list[Path]

    def without_paths(self, text: str) -> str:
        for folder in sorted(self.input_folders, reverse=True):
            text = text.replace(str(folder), folder.name)
        return text.replace(str(self.program), "bloomery")

    def parse(self, text: str, scratch: Path) -> Any:
        return without_times(json.loads(self.without_paths(text.replace(str(scratch), "."))))

    def run(self, job: Job) -> list[Result]:
        with tempfile.TemporaryDirectory() as name:
            scratch = Path(name).resolve()
            if job.prepare:
                job.prepare(scratch)
            seen = set(scratch.iterdir())
            results = []
            for words in job.commands:
                result = self.call(words, scratch)
                written = sorted(set(scratch.iterdir()) - seen)
                seen.update(written)
                result["files"] = {
                    str(file.relative_to(scratch)): self.contents(file, scratch)
                    for path in written
                    for file in files_in(path)
                }
                results.append(result)
            return results

    def call(self, words: list[str], scratch: Path) -> Result:
        command = [str(self.program), *words, "--json", "--threads=1"]
        try:
            done = subprocess.run(
                command, cwd=scratch, capture_output=True, text=True, timeout=TIMEOUT_S, check=False
            )
        except subprocess.TimeoutExpired:
            return {"exit": "timeout", "report": {"error": f"no answer in {TIMEOUT_S} s"}}
        try:
            report = self.parse(done.stdout, scratch)
        except json.JSONDecodeError:
            report = {"stdout": done.stdout, "error": self.without_paths(done.stderr)}
        return {"exit": done.returncode, "report": report}

    def contents(self, file: Path, scratch: Path) -> Any:
        """A conversion's record holds paths and sentences, so it is compared as a report is."""
        if file.name.endswith("bloomery.json"):
            return self.parse(file.read_text(encoding="utf-8"), scratch)
        return sha256(file)


@cache
def fingerprint(path: Path) -> str:
    """Changes when an input does. A copy in another checkout has the same one."""
    parts = []
    for file in files_in(path):
        stat = file.stat()
        large = stat.st_size > MAX_HASHED_BYTES
        identity = f"{stat.st_size} {stat.st_mtime_ns}" if large else sha256(file)
        parts.append(f"{file.relative_to(path)} {identity}")
    return "\n".join(parts)


class Cache:
    """One build's results, under a hash of the program, the commands and the paths they name."""

    def __init__(self, folder: Path, build: Build) -> None:
        self.folder = folder / sha256(build.program)[:16]
        self.folder.mkdir(parents=True, exist_ok=True)
        self.build = build

    def file_of(self, job: Job) -> Path:
        paths = [Path(word) for words in job.commands for word in words if word.startswith("/")]
        key = [self.build.without_paths(str(job.commands)), *map(fingerprint, dict.fromkeys(paths))]
        if job.prepare:
            key.append(fingerprint(Path(inputs.__file__)))
        digest = hashlib.sha256("\n".join(key).encode()).hexdigest()[:16]
        return self.folder / f"{job.name.replace('/', '--')}.{digest}.json.gz"

    def results(self, job: Job) -> list[Result]:
        file = self.file_of(job)
        if file.exists():
            return list(json.loads(gzip.decompress(file.read_bytes())))
        results = self.build.run(job)
        # A timeout or a signal says more about the machine than about the build.
        if all(result["exit"] in (0, 1, 2) for result in results):
            partial = file.with_suffix(f".partial-{os.getpid()}")
            partial.write_bytes(gzip.compress(json.dumps(results).encode(), compresslevel=1))
            partial.replace(file)
        return results
