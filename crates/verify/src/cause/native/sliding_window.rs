//! A sliding window is ignored, added, or of the wrong width.

use bloomery_checkpoint::internal::Op;

use super::sites::is_causal;
use super::{Case, Hypothesis, Kind, Sites};

pub(super) const KIND: Kind = Kind {
    id: "sliding-window",
    fix: "follow the reference's `sliding_window` and `layer_types`; a window of w admits the token itself and w − 1 before it",
    propose,
    search: None,
};

fn propose<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    let tokens = case.tokens();
    let fit = |sites: Sites| {
        let Op::Attention(own) = &sites.first.stage.op else { return None };
        let window = |width: i64| Some(width as usize).filter(|&width| width < tokens);
        let edit = |width: i64| {
            let window = window(width);
            sites.each(move |step| {
                if let Op::Attention(shape) = &mut step.stage.op {
                    shape.window = window;
                }
            })
        };
        // The first token has only itself to attend to, whatever the window.
        let fitted = case.is_right_before(1).then(|| case.fit_whole(1..=tokens as i64, edit))?;
        let widths =
            case.onsets().into_iter().chain([tokens]).map(|width| width as i64).chain(fitted);
        let (_, width) = widths
            .map(|width| (case.loss_with(&edit(width)), width))
            .min_by(|a, b| a.0.total_cmp(&b.0))?;
        let say = |window: Option<usize>, none: String| {
            window.map_or(none, |width| format!("a window of {width}"))
        };
        let shown = say(window(width), format!("no window within these {tokens} tokens"));
        let (engine, reference) = case.sides(say(own.window, "no window".into()), shown);
        Some(
            Hypothesis::new(
                edit(width),
                format!("the engine attends with {engine}, the reference with {reference}"),
            )
            .fitted(1),
        )
    };
    case.sites("attention", is_causal).into_iter().filter_map(fit).collect()
}
