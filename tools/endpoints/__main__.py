"""Exits 1 unless each healthy server agrees, and each fault is the one finding, and named."""

import argparse
import importlib
import sys
from pathlib import Path

from endpoints.runner import Runner

# Those of `planted` need PyTorch, and `formats` also vLLM and SGLang.
PARTS = {
    "llama-server": ("stock", "check_llama_server"),
    "prompts": ("stock", "check_prompts"),
    "ollama": ("stock", "check_ollama"),
    "servers": ("planted", "check_servers"),
    "torch": ("planted", "check_torch"),
    "formats": ("planted", "check_formats"),
    "rollouts": ("planted", "check_rollouts"),
    "smallest": ("planted", "find_smallest"),
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="endpoints", description=__doc__)
    for name in ("bloomery", "model", "folder"):
        parser.add_argument(name, type=Path)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--llama-cpp", type=Path, help="the folder of its programs")
    parser.add_argument("--ollama", type=Path, help="the ollama program")
    parser.add_argument("--only", default="", metavar="REGEX", help="such as servers/theta")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    runner = Runner(args.bloomery, args.model, args.folder, args.llama_cpp, args.ollama, args.only)
    for module, function in map(PARTS.__getitem__, args.parts):
        getattr(importlib.import_module(f"endpoints.{module}"), function)(runner)
    print(f"{sum(runner.results)} of {len(runner.results)} runs have the right verdict")
    return 0 if runner.results and all(runner.results) else 1


if __name__ == "__main__":
    sys.exit(main())
