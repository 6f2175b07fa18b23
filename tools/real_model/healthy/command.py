"""Write quantizations, rotations and a fine-tune of a real model by their real producers.

With --check, run bloomery on each, and fail unless the healthy ones pass and the others do not.
What OUT already holds is kept.
"""

import argparse
import sys
from pathlib import Path

from real_model.healthy.catalog import FOLDED, GPT2, SMOLLM2, Output, expectations, outputs
from real_model.healthy.check import check


class Store:
    """The given models, and the folder of what is made from them."""

    def __init__(self, given: dict[str, Path], folder: Path, makers: dict[str, Output]) -> None:
        self.given, self.folder, self.makers = given, folder, makers

    def path(self, name: str) -> Path:
        return self.given.get(name, self.folder / name)

    def provide(self, name: str) -> bool:
        """Makes `name` and its sources if they are missing. False if that needs another option."""
        if name in self.given or self.path(name).exists():
            return True
        name = FOLDED.get(name, name)
        output = self.makers.get(name)
        if output is None or not self.provide(output.source):
            return False
        print(f"writing {self.path(name)}", file=sys.stderr)
        self.folder.mkdir(parents=True, exist_ok=True)
        output.make(self.path(output.source), self.path(name))
        return True


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="SmolLM2-135M-Instruct's folder")
    parser.add_argument("out", type=Path, help="the folder for the checkpoints and traces")
    parser.add_argument("--gpt2", type=Path, help="GPT-2's folder")
    parser.add_argument("--llama-cpp", type=Path, help="the folder of llama.cpp's programs")
    parser.add_argument("--bloomery", type=Path, help="writes the F16 GGUF for llama-quantize")
    parser.add_argument("--check", type=Path, metavar="BLOOMERY", help="check with this program")
    parser.add_argument(
        "--only", default="", help="make and check only the pairs with this text in a name"
    )
    return parser.parse_args()


def main() -> int:
    args = parse_arguments()
    given = {SMOLLM2: args.model.resolve()} | ({GPT2: args.gpt2.resolve()} if args.gpt2 else {})
    store = Store(given, args.out, outputs(args.bloomery or args.check, args.llama_cpp))
    ready = []
    for expected in expectations():
        if not any(args.only in name for name in expected.names()):
            continue
        if all(store.provide(name) for name in reversed(expected.names())):
            ready.append(expected)
        else:
            needs = "--llama-cpp and --bloomery" if expected.engine.endswith(".gguf") else "--gpt2"
            print(f"SKIPPED {' '.join(expected.names())}: it needs {needs}")
    if not ready:
        print(f"error: nothing can be made for --only {args.only!r}", file=sys.stderr)
        return 2
    if not args.check:
        return 0
    met = [check(args.check, expected, store.path) for expected in ready]
    print(f"{sum(met)} of {len(met)} checks passed")
    return 0 if all(met) else 1
