"""Diagnose real dumps of a Llama-family model: Polygraphy's of an ONNX export on onnxruntime, and
the transformers debugger's. Healthy runs must agree, and each fault must be one finding, at its
stage and with its cause.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers

from oracle import dumpers

PROMPT = "The harbour froze in 1709, and for eleven weeks no ship could leave."
SWAPPED_LAYER = 17
# Neither producer names the output of rope, so a fault there first shows after attention.
ATTENTION = "model.layers.0.self_attn.o_proj"


@dataclass(frozen=True)
class Case:
    name: str
    # The first stage and the cause of its one finding, if it has one.
    finding: tuple[str, str] | None = None
    dtype: Any = torch.float32
    rope: dict[str, object] = field(default_factory=dict)
    config: dict[str, object] = field(default_factory=dict)
    swap: bool = False


CASES = (
    Case("healthy f32"),
    Case("healthy f16", dtype=torch.float16),
    Case("healthy bf16", dtype=torch.bfloat16),
    Case("rope theta", (ATTENTION, "rope-theta"), rope={"rope_theta": 10000.0}),
    Case("rope scale", (ATTENTION, "rope-scaling"), rope={"rope_type": "linear", "factor": 2.0}),
    Case("epsilon", ("model.layers.0.input_layernorm", "norm-eps"), config={"rms_norm_eps": 1e-3}),
    Case(
        "gate and up swapped",
        (f"model.layers.{SWAPPED_LAYER}.mlp.gate_proj", "swapped-projections"),
        swap=True,
    ),
)


def engine(source: Path, case: Case) -> Any:
    config = transformers.AutoConfig.from_pretrained(source, **case.config)
    config.rope_parameters |= case.rope
    model = transformers.AutoModelForCausalLM.from_pretrained(
        source, config=config, dtype=case.dtype, attn_implementation="eager"
    )
    if case.swap:
        mlp = model.model.layers[SWAPPED_LAYER].mlp
        mlp.gate_proj.weight, mlp.up_proj.weight = mlp.up_proj.weight, mlp.gate_proj.weight
    return model.eval()


def polygraphy(model: Any, ids: Sequence[int], work: Path) -> Path:
    dumpers.export_onnx(model, len(ids), work / "model.onnx")
    dumpers.polygraphy(work / "model.onnx", ids, work / "outputs.json")
    return work / "outputs.json"


def debugger(model: Any, ids: Sequence[int], work: Path) -> Path:
    dumpers.debugger(model, ids, work / "debug")
    return work / "debug"


PRODUCERS: dict[str, Callable[[Any, Sequence[int], Path], Path]] = {
    "polygraphy": polygraphy,
    "debugger": debugger,
}


def check(bloomery: Path, source: Path, dump: Path, case: Case) -> bool:
    """Polygraphy's file has no ids, so this also checks that they are recovered."""
    command = [str(bloomery), "diff", str(source), str(dump), "--json"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)
    if "error" in report:
        return False
    found = [
        (finding["stage"], cause["id"] if cause and cause["confirmed"] else None)
        for finding in report["findings"]
        for cause in [finding["cause"]]
    ]
    print(f"  {report['verdict']}, coverage {report['coverage']:.0%}, findings {found}")
    if case.finding is None:
        return not found and bool(report["coverage"] == 1)
    return [(stage.removesuffix(".input"), cause) for stage, cause in found] == [case.finding]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bloomery", type=Path)
    parser.add_argument("model", type=Path, help="SmolLM2's folder")
    parser.add_argument("--only", default="", help="run the checks whose name holds this")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    ids = transformers.AutoTokenizer.from_pretrained(args.model)(PROMPT)["input_ids"]
    failures = []
    for producer, produce in PRODUCERS.items():
        for case in CASES:
            name = f"{producer}, {case.name}"
            if args.only not in name:
                continue
            print(name, flush=True)
            if (producer, case.dtype) == ("polygraphy", torch.bfloat16):
                print("  SKIPPED: onnxruntime has no bf16 products on the CPU")
                continue
            with tempfile.TemporaryDirectory() as work, torch.no_grad():
                dump = produce(engine(args.model, case), ids, Path(work))
                if not check(args.bloomery, args.model, dump, case):
                    failures.append(name)
    for name in failures:
        print(f"FAILED: {name}")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
