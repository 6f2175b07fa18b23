"""Write transformers' traces of a real model on one prompt, as several healthy engines."""

import argparse
from pathlib import Path

from transformers import AutoTokenizer

from oracle.folder import write_json
from oracle.recording import text_expectation, trace_with_bare_hooks
from oracle.trace_hf import load, trace

PROMPT = (
    "Long before the blast furnace, smiths made iron in a small clay chimney. They filled it with "
    "charcoal and ore, pumped the bellows for 12 hours — often through the night — and then"
)
DECODE_STEPS = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hugging Face folder or hub id")
    parser.add_argument("out", type=Path, help="the folder for the traces and text.json")
    args = parser.parse_args()
    out: Path = args.out
    out.mkdir(parents=True, exist_ok=True)

    model = load(args.model, "f32", "sdpa")
    text = text_expectation(model, AutoTokenizer.from_pretrained(args.model), PROMPT)
    write_json(out / "text.json", text)
    ids = text["ids"]
    trace(model, ids, out / "f32.safetensors")
    trace_with_bare_hooks(model, ids, out / "hooks-f32.safetensors")

    trace(load(args.model, "f16", "sdpa"), ids, out / "f16.safetensors")

    model = load(args.model, "bf16", "sdpa")
    trace(model, ids, out / "bf16.safetensors")
    trace(model, ids, out / "bf16-decode.safetensors", DECODE_STEPS)
    trace_with_bare_hooks(model, ids, out / "hooks-bf16.safetensors")

    for dtype in ("f16", "bf16"):
        trace(load(args.model, dtype, "eager"), ids, out / f"{dtype}-eager.safetensors")
