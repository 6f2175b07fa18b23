"""Check that a change to bloomery changes no result.

    tools/compare-builds OLD NEW
    tools/compare-builds OLD NEW --cases target/gauntlet --only '^gauntlet/'

Both builds run on fixtures/, and on the checkpoints in BLOOMERY_CORPUS if it is set. Their exit
codes, JSON reports and written files are compared, leaving out times and paths. A sentence that
changed only in its wording is listed. Any other difference exits 1. NEW is also scored on each
gauntlet. Results are cached, so a build runs each job once.
"""

import argparse
import os
import re
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from build_comparison import jobs
from build_comparison.differences import Differences
from build_comparison.runner import Build, Cache, Job, Result
from gauntlet_runs import score, targets

ROOT = Path(__file__).resolve().parents[2]
UNKNOWN_FAMILY = re.compile(r"model[_ ]type.* is not supported")


def program(argument: str) -> Path:
    path = Path(argument).resolve()
    path = path / "bloomery" if path.is_dir() else path
    if not (path.is_file() and os.access(path, os.X_OK)):
        raise argparse.ArgumentTypeError(f"{path} is not a program")
    return path


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "tools/compare-builds",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("old", type=program, help="a folder with a `bloomery` program, or that")
    parser.add_argument("new", type=program, help="the same, for the build to check")
    parser.add_argument(
        "--cases",
        type=Path,
        action="append",
        default=[],
        metavar="FOLDER",
        help="also diff these: a gauntlet's folder, or one whose README.md has a REF, ENGINE table",
    )
    parser.add_argument(
        "--only", type=re.compile, default="", metavar="REGEX", help="jobs whose name has a match"
    )
    parser.add_argument(
        "--cache",
        type=Path,
        default=ROOT / "target/compare-builds",
        metavar="FOLDER",
        help="where results are kept (default: target/compare-builds)",
    )
    return parser.parse_args()


def all_jobs(case_folders: list[Path]) -> tuple[list[Job], list[Path]]:
    """The jobs, and the folders that they read."""
    fixtures = ROOT / "fixtures"
    corpus = [Path(path).resolve() for path in [os.environ.get("BLOOMERY_CORPUS")] if path]
    saved = [folder.resolve() for folder in case_folders]
    found = list(jobs.of_other_fixtures(fixtures))
    for folder in (fixtures, *corpus):
        found += jobs.of_checkpoints(folder, fixtures / "eval/text.txt")
    for folder in saved:
        found += jobs.of_saved_cases(folder, folder.name)
    return found, [fixtures, *corpus, *saved]


def is_unknown_family(job: Job, results: list[Result]) -> bool:
    error = str(results[0]["report"].get("error"))
    return job.skip_unknown_family and bool(UNKNOWN_FAMILY.search(error))


def main() -> int:
    args = parse_arguments()
    try:
        every, folders = all_jobs(args.cases)
    except (OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    chosen = [job for job in every if args.only.search(job.name)]
    old, new = (Cache(args.cache, Build(side, folders)) for side in (args.old, args.new))
    start = time.monotonic()

    def run_both(job: Job) -> tuple[list[Result], list[Result] | None]:
        before = old.results(job)
        return before, None if is_unknown_family(job, before) else new.results(job)

    differences, exits = Differences(), []
    gauntlets: dict[str, list[score.Run]] = defaultdict(list)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for job, (before, after) in zip(chosen, pool.map(run_both, chosen), strict=True):
            if after is None:
                print(f"skipped {job.name}: OLD does not know its family", flush=True)
                continue
            print(f"[{time.monotonic() - start:3.0f} s] {job.name}", file=sys.stderr)
            for words, was, now in zip(job.commands, before, after, strict=True):
                command = old.build.without_paths(" ".join(words))
                differences.compare(was, now, f"{job.name}: {command}")
                exits.append(was["exit"])
            if job.truth:
                run = score.Run(job.truth, after[0]["report"])
                gauntlets[job.name.rpartition("/")[0]].append(run)
    if not exits:
        print("error: nothing was compared\n\nhint: check --only", file=sys.stderr)
        return 2

    for name, runs in gauntlets.items():
        print(f"== NEW's score on {name}\n{score.summary(runs)}\n\n{targets.text(runs)}")
    print(differences.text())
    tally = ", ".join(f"{exits.count(code)} exit {code}" for code in sorted(set(exits), key=str))
    verdict = "DIFFERENT" if differences.failed else "SAME RESULTS"
    print(f"{verdict}: {len(exits)} commands in {time.monotonic() - start:.0f} s (OLD: {tally})")
    return int(differences.failed)


if __name__ == "__main__":
    sys.exit(main())
