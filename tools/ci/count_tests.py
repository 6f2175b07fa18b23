"""Fail if a Rust test ran in no part of a check, unless a list says what it needs.

The output of `cargo test -- --list` comes on stdin, with cargo's stderr merged in.
"""

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path

FULL_CHECK = "full-check"
NEEDS = {FULL_CHECK, "corpus", "gpu"}
# Cargo names each target before its tests: `Running tests/cli/main.rs (target/deps/cli-0a1b)`.
TARGET = re.compile(r"\s*(?:Running .*/(\w+)-[0-9a-f]+\)|Doc-tests (\w+))$")
LISTED = re.compile(r"(.+): test$")
# A test that failed has run too. It fails its own part.
STARTED = re.compile(r"test (.+?)(?: - should panic| - compile(?: fail)?)? \.\.\. (?!ignored)")


def tests_in(output: str, pattern: re.Pattern[str]) -> Iterator[str]:
    """Gives `TARGET NAME` for each line that matches."""
    target = None
    for line in output.splitlines():
        if heading := TARGET.match(line):
            target = heading[1] or heading[2]
        elif target and (test := pattern.match(line)):
            yield f"{target} {test[1]}"


def read_needs(file: Path) -> dict[str, set[str]]:
    needs = {}
    for number, line in enumerate(file.read_text(encoding="utf-8").splitlines(), start=1):
        if not (words := line.partition("#")[0].split()):
            continue
        if len(words) != 3 or not set(words[0].split(",")) <= NEEDS:
            raise ValueError(
                f"{file}:{number}: expected NEEDS TARGET TEST, with needs among {sorted(NEEDS)}"
            )
        needs[" ".join(words[1:])] = set(words[0].split(","))
    return needs


def judge(
    tests: set[str], ran: set[str], needs: dict[str, set[str]], has: set[str]
) -> Iterator[tuple[bool, str]]:
    """Whether each thing worth saying is a failure, and its line."""
    if not tests:
        yield True, "cargo listed no tests"
    for test in sorted(needs.keys() - tests):
        yield True, f"{test} is listed, but there is no such test"
    for test in sorted(tests):
        wanted = needs.get(test, set())
        # The full check adds to CI, and does not repeat it.
        if FULL_CHECK in has and FULL_CHECK not in wanted:
            continue
        lacks = " and ".join(sorted(wanted - has))
        if test in ran and lacks:
            yield True, f"{test} is listed as needing {lacks}, but ran without"
        elif lacks:
            yield False, f"{test} needs {lacks}"
        elif test not in ran:
            yield True, f"{test} ran in no part"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("list", type=Path, help="the tests that may be left out, and their needs")
    parser.add_argument("logs", type=Path, help="the folder with each part's .log")
    parser.add_argument("--has", nargs="*", choices=sorted(NEEDS), default=[], help="needs met")
    args = parser.parse_args()
    try:
        needs = read_needs(args.list)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    tests = set(tests_in(sys.stdin.read(), LISTED))
    logs = (log.read_text(encoding="utf-8", errors="replace") for log in args.logs.glob("*.log"))
    ran = {test for log in logs for test in tests_in(log, STARTED)}

    verdicts = list(judge(tests, ran, needs, set(args.has)))
    for failed, line in sorted(verdicts):
        print(f"{'FAILED' if failed else 'NOT RUN'}: {line}")
    print(f"{len(ran & tests)} of {len(tests)} tests ran")
    if not any(failed for failed, _ in verdicts):
        return 0
    print(f"\nhint: run each test in some part, or correct {args.list}")
    return 1


if __name__ == "__main__":
    sys.exit(main())
