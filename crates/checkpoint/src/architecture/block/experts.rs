//! A mixture of experts in place of the MLP.

use std::fmt;

use super::{Activation, Router, SharedExpert};
use crate::architecture::builder::Builder;
use crate::architecture::comparison::Listing;
use crate::{Class, Experts, Op, Place, Role, StageId, StageKind};

/// Each expert is a gated MLP.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Moe {
    pub router: Router,
    pub intermediate_size: usize,
    pub activation: Activation,
    /// If set, it takes the place of `activation(gate) · up`.
    pub clamped: Option<ClampedSwiglu>,
    /// Whether the router and the experts' projections have biases.
    pub bias: bool,
    /// Whether a learned bias is added to the scores for the choice, and not for the weights.
    pub choice_bias: bool,
    /// Whether each expert's weight has a learned factor.
    pub weight_scales: bool,
    pub shared: Option<SharedExpert>,
}

/// `g · sigmoid(alpha · g) · (u + 1)`, where the gate `g` is at most `limit`, and `u` within ±`limit`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ClampedSwiglu {
    pub alpha: f32,
    pub limit: f32,
}

impl fmt::Display for ClampedSwiglu {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "alpha {}, limit {}", self.alpha, self.limit)
    }
}

impl Moe {
    /// Routed experts, with nothing else.
    pub fn new(router: Router, intermediate_size: usize, activation: Activation) -> Self {
        let (clamped, bias, choice_bias, weight_scales, shared) = Default::default();
        Self {
            router,
            intermediate_size,
            activation,
            clamped,
            bias,
            choice_bias,
            weight_scales,
            shared,
        }
    }

    /// The choice is no tensor that engines agree on, so it is made within the experts' stage.
    pub(super) fn build(self, b: &mut Builder, x: StageId) -> StageId {
        let logits = b.linear(StageKind::Router, x, self.router.experts, self.bias);
        b.name_parent_input(logits);
        let Some(shared) = self.shared else { return self.mix(b, StageKind::Ffn, x, logits) };
        let routed = self.mix(b, StageKind::RoutedExperts, x, logits);
        let shared = shared.build(b, x, self.activation);
        b.follow(StageKind::Ffn, Op::Add, &[routed, shared])
    }

    /// Adds the routed experts, as a stage of `kind`.
    pub(super) fn mix(
        self,
        b: &mut Builder,
        kind: StageKind,
        x: StageId,
        logits: StageId,
    ) -> StageId {
        let Self { router, intermediate_size: inner, activation, clamped, bias, .. } = self;
        let width = b.stage(x).width;
        let projections = [
            (StageKind::Gate, [inner, width]),
            (StageKind::Up, [inner, width]),
            (StageKind::Down, [width, inner]),
        ];
        let mut modules = Vec::new();
        for expert in 0..router.experts {
            for (kind, shape) in projections {
                let place = Place { expert: Some(expert), ..b.place(kind) };
                modules.push(b.add_role(Role { bias, ..b.new_role(place, Class::Linear, shape) }));
            }
        }
        let [choice_bias, weight_scales] = [
            (self.choice_bias, StageKind::ChoiceBias),
            (self.weight_scales, StageKind::ExpertScales),
        ]
        .map(|(is_there, kind)| is_there.then(|| b.parameter(kind, router.experts)));
        let shape =
            Experts { router, modules, activation, clamped, bias, choice_bias, weight_scales };
        b.follow(kind, Op::Experts(shape), &[x, logits])
    }

    pub(super) fn list(self, listing: &mut Listing) {
        let Self {
            router,
            intermediate_size,
            activation,
            clamped,
            bias,
            choice_bias,
            weight_scales,
            shared,
        } = self;
        listing.put("experts", format_args!("{router}, each {intermediate_size} wide"));
        listing.put("hidden_act", activation.name());
        listing.put_option("clamped SwiGLU", clamped);
        listing.put_option("experts' biases", bias.then_some(true));
        listing.put_option("routing bias", choice_bias.then_some(true));
        listing.put_option("a scale for each expert", weight_scales.then_some(true));
        listing.put_option("shared expert", shared);
    }
}
