"""Write fixtures/gguf-blocks: files of llama.cpp's converter, and transformers' logits for each."""

import tempfile
from pathlib import Path

import numpy as np
import torch

from fixture_makers import gguf_models
from oracle import llama_cpp_converter
from oracle.folder import write_tensors

IDS = [(37 * n * n + 11 * n + 5) % 256 for n in range(12)]
# The others have the same tensors as one of these.
NAMES = (
    *("ministral3", "granite", "gemma2", "smollm3", "olmo3", "qwen3-next", "qwen3_5"),
    *("qwen3_5-moe", "gpt-oss", "deepseek-v3", "glm4-moe", "gemma4-experts", "gemma4-inputs"),
)


def write(root: Path, tree: Path) -> None:
    models = gguf_models.settings(hidden=32, head=8)
    with tempfile.TemporaryDirectory() as scratch:
        for name in NAMES:
            model = gguf_models.write(Path(scratch) / name, *models[name])
            with torch.no_grad():
                logits = model(torch.tensor([IDS])).logits[0].numpy()
            trace = {"input_ids": np.array(IDS), "lm_head": logits}
            write_tensors(root / f"{name}.trace.safetensors", trace)
        jobs: list[llama_cpp_converter.Job] = [
            (Path(scratch) / name, root / f"{name}.gguf", {}) for name in NAMES
        ]
        llama_cpp_converter.convert(tree, jobs)
