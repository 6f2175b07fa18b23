"""Replays a model that is larger than the memory that it is given.

    python -m real_model.larger_than_memory BLOOMERY OUT

Writes a random OLMo 2 of 5 GiB and its bf16 trace, and diffs them with each process's data limited
to 4 GiB. Exits 1 unless they agree, and both processes' peaks together stay under that cap.
"""

import json
import re
import resource
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch
import transformers
from transformers.initialization import no_init_weights

import bloomery

GIB = 1 << 30
CAP = 4 * GIB
SIZES = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "vocab_size": 65536,
}
TOKENS = 16


def write(folder: Path, trace: Path) -> None:
    torch.manual_seed(0)
    config = transformers.Olmo2Config(**SIZES)
    with no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # Slices of one pool, as drawing each value takes minutes.
    pool = (torch.randn(2 * SIZES["vocab_size"] * SIZES["hidden_size"]) * 0.02).bfloat16()
    for weight in (weight for weight in model.parameters() if weight.ndim == 2):
        start = int(torch.randint(len(pool) // 2, ()))
        weight.data.copy_(pool[start : start + weight.numel()].view_as(weight))
    model.save_pretrained(folder)
    bloomery.trace(model, torch.randint(SIZES["vocab_size"], (TOKENS,)), trace)


def peaks(process: subprocess.Popen[bytes]) -> dict[str, int]:
    """The peak resident bytes of `process` and of its children, once it has ended."""
    found = {}
    while process.poll() is None:
        with suppress(OSError):
            tasks = Path(f"/proc/{process.pid}/task").glob("*/children")
            for pid in [str(process.pid), *(pid for t in tasks for pid in t.read_text().split())]:
                if peak := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text()):
                    found[pid] = 1024 * int(peak[1])
        time.sleep(0.1)
    return found


def main() -> int:
    program, out = sys.argv[1], Path(sys.argv[2])
    folder, trace, report = out / "model", out / "trace.safetensors", out / "report.json"
    write(folder, trace)
    size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    started = time.monotonic()
    with report.open("wb") as output:
        process = subprocess.Popen(
            [program, "diff", folder, trace, "--python", sys.executable, "--json"],
            stdout=output,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP)),
        )
        used = peaks(process)
    seconds = time.monotonic() - started
    shutil.rmtree(folder)
    agrees = process.returncode == 0 and json.loads(report.read_text())["coverage"] == 1
    passed = agrees and len(used) > 1 and sum(used.values()) < CAP < size
    shown = " + ".join(f"{peak / GIB:.2f}" for peak in used.values())
    print(
        f"{'ok' if passed else 'FAILED':6} {size / GIB:.1f} GiB of weights: "
        f"exit {process.returncode} in {seconds:.0f} s, peaks of {shown} GiB"
    )
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
