"""GPT-2's names. The engine runs it under Llama's, so that one fault can be planted in either."""

import re

from torch import Tensor

from oracle.folder import Json

OUTER = {
    "model.embed_tokens": "transformer.wte",
    "model.embed_positions": "transformer.wpe",
    "model.embeddings": "transformer.drop",
    "model.norm": "transformer.ln_f",
}
INNER = {
    "input_layernorm": "ln_1",
    "self_attn.qkv_proj": "attn.c_attn",
    **{f"self_attn.{part}": f"attn.{part}" for part in ("q", "k", "v", "k_cache", "v_cache")},
    "self_attn.o_proj.input": "attn.c_proj.input",
    "self_attn.o_proj": "attn.c_proj",
    "post_attention_layernorm.input": "ln_2.input",
    "post_attention_layernorm": "ln_2",
    "mlp.up_proj": "mlp.c_fc",
    "mlp.act": "mlp.act",
    "mlp.down_proj": "mlp.c_proj",
    "mlp": "mlp",
}
# These exist only inside c_attn.
FUSED = (".q_proj", ".k_proj", ".v_proj")


def stage_name(name: str) -> str:
    if found := re.fullmatch(r"model\.layers\.(\d+)(?:\.(.+))?", name):
        return f"transformer.h.{found[1]}" + (f".{INNER[found[2]]}" if found[2] else "")
    return OUTER.get(name, name)


def llama_config(config: Json) -> Json:
    return config | {
        "dtype": config.get("dtype") or "float32",
        "hidden_size": config["n_embd"],
        "num_hidden_layers": config["n_layer"],
        "num_attention_heads": config["n_head"],
        "num_key_value_heads": config["n_head"],
        "rms_norm_eps": config["layer_norm_epsilon"],
        "hidden_act": config["activation_function"].replace("gelu_new", "gelu_pytorch_tanh"),
    }


def llama_weights(stored: dict[str, Tensor], depth: int) -> dict[str, Tensor]:
    modules = dict(OUTER)
    for n in range(depth):
        modules |= {f"model.layers.{n}.{a}": f"transformer.h.{n}.{b}" for a, b in INNER.items()}
    stored = {f"transformer.{name.removeprefix('transformer.')}": t for name, t in stored.items()}
    weights = {}
    for ours, theirs in modules.items():
        for part in ("weight", "bias"):
            if (tensor := stored.get(f"{theirs}.{part}")) is None:
                continue
            if ours.endswith("_proj"):  # A Conv1D's weight is [in, out].
                tensor = tensor.t().contiguous()
            names = [ours]
            if ours.endswith("qkv_proj"):
                names = [ours.replace(".qkv_proj", name) for name in FUSED]
            for name, rows in zip(names, tensor.chunk(len(names)), strict=True):
                weights[f"{name}.{part}"] = rows
    return weights
