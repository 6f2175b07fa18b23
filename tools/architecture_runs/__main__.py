"""Score `bloomery diff` on traces of tiny random models of every causal LM in transformers.

`make` needs PyTorch. For each architecture it writes an f32 reference, a healthy bf16 run and two
faulty ones, all with bare forward hooks. `score` needs only bloomery, and exits 1 on a missed
target.
"""

import argparse
import os
import sys
from pathlib import Path

from architecture_runs.score import score


def main() -> int:
    parser = argparse.ArgumentParser(prog="tools/architectures", description=__doc__)
    modes = parser.add_subparsers(dest="mode", required=True)
    making = modes.add_parser("make", help="write the traces")
    making.add_argument("--seed", type=int, default=0, help="picks weights, tokens and faults")
    scoring = modes.add_parser("score", help="diff the traces")
    scoring.add_argument("bloomery", type=Path)
    for mode in (making, scoring):
        mode.add_argument("folder", type=Path, help="holds a folder for each architecture")
        mode.add_argument("--only", nargs="+", metavar="MODEL_TYPE", help="such as llama mamba")
    args = parser.parse_args()
    if args.mode == "score":
        return score(args.bloomery, args.folder, args.only)

    # Some default configs name a backbone on the hub.
    os.environ["HF_HUB_OFFLINE"] = "1"
    from architecture_runs.make import make

    return make(args.folder, args.seed, args.only)


if __name__ == "__main__":
    sys.exit(main())
