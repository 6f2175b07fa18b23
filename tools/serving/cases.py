"""The conversions that are tried in each engine, and the float models that they start from."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

from oracle.folder import Json, read_json, side_files, write_json

FIXTURES = Path(__file__).resolve().parents[2] / "fixtures"
# Wide enough for every kernel's tiles.
SIZES = {
    "vocab_size": 320,
    "hidden_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 32, "long_factor": [2.0] * 32}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 256}
GROUPED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
LATENT: Json = GROUPED | {
    "num_key_value_heads": 4,
    "q_lora_rank": 256,
    "n_group": 1,
    "topk_group": 1,
}
LATENT |= {"rope_scaling": YARN}
GEMMA4 = {
    "layer_types": ["sliding_attention", "full_attention"],
    "global_head_dim": 128,
    "vocab_size_per_layer_input": 320,
}
# The families with blocks that Llama lacks.
RECENT: dict[str, tuple[str, Json]] = {
    **{name: (name, {}) for name in ("ministral", "ministral3", "granite", "smollm3", "olmo3")},
    "gemma2": ("gemma2", {}),
    "qwen3-next": ("qwen3_next", HYBRID | SHARED),
    "qwen3_5": ("qwen3_5_text", HYBRID),
    "qwen3_5-moe": ("qwen3_5_moe_text", HYBRID | SHARED),
    "gpt-oss": ("gpt_oss", {"num_local_experts": 8, "intermediate_size": 256}),
    "deepseek": ("deepseek_v3", LATENT | {"first_k_dense_replace": 1}),
    "glm4": ("glm4_moe", GROUPED),
    "glm4-lite": ("glm4_moe_lite", LATENT | {"first_k_dense_replace": 1}),
    "gemma4": (
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": 2 * ["sliding_attention", "full_attention"]}
        | {"num_kv_shared_layers": 2},
    ),
    "gemma4-moe": (
        "gemma4_text",
        GEMMA4
        | {"hidden_size_per_layer_input": 0, "enable_moe_block": True, "top_k_experts": 2}
        | {"num_experts": 8, "moe_intermediate_size": 256},
    ),
}
# What the published configs state, and `save_pretrained` leaves out.
PUBLISHED: dict[str, Json] = {
    "deepseek": {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1},
    "gemma2": {"hidden_act": "gelu_pytorch_tanh"},
    **{name: {"full_attention_interval": 2} for name in ("qwen3-next", "qwen3_5", "qwen3_5-moe")},
}
# Each source's `model_type`, and how it departs from SIZES.
SOURCES: dict[str, tuple[str, Json]] = {
    "llama": ("llama", {}),
    "mistral": ("mistral", {}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "gemma3": ("gemma3_text", {}),
    "phi3": ("phi3", {}),
    "mixtral": ("mixtral", {"num_local_experts": 8, "intermediate_size": 256}),
    "moe": ("qwen3_moe", EXPERTS),
    "gpt2": ("gpt2", {}),
    # As in SmolLM2, its widths are multiples of 64 and not of 128.
    "narrow": ("qwen3", {"hidden_size": 192, "num_attention_heads": 3, "num_key_value_heads": 1}),
    "yarn": ("qwen3", {"rope_scaling": YARN}),
    "yarn-factor": ("qwen3", {"rope_scaling": YARN | {"attention_factor": 1.0}}),
    "longrope": ("phi3", {"rope_scaling": LONGROPE, "original_max_position_embeddings": 64}),
    "longrope-factor": (
        "phi3",
        {
            "rope_scaling": LONGROPE | {"attention_factor": 1.5},
            "original_max_position_embeddings": 64,
        },
    ),
    "yarn-mscale": ("qwen3", {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}}),
    **RECENT,
    **{f"{name}-saved": RECENT[name] for name in ("gemma2", "qwen3-next", "deepseek")},
}

CT = "compressed-tensors"
CALIBRATED = f"--calibration {FIXTURES / 'eval/text.txt'} --samples 2 --window 32"
W4, ASYM, W8 = (f"--quantize {scheme}" for scheme in ("W4A16", "W4A16_ASYM", "W8A16"))
BLOCK, STATIC = "--quantize FP8_BLOCK", f"--quantize FP8 {CALIBRATED}"
NVFP4 = f"--quantize NVFP4 {CALIBRATED}"
USUAL = (f"gptq {W4}", f"awq {ASYM}", f"{CT} {W4}", f"fp8 {BLOCK}", f"modelopt {STATIC}")
SCHEMES = (
    *USUAL,
    *(f"{to} {scheme}" for to in ("gptq", CT) for scheme in (ASYM, W8)),
    *(f"{to} {W4} --group-size {size}" for to in ("gptq", "awq", CT) for size in (16, 32, 256)),
    *(f"{CT} --quantize {s}" for s in ("W8A8", "FP8_DYNAMIC", "NVFP4A16", "MXFP4", "MXFP4A16")),
    *(f"{CT} {scheme}" for scheme in (BLOCK, STATIC, NVFP4)),
    *(f"{to} {BLOCK} --group-size 64" for to in ("fp8", CT)),
    f"fp8 {STATIC}",
    "fp8 --quantize FP8_DYNAMIC",
    *(f"modelopt {scheme}" for scheme in (W4, NVFP4, "--quantize NVFP4A16")),
)
# Whole fused modules, and parts of them.
LEFT_OUT = {
    "qwen3": ("re:.*0.self_attn.[qkv]_proj", "re:.*0.self_attn.v_proj", "re:.*1.mlp.up_proj"),
    "moe": ("re:.*0.mlp.experts", "re:.*0.mlp.experts.1", "re:.*0.mlp.experts.*down_proj"),
    "mixtral": ("re:.*0.mlp.experts", "re:.*0.self_attn.o_proj"),
    "phi3": ("re:.*0.mlp",),
}
WIDER = {
    "qwen3": ("re:.*0.self_attn.[qkv]_proj", "re:.*0.mlp", "re:.*0.self_attn.k_proj"),
    "moe": ("re:.*0.mlp.experts", "re:.*0.mlp.experts.1"),
    "mixtral": ("re:.*0.mlp.experts",),
}
# What bloomery cannot quantize to, as edits of a symmetric GPTQ checkpoint of 4 bits in groups of
# 64: its source, the config's changes, and each tensor's.
EDITS: dict[str, tuple[str, Json, dict[str, Callable[[Any], Any]]]] = {
    "act-order": ("qwen3", {"desc_act": True}, {"g_idx": lambda t: t.flip(0)}),
    "two-bits": (
        "qwen3",
        {"bits": 2},
        {"qweight": lambda t: t[::2], "qzeros": lambda t: torch.full_like(t[:, ::2], 0x55555555)},
    ),
    "short-group": (
        "narrow",
        {"group_size": 128},
        {"g_idx": lambda t: t // 2, "qzeros": lambda t: t[::2], "scales": lambda t: t[::2]},
    ),
}
# A source or a fixture, then the `--to` of each conversion. The last output goes to the engines.
CHAINS: tuple[tuple[str, ...], ...] = (
    *((source, "dense") for source in (*SOURCES, "internlm2", "internvl-chat")),
    *((source, step) for source in ("qwen3", "moe") for step in SCHEMES),
    *(
        (source, step)
        for source in ("llama", "mistral", "qwen2", "gemma3", "phi3", "mixtral", "gpt2")
        for step in USUAL
    ),
    *((source, step) for source in RECENT for step in (*USUAL, f"{CT} --quantize FP8_DYNAMIC")),
    ("gpt-oss", "mxfp4 --quantize MXFP4A16"),
    ("gpt-oss", "mxfp4 --quantize MXFP4A16", CT),
    *(("gemma4-moe", f"{step} --targets re:.*(experts|self_attn|mlp)") for step in USUAL),
    *(("narrow", f"{step} --group-size 64") for step in (*USUAL[:4], f"{CT} {ASYM}")),
    ("llama", f"fp8 {STATIC}"),
    ("llama", f"fp8 {BLOCK}", CT),
    *(
        (source, f"{step} --ignore {pattern}")
        for source, patterns in LEFT_OUT.items()
        for pattern in patterns
        for step in USUAL
    ),
    *(
        (source, f"{to} {W4}", f"{to} {W8} --targets {pattern}")
        for source, patterns in WIDER.items()
        for pattern in patterns
        for to in ("gptq", CT)
    ),
    *(
        (source, f"{step} --targets Linear")
        for source in ("qwen3", "gemma3")
        for step in USUAL
        if not step.startswith("awq")
    ),
    *(
        (source, f"{to} {W4} --targets Linear --ignore lm_head")
        for source in ("moe", "mixtral")
        for to in ("gptq", CT)
    ),
    *(
        ("qwen3", f"{CT} {scheme} --targets Embedding --targets re:.*_proj")
        for scheme in (W4, "--quantize FP8_DYNAMIC")
    ),
    *(("gpt2", f"{CT} --quantize {s}") for s in ("W8A8", "FP8_DYNAMIC", "NVFP4A16")),
    ("gpt2", f"modelopt {NVFP4}"),
    ("qwen3", f"awq {W4} --group-size 16 --dtype f16"),
    ("qwen3", f"{CT} --quantize FP8_DYNAMIC", "modelopt --allow-lossy"),
    *((source, f"fp8 {STATIC} --for transformers") for source in ("qwen3", "llama")),
    ("qwen3", f"{CT} {STATIC}", "fp8"),
    ("qwen3", f"{CT} --quantize FP8_DYNAMIC", "fp8"),
    ("qwen3", f"{CT} {W4} --method gptq {CALIBRATED}", "gptq"),
    *((source, to) for source in EDITS for to in ("gptq", CT)),
    *((fixture, CT) for fixture in ("ct-odd-bits", "ct-fp8-static", "ct-mixed", "fp8-ue8m0")),
    ("fp8-ue8m0", "fp8"),
    ("ct-fp8-static", "fp8"),
    ("ct-fp8-static", "modelopt"),
    ("gptq-v1-mixed", "gptq"),
)


def make_source(name: str, folder: Path) -> None:
    model_type, changes = SOURCES[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **(SIZES | changes))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    write_json(folder / "config.json", read_json(folder / "config.json") | PUBLISHED.get(name, {}))
    for file in side_files(FIXTURES / "llama"):
        shutil.copy(file, folder)


def edit(name: str, folder: Path) -> None:
    _, settings, changes = EDITS[name]
    config, tensors = read_json(folder / "config.json"), load_file(folder / "model.safetensors")
    config["quantization_config"] |= settings
    for key, tensor in tensors.items():
        tensors[key] = changes.get(key.rsplit(".", 1)[1], lambda t: t)(tensor).contiguous().clone()
    (folder / "quantize_config.json").unlink()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
