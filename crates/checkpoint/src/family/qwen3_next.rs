//! Qwen3-Next: gated delta nets in most layers and gated attention in the rest, with experts and a
//! shared one.

use super::shared_keys::{self, Defaults};
use super::{Family, Output, Part, Storage, carried, experts, qwen2, qwen3};
use crate::architecture::settings::MAX_HEADS;
use crate::config::Config;
use crate::container::Store;
use crate::{
    DeltaNet, Ffn, Layer, Mixer, Moe, Names, NormKind, QkNorm, Result, Router, Settings,
    SharedExpert, StageKind,
};

pub const DEFAULTS: Defaults = Defaults {
    hidden_size: 2048,
    intermediate_size: 5632,
    layers: 48,
    heads: 16,
    kv_heads: Some(2),
    head_dim: Some(256),
    partial_rotary: Some(0.25),
    ..qwen2::DEFAULTS
};

pub const NAMES: Names = Names {
    own: &[
        (StageKind::Attention, "self_attn.attn_output"),
        (StageKind::SharedGate, "mlp.shared_expert.gate_proj"),
        (StageKind::SharedUp, "mlp.shared_expert.up_proj"),
        (StageKind::SharedActivation, "mlp.shared_expert.down_proj.input"),
        (StageKind::SharedDown, "mlp.shared_expert.down_proj"),
        (StageKind::SharedLogit, "mlp.shared_expert_gate"),
        (StageKind::SharedWeighted, "mlp.shared_expert_output"),
    ],
    ..Names::LLAMA
};

pub static QWEN3_NEXT: Family = Family {
    model_type: "qwen3_next",
    architecture: "Qwen3NextForCausalLM",
    read: |config, store| {
        let mut settings = hybrid(config, store, &DEFAULTS)?;
        let normalize = config.get("norm_topk_prob")?.unwrap_or(true);
        let moe = moe(config, &settings, Router::softmax(512, 10, normalize))?;
        let dense: Vec<usize> = config.get("mlp_only_layers")?.unwrap_or_default();
        let step = config.size("decoder_sparse_step")?.unwrap_or(1);
        settings.vary(
            |layer| !dense.contains(&layer) && (layer + 1) % step == 0,
            |layer| layer.ffn.body = Ffn::Experts(moe),
        );
        Ok(settings)
    },
    names: &NAMES,
    storage: Storage { fused, carried: carried::mtp, ..Storage::PLAIN },
    output: Output::Native(shared_keys::keep),
};

/// The two sorts of layer, each with an MLP.
pub fn hybrid(config: &Config, store: &Store, defaults: &Defaults) -> Result<Settings> {
    config.pass_over(&["mtp_num_hidden_layers", "mtp_use_dedicated_embeddings", "mamba_ssm_dtype"]);
    // transformers reads neither, and vLLM does.
    for (key, only) in [("attn_output_gate", true), ("use_sliding_window", false)] {
        if config.get(key)? == Some(!only) {
            return Err(config
                .unsupported(key, format!("transformers runs this family as if it were {only}")));
        }
    }
    let mut decoder = qwen3::decoder(config, store, defaults)?;
    decoder.norm.kind = NormKind::RmsPlusOne;
    decoder.attention.qk_norm = Some(QkNorm::EachHead(decoder.norm));
    decoder.attention.output_gate = true;

    let size = |key, default| config.size(key).map(|size| size.unwrap_or(default));
    let net = DeltaNet {
        key_heads: config.at_most("linear_num_key_heads", 16, MAX_HEADS)?,
        value_heads: config.at_most("linear_num_value_heads", 32, MAX_HEADS)?,
        key_dim: size("linear_key_head_dim", 128)?,
        value_dim: size("linear_value_head_dim", 128)?,
        kernel: size("linear_conv_kernel_dim", 4)?,
        activation: decoder.mlp.activation,
        eps: decoder.norm.eps,
    };
    if !net.value_heads.is_multiple_of(net.key_heads) {
        let problem = format!("does not divide the {} value heads", net.value_heads);
        return Err(config.error("linear_num_key_heads", problem));
    }
    let interval = size("full_attention_interval", 4)?;
    let types = ["linear_attention", "full_attention"];
    let stated = shared_keys::layer_types(config, "layer_types", decoder.layers, types)?;
    let is_linear = |layer: usize| {
        stated.as_ref().map_or(!(layer + 1).is_multiple_of(interval), |all| all[layer])
    };
    let mut settings = decoder.stack();
    settings.vary(is_linear, |layer| layer.mixer.body = Mixer::DeltaNet(net));
    Ok(settings)
}

/// The experts, whose router is by `default`.
pub fn moe(config: &Config, settings: &Settings, default: Router) -> Result<Moe> {
    let router = experts::router(config, settings.layers.len(), default)?;
    let width = |key| config.size(key).map(|size| size.unwrap_or(512));
    let shared = SharedExpert {
        intermediate_size: width("shared_expert_intermediate_size")?,
        weighted: true,
    };
    let moe = Moe::new(router, width("moe_intermediate_size")?, settings.mlp().activation);
    Ok(Moe { shared: Some(shared), ..moe })
}

/// For each key head in turn, `in_proj_qkvz` has its q and k, and then the v and the z of its value
/// heads. `in_proj_ba` has their b and then their a.
fn fused(kind: StageKind, layer: &Layer) -> Option<Part> {
    let Mixer::DeltaNet(net) = layer.mixer.body else { return None };
    let sharing = net.value_heads / net.key_heads;
    let qkvz = [net.key_dim, net.key_dim, sharing * net.value_dim, sharing * net.value_dim];
    let (module, widths, own): (_, &[usize], _) = match kind {
        StageKind::DeltaQkv => ("in_proj_qkvz", &qkvz, 0..3),
        StageKind::DeltaGate => ("in_proj_qkvz", &qkvz, 3..4),
        StageKind::DeltaBeta => ("in_proj_ba", &[sharing; 2], 0..1),
        StageKind::DeltaDecay => ("in_proj_ba", &[sharing; 2], 1..2),
        _ => return None,
    };
    let stride: usize = widths.iter().sum();
    let of_part = |part: usize| {
        let starts = (widths[..part].iter().sum::<usize>()..).step_by(stride).take(net.key_heads);
        starts.map(move |start| start..start + widths[part])
    };
    Some(Part { module, width: stride * net.key_heads, ranges: own.flat_map(of_part).collect() })
}
