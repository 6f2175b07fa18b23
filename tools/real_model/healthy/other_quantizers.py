"""Quantizes with auto-round and with llama-quantize."""

import contextlib
import subprocess
from pathlib import Path

from real_model.healthy.saving import copy_tokenizer, unfinished
from real_model.healthy.texts import prose_samples, tokenizer_of

# SmolLM2's width, 576, is no multiple of the usual 128.
GROUP = 64
ITERATIONS, SAMPLES, SAMPLE_TOKENS, BATCH = 20, 8, 64, 2


def auto_round(source: Path, out: Path) -> None:
    import torch
    from auto_round import AutoRound

    from oracle.trace_hf import load

    samples = [torch.tensor([ids]) for ids in prose_samples(source, SAMPLES, SAMPLE_TOKENS)]
    model, tokenizer = load(source, "bf16"), tokenizer_of(source)
    with unfinished(out.resolve()) as folder:
        # It keeps scratch files in the current folder.
        with contextlib.chdir(folder.parent):
            quantizer = AutoRound(
                model,
                tokenizer,
                scheme="W4A16",
                group_size=GROUP,
                iters=ITERATIONS,
                dataset=samples,
                nsamples=SAMPLES,
                seqlen=SAMPLE_TOKENS,
                batch_size=BATCH,
                device_map="cpu",
                enable_torch_compile=False,
                low_cpu_mem_usage=False,
            )
            quantizer.quantize()
            quantizer.save_quantized(str(folder), format="auto_gptq")
        copy_tokenizer(source, folder)


def k_quant(name: str, bloomery: Path, llama_cpp: Path, source: Path, out: Path) -> None:
    with unfinished(out) as file:
        f16 = file.with_name("f16.gguf")
        commands: list[list[str | Path]] = [
            [bloomery, "convert", source, f16, "--dtype", "f16", "--no-verify"],
            [llama_cpp / "llama-quantize", f16, file, name, "1"],
        ]
        for command in commands:
            subprocess.run(command, check=True, capture_output=True)
