//! The causal mask is absent, off by some places, or misaligned for a later chunk.

use std::ops::Range;

use bloomery_checkpoint::internal::Op;

use super::sites::is_causal;
use super::{Case, Edit, Hypothesis, Kind, Sites};

pub(super) const KIND: Kind = Kind {
    id: "causal-mask",
    fix: "let each token attend to itself and all before it; with a cache, align the mask to the bottom right",
    propose,
    search: None,
};

/// The farthest that a mask is taken to be shifted.
const MAX_SHIFT: i64 = 8;

fn propose<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    let (side, prefill) = (case.recorded_side(), case.span.pass.prefill);
    let mut found = Vec::new();
    for sites in case.sites("attention", is_causal) {
        let mut add = |edit, what: String, fitted_params| {
            found.push(Hypothesis::new(edit, format!("the {side}'s {what}")).fitted(fitted_params))
        };
        for windowed in [true, false] {
            let start = move |window: Range<usize>| if windowed { window.start } else { 0 };
            add(
                mask(case, &sites, move |_, own| start(own)..usize::MAX),
                "attention has no causal mask".into(),
                0,
            );
        }
        for keeps_start in [true, false] {
            let shifted = |shift: i64| {
                let moved = move |at: usize| at.saturating_add_signed(shift as isize);
                mask(case, &sites, move |_, own| {
                    (if keeps_start || own.start == 0 { own.start } else { moved(own.start) })
                        ..moved(own.end).max(1)
                })
            };
            if let Some(shift) = case.fit_whole(-MAX_SHIFT..=MAX_SHIFT, shifted) {
                add(shifted(shift), format!("causal mask is off by {shift:+}"), 1);
            }
            if matches!(&sites.first.stage.op, Op::Attention(shape) if shape.window.is_none()) {
                break;
            }
        }
        let strict = mask(case, &sites, |position, own| own.start..position);
        add(strict, "causal mask hides each token from itself".into(), 0);

        for chunk in case.onsets().into_iter().filter(|&chunk| case.is_right_before(chunk)) {
            // The earlier chunks never reached the cache, so decoded tokens lack them too.
            let forgotten = mask(case, &sites, move |position, own| {
                own.start.max(if position < chunk { 0 } else { chunk })..own.end
            });
            add(
                forgotten,
                format!(
                    "tokens from {chunk} on do not attend to those before, as if that chunk began a new sequence"
                ),
                1,
            );
            for decode in
                [0, (prefill - 1) / chunk * chunk].into_iter().filter(|_| 2 * chunk < prefill)
            {
                let first = move |position: usize| {
                    if position < prefill { position / chunk * chunk } else { decode }
                };
                let alone = mask(case, &sites, move |position, own| {
                    own.start.max(first(position))..own.end
                });
                add(
                    alone,
                    format!("chunks of {chunk} tokens do not attend to the chunks before them"),
                    1,
                );
            }
            // A token that is decoded alone is the first of its chunk.
            for alone in [true, false].into_iter().take(if prefill < case.tokens() { 2 } else { 1 })
            {
                let first = move |position: usize| match position {
                    _ if position < chunk => 0,
                    _ if position >= prefill && alone => position,
                    _ if position >= prefill && chunk < prefill => 0,
                    _ => chunk,
                };
                let top_left = mask(case, &sites, move |position, own| match first(position) {
                    0 => own,
                    first => 0..position - first + 1,
                });
                add(
                    top_left,
                    format!(
                        "causal mask is aligned to the top left for the chunk that starts at token {chunk}"
                    ),
                    1,
                );
                let blind = mask(case, &sites, move |position, own| {
                    own.start.max(first(position))..own.end
                });
                add(
                    blind,
                    format!(
                        "chunk that starts at token {chunk} does not attend to the tokens before it"
                    ),
                    1,
                );
            }
        }
    }
    found
}

/// An edit after which a query attends to `keys(its position, its proper keys)`. It can never see
/// a key that was decoded after it, and one with no key gives zeros.
fn mask<'a>(
    case: &Case<'a, '_>,
    sites: &Sites,
    keys: impl Fn(usize, Range<usize>) -> Range<usize> + Copy + Send + Sync + 'static,
) -> Edit<'a> {
    let (tokens, prefill) = (case.tokens(), case.span.pass.prefill);
    sites.each(move |step| {
        let Op::Attention(shape) = &mut step.stage.op else { return };
        let own = shape.clone();
        let seen = move |position| {
            let keys = keys(position, own.keys(position));
            keys.start..keys.end.min(prefill.max(position + 1))
        };
        shape.tile = Some(tokens);
        let admitted = seen.clone();
        step.on_score(
            move |[_, query, key], score| {
                if admitted(query).contains(&key) { score } else { f32::MIN }
            },
        );
        step.after(move |y, _| {
            crate::columns::edit(y, |token, _, x| if seen(token).is_empty() { 0.0 } else { x })
        });
    })
}
