"""Check `convert --for vllm` and `--for sglang` against those engines' own loaders.

Each conversion is written with no `--for`. bloomery must warn of exactly those that an engine fails
to load, and `--for` must refuse them. What `--for` then picks must load. Exits 1 otherwise.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from oracle.folder import fresh, read_json
from serving.cases import CALIBRATED, CHAINS, EDITS, FIXTURES, SOURCES, edit, make_source

ENGINES = {"vllm": "vLLM", "sglang": "SGLang"}
# The engine takes the checkpoint, but not on the GPU that it was told of.
OTHER_GPU = "use Blackwell and above"
# vLLM could not import its own model, which says nothing of the checkpoint.
NOT_INSTALLED = "failed to be inspected"

# bloomery says that it does not know, and so claims nothing.
UNCHECKED = "`--for` checks the format, but not"


@dataclass(frozen=True)
class Claim:
    """What bloomery says of one output in one engine."""

    name: str
    engine: str
    folder: Path
    loads: bool


@dataclass(frozen=True)
class Bloomery:
    binary: Path
    work: Path

    def convert(self, source: Path, out: Path, words: list[str]) -> bool:
        """Whether it converts, and does not refuse in an engine's name."""
        command: list[str | Path] = [self.binary, "convert", source, out, "--no-verify", *words]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode != 0 and "would not load this" not in done.stderr:
            sys.exit(f"bloomery convert {source} {' '.join(words)} failed:\n{done.stderr}")
        return done.returncode == 0

    def source(self, name: str) -> Path:
        folder = self.work / name
        if name in SOURCES and not folder.exists():
            make_source(name, folder)
        elif name in EDITS and not folder.exists():
            options = "--to gptq --quantize W4A16 --group-size 64"
            self.convert(self.source(EDITS[name][0]), folder, options.split())
            edit(name, folder)
        return folder if folder.exists() else FIXTURES / name

    def claims(self, number: int, name: str, chain: tuple[str, ...]) -> list[Claim]:
        source = out = self.source(chain[0])
        for index, step in enumerate(chain[1:]):
            source, out = out, self.work / f"{number}-{index}"
            words = ["--to", *step.split()]
            self.convert(source, out, words)
        if "--for" in words:  # It was written for another engine. See what the two make of it.
            source, out, words = out, self.work / f"{number}-again", words[:2]
            self.convert(source, out, words)
        warnings = read_json(out / "bloomery.json")["warnings"]
        against = [text.split(" will not load")[0] for text in warnings if " will not load" in text]
        claims = []
        for engine, title in ENGINES.items():
            loads = not any(title in engines for engines in against)
            claims.append(Claim(name, engine, out, loads))
            own = self.work / f"{number}-{engine}"
            # `--for` may spell a format otherwise, and so succeed where the plain output fails.
            if not self.convert(source, own, [*words, "--for", engine]):
                if loads:
                    sys.exit(f"{name}: `--for {engine}` refuses what it does not warn of")
                rest = [word for word in words[2:] if word != "--allow-lossy"]
                self.convert(source, own, [*rest, "--for", engine, "--allow-lossy"])
            if own.exists() and UNCHECKED in str(read_json(own / "bloomery.json")["warnings"]):
                claims.pop()
            elif own.exists() and read_json(own / "config.json") != read_json(out / "config.json"):
                claims.append(Claim(f"{name}, as `--for` writes it", engine, own, True))
            elif own.exists() and not loads:
                sys.exit(f"{name}: `--for {engine}` writes what it warns of")
        return claims


def verdicts(claims: list[Claim], packages: Path, work: Path) -> dict[str, dict[str, str | None]]:
    """Has each engine load its folders, in a process of its own."""
    workers = []
    for engine in ENGINES:
        folders = [claim.folder for claim in claims if claim.engine == engine]
        path = [Path(__file__).parents[1], packages / engine, packages / "engines"]
        settings = {
            "PYTHONPATH": os.pathsep.join(map(str, path)),
            "HF_HUB_OFFLINE": "1",
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_CACHE_ROOT": str(work / "cache"),
            "GLOO_SOCKET_IFNAME": "lo",
        }
        command: list[str | Path] = [
            sys.executable,
            "-m",
            f"serving.in_{engine}",
            work / f"{engine}.json",
            *folders,
        ]
        with (work / f"{engine}.log").open("w") as log:
            workers.append(
                subprocess.Popen(command, env=os.environ | settings, stdout=log, stderr=log)
            )
    statuses = [worker.wait() for worker in workers]
    if any(statuses):
        sys.exit(f"an engine stopped; see the logs in {work}")
    return {engine: json.loads((work / f"{engine}.json").read_text()) for engine in ENGINES}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m serving", description=__doc__)
    parser.add_argument("binary", type=Path, help="the bloomery program")
    parser.add_argument("packages", type=Path, help="where tools/full-check put the engines")
    parser.add_argument("work", type=Path, help="scratch space, which is emptied first")
    parser.add_argument("--only", default="", metavar="REGEX", help="run the cases that match")
    args = parser.parse_args()
    bloomery, claims = Bloomery(args.binary.absolute(), fresh(args.work).absolute()), []
    for number, chain in enumerate(CHAINS):
        name = f"{chain[0]} --to {', then --to '.join(chain[1:])}".replace(f" {CALIBRATED}", "")
        if re.search(args.only, name):
            claims += bloomery.claims(number, name, chain)
    if not claims:
        parser.error("no case matches")

    found = verdicts(claims, args.packages.absolute(), bloomery.work)
    counts = {"loads": 0, "refused": 0, "skipped": 0, "FAILED": 0}
    for claim in claims:
        error = found[claim.engine][str(claim.folder)]
        if error and OTHER_GPU in error:
            status = "skipped"
        elif claim.loads != (error is None) or NOT_INSTALLED in (error or ""):
            status, error = "FAILED", f"{error or 'it loads'} (in {claim.folder})"
        else:
            status = "loads" if claim.loads else "refused"
        counts[status] += 1
        print(
            f"{status:8}{ENGINES[claim.engine]}: {claim.name}{f': {error:.240}' if error else ''}"
        )
    print(", ".join(f"{count} {status}" for status, count in counts.items()))
    return 1 if counts["FAILED"] else 0


if __name__ == "__main__":
    sys.exit(main())
