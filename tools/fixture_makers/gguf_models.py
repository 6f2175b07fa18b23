"""Tiny models of the families with newer blocks, with settings that llama.cpp can run."""

from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

from fixture_makers import blocks
from fixture_makers.llama import rope
from oracle import tiny_tokenizer
from oracle.folder import Json, fresh, read_json, write_json

YARN = {"factor": 4.0, "original_max_position_embeddings": 8}
ALTERNATING = ["sliding_attention", "full_attention"]


def settings(hidden: int, head: int) -> dict[str, tuple[str, Json]]:
    """Each model's type and config, for a residual stream and heads of these widths."""
    heads = hidden // head
    base = {"hidden_size": hidden, "intermediate_size": hidden, "num_hidden_layers": 2}
    base |= {"num_attention_heads": heads, "num_key_value_heads": heads // 2, "head_dim": head}
    base |= {"vocab_size": tiny_tokenizer.IM_END + 1, "max_position_embeddings": 256}
    base |= {"bos_token_id": tiny_tokenizer.BOS, "eos_token_id": tiny_tokenizer.EOS}
    plain: Json = base | {"pad_token_id": tiny_tokenizer.EOS, "rms_norm_eps": 1e-6}
    window = plain | {"sliding_window": 5, "layer_types": ALTERNATING}
    hybrid = plain | rope("default", 100.0, partial_rotary_factor=0.5)
    hybrid |= {"layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2}
    hybrid |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2 * heads}
    hybrid |= {"linear_key_head_dim": head, "linear_value_head_dim": head}
    experts = {"num_experts_per_tok": 2, "moe_intermediate_size": hidden}
    qwen = hybrid | experts | {"num_experts": 4, "shared_expert_intermediate_size": hidden}
    grouped = plain | experts | {"n_routed_experts": 4, "routed_scaling_factor": 1.8}
    grouped |= {"first_k_dense_replace": 1, "scoring_func": "sigmoid", "num_nextn_predict_layers": 0}
    latent = grouped | {"num_key_value_heads": heads, "q_lora_rank": hidden, "kv_lora_rank": hidden}
    latent |= {"head_dim": head // 2, "qk_rope_head_dim": head // 2, "qk_nope_head_dim": head}
    latent |= {"v_head_dim": 2 * head}
    local = {"sliding_attention": {"rope_type": "default", "rope_theta": 100.0}}
    still = {"rope_type": "proportional", "rope_theta": 500.0, "partial_rotary_factor": 0.25}
    yarn = {"rope_type": "yarn", "rope_theta": 100.0} | YARN
    gemma4 = window | {"rope_parameters": local | {"full_attention": still}}
    gemma4 |= {"global_head_dim": 2 * head, "final_logit_softcapping": 6.0}
    gemma4 |= {"vocab_size_per_layer_input": plain["vocab_size"]}
    mscale = {"mscale": 1.0, "mscale_all_dim": 1.0}
    return {
        "ministral": ("ministral", window | {"sliding_window": 256}),
        "ministral3": (
            "ministral3",
            plain | rope("yarn", 100.0, llama_4_scaling_beta=0.3, **mscale, **YARN),
        ),
        "granite": (
            "granite",
            plain
            | {"embedding_multiplier": 3.0, "residual_multiplier": 0.4}
            | {"attention_multiplier": 0.1, "logits_scaling": 2.5},
        ),
        "gemma2": (
            "gemma2",
            window
            | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 6.0}
            | {"query_pre_attn_scalar": head},
        ),
        "smollm3": ("smollm3", plain | {"num_hidden_layers": 4}),
        "olmo3": ("olmo3", window | {"rope_parameters": local | {"full_attention": yarn}}),
        "qwen3-next": ("qwen3_next", qwen),
        "qwen3_5": ("qwen3_5_text", hybrid),
        "qwen3_5-moe": ("qwen3_5_moe_text", qwen),
        "gpt-oss": (
            "gpt_oss",
            window
            | rope("yarn", 100.0, **YARN)
            | {"num_local_experts": 4, "num_experts_per_tok": 2},
        ),
        "deepseek-v3": (
            "deepseek_v3",
            latent
            | rope("yarn", 100.0, **mscale, **YARN)
            | {"n_routed_experts": 6, "n_group": 3, "topk_group": 2},
        ),
        "glm4-moe-lite": ("glm4_moe_lite", latent | {"n_shared_experts": 2}),
        "glm4-moe": (
            "glm4_moe",
            grouped
            | rope("default", 100.0, partial_rotary_factor=0.5)
            | {"attention_bias": True, "use_qk_norm": True, "num_nextn_predict_layers": 1},
        ),
        "gemma4-experts": (
            "gemma4_text",
            gemma4
            | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
            | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
            | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": hidden},
        ),
        "gemma4-inputs": (
            "gemma4_text",
            gemma4
            | {"num_hidden_layers": 4, "layer_types": 2 * ALTERNATING, "num_kv_shared_layers": 2}
            | {"use_double_wide_mlp": True, "hidden_size_per_layer_input": 32},
        ),
    }


# llama.cpp's converter does not know the class of the first Ministral.
CONVERTIBLE = [name for name in settings(32, 8) if name != "ministral"]


def add_draft_layer(folder: Path, hidden: int) -> None:
    """A copy of GLM's last layer, with the tensors that only a draft layer has."""
    file = folder / "model.safetensors"
    tensors = load_file(file)
    last = {name: t for name, t in tensors.items() if name.startswith("model.layers.1.")}
    tensors |= {name.replace("layers.1.", "layers.2."): t.clone() for name, t in last.items()}
    for name, size in {"enorm": [hidden], "hnorm": [hidden], "eh_proj": [hidden, 2 * hidden]}.items():
        tensors[f"model.layers.2.{name}.weight"] = torch.ones(size, dtype=torch.bfloat16)
    save_file(tensors, file, {"format": "pt"})


def write(folder: Path, model_type: str, stated: Json) -> Any:
    """Saves the model in bf16 with a tokenizer, and returns it in f32."""
    config = transformers.AutoConfig.for_model(model_type, **stated)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    blocks.seed_weights(model, 7).save_pretrained(fresh(folder))
    tiny_tokenizer.write(folder)
    loaded = blocks.load(folder)
    if drafts := stated.get("num_nextn_predict_layers"):
        add_draft_layer(folder, stated["hidden_size"])
    if drafts is not None:
        # The published configs have this key, which transformers saves under another name.
        file = folder / "config.json"
        write_json(file, read_json(file) | {"num_nextn_predict_layers": drafts})
    return loaded
