"""Build an engine with four independent defects behind one symptom.

Its export has two: INT4 zero points folded into the codes and clamped, and weights left at their
random initial values. Its run has two more, which stand for miscompiled kernels: a fused qkv GEMM
that writes V wrongly, and an NVFP4 GEMM whose second epilogue reads the wrong tile.

    python tools/four_defects.py MODEL OUT
    bloomery diff MODEL OUT/engine.safetensors --model OUT/export
"""

import argparse
from functools import partial
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch import Tensor

from gauntlet_runs import codes
from gauntlet_runs.engine import Engine, Values
from gauntlet_runs.faults.quantized import clamped
from gauntlet_runs.library import FIRST_TOKEN, Library
from gauntlet_runs.model import Model
from gauntlet_runs.rounding import Rounding
from oracle.folder import Json

PROMPT = (
    "Long before the blast furnace, smiths made iron in a small clay chimney. They filled it with "
    "charcoal and ore, pumped the bellows through the night, and then"
)
DECODE_STEPS = 4
GROUP = 64
# The width of a kernel's output tile.
TILE = 8
# Tapping V would undo the fusion and hide its defect, so V is seen only in the cache. The gate's
# output never leaves its kernel.
UNSEEN = ("v_proj", "gate_proj")
# The first stage at which each defect shows in the fixture, and its cause if that has a name.
DEFECTS = {
    "model.layers.0.self_attn.q_proj": "zero-point-clamp",
    "model.layers.0.self_attn.v_cache": None,
    "model.layers.0.mlp.down_proj.input": None,
    "lm_head": "unloaded-weight",
}


def export(source: Model, group: int, unloaded: str) -> Model:
    """INT4 attention and an NVFP4 MLP. No key matched the `unloaded` modules."""
    model, generator = source.copy(), torch.Generator().manual_seed(0)
    model.config["quantization_config"] = codes.compressed_tensors(
        codes.config_group("int4", group, [r"re:.*self_attn\.._proj$"]),
        codes.config_group("nvfp4", group, [r"re:.*mlp\..*_proj$"]),
    )
    for name in [name for name in model.weights if name.endswith(f"{unloaded}.weight")]:
        weight = torch.randn(codes.dense(source.weights[name]).shape, generator=generator)
        model.weights[name] = weight * source.config["initializer_range"]
    for name in source.projections():
        weight = codes.dense(model.weights[name])
        if "self_attn" in name:
            model.weights[name] = clamped(codes.quantize("int4", name, weight, group))
        else:
            model.weights[name] = codes.quantize("nvfp4", name, weight, group)
    return model


def miscompile(engine: Engine) -> None:
    def misaligned(out: Tensor, _values: Values) -> Tensor:
        return out.roll(TILE // 2, dims=1)

    def wrong_operand(n: int, _out: Tensor, values: Values) -> Tensor:
        gate, up = (values[f"model.layers.{n}.mlp.{p}_proj"] for p in ("gate", "up"))
        # Each odd tile is multiplied by the operand that was loaded for the tile before it.
        columns = torch.arange(up.shape[1])
        return engine.gated(engine.layers[n], gate, up[:, columns & ~TILE])

    for n in range(engine.model.depth):
        engine.edits[f"model.layers.{n}.self_attn.v_proj"] = misaligned
        engine.edits[f"model.layers.{n}.mlp.down_proj.input"] = partial(wrong_operand, n)


def write(source: Model, ids: list[int], group: int, unloaded: str, out: Path) -> None:
    model = export(source, group, unloaded).write(out / "export")
    engine = Engine(model, Rounding("bf16", attention="flash"), len(ids) - DECODE_STEPS)
    miscompile(engine)
    taps = [name for name in engine.stages if not name.endswith(UNSEEN)]
    engine.save(engine.run(ids, taps), out / "engine.safetensors")


def write_tiny(library: Library) -> Json:
    """The fixture, and its entry in the manifest."""
    source = library.get("llama")
    ids = [FIRST_TOKEN, *range(7, 280, 13)]
    # Its projections have too few weights to tell random ones from trained ones.
    write(source, ids, library.group("llama", "int4"), "lm_head", library.root / "four-defects")
    reference = source.folder.relative_to(library.root).as_posix()
    files = ["four-defects/engine.safetensors", "--model", "four-defects/export"]
    findings = [{"stage": stage, "cause": cause} for stage, cause in DEFECTS.items()]
    return {"arguments": [reference, *files], "findings": findings}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path, help="the folder of SmolLM2-135M-Instruct")
    parser.add_argument("out", type=Path, help="gets export/ and engine.safetensors")
    args = parser.parse_args()
    if args.model.resolve().is_relative_to(args.out.resolve() / "export"):
        parser.error("the export would replace the model; choose another output folder")
    try:
        source = Model.read(args.model)
    except FileNotFoundError as error:
        parser.error(str(error))
    ids = Tokenizer.from_file(str(args.model / "tokenizer.json")).encode(PROMPT).ids
    write(source, ids, GROUP, "down_proj", args.out)
    print(f"bloomery diff {args.model} {args.out}/engine.safetensors --model {args.out}/export")
