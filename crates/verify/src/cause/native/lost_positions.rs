//! Runs of the KV cache that attention does not find: lost, stale, or another sequence's. These are
//! proposals of `kv-cache-slot`.

use std::ops::Range;

use super::kv_cache_slot::{Slots, misread};
use super::{Case, Edit, Hypothesis, Sites};
use crate::cause::thresholds::{FOREIGN_ROWS_ERROR_LEFT, UNRELATED_COSINE};
use crate::columns;
use crate::phrase::listed;
use crate::tolerance::measure::distance;

/// The equal blocks from which a run of positions is grown.
const BLOCKS: usize = 12;

/// An edit after which a query from `onset` on skips each key for which `hides(query, key)`.
fn hide<'a>(
    sites: &Sites,
    onset: usize,
    hides: impl Fn(usize, usize) -> bool + Clone + Send + Sync + 'static,
) -> Edit<'a> {
    sites.each(move |step| {
        let hides = hides.clone();
        step.on_score(
            move |[_, query, key], score| {
                if query >= onset && hides(query, key) { f32::MIN } else { score }
            },
        );
    })
}

fn positions(run: &Range<usize>) -> String {
    listed("position", &Vec::from_iter(run.clone()))
}

/// A cache that shows only through the attention at `sites`.
pub fn through_attention<'a>(case: &Case<'a, '_>, sites: &Sites) -> Vec<Hypothesis<'a>> {
    let (tokens, prefill, side) = (case.tokens(), case.span.pass.prefill, case.recorded_side());
    let mut found = Vec::new();
    if prefill + 1 < tokens && case.is_right_before(prefill) {
        let detail = format!(
            "the {side}'s decoded tokens see the prompt and themselves, but not each other: its cache keeps no decoded token"
        );
        found.push(Hypothesis::new(
            hide(sites, prefill, move |query, key| key >= prefill && key != query),
            detail,
        ));
    }
    let mut foreign = None::<(f64, String)>;
    for onset in case.onsets().into_iter().filter(|&onset| case.is_right_before(onset)) {
        let when =
            if onset == prefill { "in decode".into() } else { format!("from token {onset} on") };
        let refilled = |run: Range<usize>, back: Option<usize>| {
            let source = |slot: usize| {
                if run.contains(&slot) {
                    back.and_then(|back| slot.checked_sub(back))
                } else {
                    Some(slot)
                }
            };
            misread(case, sites, onset, (0..tokens).map(source).collect::<Slots>(), &[1, 2])
        };
        let dropped = |run: Range<usize>| {
            hide(sites, onset, move |query, key| run.contains(&key) && key != query)
        };
        let mut add = |edit, what: String| {
            found.push(Hypothesis::new(edit, format!("{when}, the {side} {what}")).fitted(3))
        };

        let as_zeros = case.fit_run(tokens, BLOCKS, |run| refilled(run, None));
        if let Some((run, _)) = &as_zeros {
            add(
                refilled(run.clone(), None),
                format!("has lost {} of its KV cache, and reads zeros there", positions(run)),
            );
        }
        let as_dropped = case.fit_run(tokens, BLOCKS, dropped);
        if let Some((run, _)) = &as_dropped {
            add(
                dropped(run.clone()),
                format!("has lost {} of its KV cache, and does not attend to them", positions(run)),
            );
        }
        // Whatever took a run's place, losing that run is a step towards it.
        let Some((near, _)) =
            as_zeros.into_iter().chain(as_dropped).min_by(|a, b| a.1.total_cmp(&b.1))
        else {
            continue;
        };
        let stale =
            (1..near.end).map(|back| (case.loss_with(&refilled(near.clone(), Some(back))), back));
        if let Some((_, back)) = stale.min_by(|a, b| a.0.total_cmp(&b.0))
            && let Some((run, _)) = case.fit_run(tokens, BLOCKS, |run| refilled(run, Some(back)))
        {
            let what = format!(
                "reads stale rows for {} of its KV cache: those of {back} positions earlier",
                positions(&run)
            );
            add(refilled(run, Some(back)), what);
        }
        let error = |output: &_| distance(case.judged.expected(), output).0;
        let left =
            [refilled(near.clone(), None), dropped(near.clone())].map(|edit| case.replay(&edit));
        let left = left
            .iter()
            .flatten()
            .map(|output| distance(output, case.recorded).0 / error(case.recorded))
            .fold(1.0, f64::min);
        if left < foreign.as_ref().map_or(FOREIGN_ROWS_ERROR_LEFT, |best| best.0)
            && 2 * near.len() <= tokens
        {
            foreign = Some((
                left,
                format!(
                    "{when}, the {side} does not find its own rows at about {} of its KV cache",
                    positions(&near)
                ),
            ));
        }
    }
    found.extend(
        foreign
            .map(|(_, detail)| Hypothesis::guess(detail + ", which may hold another sequence's")),
    );
    found
}

/// A recorded cache in which a run of slots holds rows that are none of this sequence's.
pub fn in_recorded_cache<'a>(case: &Case<'a, '_>) -> Option<Hypothesis<'a>> {
    let (step, wrong) = (case.span.last(), &case.wrong);
    let run = *wrong.first()?..wrong.last()? + 1;
    let is_run = step.is_cache() && run.len() == wrong.len() && run.len() < case.tokens();
    let [own, recorded] =
        [case.output(step), case.recorded].map(|x| columns::gather_rows(x, wrong));
    // Keys and values share a mean, which another sequence's have too.
    let mean = columns::weighted_sums(&case.recorded.map(|_| 1.0), case.recorded);
    let factor = case.recorded.width() as f64 / case.tokens() as f64;
    let [own, recorded] = [own, recorded]
        .map(|x| columns::edit(x, |_, column, x| x - (factor * mean[column]) as f32));
    (is_run && distance(&own, &recorded).1 < 2.0 * UNRELATED_COSINE).then(|| {
        let side = case.recorded_side();
        Hypothesis::guess(format!(
            "the {side}'s cache holds rows at {} that are not this sequence's",
            positions(&run)
        ))
    })
}
