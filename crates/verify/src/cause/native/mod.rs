//! The causes that are tried on the native replayer's spans. Each is one file that proposes edits
//! to the steps of a failing span.

mod case;
mod codes;
mod control;
mod lost_positions;
mod phase;
mod rotation;
mod shared_cache;
mod sites;

mod activation;
mod attention_scale;
mod attention_sink;
mod causal_mask;
mod expert_order;
mod expert_routing;
mod fp16_overflow;
mod gqa_mapping;
mod group_index;
mod head_permutation;
mod kv_cache_slot;
pub mod low_rank_update;
mod misread_type;
mod missing_bias;
mod missing_norm;
mod nibble_order;
mod norm_eps;
mod norm_offset;
mod partial_write;
mod position_offset;
mod qkv_split;
mod rank_shard;
mod recurrent_state;
mod residual;
mod rope_pairing;
mod rope_scaling;
mod rope_theta;
mod saturation;
mod scale_factor;
mod scale_layout;
mod skipped_module;
mod sliding_window;
mod soft_cap;
mod spliced_weight;
mod swapped_projections;
mod tied_head;
mod token_ids;
mod transposed_weight;
mod unloaded_weight;
mod wrong_layer_weight;
mod zero_point_clamp;
mod zero_point_offset;

use std::cell::OnceCell;
use std::rc::Rc;
use std::sync::Arc;

use bloomery_checkpoint::internal::{Graph, Place, StageKind};
use bloomery_runtime::internal::{Activations, Loader, Matrix};

use self::case::at;
use self::sites::Sites;
use super::signs::Clamp;
use super::{Catalog, Effort, Explanation};
use crate::Result;
use crate::phrase::number;
use crate::replay::StageId;
use crate::replay::native::{Edit, NativeReplayer, NativeSpan, Step, StepLoader};

type Case<'a, 'c> = super::Case<'c, &'a NativeCatalog<'a>>;
type Hypothesis<'a> = super::Hypothesis<Edit<'a>>;
type Propose = for<'a, 'c> fn(&Case<'a, 'c>) -> Vec<Hypothesis<'a>>;

/// One cause.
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
    skipped_module::KIND,
    attention_sink::KIND,
    recurrent_state::KIND,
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
    spliced_weight::KIND,
    partial_write::KIND,
    misread_type::KIND,
    saturation::KIND,
    low_rank_update::KIND,
];

/// The causes that are also tried in the prefill or in decode alone.
const SETTINGS: &[Kind] = &[
    missing_norm::KIND,
    skipped_module::KIND,
    attention_sink::KIND,
    expert_routing::KIND,
    rope_theta::KIND,
    rope_pairing::KIND,
    attention_scale::KIND,
    scale_factor::KIND,
    norm_offset::KIND,
    norm_eps::KIND,
    rope_scaling::KIND,
    sliding_window::KIND,
    gqa_mapping::KIND,
    activation::KIND,
    soft_cap::KIND,
];

/// What to change for the cause `id`.
pub fn fix_for(id: &str) -> &'static str {
    KINDS.iter().find(|kind| kind.id == id).map_or("", |kind| kind.fix)
}

/// The causes in [`KINDS`], with the model that their edits may borrow weights from.
pub struct NativeCatalog<'a> {
    replayer: &'a NativeReplayer<'a>,
    loader: StepLoader<'a, 'a>,
    /// The graph of the model that made the trace, if that is at hand.
    source_graph: Option<Graph>,
    clamp: OnceCell<Clamp>,
}

impl<'a> NativeCatalog<'a> {
    pub fn new(replayer: &'a NativeReplayer<'a>) -> Result<Self> {
        let image = replayer.bound.trace.image.is_some();
        Ok(Self {
            replayer,
            loader: StepLoader::new(replayer)?,
            source_graph: replayer.source.map(|source| Graph::new(&source.settings, image)),
            clamp: OnceCell::new(),
        })
    }

    /// Any step of the model, if it can be read.
    fn load(&self, id: StageId) -> Option<Step> {
        self.loader.load(id).ok()
    }

    /// The step at `place`, if there is one and it can be read.
    fn at(&self, place: Place) -> Option<Step> {
        self.load(self.replayer.graph.at(place)?)
    }

    /// The step of this kind in the same layer as `step`.
    fn sibling(&self, step: &Step, kind: StageKind) -> Option<Step> {
        self.at(step.stage.place.sibling(kind))
    }

    /// The signs of clamped zero points in the model as a whole.
    fn clamp(&self) -> &Clamp {
        self.clamp.get_or_init(|| Clamp::pooled(self.replayer.model))
    }
}

impl<'a> Catalog for &'a NativeCatalog<'a> {
    type Span = NativeSpan<'a>;

    fn count(self) -> usize {
        KINDS.len()
    }

    fn describe(self, kind: usize) -> (&'static str, &'static str) {
        (KINDS[kind].id, KINDS[kind].fix)
    }

    fn propose(case: &Case<'a, '_>, kind: usize, effort: Effort) -> Vec<Hypothesis<'a>> {
        let Kind { id, propose, search, .. } = KINDS[kind];
        if effort == Effort::Thorough {
            return search.map(|search| search(case)).unwrap_or_default();
        }
        let is_setting = SETTINGS.iter().any(|setting| setting.id == id);
        let in_one_phase = is_setting.then(|| phase::hypotheses(case, propose));
        propose(case).into_iter().chain(in_one_phase.into_iter().flatten()).collect()
    }

    fn control(case: &Case<'a, '_>) -> Option<Matrix> {
        control::recorded(case)
    }

    fn explain_non_finite(case: &Case<'a, '_>) -> Option<Explanation> {
        fp16_overflow::explain_non_finite(case).or_else(|| misread_type::explain_non_finite(case))
    }

    fn outlier_kind(self) -> Option<usize> {
        KINDS.iter().position(|kind| kind.id == zero_point_clamp::KIND.id)
    }

    /// Only for a span of one step. It keeps the engine's noise floor.
    fn in_reference(self, span: &NativeSpan<'a>) -> Option<NativeSpan<'a>> {
        let ([step], None, source) = (&span.steps[..], &span.folded_input, self.replayer.source?)
        else {
            return None;
        };
        let stages = &self.source_graph.as_ref()?.stages;
        let stage = stages.iter().find(|stage| stage.name == step.stage.name)?;
        let mut other = step.clone();
        other.operands =
            Arc::new(Loader::new(source, Activations::Float).ok()?.load(&stage.op).ok()?);
        other.stage.op = stage.op.clone();
        let same_shape = stage.width == step.stage.width
            && stage.inputs.len() == step.stage.inputs.len()
            && stage.head_dim == step.stage.head_dim
            && other.operands.weights.len() == step.operands.weights.len();
        same_shape.then(|| NativeSpan {
            steps: vec![other],
            trace_is_reference: false,
            ..span.clone()
        })
    }
}

fn together(edits: Vec<Edit>) -> Edit {
    Rc::new(move |step| (edits.iter().filter_map(|edit| edit(step)).count() > 0).then_some(()))
}
