"""Exits 1 unless each healthy run agrees, and each wrong setting is the one finding, and named."""

import argparse
import json
import re
import subprocess
import sys
import time
from pathlib import Path

from captures.cases import Case, of_model
from captures.exports import Exports

# On SmolLM2, which has 543.
MIN_STAGES = 200


def is_right(bloomery: Path, case: Case) -> bool:
    # Granite stands for the families that PyTorch replays.
    replay = ["--replay=torch"] * case.name.startswith("granite")
    options = ["--json", "--python", sys.executable, *replay]
    command = [bloomery, "diff", case.model, *options, *case.engine()]
    started = time.monotonic()
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    report, seconds = json.loads(done.stdout), time.monotonic() - started
    if "error" in report:
        print(f"FAILED {case.name}: {report['error']}\n{done.stderr[-1000:]}", flush=True)
        return False
    stages = sum(stage["status"] != "unchecked" for stage in report["stages"])
    found = [(each["stage"], each["cause"] or {}, each["evidence"]) for each in report["findings"]]
    named = [cause.get("id") for _, cause, _ in found]
    is_whole = not re.search("light|long", case.name)
    right = named == [case.cause] if case.cause else not named and report["coverage"] == 1
    right &= stages >= MIN_STAGES or not (is_whole and case.name.startswith("smollm2"))
    said = "".join(f"; {stage}: {cause.get('detail', text)}" for stage, cause, text in found[:3])
    verdict = f"{report['verdict']}, {stages} stages, {seconds:.0f} s{said}"
    print(f"{'ok' if right else 'FAILED':6} {case.name}: {verdict}", flush=True)
    return right


def main() -> int:
    parser = argparse.ArgumentParser(prog="captures", description=__doc__)
    for name in ("bloomery", "smollm2", "gpt2", "folder"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the folder of its programs")
    parser.add_argument("--llama-source", type=Path, required=True)
    parser.add_argument("--only", default="", metavar="REGEX", help="such as gpt2/mlx")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    exports = Exports(args.folder, args.bloomery, args.llama_cpp, args.llama_source)
    granite = exports.variant(args.smollm2, "granite")
    models = {"smollm2": args.smollm2, "gpt2": args.gpt2, "granite": granite}
    cases = [case for name, model in models.items() for case in of_model(name, model, exports)]
    results = [is_right(args.bloomery, case) for case in cases if re.search(args.only, case.name)]
    print(f"{sum(results)} of {len(results)} runs have the right verdict")
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
