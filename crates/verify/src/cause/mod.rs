//! Causes. Each is one file that proposes edits to a divergent span. An edit that brings the error
//! down to the floor confirms its cause.

mod case;
mod codes;
mod fit;
mod rotation;
mod search;
mod sites;

use std::rc::Rc;

use case::{Case, at};
pub use search::{Diagnosis, Explanation, Search};
use sites::Sites;

use crate::step::Step;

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

macro_rules! causes {
    ($($name:ident),* $(,)?) => {
        $(mod $name;)*
        /// Of two causes that fit equally well with as many parameters, the earlier is named.
        const KINDS: &[Kind] = &[$($name::KIND),*];
    };
}

causes![
    fp16_overflow,
    tied_head,
    unloaded_weight,
    missing_norm,
    swapped_projections,
    expert_routing,
    rope_theta,
    rope_pairing,
    attention_scale,
    scale_factor,
    norm_offset,
    norm_eps,
    rope_scaling,
    position_offset,
    sliding_window,
    causal_mask,
    gqa_mapping,
    qkv_split,
    head_permutation,
    kv_cache_slot,
    token_ids,
    zero_point_offset,
    zero_point_clamp,
    nibble_order,
    group_index,
    scale_layout,
    transposed_weight,
    wrong_layer_weight,
    expert_order,
    activation,
    soft_cap,
    residual,
    rank_shard,
    missing_bias,
    partial_write,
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
    /// The fault's size, where two of unlike sizes are two faults.
    size: Option<f64>,
}

impl<'a> Hypothesis<'a> {
    fn new(edit: Edit<'a>, detail: impl Into<String>) -> Self {
        Self { edit: Some(edit), detail: detail.into(), freedom: 0, size: None }
    }

    fn suspicion(detail: impl Into<String>) -> Self {
        Self { edit: None, detail: detail.into(), freedom: 0, size: None }
    }

    fn fitted(self, freedom: usize) -> Self {
        Self { freedom, ..self }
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
