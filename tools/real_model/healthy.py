"""Write healthy quantizations of a real model by their real producers, and awkward healthy traces.

With --check, diff each of them against the float model and its trace, and fail unless all agree.
What OUT already holds is kept.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from oracle.folder import side_files

DOCS = Path(__file__).resolve().parents[2] / "docs"
GROUP = 64
SAMPLES, SAMPLE_TOKENS, AWQ_GRID = 4, 128, 10
LONG_TOKENS, LONG_LAYER = 2000, 11
REFERENCE = "reference.safetensors"
LONG_TRACE = "long-bf16.safetensors"
# A first token has one huge activation, so its rounding does not average out, and varies by token.
ONE_TOKEN_TRACES = {
    f"token-{token}-{dtype}.safetensors": (token, dtype)
    for token in range(100, 2000, 200)
    for dtype in ("bf16", "f16")
}
K_QUANTS = ("Q4_K_M", "Q3_K_M")
# These two also leave the model with its scales folded in and nothing quantized.
FOLDED = {"awq-w4a16-asym": "awq-folded", "smoothquant-w8a8": "smoothquant-folded"}
CALIBRATED = (*FOLDED, "gptq-w4a16")
SCHEMES = {
    "awq-w4a16-asym": "W4A16_ASYM",
    "smoothquant-w8a8": "W8A8",
    "gptq-w4a16": "W4A16",
    "fp8-dynamic": "FP8_DYNAMIC",
    "nvfp4a16": "NVFP4A16",
}
CHECKPOINTS = (*SCHEMES, *FOLDED.values(), *(f"{name}.gguf" for name in K_QUANTS))


def prose_ids(model: Path) -> list[int]:
    from transformers import AutoTokenizer

    text = "".join(page.read_text(encoding="utf-8") for page in sorted(DOCS.glob("*.md")))
    return list(AutoTokenizer.from_pretrained(model).encode(text[: 10 * LONG_TOKENS]))


def recipe(name: str) -> list[Any]:
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform import AWQModifier, SmoothQuantModifier

    scheme = preset_name_to_scheme(SCHEMES[name], ["Linear"])
    if scheme.weights.strategy == "group":
        scheme.weights.group_size = GROUP
    settings = {"config_groups": {"group_0": scheme}, "ignore": ["lm_head"]}
    if name == "gptq-w4a16":
        return [GPTQModifier(**settings)]
    steps = [QuantizationModifier(**settings)]
    if name == "awq-w4a16-asym":
        steps.insert(0, AWQModifier(n_grid=AWQ_GRID))
    if name == "smoothquant-w8a8":
        steps.insert(0, SmoothQuantModifier(smoothing_strength=0.8))
    return steps


def save(model: Any, source: Path, out: Path, **options: bool) -> None:
    unfinished = out.with_suffix(".partial")
    model.save_pretrained(unfinished, **options)
    for file in side_files(source):
        shutil.copyfile(file, unfinished / file.name)
    shutil.rmtree(out, ignore_errors=True)
    unfinished.rename(out)


def compress(name: str, source: Path, out: Path) -> None:
    import torch
    from datasets import Dataset
    from llmcompressor import oneshot
    from transformers import AutoTokenizer

    from oracle.trace_hf import load

    # Calibration in bf16 is very slow on most CPUs.
    model = load(source, "f32" if name in CALIBRATED else "bf16")
    calibration = {}
    if name in CALIBRATED:
        rows = torch.tensor(prose_ids(source)[: SAMPLES * SAMPLE_TOKENS]).view(SAMPLES, -1)
        data = {"input_ids": rows.tolist(), "attention_mask": torch.ones_like(rows).tolist()}
        calibration = {"dataset": Dataset.from_dict(data), "num_calibration_samples": SAMPLES}
    tokenizer = AutoTokenizer.from_pretrained(source)
    # Pinning needs an accelerator.
    with mock.patch.object(torch.Tensor, "pin_memory", lambda tensor, *_, **__: tensor):
        oneshot(model, processor=tokenizer, recipe=recipe(name), **calibration)
    if name in FOLDED:
        folded, state = load(source, "bf16"), model.state_dict()
        folded.load_state_dict({key: state[key] for key in folded.state_dict()})
        save(folded, source, out.with_name(FOLDED[name]))
    if name in CALIBRATED:
        model.to(torch.bfloat16)
    save(model, source, out, save_compressed=True)


def k_quant(name: str, bloomery: Path, llama_cpp: Path, source: Path, out: Path) -> None:
    with tempfile.TemporaryDirectory(dir=out.parent) as scratch:
        f16, done = Path(scratch, "f16.gguf"), Path(scratch, "done.gguf")
        convert: list[str | Path] = [
            bloomery,
            "convert",
            source,
            f16,
            "--dtype",
            "f16",
            "--no-verify",
        ]
        subprocess.run(convert, check=True, capture_output=True)
        quantize: list[str | Path] = [llama_cpp / "llama-quantize", f16, done, name, "1"]
        subprocess.run(quantize, check=True, capture_output=True)
        done.rename(out)


def reference_trace(source: Path, out: Path) -> None:
    from transformers import AutoTokenizer

    from oracle.trace_hf import encode, load, trace
    from real_model.traces import PROMPT

    trace(load(source, "f32"), encode(AutoTokenizer.from_pretrained(source), PROMPT), out)


def one_token_trace(token: int, dtype: str, source: Path, out: Path) -> None:
    from oracle.trace_hf import load, trace

    trace(load(source, dtype), [token], out)


def long_trace(source: Path, out: Path) -> None:
    """Every layer's output and one layer's inner stages: all of it would take 2 GB."""
    from safetensors.torch import save_file

    from oracle import trace_hf

    def save_some(stages: dict[str, Any], path: Path, metadata: dict[str, str]) -> None:
        inner = f"model.layers.{LONG_LAYER}."
        kept = {k: t for k, t in stages.items() if k.count(".") <= 2 or k.startswith(inner)}
        del kept["lm_head"]
        save_file(kept, path, metadata)

    with mock.patch("bloomery._trace.save_file", save_some):
        trace_hf.trace(trace_hf.load(source, "bf16"), prose_ids(source)[:LONG_TOKENS], out)


def make(source: Path, out: Path, bloomery: Path | None, llama_cpp: Path | None) -> None:
    makers: dict[str, Callable[[Path, Path], None]] = {REFERENCE: reference_trace}
    makers |= {name: partial(compress, name) for name in SCHEMES}
    if bloomery and llama_cpp:
        makers |= {f"{name}.gguf": partial(k_quant, name, bloomery, llama_cpp) for name in K_QUANTS}
    elif not all((out / f"{name}.gguf").exists() for name in K_QUANTS):
        print("SKIPPED the k-quants: they need --bloomery and --llama-cpp", file=sys.stderr)
    makers[LONG_TRACE] = long_trace
    makers |= {name: partial(one_token_trace, *run) for name, run in ONE_TOKEN_TRACES.items()}
    out.mkdir(parents=True, exist_ok=True)
    for name, maker in makers.items():
        if not (out / name).exists():
            print(f"writing {out / name}", file=sys.stderr)
            maker(source, out / name)


def pairs(source: Path, out: Path) -> Iterator[tuple[Path, Path]]:
    for name in CHECKPOINTS:
        yield out / REFERENCE, out / name
        yield source, out / name
    for name in (LONG_TRACE, *ONE_TOKEN_TRACES):
        yield source, out / name


def check(bloomery: Path, source: Path, out: Path, only: str) -> bool:
    verdicts = []
    for reference, engine in pairs(source, out):
        if only not in engine.name:
            continue
        command: list[str | Path] = [bloomery, "diff", reference, engine, "--json"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode in (0, 1):
            report = json.loads(done.stdout)
            said = [f"{len(report['findings'])} findings"] if done.returncode else []
            said += [f"{f['stage']}: {f['evidence']}" for f in report["findings"][:1]]
            said += [difference["id"] for difference in report.get("healthy", [])]
            outcome = ", ".join([report["verdict"], *said])
        else:
            outcome = f"exit {done.returncode}: {done.stderr.strip()}"
        against = "the model" if reference == source else "its trace"
        print(f"{engine.name} against {against}: {outcome}", flush=True)
        verdicts.append(done.returncode == 0)
    return bool(verdicts) and all(verdicts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="SmolLM2-135M-Instruct's folder")
    parser.add_argument("out", type=Path, help="the folder for the checkpoints and traces")
    parser.add_argument("--llama-cpp", type=Path, help="the folder of llama.cpp's programs")
    parser.add_argument("--bloomery", type=Path, help="writes the F16 GGUF for llama-quantize")
    parser.add_argument("--check", type=Path, metavar="BLOOMERY", help="diff with this program")
    parser.add_argument("--only", default="", help="check only the names that hold this text")
    args = parser.parse_args()
    make(args.model, args.out, args.bloomery or args.check, args.llama_cpp)
    return 0 if not args.check or check(args.check, args.model, args.out, args.only) else 1
