"""Prefill and decode beside llama.cpp, in the shapes of the families with blocks that Llama lacks.

Each model has a published one's widths and vocabulary, and so few layers that a token takes about
1B parameters. Those with experts have fewer of them, of which a token takes as many as ever.
"""

import json
import os
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.suite import Row, Suite, rate
from gpu.model import Tensor, patterns, save
from oracle.cost import cost

GEMMA4_TYPES = 3 * (4 * ["sliding_attention"] + ["full_attention"])
# By `model_type`, what departs from the defaults of its config class.
SHAPES: dict[str, dict[str, Any]] = {
    # Qwen3.5-35B-A3B
    "qwen3_5_moe_text": {"num_hidden_layers": 8, "num_experts": 32},
    # gpt-oss-20b
    "gpt_oss": {"num_hidden_layers": 4, "num_local_experts": 16},
    # GLM-4.7-Flash
    "glm4_moe_lite": {"num_hidden_layers": 10, "n_routed_experts": 16},
    # Gemma 4 E2B
    "gemma4_text": {
        "num_hidden_layers": len(GEMMA4_TYPES),
        "layer_types": GEMMA4_TYPES,
        "hidden_size": 1536,
        "intermediate_size": 6144,
        "num_key_value_heads": 1,
        "num_kv_shared_layers": 5,
        "use_double_wide_mlp": True,
        "final_logit_softcapping": 30.0,
    },
}
# gpt-oss is published with its experts in MXFP4, and run so.
OWN_TYPES = {"gpt_oss": "MXFP4_MOE"}
ROUNDS = 3


def write(model_type: str, folder: Path) -> None:
    config = transformers.AutoConfig.for_model(model_type, **SHAPES[model_type])
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    noise, ones = patterns()
    contents = {}
    for name, tensor in model.state_dict().items():
        is_gain = tensor.ndim == 1 and not name.endswith(("bias", "sinks", "A_log"))
        if name != "lm_head.weight" or not config.tie_word_embeddings:
            contents[name] = Tensor("BF16", list(tensor.shape), ones if is_gain else noise)
    config.save_pretrained(folder)
    save(contents, folder / "model.safetensors")


def rows(suite: Suite) -> Iterator[Row]:
    for model_type in SHAPES:
        yield from compare(suite, model_type, OWN_TYPES.get(model_type, "Q4_0"))


def gguf(suite: Suite, model_type: str, kind: str) -> Path:
    """The model as `llama-quantize` makes it, which is kept for later runs."""
    floats, out = (suite.work / f"{model_type}-{own}.gguf" for own in ("BF16", kind))
    if not out.exists():
        folder = suite.work / model_type
        write(model_type, folder)
        # llama.cpp has another YaRN for gpt-oss, and another epsilon for GLM's latents.
        cost(suite.ours("convert", folder, floats, "--no-verify", "--force", "--allow-lossy"))
        (folder / "model.safetensors").unlink()
        cost([suite.llama_cpp / "llama-quantize", floats, out, kind, str(suite.threads)])
        floats.unlink()
        os.sync()
    return out


def compare(suite: Suite, model_type: str, kind: str) -> Iterator[Row]:
    """The two take turns, so that a slow minute slows both."""
    model, ours, theirs = gguf(suite, model_type, kind), [], []
    options = ("-p", "128", "-n", "32", "-r", "3", "-t", str(suite.threads), "-o", "json")
    for _ in range(ROUNDS):
        tests = json.loads(cost([suite.llama_cpp / "llama-bench", "-m", model, *options]).stdout)
        theirs.append([statistics.median(test["samples_ts"]) for test in tests])
        ours.append(list(suite.rates(model)))
    for index, work in enumerate(("prefill", "decode")):
        own, peer = (statistics.median(run[index] for run in runs) for runs in (ours, theirs))
        yield rate(f"`{model_type}`, {kind} {work}", own, "llama-bench", peer)
