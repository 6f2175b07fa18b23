#!/usr/bin/env python3
"""Check that transformers loads what bloomery writes for each family, and gives the same logits.

Each float checkpoint NAME that has a NAME.expect is converted, and the output's logits in
transformers are compared with the source's expected ones.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file

from oracle.folder import read_json

# The bar for f32 logits: relative L2, for the worst token.
LOGITS = 1e-4


def load(folder: Path) -> Any:
    multimodal = "vision_config" in read_json(folder / "config.json")
    auto = (
        transformers.AutoModelForImageTextToText
        if multimodal
        else transformers.AutoModelForCausalLM
    )
    model, info = auto.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    if any(info.values()):
        raise ValueError(f"loading reported {info}")
    return model.eval()


def error_of(model: Any, path: Path) -> float:
    trace = load_file(path)
    with safe_open(path, "pt") as file:
        prefill = int((file.metadata() or {}).get("prefill", trace["input_ids"].numel()))
    image = {"pixel_values": trace["pixel_values"]} if "pixel_values" in trace else {}
    with torch.no_grad():
        found = model(input_ids=trace["input_ids"].reshape(1, -1)[:, :prefill], **image).logits[0]
    expected = trace["lm_head"].reshape(-1, found.shape[-1])[:prefill]
    return float(((found - expected).norm(dim=1) / expected.norm(dim=1)).max())


def processor_matches(folder: Path, expect: Path) -> bool:
    """The written processor must give the ids and tiles that the expected trace was made from."""
    trace = load_file(expect / "vision-trace.safetensors")
    processor = transformers.AutoProcessor.from_pretrained(folder, backend="pil")
    text = "<IMG_CONTEXT>\n" + read_json(expect / "text.json")["prompt"]
    inputs = processor(images=Image.open(expect / "picture.png"), text=text, return_tensors="pt")
    return all(torch.equal(inputs[name], trace[name]) for name in ("input_ids", "pixel_values"))


def check(binary: Path, expect: Path, work: Path) -> Iterator[tuple[bool, str]]:
    source = expect.with_suffix("")
    traces = [
        path
        for name in ("trace", "vision-trace")
        if (path := expect / f"{name}.safetensors").exists()
    ]
    for flags in ([], ["--text-only"])[: len(traces)]:
        out = work / f"{source.name}{len(flags)}"
        subprocess.run([binary, "convert", source, out, *flags], check=True, capture_output=True)
        model = load(out)
        for trace in traces[: 1 if flags else None]:
            error = error_of(model, trace)
            yield (
                error <= LOGITS,
                f"{' '.join([type(model).__name__, *flags])}, {trace.stem}: {error:.1e}",
            )
        if (expect / "picture.png").exists() and not flags:
            yield processor_matches(out, expect), "AutoProcessor gives the same ids and tiles"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="the bloomery program")
    parser.add_argument("folders", type=Path, nargs="+", help="fixtures/, or a folder like it")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()

    counts = {True: 0, False: 0}
    for expect in sorted(path for folder in args.folders for path in folder.glob("*.expect")):
        source = expect.with_suffix("")
        if not source.is_dir() or (source / "hf_quant_config.json").exists():
            continue
        if "quantization_config" in read_json(source / "config.json"):
            continue
        with tempfile.TemporaryDirectory() as work:
            try:
                results = list(check(args.binary, expect, Path(work)))
            except (subprocess.CalledProcessError, OSError, ValueError) as error:
                results = [(False, str(error))]
        for passed, what in results:
            counts[passed] += 1
            print(f"{'ok  ' if passed else 'FAIL'} {source.name}: {what}", flush=True)
    print(f"{counts[True]} passed, {counts[False]} failed")
    return 1 if counts[False] or not counts[True] else 0


if __name__ == "__main__":
    sys.exit(main())
