"""Check that transformers loads what bloomery writes for each family, and gives the same logits.

Each float checkpoint NAME that has a NAME.expect is converted, and the output's logits in
transformers are compared with the source's expected ones. Those with blocks that Llama lacks are
quantized too, and transformers must then give bloomery's logits for each output.
"""

import argparse
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from compressed_tensors.quantization import disable_quantization
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file

from fixture_makers import blocks
from fixture_makers.llama import BARE_IDS
from oracle.folder import Checkpoint, fresh, read_json, write_json

# The bar for f32 logits: relative L2, for the worst token.
LOGITS = 1e-4
FIXTURES = Path(__file__).resolve().parents[2] / "fixtures"

# With f32 scales, so that transformers decodes the weights that bloomery does.
QUANTIZED = (
    "--quantize W4A16 --group-size 32",
    "--quantize FP8_DYNAMIC",
    "--quantize FP8_BLOCK --group-size 8 --to fp8",
)
# In gpt-oss's own format.
MXFP4 = {"gpt-oss": ("--quantize MXFP4A16",)}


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
    model.apply(disable_quantization)
    return blocks.widen_experts(model, torch.float32).eval()


def error_of(model: Any, path: Path) -> float:
    trace = load_file(path)
    with safe_open(path, "pt") as file:
        prefill = int((file.metadata() or {}).get("prefill", trace["input_ids"].numel()))
    image = {"pixel_values": trace["pixel_values"]} if "pixel_values" in trace else {}
    # A trace has the head's output, before any soft cap or divisor.
    heads: list[Any] = []
    with torch.no_grad(), model.lm_head.register_forward_hook(lambda *call: heads.append(call[2])):
        model(input_ids=trace["input_ids"].reshape(1, -1)[:, :prefill], **image)
    found = heads[0][0]
    expected = trace["lm_head"].reshape(-1, found.shape[-1])[:prefill]
    return float(((found - expected).norm(dim=1) / expected.norm(dim=1)).max())


def processor_matches(folder: Path, expect: Path) -> bool:
    """The written processor must give the ids and tiles that the expected trace was made from."""
    trace = load_file(expect / "vision-trace.safetensors")
    processor = transformers.AutoProcessor.from_pretrained(folder)
    # The default resamples with torchvision, which is not quite what InternVL's own code does.
    processor.image_processor = transformers.AutoImageProcessor.from_pretrained(
        folder, backend="pil"
    )
    text = "<IMG_CONTEXT>\n" + read_json(expect / "text.json")["prompt"]
    inputs = processor(images=Image.open(expect / "picture.png"), text=text, return_tensors="pt")
    return all(
        torch.equal(inputs[name].flatten(), trace[name].flatten())
        for name in ("input_ids", "pixel_values")
    )


def check(binary: Path, expect: Path, work: Path) -> Iterator[tuple[bool, str]]:
    source = expect.with_suffix("")
    traces = [
        path
        for name in ("trace", "vision-trace")
        if (path := expect / f"{name}.safetensors").exists()
    ]
    has_tower = len(traces) > 1 or source.name in blocks.WRAPPERS
    for flags in ([], ["--text-only"])[: 1 + has_tower]:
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


def check_quantized(binary: Path, source: Path, flags: str, work: Path) -> tuple[bool, str]:
    out, trace = work / "out", work / "trace.safetensors"
    convert = ["convert", source, out, "--dtype=f32", "--for=transformers", *flags.split()]
    ids = ",".join(map(str, BARE_IDS))
    run = ["run", out, f"--ids={ids}", "-n0", "--set=quantize.activations=off", "--trace", trace]
    for command in (convert, run):
        subprocess.run([binary, *map(str, command)], check=True, capture_output=True)
    error = error_of(load(out), trace)
    return error <= LOGITS, f"{flags}: {error:.1e}"


def results(binary: Path, expect: Path) -> Iterator[tuple[bool, str]]:
    source = expect.with_suffix("")
    has_blocks = source.name in (*blocks.DECODERS, *blocks.WRAPPERS)
    for flags in ("", *(QUANTIZED if has_blocks else ()), *MXFP4.get(source.name, ())):
        with tempfile.TemporaryDirectory() as work:
            try:
                if flags:
                    yield check_quantized(binary, source, flags, Path(work))
                else:
                    yield from check(binary, expect, Path(work))
            except subprocess.CalledProcessError as error:
                yield False, f"{flags}: {error.stderr.decode()}"
            except (OSError, RuntimeError, ValueError) as error:
                yield False, f"{flags}: {error}"


def like_internvl3(binary: Path, work: Path) -> Path:
    """The InternVL fixture with only a SentencePiece model, as InternVL3-9B has. Returns its
    expectations: bloomery's own runs of it, which the converted folder must give in transformers.
    """
    source, expect = (
        fresh(work / "internvl-sentencepiece"),
        fresh(work / "internvl-sentencepiece.expect"),
    )
    pieces = FIXTURES / "sentencepiece/internlm2"
    shutil.copyfile(pieces / "tokenizer.model", source / "tokenizer.model")
    settings = read_json(pieces / "tokenizer_config.json")
    for token_id, token in (("401", "<img>"), ("402", "</img>")):
        settings["added_tokens_decoder"][token_id] = {"content": token, "special": True}
    write_json(source / "tokenizer_config.json", settings)

    chat, vocabulary = Checkpoint.read(FIXTURES / "internvl-chat"), 403
    by_token = ("language_model.model.tok_embeddings.weight", "language_model.output.weight")
    grown = {
        name: np.resize(chat.tensors[name], (vocabulary, chat.tensors[name].shape[1]))
        for name in by_token
    }
    chat.edited(
        {"llm_config": chat.config["llm_config"] | {"vocab_size": vocabulary}}, grown
    ).write(source)

    for name in ("picture.png", "text.json"):
        shutil.copyfile(FIXTURES / "internvl-chat.expect" / name, expect / name)
    run = [
        str(binary),
        "run",
        str(source),
        "-n0",
        "--prompt",
        read_json(expect / "text.json")["prompt"],
    ]
    for trace, flags in (("trace", []), ("vision-trace", [f"--image={expect / 'picture.png'}"])):
        subprocess.run(
            [*run, *flags, f"--trace={expect / trace}.safetensors"], check=True, capture_output=True
        )
    return expect


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="the bloomery program")
    parser.add_argument("folders", type=Path, nargs="+", help="fixtures/, or a folder like it")
    parser.add_argument("--only", default="", metavar="REGEX", help="the checkpoints to take")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()

    counts = {True: 0, False: 0}
    made = tempfile.TemporaryDirectory()
    found = sorted(path for folder in args.folders for path in folder.glob("*.expect"))
    for expect in (like_internvl3(args.binary, Path(made.name)), *found):
        source = expect.with_suffix("")
        if not source.is_dir() or (source / "hf_quant_config.json").exists():
            continue
        is_float = "quantization_config" not in read_json(source / "config.json")
        if not (is_float or source.name == blocks.MXFP4) or not re.search(args.only, source.name):
            continue
        for passed, what in results(args.binary, expect):
            counts[passed] += 1
            print(f"{'ok  ' if passed else 'FAIL'} {source.name}: {what}", flush=True)
    print(f"{counts[True]} passed, {counts[False]} failed")
    return 1 if counts[False] or not counts[True] else 0
