//! Compares the settings of two models stage by stage. A setting may matter only for prompts longer
//! than the one that is replayed, so replay alone could miss it.

use bloomery_checkpoint::internal::{Logits, Op, Setting, Settings};
use bloomery_checkpoint::{Format, Model};

/// What the engine's settings should be. A GGUF file only has to match the model within its context
/// length.
pub fn expected(reference: &Model, engine: &Model) -> Settings {
    let settings = reference.settings.clone();
    if engine.format == Format::Gguf { settings.within_context(&engine.settings) } else { settings }
}

/// The cause that names how one stage's settings differ, and that difference in words.
pub fn difference(reference: &Op, engine: &Op) -> Option<(&'static str, String)> {
    let [reference, engine] = [reference, engine].map(Op::settings);
    // One rope can be spelled in several ways.
    if let ([Setting::Rope { rope: a, head_dim }], [Setting::Rope { rope: b, head_dim: other }]) =
        (&reference[..], &engine[..])
    {
        let id = if a.theta == b.theta { "rope-scaling" } else { "rope-theta" };
        let text = format!(
            "the engine has rope {b} on heads of {other}, the reference {a} on heads of {head_dim}"
        );
        return (head_dim != other || !a.same_as(b, *head_dim, usize::MAX)).then_some((id, text));
    }
    // Only the settings that differ are named, so that one fault has the same message in every layer.
    let pairs = reference
        .into_iter()
        .map(describe)
        .zip(engine.into_iter().map(describe))
        .filter(|(a, b)| a != b);
    let (reference, engine): (Vec<_>, Vec<_>) = pairs.unzip();
    let id = reference.first()?.0;
    let [reference, engine] = [reference, engine]
        .map(|side| side.into_iter().map(|(_, text)| text).collect::<Vec<_>>().join(" and "));
    Some((id, format!("the engine has {engine}, the reference {reference}")))
}

/// The same for what follows the head.
pub fn of_logits(reference: Logits, engine: Logits) -> Option<(&'static str, String)> {
    if reference.divisor != engine.divisor {
        let [ours, theirs] = [reference, engine].map(|own| own.divisor);
        return Some((
            "scale-factor",
            format!("the engine divides the logits by {theirs}, the reference by {ours}"),
        ));
    }
    let [ours, theirs] = [reference, engine].map(|own| {
        own.soft_cap.map_or("no cap on the logits".into(), |cap| format!("logits capped at {cap}"))
    });
    (reference != engine)
        .then(|| ("soft-cap", format!("the engine has {theirs}, the reference {ours}")))
}

/// The id of the cause to report if `setting` differs, and the setting in words.
fn describe(setting: Setting) -> (&'static str, String) {
    match setting {
        Setting::EmbeddingScale(scale) => {
            ("scale-factor", format!("an embedding scale of {scale}"))
        }
        Setting::GainPlusOne(true) => ("norm-offset", "norm gains of 1 + w".into()),
        Setting::GainPlusOne(false) => ("norm-offset", "norm gains of w".into()),
        Setting::NormEps(eps) => ("norm-eps", format!("norm epsilon {eps:e}")),
        Setting::Rope { rope, head_dim } => {
            ("rope-scaling", format!("rope {rope} on heads of {head_dim}"))
        }
        Setting::Heads { heads, kv_heads } => {
            ("gqa-mapping", format!("{heads} heads over {kv_heads}"))
        }
        Setting::ScoreScale(scale) => ("attention-scale", format!("a score scale of {scale}")),
        Setting::Window(Some(window)) => ("sliding-window", format!("a window of {window}")),
        Setting::Window(None) => ("sliding-window", "no window".into()),
        Setting::TopK { top_k, experts } => {
            ("expert-routing", format!("the top {top_k} of {experts} experts"))
        }
        Setting::Renormalize(true) => ("expert-routing", "expert weights renormalised".into()),
        Setting::Renormalize(false) => ("expert-routing", "expert weights not renormalised".into()),
        Setting::Multiplier(factor) => ("scale-factor", format!("a multiplier of {factor}")),
        Setting::Temperature(Some(own)) => ("attention-scale", format!("a temperature with {own}")),
        Setting::Temperature(None) => ("attention-scale", "no temperature".into()),
        Setting::SoftCap(Some(cap)) => ("soft-cap", format!("scores capped at {cap}")),
        Setting::SoftCap(None) => ("soft-cap", "no cap on the scores".into()),
        Setting::Scoring(scoring) => {
            ("expert-routing", format!("experts scored by {}", scoring.name()))
        }
        Setting::Groups([groups, taken]) => {
            ("expert-routing", format!("experts from {taken} of {groups} groups"))
        }
        Setting::RoutedScale(scale) => ("scale-factor", format!("a routed scale of {scale}")),
        Setting::Clamp(Some(own)) => ("activation", format!("a clamped SwiGLU with {own}")),
        Setting::Clamp(None) => ("activation", "no clamp".into()),
        Setting::Activation(activation) => {
            ("activation", format!("the activation {}", activation.name()))
        }
    }
}
