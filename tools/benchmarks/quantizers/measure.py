"""A checkpoint's size, and how far its predictions are from the float model's."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from oracle.llama_cpp import LlamaCpp


def megabytes(checkpoint: Path) -> float:
    """The weights' size. A model saved in f32 is counted as if its floats had 16 bits."""
    if checkpoint.is_file():
        return checkpoint.stat().st_size / 1e6
    total = 0.0
    for path in checkpoint.glob("*.safetensors"):
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        wide = header["model.norm.weight"]["dtype"] == "F32"
        for tensor in header.values():
            start, end = tensor["data_offsets"]
            total += (end - start) / (2 if wide and tensor["dtype"] == "F32" else 1)
    return total / 1e6


def load_in_f32(folder: Path) -> Any:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    # The first pass would decompress it, and some formats decompress to bf16 whatever is asked.
    if hasattr(model, "ct_decompress_hook"):
        model._forward_pre_hooks[model.ct_decompress_hook.id](model, ())
    return torch.nn.Module.float(model)


class Transformers:
    """`bloomery eval`'s figures, with both models run by transformers."""

    def __init__(self, reference: Any, windows: list[list[int]]) -> None:
        self.windows = windows
        self.expected = [self.log_probabilities(reference, ids) for ids in windows]

    @staticmethod
    def log_probabilities(model: Any, ids: list[int]) -> Any:
        import torch

        with torch.no_grad():
            return model(torch.tensor([ids])).logits[0, :-1].float().log_softmax(-1)

    def figures(self, engine: Any) -> dict[str, float]:
        by_window, same, losses = [], [], []
        for p, ids in zip(self.expected, self.windows, strict=True):
            q = self.log_probabilities(engine, ids)
            by_window.append((p.exp() * (p - q)).double().sum(-1).numpy())
            same.append((p.argmax(-1) == q.argmax(-1)).numpy())
            losses.append([-side[range(len(ids) - 1), ids[1:]].numpy() for side in (p, q)])
        kl = np.concatenate(by_window)
        excess = np.array([(window - kl.mean()).sum() for window in by_window])
        clustered = excess.std(ddof=1) * np.sqrt(len(excess)) / len(kl)
        perplexities = np.exp(np.concatenate(losses, axis=1).mean(1, dtype=np.float64))
        return {
            "kl": float(kl.mean()),
            "kl_standard_error": float(max(clustered, kl.std(ddof=1) / np.sqrt(len(kl)))),
            "kl_p99": float(np.percentile(kl, 99)),
            "top1": float(np.concatenate(same).mean()),
            "perplexity": float(perplexities[1]),
            "reference_perplexity": float(perplexities[0]),
        }


class Perplexity:
    """KL as `llama-perplexity` measures it: on the second half of the text's first windows."""

    def __init__(
        self, llama: LlamaCpp, reference: Path, text: Path, count: int, length: int
    ) -> None:
        self.llama = llama
        base = reference.with_suffix(".logits")
        self.options: list[str | Path] = ["-c", str(length), "--kl-divergence-base", base]
        llama.call("perplexity", "-m", reference, "-f", text, "--chunks", str(count), *self.options)

    def figures(self, model: Path) -> dict[str, float]:
        said = self.llama.call("perplexity", "-m", model, "--kl-divergence", *self.options)
        kl = re.search(r"Mean +KLD: +(\S+) ± +(\S+)", said)
        top1 = re.search(r"Same top p: +(\S+)", said)
        assert kl and top1, said[-1000:]
        return {"kl": float(kl[1]), "kl_standard_error": float(kl[2]), "top1": float(top1[1]) / 100}
