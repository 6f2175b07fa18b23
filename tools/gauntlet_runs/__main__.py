"""Plant faults in an independent engine, and score `bloomery diff` on them.

    tools/gauntlet all target/release/bloomery SMOLLM2 target/gauntlet
    tools/gauntlet score target/release/bloomery target/gauntlet --only rope-theta

Exits 1 if a target is missed, apart from the known misses in gauntlet_runs/targets.py, or if one of
those is no longer missed. docs/accuracy.md has the method. PYTHON names the interpreter.
"""

import argparse
import sys
from pathlib import Path

from gauntlet_runs import score, targets

# Every fourth seed is healthy, so this gives 300 faulty runs and 100 healthy ones.
COUNT = 400


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "tools/gauntlet", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    modes = parser.add_subparsers(dest="mode", required=True)
    helps = {
        "bloomery": "the program to score",
        "smollm2": "the folder of SmolLM2-135M-Instruct",
        "folder": "where the cases are kept",
    }

    def mode(name: str, about: str, *positionals: str) -> argparse.ArgumentParser:
        sub = modes.add_parser(name, help=about, description=about)
        for positional in positionals:
            sub.add_argument(positional, type=Path, help=helps[positional])
        return sub

    make = mode("make", "write the cases of a range of seeds", "smollm2", "folder")
    scoring = mode("score", "diff the cases; needs no PyTorch", "bloomery", "folder")
    both = mode("all", "self-check, make and score", "bloomery", "smollm2", "folder")
    mode("gain", "find the smallest gain fault that is seen", "bloomery", "smollm2", "folder")
    mode("self-check", "check the engine against transformers", "smollm2", "folder")
    mode("fixtures", "write the quick part, with tiny models", "folder")
    for sub in (make, both):
        sub.add_argument("--first", type=int, default=0, help="the first seed (default: 0)")
        sub.add_argument("--count", type=int, default=COUNT, help=f"default: {COUNT}")
    scoring.add_argument("--only", nargs="+", metavar="KIND", help="kinds, `healthy` or `faulty`")
    scoring.add_argument("--seed", nargs="+", type=int)
    scoring.add_argument("--model", nargs="+", help="models, or `small` for all but smollm2")
    scoring.add_argument("--reuse", action="store_true", help="read the reports that were kept")
    parser.set_defaults(only=None, seed=None, model=None, reuse=False, smollm2=None)
    args = parser.parse_args()
    if args.smollm2 and not (args.smollm2 / "tokenizer.json").is_file():
        parser.error(f"{args.smollm2} is not a model's folder: it has no tokenizer.json")
    if "bloomery" in args and not args.bloomery.is_file():
        parser.error(f"{args.bloomery} is not a file")
    return args


def is_chosen(case: score.Json, args: argparse.Namespace) -> bool:
    filters = (
        (args.only, {case["kind"], "faulty" if case["faulty"] else "healthy"}),
        (args.seed, {case["seed"]}),
        (args.model, {case["model"], "smollm2" if case["model"] == "smollm2" else "small"}),
    )
    return all(wanted is None or names.intersection(wanted) for wanted, names in filters)


def run_score(args: argparse.Namespace) -> int:
    cases = [case for case in score.read_cases(args.folder) if is_chosen(case, args)]
    if not cases:
        print(f"error: {args.folder} holds no such cases", file=sys.stderr)
        return 2
    runs = score.run_all(args.bloomery.absolute(), args.folder, cases, args.reuse)
    print(f"\n{score.tables(runs)}\n")
    print(targets.text(runs))
    return 1 if targets.failures(runs) else 0


def main() -> int:
    args = parse_arguments()
    if args.mode == "score":
        return run_score(args)

    from gauntlet_runs import cases, fixtures, gain
    from gauntlet_runs.library import Library

    library = Library(args.folder, args.smollm2)
    if args.mode == "fixtures":
        fixtures.write(args.folder)
    if args.mode == "gain":
        print(gain.measure(args.bloomery.absolute(), library))
    if args.mode in ("self-check", "all"):
        from gauntlet_runs import self_check

        if not self_check.passes(library, getattr(args, "first", 0)):
            return 1
    if args.mode in ("make", "all"):
        args.seed = range(args.first, args.first + args.count)
        cases.make(args.seed, library)
    return run_score(args) if args.mode == "all" else 0


if __name__ == "__main__":
    sys.exit(main())
