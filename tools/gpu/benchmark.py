"""Times bloomery beside transformers, and holds the rates against the targets for an H100."""

import json
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from gpu.model import Shape
from gpu.runner import Row, Runner, Status, attempt

PREFILL, DECODE, COPY = "prefill_tokens_per_s", "decode_tokens_per_s", "copy_bytes_per_s"
BASELINE = "transformers bf16"
Rates = dict[str, dict[str, float]]


def make_models(runner: Runner, shape: str, scratch: Path) -> tuple[Status, str]:
    # Some 20 GB are not worth writing unless a small model runs.
    llama = runner.staging / "fixtures" / "llama"
    runner.output([runner.staging / "bloomery", "run", llama, "--device=cuda", "--ids=1", "-n1"])
    runner.output([sys.executable, "-B", "-m", "gpu.model", shape, scratch])
    return Status.OK, f"{shape}, in bf16 and W4A16"


def targets(shape: Shape, scratch: Path) -> list[tuple[str, float, Callable[[Rates], float]]]:
    """Each target's name, its least ratio, and how to work the ratio out."""

    def bandwidth(rates: Rates, name: str) -> float:
        # A step reads every stored weight but the embedding. The cache and padding do not count.
        stored = sum(file.stat().st_size for file in (scratch / name).glob("*.safetensors"))
        read = (stored - shape.embedding_bytes()) * rates[f"bloomery {name}"][DECODE]
        return read / rates[BASELINE][COPY]

    def speedup(rates: Rates, key: str) -> float:
        return rates["bloomery bf16"][key] / rates[BASELINE][key]

    return [
        ("bf16 decode / copy bandwidth", 0.75, lambda rates: bandwidth(rates, "bf16")),
        ("W4A16 decode / copy bandwidth", 0.60, lambda rates: bandwidth(rates, "W4A16")),
        ("bf16 decode / transformers", 3.0, lambda rates: speedup(rates, DECODE)),
        ("bf16 prefill / transformers", 0.60, lambda rates: speedup(rates, PREFILL)),
    ]


def run(runner: Runner, shape: Shape, scratch: Path, rehearsal: bool) -> list[Row]:
    rates: Rates = {}
    prompt, steps = str(shape.prompt_tokens), str(shape.decode_tokens)

    def measure(name: str, command: list[str | Path], limit: float) -> tuple[Status, str]:
        found = json.loads(runner.output(command, limit))
        detail = f"prefill {found[PREFILL]:.0f} tokens/s, decode {found[DECODE]:.1f} tokens/s"
        if COPY in found:
            detail += f"; copy {found[COPY] / 1e9:.0f} GB/s"
        rates[name] = found
        return Status.OK, "it runs; a rehearsal gives no rates" if rehearsal else detail

    rows = []
    for folder in ("bf16", "W4A16"):
        name = f"bloomery {folder}"
        bench: list[str | Path] = [runner.staging / "bloomery", "bench", scratch / folder]
        bench += ["--device", "cuda", "-p", prompt, "-n", steps, "--json"]
        rows.append(attempt(name, measure, name, bench, 70))
    if find_spec("torch") and find_spec("transformers"):
        baseline: list[str | Path] = [sys.executable, "-B", "-m", "gpu.baseline"]
        baseline += [scratch / "bf16", "cpu" if rehearsal else "cuda", prompt, steps]
        rows.append(attempt(BASELINE, measure, BASELINE, baseline, 150))
    else:
        rows.append(Row(BASELINE, Status.SKIPPED, "torch or transformers is not installed"))

    for name, least, ratio_of in targets(shape, scratch):
        try:
            ratio = ratio_of(rates)
        except KeyError as missing:
            rows.append(Row(name, Status.SKIPPED, f"needs the rates of {missing}"))
            continue
        if rehearsal:
            rows.append(Row(name, Status.SKIPPED, "needs a real GPU"))
        else:
            status = Status.OK if ratio >= least else Status.MISSED
            rows.append(Row(name, status, f"{ratio:.2f}; the target on an H100 is {least:.2f}"))
    return rows
