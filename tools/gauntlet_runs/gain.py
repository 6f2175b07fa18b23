"""Finds by bisection the smallest gain on one projection that `diff` sees in each precision."""

import math
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from gauntlet_runs.codes import Coded
from gauntlet_runs.engine import Engine
from gauntlet_runs.library import FLOAT, REAL, Library
from gauntlet_runs.rounding import EXACT, Rounding
from gauntlet_runs.score import diff, table

STAGE = "model.layers.14.mlp.up_proj"
TOKENS, PREFILL = 40, 36
SMALLEST, LARGEST = 1e-7, 1.0
# The search ends when a gain that is seen lies within this factor of one that is not.
RESOLUTION = 1.1


def smallest(is_seen: Callable[[float], bool]) -> str:
    low, high = SMALLEST, LARGEST
    if is_seen(0.0):
        return "none: the healthy run diverges"
    while high / low > RESOLUTION:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if is_seen(middle) else (middle, high)
    return f"{100 * high:.2g}%" if high < LARGEST else "none up to 100%"


def measure(bloomery: Path, library: Library) -> str:
    source, ids = library.get(REAL, FLOAT), library.prose(REAL)[:TOKENS]
    trace = library.root / "gain.safetensors"

    def seen(gain: float, reference: Path, engine: Path) -> bool:
        report = diff([bloomery, "diff", reference, engine])
        if "error" in report:
            raise RuntimeError(report["error"])
        stages = [finding["stage"] for finding in report["findings"]]
        print(f"gain 1 + {gain:.3g}: {stages or 'agree'}", file=sys.stderr)
        return STAGE in stages if gain else bool(stages)

    def in_engine(dtype: str, gain: float) -> bool:
        # The gain is applied to the accumulator, before the output is rounded.
        engine = Engine(source, Rounding(dtype), PREFILL)
        wide = Engine(source, EXACT, PREFILL).stages[STAGE]
        engine.edits[STAGE] = lambda _, values: wide.compute(values[wide.inputs[0]]) * (1 + gain)
        engine.save(engine.run(ids), trace)
        return seen(gain, source.folder, trace)

    def in_scales(gain: float) -> bool:
        healthy = library.get(REAL, "awq")
        model, weight = healthy.copy(), healthy.weights[f"{STAGE}.weight"]
        assert isinstance(weight, Coded)
        scales = (weight.scales.float() * (1 + gain)).half()
        model.weights[f"{STAGE}.weight"] = replace(weight, scales=scales)
        return seen(gain, trace, model.write(library.root / "gain", like=healthy).folder)

    rows = [(f"{d} engine", smallest(partial(in_engine, d))) for d in ("f32", "f16", "bf16")]
    exact = Engine(source, EXACT, PREFILL)
    exact.save(exact.run(ids), trace)
    rows.append(("INT4 checkpoint, against an f32 trace", smallest(in_scales)))
    return table(["precision", "smallest gain error seen"], rows)
