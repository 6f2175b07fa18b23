"""Checkpoints saved by llmcompressor, and compressed-tensors' own reading of them."""

from pathlib import Path

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from safetensors.torch import load_file
from transformers import AutoTokenizer

from oracle import tiny_llama
from oracle.folder import Json, Tensors, read_json
from oracle.trace_hf import load


def integers(bits: int, strategy: str, **more: object) -> Json:
    return {"type": "int", "num_bits": bits, "strategy": strategy, "symmetric": True} | more


def fp8(strategy: str, **more: object) -> Json:
    return {"type": "float", "num_bits": 8, "strategy": strategy, "symmetric": True} | more


def recipe(*groups: Json, **more: object) -> Json:
    return {"config_groups": {f"group_{n}": group for n, group in enumerate(groups)}} | more


INT4_ASYM = integers(4, "group", group_size=32, symmetric=False)
RECIPES = {
    "ct-w4a16-asym": recipe({"targets": ["Linear"], "weights": INT4_ASYM}, ignore=["lm_head"]),
    "ct-mixed": recipe(
        {"targets": ["Linear"], "weights": integers(4, "group", group_size=32)},
        {"targets": ["Embedding"], "weights": integers(4, "group", group_size=16)},
        {
            # The second is a prefix only, and the third matches nothing: patterns are anchored.
            "targets": [
                r"re:.*mlp\.(down|up)_proj$",
                r"re:model\.layers\.0\.self_attn\.q",
                "re:k_",
            ],
            "weights": integers(8, "channel"),
        },
        {
            # Overlaps the group above and wins there, because its text sorts first.
            "targets": [r"re:.*layers\.1\.mlp\.(?!down)"],
            "weights": fp8("channel"),
            "input_activations": fp8("token", dynamic=True),
        },
        {
            # Exact names beat every pattern. The head's row count is odd.
            "targets": ["model.layers.0.mlp.down_proj", "lm_head"],
            "weights": INT4_ASYM,
        },
        {
            # Blocks do not divide the matrix. Weight-only FP8 is saved as `naive-quantized`.
            "targets": [r"re:.*(?<=1\.self_attn\.)[qo]_proj"],
            "weights": fp8("block", block_structure=[24, 40]),
        },
        {
            # Overlaps the lookahead at layer 1's gate_proj and loses there.
            "targets": [r"re:model.*gate_proj", "model.layers.0.self_attn.v_proj"],
            "weights": integers(8, "channel"),
            "input_activations": integers(8, "token", dynamic=True),
        },
        ignore=["model.layers.0.self_attn.o_proj", r"re:.*layers\.1\.self_attn\.v"],
    ),
    "ct-fp8-static": recipe(
        {"targets": ["Linear"], "weights": fp8("tensor"), "input_activations": fp8("tensor")},
        ignore=["lm_head"],
        kv_cache_scheme=fp8("tensor"),
    ),
}


def quantize(source: Path, out: Path, settings: Json, ids: list[int]) -> None:
    model = load(source, "bf16")
    calibration = {}
    if "kv_cache_scheme" in settings or settings.get("scheme") == "NVFP4":
        sample = Dataset.from_dict({"input_ids": [ids], "attention_mask": [[1] * len(ids)]})
        calibration = {"dataset": sample, "num_calibration_samples": 1, "pipeline": "basic"}
    tokenizer = AutoTokenizer.from_pretrained(source)
    oneshot(model, processor=tokenizer, recipe=QuantizationModifier(**settings), **calibration)
    model.save_pretrained(out, save_compressed=True)


def decode(folder: Path) -> tuple[Tensors, dict[str, str]]:
    """Every weight in F32, and the config group of each quantized module."""
    config = read_json(folder / "config.json")
    quantization = QuantizationConfig.model_validate(config["quantization_config"])
    model = tiny_llama.empty(config, "f32")
    names = list(model.state_dict())
    apply_quantization_config(model, quantization, show_progress=False)
    group_names = {tuple(s.targets): name for name, s in quantization.config_groups.items()}

    # The library computes in the scale's dtype, so widening it keeps the products exact.
    stored = {
        name: tensor.float() if name.endswith("_scale") else tensor
        for name, tensor in load_file(folder / "model.safetensors").items()
    }
    groups = {}
    for name, module in model.named_modules():
        scheme = getattr(module, "quantization_scheme", None)
        if scheme is None or scheme.weights is None:
            continue
        own = {k.removeprefix(f"{name}."): t for k, t in stored.items() if k.startswith(f"{name}.")}
        codec = BaseCompressor.get_value_from_registry(scheme.format)
        stored[f"{name}.weight"] = codec.decompress(own, scheme)["weight"]
        groups[name] = group_names[tuple(scheme.targets)]
    return {name: stored[name].to(torch.float32).numpy() for name in names}, groups
