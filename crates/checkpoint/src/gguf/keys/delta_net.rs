//! The keys of Qwen3-Next's and Qwen3.5's delta nets, which llama.cpp names after Mamba's sizes.

use serde_json::{Value, json};

use super::{Shared, experts, rope, uniform};
use crate::config::Config;
use crate::gguf::architecture::Architecture::{self, *};
use crate::json::{self, Object};
use crate::{DeltaRule, Mixer, Result, Settings};

const KERNEL: &str = "ssm.conv_kernel";
const HEAD_DIM: &str = "ssm.state_size";
const KEY_HEADS: &str = "ssm.group_count";
const VALUE_HEADS: &str = "ssm.time_step_rank";
const INNER: &str = "ssm.inner_size";
const INTERVAL: &str = "full_attention_interval";
const RECURRENT: &str = "attention.recurrent_layers";
/// How many of rope's pairs take each of a token's four positions. Text has the fourth at 0.
const SECTIONS: &str = "rope.dimension_sections";

pub fn read(keys: &Config, shared: &Shared, config: &mut Object) -> Result<()> {
    let (head_dim, value_heads) = (keys.required_size(HEAD_DIM)?, keys.required_size(VALUE_HEADS)?);
    if keys.required_size(INNER)? != head_dim * value_heads {
        return Err(keys.unsupported(INNER, "keys and values must have one length"));
    }
    let interval = keys.size(INTERVAL)?.unwrap_or(4);
    let linear = keys.get(RECURRENT)?.unwrap_or_else(|| by_interval(interval, shared.layers));
    let kind = |&linear| if linear { "linear_attention" } else { "full_attention" };
    let own = json!({
        "layer_types": linear.iter().take(shared.layers).map(kind).collect::<Value>(),
        "linear_conv_kernel_dim": keys.required_size(KERNEL)?,
        "linear_num_key_heads": keys.required_size(KEY_HEADS)?,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": head_dim,
        "linear_value_head_dim": head_dim,
        "partial_rotary_factor": shared.rope.rotary_share,
    });
    json::state(config, own);
    if shared.architecture != Qwen35 {
        json::state(config, experts::read_qwen(keys, shared)?);
        let key = experts::SHARED_WIDTH;
        let width = keys.require(key, uniform(keys, key)?.or(shared.inner))?;
        config.insert("shared_expert_intermediate_size".into(), json!(width));
    }
    if shared.architecture == Qwen3Next {
        return Ok(());
    }
    config.shift_remove("norm_topk_prob");
    let sections = keys.required::<[u16; 4]>(SECTIONS)?.map(usize::from);
    let (all, pairs) =
        (sections.iter().sum::<usize>(), shared.rope.rotary_dim(shared.head_dim) / 2);
    let turns = |section: usize| section < 3 * sections[section % 3];
    if all == 0 || !(0..pairs.min(all)).all(turns) {
        return Err(keys.unsupported(SECTIONS, "llama.cpp would leave some of rope's pairs still"));
    }
    let block = rope::as_parameters(config);
    (block["mrope_section"], block["mrope_interleaved"]) = (json!(sections[..3]), json!(true));
    Ok(())
}

fn by_interval(interval: usize, layers: usize) -> Vec<bool> {
    (1..=layers).map(|count| count % interval != 0).collect()
}

/// Says how llama.cpp's delta rule differs from that of transformers, if it does.
pub fn warning(s: &Settings) -> Option<String> {
    s.layers.iter().find_map(|layer| match layer.mixer.body {
        Mixer::DeltaNet(net) if net.eps as f32 != DeltaRule::EPS => Some(format!(
            "llama.cpp normalises the delta nets' q and k with an epsilon of {:e}, and not {:e}",
            net.eps,
            DeltaRule::EPS
        )),
        _ => None,
    })
}

pub fn write(architecture: Architecture, s: &Settings, keys: &mut Object) {
    let net_of = |layer: &crate::Layer| match layer.mixer.body {
        Mixer::DeltaNet(net) => Some(net),
        _ => None,
    };
    let net = s.layers.iter().chain(&s.unused_layers).find_map(net_of).expect("in these families");
    let linear: Vec<_> = s.layers.iter().map(|layer| net_of(layer).is_some()).collect();
    let interval = linear.iter().take_while(|&&linear| linear).count() + 1;
    let own = json!({
        KERNEL: net.kernel,
        HEAD_DIM: net.value_dim,
        KEY_HEADS: net.key_heads,
        VALUE_HEADS: net.value_heads,
        INNER: net.value_heads * net.value_dim,
        INTERVAL: interval,
    });
    json::state(keys, own);
    if linear != by_interval(interval, linear.len()) {
        keys.insert(RECURRENT.into(), json!(linear));
    }
    if let Some(rope) = s.rope().filter(|_| architecture != Qwen3Next) {
        // The pairs take the first three positions in turn, as in every published model.
        let pairs = rope.rotary_dim(s.attention().head_dim) / 2;
        keys.insert(SECTIONS.into(), json!([pairs.div_ceil(3), (pairs + 1) / 3, pairs / 3, 0]));
    }
}
