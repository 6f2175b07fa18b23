"""Shrinks an architecture's default config."""

from collections.abc import Iterator
from typing import Any

LAYERS, WIDTH, HEADS, HEAD_DIM, MLP_WIDTH, VOCABULARY, EXPERTS = 4, 64, 4, 16, 96, 128, 4

# Each size, under the names that the config classes give it.
NAMES_OF_SIZES = (
    (LAYERS, "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers"),
    (LAYERS, "num_decoder_layers num_encoder_layers num_blocks"),
    (WIDTH, "hidden_size n_embd d_model emb_dim embedding_size embedding_dim word_embed_proj_dim"),
    (WIDTH, "lru_width attention_hidden_size input_embedding_size output_embedding_size"),
    (HEADS, "num_attention_heads n_head n_heads num_heads decoder_attention_heads"),
    (HEADS, "encoder_attention_heads attention_heads num_decoder_attention_heads"),
    (HEADS, "num_encoder_attention_heads linear_num_value_heads linear_num_heads index_n_heads"),
    (HEADS, "swa_num_attention_heads"),
    (HEADS // 2, "num_key_value_heads num_kv_heads linear_num_key_heads swa_num_key_value_heads"),
    (HEAD_DIM, "head_dim d_head dim_head v_head_dim kv_channels global_head_dim swa_head_dim"),
    (HEAD_DIM, "linear_key_head_dim linear_value_head_dim linear_head_dim index_head_dim"),
    (HEAD_DIM // 2, "qk_rope_head_dim qk_nope_head_dim rotary_dim"),
    (MLP_WIDTH, "intermediate_size n_inner ffn_dim d_ff dff dim_ff d_inner ffn_hidden_size"),
    (MLP_WIDTH, "decoder_ffn_dim encoder_ffn_dim intermediate_size_mlp dense_intermediate_size"),
    (32, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
    (32, "expert_ffn_hidden_size moe_shared_expert_intermediate_size"),
    (32, "q_lora_rank kv_lora_rank o_lora_rank"),
    (EXPERTS, "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num"),
    (2, "num_experts_per_tok moe_k moe_topk top_k_experts"),
    (1, "n_group topk_group first_k_dense_replace n_groups mamba_n_groups"),
    (0, "num_kv_shared_layers"),
    (VOCABULARY, "vocab_size vocab_size_per_layer_input"),
    (16, "hidden_size_per_layer_input state_size mamba_d_state ssm_state_size"),
    (8, "chunk_size mamba_chunk_size"),
    (64, "max_position_embeddings n_positions max_seq_len max_target_positions"),
    (2 * WIDTH // HEAD_DIM, "mamba_n_heads mamba_num_heads n_mamba_heads"),
    (HEAD_DIM, "mamba_d_head mamba_head_dim"),
    (2 * WIDTH, "mamba_d_ssm"),
)
SIZES = {name: size for size, names in NAMES_OF_SIZES for name in names.split()}

# Settings that the sizes above do not agree with.
SPECIAL: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "gpt_neo": {"attention_types": [[["global", "local"], LAYERS // 2]]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "mamba2": {"num_heads": 2 * WIDTH // HEAD_DIM},
}


def small_settings(default: Any, cut_lists: bool) -> dict[str, Any]:
    import transformers

    layers = getattr(default, "num_hidden_layers", None)
    settings: dict[str, Any] = {}
    for name, value in vars(default).items():
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = small_settings(value, cut_lists)
            if value.model_type:
                settings[name]["model_type"] = value.model_type
        elif name in SIZES and not isinstance(value, list | tuple):
            settings[name] = SIZES[name]
        elif name.endswith("_token_id") and isinstance(value, int) and value >= VOCABULARY:
            settings[name] = 1
        elif cut_lists and isinstance(value, list | tuple) and len(value) == layers:
            settings[name] = list(value[:LAYERS])
    if "kv_lora_rank" in settings:
        # Latent attention has keys for every head, and derives `head_dim`.
        settings.pop("head_dim", None)
        settings["num_key_value_heads"] = HEADS
    if hasattr(default, "is_decoder"):
        settings["is_decoder"] = True
    return settings | SPECIAL.get(default.model_type, {})


def candidates(config_class: Any) -> Iterator[dict[str, Any]]:
    """Settings to try in turn. Most classes derive their per-layer lists, and some list them."""
    default = config_class()
    derived, cut = small_settings(default, False), small_settings(default, True)
    yield derived
    if cut != derived:
        yield cut
