//! Causes. Each is one file that proposes edits to a divergent span. An edit that brings the error
//! down to the floor confirms its cause.

mod case;
mod codes;
mod confirm;
mod decoy;
mod fit;
mod rotation;
mod search;
pub mod signs;
mod sites;

mod activation;
mod attention_scale;
mod causal_mask;
mod expert_order;
mod expert_routing;
mod fp16_overflow;
mod gqa_mapping;
mod group_index;
mod head_permutation;
mod kv_cache_slot;
mod missing_bias;
mod missing_norm;
mod nibble_order;
mod norm_eps;
mod norm_offset;
mod partial_write;
mod position_offset;
mod qkv_split;
mod rank_shard;
mod residual;
mod rope_pairing;
mod rope_scaling;
mod rope_theta;
mod scale_factor;
mod scale_layout;
mod sliding_window;
mod soft_cap;
mod swapped_projections;
mod tied_head;
mod token_ids;
mod transposed_weight;
mod unloaded_weight;
mod wrong_layer_weight;
mod zero_point_clamp;
mod zero_point_offset;

use std::rc::Rc;

use case::{Case, at};
pub use search::{Diagnosis, Explanation, Search};
use sites::Sites;

use crate::replay::native::step::Step;

/// Changes a step, or gives `None` for one that it leaves alone.
type Edit<'a> = Rc<dyn Fn(&mut Step) -> Option<()> + 'a>;
type Propose = for<'a, 'c> fn(&Case<'a, 'c>) -> Vec<Hypothesis<'a>>;

/// One id of the report.
struct Kind {
    id: &'static str,
    /// What to change.
    fix: &'static str,
    propose: Propose,
    /// Proposals that take many replays. They are made only if nothing else is confirmed.
    search: Option<Propose>,
}

/// Of two causes that fit equally well with as many parameters, the earlier is named.
const KINDS: &[Kind] = &[
    fp16_overflow::KIND,
    tied_head::KIND,
    unloaded_weight::KIND,
    missing_norm::KIND,
    swapped_projections::KIND,
    expert_routing::KIND,
    rope_theta::KIND,
    rope_pairing::KIND,
    attention_scale::KIND,
    scale_factor::KIND,
    norm_offset::KIND,
    norm_eps::KIND,
    rope_scaling::KIND,
    position_offset::KIND,
    sliding_window::KIND,
    causal_mask::KIND,
    gqa_mapping::KIND,
    qkv_split::KIND,
    head_permutation::KIND,
    kv_cache_slot::KIND,
    token_ids::KIND,
    zero_point_offset::KIND,
    zero_point_clamp::KIND,
    nibble_order::KIND,
    group_index::KIND,
    scale_layout::KIND,
    transposed_weight::KIND,
    wrong_layer_weight::KIND,
    expert_order::KIND,
    activation::KIND,
    soft_cap::KIND,
    residual::KIND,
    rank_shard::KIND,
    missing_bias::KIND,
    partial_write::KIND,
];

/// What to change for the cause `id`.
pub fn fix_for(id: &str) -> &'static str {
    KINDS.iter().find(|kind| kind.id == id).map_or("", |kind| kind.fix)
}

/// One way in which a cause might explain a divergence.
#[derive(Clone)]
struct Hypothesis<'a> {
    /// `None` where the fault lost what an edit would need, so that it can only be suspected.
    edit: Option<Edit<'a>>,
    /// What is wrong, said of the engine.
    detail: String,
    /// How many numbers were fitted.
    freedom: usize,
    /// Whether the weights show the fault by themselves, apart from the fit.
    corroborated: bool,
    /// The fault's size, where two of unlike sizes are two faults.
    size: Option<f64>,
}

impl<'a> Hypothesis<'a> {
    fn new(edit: Edit<'a>, detail: impl Into<String>) -> Self {
        Self { edit: Some(edit), ..Self::suspicion(detail) }
    }

    fn suspicion(detail: impl Into<String>) -> Self {
        Self { edit: None, detail: detail.into(), freedom: 0, corroborated: false, size: None }
    }

    fn fitted(self, freedom: usize) -> Self {
        Self { freedom, ..self }
    }

    fn corroborated(self) -> Self {
        Self { corroborated: true, ..self }
    }

    fn sized(self, size: f64) -> Self {
        Self { size: Some(size), ..self }
    }
}

/// A number in at most six digits, as a config would have it.
fn number(value: f64) -> String {
    let value: f64 = format!("{value:.5e}").parse().unwrap_or(value);
    if value == 0.0 || (1e-3..1e9).contains(&value.abs()) {
        value.to_string()
    } else {
        format!("{value:e}")
    }
}

fn together(edits: Vec<Edit>) -> Edit {
    Rc::new(move |step| (edits.iter().filter_map(|edit| edit(step)).count() > 0).then_some(()))
}
