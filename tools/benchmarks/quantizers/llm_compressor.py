"""One run of llm-compressor, in a process of its own so that its memory can be measured.

Prints the seconds from loading the model to having saved it. Python's imports are not counted.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from compressed_tensors.quantization import preset_name_to_scheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform import AWQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer


def recipe(name: str, method: str, group: int) -> list[Any]:
    scheme = preset_name_to_scheme(name, ["Linear"])
    if scheme.weights.group_size == 128:
        scheme.weights.group_size = group
    settings = {"config_groups": {"group_0": scheme}, "ignore": ["lm_head"]}
    rounding = GPTQModifier if "gptq" in method else QuantizationModifier
    return [*([AWQModifier()] if "awq" in method else []), rounding(**settings)]


def main() -> None:
    source, out, scheme, method, group, ids = sys.argv[1:]
    rows = json.loads(Path(ids).read_text())
    calibration = {}
    if method != "rtn" or scheme == "NVFP4":
        data = {"input_ids": rows, "attention_mask": [[1] * len(row) for row in rows]}
        calibration = {"dataset": Dataset.from_dict(data), "num_calibration_samples": len(rows)}
    start = time.perf_counter()
    # bf16 is very slow on most CPUs, and pinning needs an accelerator.
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(source)
    with mock.patch.object(torch.Tensor, "pin_memory", lambda tensor, *_, **__: tensor):
        steps = recipe(scheme, method, int(group))
        oneshot(model, processor=tokenizer, recipe=steps, **calibration)
    model.save_pretrained(out, save_compressed=True)
    print(time.perf_counter() - start)


if __name__ == "__main__":
    main()
