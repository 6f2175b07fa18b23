"""Score bloomery on tiny random models of every causal LM in transformers.

`replay` diffs each model against a healthy bf16 run and faulty ones, through PyTorch. `make` writes
an f32 reference, a healthy bf16 run and two faulty ones, and `score` diffs those with no model.
Only `score` needs no PyTorch. Runs are recorded with bare forward hooks. A missed target is exit 1.
"""

import argparse
import multiprocessing
import os
import sys
from pathlib import Path

from architecture_runs import replay_score
from architecture_runs.score import score

KINDS_OF_FAULT = 10


def replay(args: argparse.Namespace, share: slice) -> None:
    from architecture_runs.replay import replay

    replay(args.folder, args.seed, args.faults, args.only, share)


def main() -> int:
    parser = argparse.ArgumentParser(prog="tools/architectures", description=__doc__)
    modes = parser.add_subparsers(dest="mode", required=True)
    replaying = modes.add_parser("replay", help="diff each model against its runs")
    replaying.add_argument(
        "--faults",
        type=int,
        choices=range(KINDS_OF_FAULT + 1),
        default=KINDS_OF_FAULT,
        metavar="N",
        help="the kinds of fault for each architecture, taken in turn (default: all ten)",
    )
    replaying.add_argument("--jobs", type=int, default=1, help="processes, of one thread each")
    making = modes.add_parser("make", help="write the traces")
    scoring = modes.add_parser("score", help="diff the traces")
    for mode in (replaying, making):
        mode.add_argument("--seed", type=int, default=0, help="picks weights, tokens and faults")
    for mode in (replaying, scoring):
        mode.add_argument("bloomery", type=Path)
    for mode in (replaying, making, scoring):
        mode.add_argument("folder", type=Path, help="holds a folder for each architecture")
        mode.add_argument("--only", nargs="+", metavar="MODEL_TYPE", help="such as llama mamba")
    args = parser.parse_args()
    if args.mode == "score":
        return score(args.bloomery, args.folder, args.only)

    # Some default configs name a backbone on the hub.
    os.environ["HF_HUB_OFFLINE"] = "1"
    if args.mode == "make":
        from architecture_runs.make import make

        return make(args.folder, args.seed, args.only)

    # The module `bloomery` finds the program there.
    os.environ["PATH"] = f"{args.bloomery.resolve().parent}{os.pathsep}{os.environ['PATH']}"
    with multiprocessing.Pool(args.jobs) as pool:
        pool.starmap(replay, [(args, slice(n, None, args.jobs)) for n in range(args.jobs)])
    return replay_score.score(args.folder, args.only)


if __name__ == "__main__":
    sys.exit(main())
