//! Compares the settings of two models stage by stage. A setting may matter only for prompts longer
//! than the one that is replayed, so replay alone could miss it.

use bloomery_checkpoint::internal::Settings;
use bloomery_checkpoint::{Format, Model};
use bloomery_runtime::internal::Op;

/// What the engine's settings should be. A GGUF file only has to match the model within its context
/// length.
pub fn expected(reference: &Model, engine: &Model) -> Settings {
    let settings = reference.settings.clone();
    if engine.format == Format::Gguf { settings.within_context() } else { settings }
}

/// The cause that names how one stage's settings differ, and that difference in words.
pub fn difference(reference: &Op, engine: &Op) -> Option<(&'static str, String)> {
    if let (Op::Rope { rope: a, head_dim }, Op::Rope { rope: b, head_dim: other }) =
        (reference, engine)
    {
        let id = if a.theta == b.theta { "rope-scaling" } else { "rope-theta" };
        let text = format!(
            "the engine has rope {b} on heads of {other}, the reference {a} on heads of {head_dim}"
        );
        return (head_dim != other || !a.same_as(b, *head_dim, usize::MAX)).then_some((id, text));
    }
    // Only the settings that differ are named, so that one fault has the same message in every
    // layer.
    let pairs = listed(reference).into_iter().zip(listed(engine)).filter(|(a, b)| a != b);
    let (reference, engine): (Vec<_>, Vec<_>) = pairs.unzip();
    let id = reference.first()?.0;
    let [reference, engine] = [reference, engine]
        .map(|side| side.into_iter().map(|(_, text)| text).collect::<Vec<_>>().join(" and "));
    Some((id, format!("the engine has {engine}, the reference {reference}")))
}

/// Each of a stage's settings, with the id of the cause to report if it differs.
fn listed(op: &Op) -> Vec<(&'static str, String)> {
    let epsilon = |eps: &f32| ("norm-eps", format!("norm epsilon {eps:e}"));
    match op {
        Op::Embed { scale, .. } => vec![("scale-factor", format!("an embedding scale of {scale}"))],
        Op::RmsNorm { eps, plus_one, .. } => {
            vec![
                ("norm-offset", format!("norm gains of {}", if *plus_one { "1 + w" } else { "w" })),
                epsilon(eps),
            ]
        }
        Op::LayerNorm { eps, .. } => vec![epsilon(eps)],
        Op::Experts(shape) => vec![
            (
                "expert-routing",
                format!("the top {} of {} experts", shape.top_k, shape.modules.len() / 3),
            ),
            (
                "expert-routing",
                format!("expert weights {}renormalised", if shape.normalize { "" } else { "not " }),
            ),
            ("activation", format!("the activation {}", shape.activation.name())),
        ],
        Op::Gated(activation) | Op::Activate(activation) => {
            vec![("activation", format!("the activation {}", activation.name()))]
        }
        Op::Attention(shape) => vec![
            ("gqa-mapping", format!("{} heads over {}", shape.heads, shape.kv_heads)),
            ("attention-scale", format!("a score scale of {}", shape.scale)),
            (
                "sliding-window",
                shape.window.map_or("no window".into(), |window| format!("a window of {window}")),
            ),
        ],
        _ => Vec::new(),
    }
}
