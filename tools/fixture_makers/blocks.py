"""Write the fixtures of the families with blocks that Llama lacks, and their traces."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from fixture_makers.llama import BARE_IDS, WITHOUT_TOKENIZER, new_fixture, rope, shape
from oracle import tiny_llama
from oracle.folder import Array, Checkpoint, Json, sort_metadata
from oracle.trace_hf import DTYPES, trace

# Every product has a multiple of 32 inputs, so that each quantization format can hold it.
SMALL = shape(32, 4, 2, 8, 32) | WITHOUT_TOKENIZER | {"pad_token_id": 0}
WINDOW = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
YARN = {"factor": 4.0, "original_max_position_embeddings": 8}
HYBRID: Json = SMALL | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    **rope("default", 100.0, partial_rotary_factor=0.5),
}
MROPE = {
    "rope_parameters": HYBRID["rope_parameters"]
    | {"mrope_section": [1, 1, 0], "mrope_interleaved": True}
}
QWEN_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
}
GROUPED = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "routed_scaling_factor": 1.8,
}
LATENT = GROUPED | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 12,
    "v_head_dim": 8,
}
GEMMA4 = SMALL | {
    "sliding_window": 5,
    "global_head_dim": 16,
    "vocab_size_per_layer_input": 101,
    "final_logit_softcapping": 6.0,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": 500.0,
            "partial_rotary_factor": 0.5,
        },
    },
}
DECODERS: dict[str, tuple[str, Json]] = {
    "ministral": ("ministral", SMALL | WINDOW),
    "granite": (
        "granite",
        SMALL
        | {"embedding_multiplier": 3.0, "residual_multiplier": 0.4}
        | {"attention_multiplier": 0.2, "logits_scaling": 2.5},
    ),
    "gemma2": (
        "gemma2",
        SMALL
        | WINDOW
        | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 6.0}
        | {"query_pre_attn_scalar": 12},
    ),
    "smollm3": ("smollm3", SMALL | {"no_rope_layers": [0, 1]}),
    "olmo3": (
        "olmo3",
        SMALL
        | WINDOW
        | {
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
                "full_attention": {"rope_type": "yarn", "rope_theta": 100.0} | YARN,
            }
        },
    ),
    "qwen3-next": ("qwen3_next", HYBRID | QWEN_EXPERTS | {"mlp_only_layers": [1]}),
    "qwen3_5-text": ("qwen3_5_text", HYBRID | MROPE),
    "gpt-oss": (
        "gpt_oss",
        SMALL
        | WINDOW
        | rope("yarn", 100.0, truncate=False, **YARN)
        | {"num_local_experts": 4, "num_experts_per_tok": 2, "swiglu_limit": 2.0},
    ),
    "deepseek-v3": (
        "deepseek_v3",
        SMALL
        | LATENT
        | rope("yarn", 100.0, mscale=1.0, mscale_all_dim=1.0, **YARN)
        | {"q_lora_rank": 32, "first_k_dense_replace": 1}
        | {"n_routed_experts": 9, "n_group": 3, "topk_group": 2, "num_experts_per_tok": 3},
    ),
    "glm4-moe-lite": (
        "glm4_moe_lite",
        SMALL | LATENT | {"q_lora_rank": None, "rope_interleave": False, "n_shared_experts": 2},
    ),
    "glm4-moe": (
        "glm4_moe",
        SMALL
        | GROUPED
        | rope("default", 100.0, partial_rotary_factor=0.5)
        | {"attention_bias": True, "use_qk_norm": True},
    ),
    "gemma4-experts": (
        "gemma4_text",
        GEMMA4
        | WINDOW
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
        | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    ),
}
QWEN_TOWER = {
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_heads": 2,
    "patch_size": 2,
    "out_hidden_size": 32,
    "num_position_embeddings": 4,
}
TOWER = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "head_dim": 4,
    "patch_size": 4,
}
# Each wrapper's type, its decoder and its tower.
WRAPPERS: dict[str, tuple[str, Json, Json]] = {
    "ministral3-wrapper": (
        "mistral3",
        SMALL
        | {"model_type": "ministral3"}
        | rope("yarn", 100.0, llama_4_scaling_beta=0.3, mscale=1.0, mscale_all_dim=1.0, **YARN),
        TOWER | {"image_size": 8},
    ),
    "qwen3_5-moe-wrapper": ("qwen3_5_moe", HYBRID | MROPE | QWEN_EXPERTS, QWEN_TOWER),
    "gemma4-wrapper": (
        "gemma4",
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": 2 * ["sliding_attention", "full_attention"]}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 32},
        TOWER | {"num_key_value_heads": 2, "position_embedding_size": 4},
    ),
}
MXFP4 = "gpt-oss-mxfp4"
# The norms whose gain is 1 + w.
PLUS_ONE = ("Gemma2RMSNorm", "Qwen3NextRMSNorm", "Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm")
# With these, a head's state fades over a few tokens, and the bias changes some choices of experts.
RANGES = {"A_log": (-2.5, -0.5), "dt_bias": (-1.0, 1.0), "e_score_correction_bias": (-0.2, 0.2)}


def draw(rng: np.random.Generator, model: Any, name: str, size: tuple[int, ...]) -> Array:
    path, _, last = name.rpartition(".")
    if last in RANGES:
        return rng.uniform(*RANGES[last], size)
    if last == "sinks":
        return rng.normal(2.0, 1.0, size)
    if last.endswith("bias"):
        return rng.normal(0, 0.3, size)
    if len(size) < 2:
        has_offset = type(model.get_submodule(path)).__name__ in PLUS_ONE
        return rng.uniform(0.4, 1.6, size) - has_offset
    if len(size) == 2:
        return tiny_llama.parameter(rng, name.replace("_per_layer.", "."), size)
    return rng.normal(0, 1 / np.sqrt(size[-1]), size)


def seed_weights(model: Any, seed: int) -> Any:
    rng = np.random.default_rng(seed)
    # Buffers too: the routing bias and Gemma 4's layer scalar are stored, and are no parameters.
    for name, tensor in sorted(model.state_dict().items()):
        tensor.copy_(torch.tensor(draw(rng, model, name, tuple(tensor.shape))))
    return model.eval()


def auto_class(config: Any) -> Any:
    is_wrapper = hasattr(config, "text_config")
    return getattr(transformers, f"AutoModelFor{'ImageTextToText' if is_wrapper else 'CausalLM'}")


def widen_experts(model: Any, dtype: Any) -> Any:
    """transformers decodes MXFP4 to bf16, whatever the model's type."""
    for name, parameter in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            parameter.data = parameter.data.to(dtype)
    return model


def load(folder: Path, dtype: str = "f32") -> Any:
    loader = auto_class(transformers.AutoConfig.from_pretrained(folder))
    model = loader.from_pretrained(folder, dtype=DTYPES[dtype], attn_implementation="eager")
    return widen_experts(model, DTYPES[dtype]).eval()


def config_of(name: str) -> Any:
    if name == MXFP4:
        # Several blocks in each row, and no square matrix.
        sizes = {"hidden_size": 64, "intermediate_size": 96}
        return transformers.AutoConfig.for_model("gpt_oss", **DECODERS["gpt-oss"][1] | sizes)
    if name in DECODERS:
        model_type, settings = DECODERS[name]
        return transformers.AutoConfig.for_model(model_type, **settings)
    model_type, text, tower = WRAPPERS[name]
    return transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=tower)


def store_as_mxfp4(folder: Path, seed: int) -> None:
    """Gives gpt-oss random experts in OpenAI's blocks, which transformers decodes as it loads."""
    rng, source = np.random.default_rng(seed), Checkpoint.read(folder)
    for name in [name for name in source.tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = source.tensors.pop(name).shape
        grid = (experts, outputs, inputs // 32)
        source.tensors[f"{name}_blocks"] = rng.integers(0, 256, (*grid, 16), np.uint8)
        source.tensors[f"{name}_scales"] = rng.integers(121, 124, grid, np.uint8)
    floats = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens"]
    block = {"modules_to_not_convert": [*floats, "lm_head"], "quant_method": "mxfp4"}
    source.edited({"quantization_config": block}).write(folder)


def make(root: Path, name: str, seed: int) -> None:
    folder, expect = new_fixture(root, name)
    config = config_of(name)
    model = auto_class(config).from_config(config, dtype=torch.bfloat16)
    seed_weights(model, seed).save_pretrained(folder)
    if name == MXFP4:
        store_as_mxfp4(folder, seed)
    trace(load(folder), BARE_IDS, expect / "trace.safetensors", decode=4)
    sort_metadata(expect / "trace.safetensors")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = Path(__file__).resolve().parents[2] / "fixtures"
    parser.add_argument("out", type=Path, nargs="?", default=default)
    root = parser.parse_args().out
    torch.set_num_threads(1)  # The order of a sum depends on the thread count.
    for seed, name in enumerate((*DECODERS, *WRAPPERS, MXFP4), start=100):
        make(root, name, seed)
