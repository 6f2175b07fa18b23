//! What a trace's input could not have shown, however wrong the engine was about it.

use std::collections::BTreeSet;

use bloomery_checkpoint::internal::{Category, Logits, Op, Rope, RopeScaling};

use super::Replay;
use crate::phrase::listed;
use crate::schema::Untested;
use crate::tolerance::precision::roundoff;
use crate::tolerance::thresholds::PART_MARGIN;

pub fn untested(Replay { replayer, observed, .. }: &Replay) -> Vec<Untested> {
    let (pass, stages) = (replayer.bound.trace.pass(), &replayer.graph.stages);
    let tokens = pass.ids.len();
    let ops = || stages.iter().filter(|stage| !stage.place.in_tower).map(|stage| &stage.op);
    let mut all = Vec::new();
    let mut add = |id, detail| all.push(Untested { id, detail });

    if tokens == 1 {
        if ops().any(|op| op.category() == Category::Rope) {
            add(
                "rope",
                "rope, as the only token is at position 0, where nothing is rotated".into(),
            );
        }
        add(
            "attention",
            "attention's scores and mask, as the only token attends to itself alone".into(),
        );
    }
    let windows =
        ops().filter_map(|op| if let Op::Attention(shape) = op { shape.window } else { None });
    // A window as long as the model's context is none.
    let unreached = windows.filter(|&window| {
        tokens <= window && window < replayer.model.settings.max_position_embeddings
    });
    if let Some(window) = unreached.min() {
        add(
            "sliding-window",
            format!("the sliding window, which takes effect after {window} tokens"),
        );
    }
    let temperatures =
        ops().filter_map(|op| if let Op::Attention(shape) = op { shape.temperature } else { None });
    if let Some(trained) = temperatures.map(|own| own.trained).find(|&trained| tokens <= trained) {
        add(
            "attention",
            format!("attention's temperature, which takes effect after {trained} tokens"),
        );
    }
    if replayer.model.settings.logits != Logits::UNCHANGED
        && !replayer.bound.trace.shows_final_logits()
    {
        add("final-logits", "the divisor or the soft cap after lm_head, as the model's final logits were not recorded".into());
    }
    let least_angle = PART_MARGIN as f32 * roundoff(replayer.precision);
    let hides_scaling = |op: &Op| matches!(op, Op::Rope { rope, head_dim } if !shows_scaling(rope, *head_dim, tokens, least_angle));
    if ops().any(hides_scaling) {
        add(
            "rope-scaling",
            format!(
                "the rope's scaling, which has no effect, or not its whole one, within {tokens} tokens"
            ),
        );
    }

    let idle: Vec<_> = observed.idle_experts.iter().filter(|(_, idle)| !idle.is_empty()).collect();
    if let Some((stage, experts)) = idle.first() {
        let count: usize = idle.iter().map(|(_, idle)| idle.len()).sum();
        let (first, layers) =
            (stages[*stage].label(), BTreeSet::from_iter(idle.iter().map(|idle| idle.0)).len());
        let example = listed("expert", experts);
        add(
            "experts",
            format!(
                "the experts that no token chose: {count} in {layers} of the layers, such as {example} of {first}"
            ),
        );
    }
    if replayer.model.settings.vision.is_some() && pass.image.is_none() {
        add("vision", "the vision tower, as the input has no image".into());
    }
    all
}

/// Whether `rope` has no scaling, or all of it moves some angle by `least_angle` within `tokens`.
fn shows_scaling(rope: &Rope, head_dim: usize, tokens: usize, least_angle: f32) -> bool {
    if rope.is_stretched(usize::MAX) && !rope.is_stretched(tokens) {
        return false;
    }
    let mut plain = rope.clone();
    plain.scaling = RopeScaling::None;
    let pairs =
        rope.frequencies(head_dim, tokens).into_iter().zip(plain.frequencies(head_dim, tokens));
    let moved = pairs
        .map(|(scaled, plain)| (scaled - plain).abs() * (tokens - 1) as f32)
        .fold(0.0, f32::max);
    rope.scaling == RopeScaling::None || moved >= least_angle
}
