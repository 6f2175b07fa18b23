"""Which runs are compared, how they are printed, and the targets that they are held to."""

from dataclasses import dataclass

OURS, PYTHON_PEER, GGUF_PEER = "bloomery", "llm-compressor", "llama-quantize"
Row = dict[str, float]


@dataclass(frozen=True)
class Run:
    tool: str
    scheme: str
    method: str

    @property
    def name(self) -> str:
        return f"{self.tool}-{self.scheme}-{self.method}"

    @property
    def gguf(self) -> bool:
        return self.scheme.startswith("Q")

    @property
    def peer(self) -> "Run":
        if self.gguf:
            return Run(GGUF_PEER, self.scheme, "rtn" if self.method == "rtn" else "imatrix")
        return Run(PYTHON_PEER, self.scheme, self.method)


ALL = ("rtn", "awq", "gptq", "awq+gptq")
# For each scheme, our methods, and those among them that the peer runs too. Its AWQ is slow.
METHODS = {
    "W4A16_ASYM": (ALL, ALL),
    "W4A16": (("rtn", "gptq"), ("rtn", "gptq")),
    "W8A16": (("rtn",), ("rtn",)),
    "W8A8": (("rtn",), ("rtn",)),
    "FP8_DYNAMIC": (("rtn",), ("rtn",)),
    "FP8_BLOCK": (("rtn",), ()),
    "NVFP4A16": (("rtn", "gptq"), ("rtn",)),
    "NVFP4": (("rtn",), ("rtn",)),
    "MXFP4": (("rtn",), ("rtn",)),
    "Q4_0": (("rtn", "gptq"), ("rtn", "gptq")),
    **dict.fromkeys(("Q4_K_M", "Q5_0", "Q5_K_M", "Q6_K", "Q8_0"), (("rtn",), ("rtn",))),
}
OUR_RUNS = [Run(OURS, scheme, method) for scheme, (ours, _) in METHODS.items() for method in ours]
RUNS = [run.peer for run in OUR_RUNS if run.method in METHODS[run.scheme][1]] + OUR_RUNS

# The most that each figure may be, as a share of the peer's.
TARGETS = {
    ("W4A16_ASYM", "rtn"): {"kl": 1.0, "seconds": 0.2, "peak_mib": 1.0},
    ("W4A16_ASYM", "awq"): {"kl": 1.0, "seconds": 0.2, "peak_mib": 1.0},
    ("W4A16_ASYM", "gptq"): {"kl": 0.9, "seconds": 0.5, "peak_mib": 1.0},
    ("W4A16_ASYM", "awq+gptq"): {"kl": 0.9},
    ("Q4_0", "gptq"): {"kl": 1.0},
}


def markdown(rows: dict[str, Row]) -> str:
    def cells(row: Row | None) -> list[str]:
        if row is None:
            return [""] * 4
        seconds = f"{row['seconds']:.{1 if row['seconds'] < 10 else 0}f}"
        return [f"{row['megabytes']:.0f}", f"{row['kl']:.3g}", seconds, f"{row['peak_mib']:.0f}"]

    units = ["MB", "KL", "s", "MiB"]
    lines = [["scheme", "method", *units, *(f"peer {unit}" for unit in units)], ["---"] * 10]
    for run in OUR_RUNS:
        figures = cells(rows.get(run.name)) + cells(rows.get(run.peer.name))
        lines.append([f"`{run.scheme}`", f"`{run.method}`", *figures])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def targets_met(rows: dict[str, Row]) -> bool:
    met = []
    for (scheme, method), limits in TARGETS.items():
        run = Run(OURS, scheme, method)
        if run.name not in rows or run.peer.name not in rows:
            print(f"SKIPPED the targets of {scheme} by {method}: it was not measured")
            continue
        for figure, limit in limits.items():
            ratio = rows[run.name][figure] / rows[run.peer.name][figure]
            met.append(ratio <= limit)
            verdict = "met" if met[-1] else "MISSED"
            print(f"{run.name}: {figure} {ratio:.2f} of the peer's, target {limit}: {verdict}")
    return all(met)
