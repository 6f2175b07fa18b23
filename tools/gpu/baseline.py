"""Times a device-to-device copy, and a checkpoint in transformers. Prints one JSON object.

python -m gpu.baseline MODEL DEVICE PROMPT_TOKENS DECODE_TOKENS
"""

import json
import statistics
import sys
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM

REPETITIONS = 3


def now(device: str) -> float:
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def copy_bandwidth(device: str) -> float:
    """Bytes read plus bytes written in a second, over buffers far larger than any cache."""
    size, copies = (2 << 30 if device == "cuda" else 1 << 20), 10
    source = torch.randint(256, (size,), dtype=torch.uint8, device=device)
    target = source.clone()
    seconds = []
    for _ in range(REPETITIONS):
        start = now(device)
        for _ in range(copies):
            target.copy_(source)
        seconds.append(now(device) - start)
    return 2 * size * copies / statistics.median(seconds)


def generate(model: Any, device: str, prompt_tokens: int, steps: int) -> tuple[float, float]:
    """The seconds of a prefill and of the greedy steps after it, as `bloomery bench` times them."""
    ids = torch.randint(model.config.vocab_size, (1, prompt_tokens), device=device)
    cache = None
    times = [now(device)]
    for _ in range(1 + steps):
        output = model(ids, past_key_values=cache, use_cache=True, logits_to_keep=1)
        ids, cache = output.logits.argmax(-1), output.past_key_values
        times.append(now(device))
    return times[1] - times[0], times[-1] - times[1]


def main() -> None:
    folder, device = sys.argv[1:3]
    prompt_tokens, steps = map(int, sys.argv[3:5])
    bandwidth = copy_bandwidth(device)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(device)
    with torch.inference_mode():
        runs = [generate(model, device, prompt_tokens, steps) for _ in range(1 + REPETITIONS)]
    prefill, decode = map(statistics.median, zip(*runs[1:], strict=True))
    rates = {
        "copy_bytes_per_s": bandwidth,
        "prefill_tokens_per_s": prompt_tokens / prefill,
        "decode_tokens_per_s": steps / decode,
    }
    print(json.dumps(rates))


if __name__ == "__main__":
    main()
