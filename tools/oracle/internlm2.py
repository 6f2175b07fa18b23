"""Relays a float Llama checkpoint as InternLM2."""

from pathlib import Path

import numpy as np

from oracle.folder import Array, Checkpoint, Json, Tensors, read_json, write_json

RENAMES = {
    "model.embed_tokens.": "model.tok_embeddings.",
    "lm_head.": "output.",
    ".self_attn.o_proj.": ".attention.wo.",
    ".mlp.gate_proj.": ".feed_forward.w1.",
    ".mlp.up_proj.": ".feed_forward.w3.",
    ".mlp.down_proj.": ".feed_forward.w2.",
    ".input_layernorm.": ".attention_norm.",
    ".post_attention_layernorm.": ".ffn_norm.",
}
SHARED_SETTINGS = (
    "bos_token_id",
    "eos_token_id",
    "hidden_act",
    "hidden_size",
    "intermediate_size",
    "max_position_embeddings",
    "num_attention_heads",
    "num_hidden_layers",
    "num_key_value_heads",
    "pad_token_id",
    "rms_norm_eps",
    "vocab_size",
)


def interleave(q: Array, k: Array, v: Array, kv_heads: int) -> Array:
    """Builds `wqkv`: for each KV head, its query heads, then its key, then its value."""
    per_head = zip(*(np.split(part, kv_heads) for part in (q, k, v)), strict=True)
    return np.concatenate([rows for head in per_head for rows in head])


def relay_tensors(llama: Tensors, kv_heads: int) -> Tensors:
    relaid = {}
    # InternLM2 stores its head even where the source ties it.
    for name, tensor in ({"lm_head.weight": llama["model.embed_tokens.weight"]} | llama).items():
        if ".q_proj." in name:
            k, v = (llama[name.replace("q_proj", other)] for other in ("k_proj", "v_proj"))
            fused = name.replace("self_attn.q_proj", "attention.wqkv")
            relaid[fused] = interleave(tensor, k, v, kv_heads)
        elif ".k_proj." not in name and ".v_proj." not in name:
            for old, new in RENAMES.items():
                name = name.replace(old, new)
            relaid[name] = tensor
    return relaid


def relay_config(llama: Json) -> Json:
    head_dim = llama["hidden_size"] // llama["num_attention_heads"]
    rope = llama.get("rope_parameters") or llama.get("rope_scaling") or {}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if llama.get("head_dim") not in (None, head_dim):
        raise ValueError("InternLM2 needs head_dim = hidden_size / num_attention_heads")
    if llama.get("mlp_bias") or kind not in ("default", "linear", "dynamic"):
        raise ValueError("InternLM2 has no MLP biases, and only linear or dynamic rope scaling")
    config = {key: llama[key] for key in SHARED_SETTINGS if key in llama} | {
        "architectures": ["InternLM2ForCausalLM"],
        "attn_implementation": "eager",
        "auto_map": {
            "AutoConfig": "configuration_internlm2.InternLM2Config",
            "AutoModelForCausalLM": "modeling_internlm2.InternLM2ForCausalLM",
        },
        "bias": llama.get("attention_bias", False),
        "model_type": "internlm2",
        "rope_scaling": None if kind == "default" else {"type": kind, "factor": rope["factor"]},
        "rope_theta": rope.get("rope_theta") or llama["rope_theta"],
        "tie_word_embeddings": False,
        "torch_dtype": llama.get("dtype") or llama["torch_dtype"],
        "use_cache": True,
    }
    return dict(sorted(config.items()))


def relay(llama: Checkpoint) -> Checkpoint:
    kv_heads = llama.config["num_key_value_heads"]
    return Checkpoint(relay_config(llama.config), relay_tensors(llama.tensors, kv_heads))


def claim_tokenizer(folder: Path) -> None:
    """Makes the folder's tokenizer ask for remote code, as InternLM2's does."""
    path = folder / "tokenizer_config.json"
    classes = [
        "tokenization_internlm2.InternLM2Tokenizer",
        "tokenization_internlm2_fast.InternLM2TokenizerFast",
    ]
    remote = {"auto_map": {"AutoTokenizer": classes}, "tokenizer_class": "InternLM2Tokenizer"}
    write_json(path, read_json(path) | remote)
