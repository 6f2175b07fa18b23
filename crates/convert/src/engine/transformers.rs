//! transformers, with compressed-tensors 0.20 and, for GPTQ and AWQ, GPTQModel 7.7.
//! `tools/check_consumers.py` loads outputs in them.

use bloomery_checkpoint::Format::{Awq, CompressedTensors, Dense, Fp8, Gguf, Gptq};
use bloomery_checkpoint::internal::Class;

use super::rules::*;

pub static TRANSFORMERS: Table = Table {
    name: "transformers",
    version: "5.21",
    formats: &[CompressedTensors, Fp8, Gptq, Awq, Dense],
    unchecked: &[Gguf],
    rules: &[
        Rule::module(
            &[CompressedTensors],
            |m| m.scheme.group_index,
            "`actorder: group`, which compressed-tensors 0.20 refuses and 0.12 reads",
        ),
        Rule::module(&[CompressedTensors], |m| m.has_short_group(), "a short last group"),
        Rule::module(QUANTIZED, |m| m.role.class == Class::Embedding, "a quantized embedding")
            .or(LEAVE_OUT),
        Rule::module(
            &[CompressedTensors, Fp8, Awq],
            |m| m.role.transposed,
            "`Conv1D` modules in any format but gptq",
        ),
        Rule::module(
            &[Fp8],
            |m| m.stated("weight_block_size").is_none(),
            "per-tensor FP8 scales under AutoFP8's names",
        ),
        // It refuses such a GPTQ checkpoint, and runs an AWQ one with unloaded weights.
        Rule::module(
            &[Gptq, Awq],
            |m| m.role.name.ends_with("gate_up_proj") || m.role.name.contains("block_sparse_moe"),
            "Phi3's and Mixtral's MLPs, which GPTQModel looks for under names of its own",
        ),
        Rule::module(
            &[Gptq],
            |m| {
                let by_gptqmodel =
                    |meta: &serde_json::Value| meta["quantizer"].to_string().contains("gptqmodel");
                m.scheme.zero_point
                    && m.stated("checkpoint_format").is_some_and(|version| version == "gptq")
                    && !m.stated("meta").is_some_and(by_gptqmodel)
            },
            "asymmetric GPTQ v1 that GPTQModel did not write",
        ),
        Rule::module(
            &[Awq],
            |m| m.group_is_not(&[16, 32, 64, 128]),
            "AWQ groups other than 16, 32, 64 or 128",
        )
        .or(USUAL_GROUPS),
    ],
};
