"""The peers that live in Python, each run in a process of its own. Each prints one figure."""

import sys
import time

import torch


def bandwidth() -> float:
    """The best bytes per second at which PyTorch reads 2 GiB, by a sum or by a product."""
    values, vector, best = torch.ones(1 << 18, 2048), torch.ones(2048), float("inf")
    for read in (values.sum, lambda: values.mv(vector)) * 4:
        start = time.perf_counter()
        read()
        best = min(best, time.perf_counter() - start)
    return float(values.nbytes / best)


def model_free(source: str, out: str, scheme: str, group: str) -> float:
    """The seconds of llm-compressor's model-free path, without Python's imports."""
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import model_free_ptq

    settings = preset_name_to_scheme(scheme, ["Linear"])
    if settings.weights.group_size:
        settings.weights.group_size = int(group)
    start = time.perf_counter()
    model_free_ptq(source, out, settings, ignore=["lm_head", "model.embed_tokens"], device="cpu")
    return time.perf_counter() - start


if __name__ == "__main__":
    print(bandwidth() if sys.argv[1] == "bandwidth" else model_free(*sys.argv[2:]))
