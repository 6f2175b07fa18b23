//! Drift: how far two whole runs are apart at each stage, with all earlier error carried along.

use bloomery_checkpoint::Progress;
use bloomery_checkpoint::internal::Logits as AfterHead;
use bloomery_runtime::internal::Matrix;

use crate::replay::{Comparison, Judged, Replayer, Reviewer, Span, StageId, Verdicts};
use crate::report::builder::ReportBuilder;
use crate::schema::{Check, Finding, Logits};
use crate::tolerance::measure;
use crate::tolerance::thresholds::{
    END_TO_END_MARGIN, KL_MARGIN, KL_MARGIN_FOR_ONE, KL_PER_SQUARED_FLOOR, NEGLIGIBLE_KL,
    PERTURBED_REPLAYS,
};
use crate::trace::BoundTrace;
use crate::{Result, columns};

const OTHER_WEIGHTS: &str = "a fine-tune or an adapter on one side alone does this: check that both come from the same checkpoint";

/// Enters the distance between two whole runs, at the stages that `is_comparable` takes and that both
/// have in the model's basis.
pub fn add(
    builder: &mut ReportBuilder,
    reference: &BoundTrace,
    engine: &BoundTrace,
    is_comparable: impl Fn(StageId) -> bool,
) -> Result<()> {
    for id in
        (0..=engine.head()).filter(|&id| reference.has(id) && engine.has(id) && is_comparable(id))
    {
        let (mut sums, mut agreement) = (Vec::new(), Agreement::default());
        let add = |mut both: [Matrix; 2]| {
            if reference.has_log_probabilities(id) || engine.has_log_probabilities(id) {
                both = both.map(columns::log_softmax);
            }
            sums.extend(measure::plain_sums(&both[0], &both[1]));
            if id == engine.head() {
                agreement.add(&both[0], &both[1]);
            }
        };
        for_each_piece(reference, engine, id, add)?;
        if sums.is_empty() || builder.is_in_other_basis(id) {
            continue;
        }
        builder.add_drift(id, measure::distance_of(&sums));
        if id == engine.head() {
            builder.report.logits = Some(agreement.finish());
        }
    }
    Ok(())
}

/// The most KL that healthy runs with the noise floors of these stages usually have.
pub fn usual_kl(builder: &ReportBuilder) -> f64 {
    NEGLIGIBLE_KL.max(KL_PER_SQUARED_FLOOR * builder.worst_noise_floor().powi(2))
}

/// Errors that each pass can still add up. Where the runs end further apart than the noise floors
/// of their stages explain, each trace is replayed as one span, from the ids to its last stage.
pub fn check(
    builder: &mut ReportBuilder,
    replayers: &[&impl Replayer],
    progress: &dyn Progress,
) -> Result<()> {
    builder.report.checks.push(Check::Drift);
    let usual_kl = usual_kl(builder);
    let mut unexplained_kl = builder.report.logits.map_or(0.0, |logits| logits.kl);
    for replayer in replayers {
        if builder.has_findings() || !(builder.has_unexplained_drift() || unexplained_kl > usual_kl)
        {
            break;
        }
        let is_usable = |&id: &StageId| {
            replayer.is_recorded(id) && builder.is_judged(id) && !builder.is_in_other_basis(id)
        };
        let stages = replayer.stages();
        let Some(last) = (0..stages.len()).rfind(is_usable) else { continue };
        let mut verdicts = Verdicts::new(
            stages,
            Divergences {
                are_logits: replayer.is_logits(last),
                after_head: replayer.trace().after_head,
                found: None,
            },
        )
        .by_limits_alone();
        replayer.replay_end_to_end(last, &mut verdicts, "simulating the drift", progress)?;
        let (outcomes, Divergences { found, .. }) = verdicts.finish();

        let by_distance = outcomes[last].divergence().and_then(|failed| {
            let mut measure = failed.measure.clone();
            measure.test.limit *= END_TO_END_MARGIN;
            (!measure.test.passes()).then(|| measure.describe())
        });
        let by_kl = found.filter(|kl| kl.observed > kl.limit).map(|Kl { observed, predicted, limit }| {
            format!("the logits' KL is {observed:.3}, where the noise predicts {predicted:.1e}; limit {limit:.3}")
        });
        let hint = by_kl.as_ref().map(|_| OTHER_WEIGHTS.to_owned());
        if let Some(evidence) = by_kl.or(by_distance) {
            let evidence = format!("every stage passes alone, but end to end: {evidence}");
            builder.report.findings.push(Finding {
                hint,
                ..Finding::bare(&stages[last].name, Check::Drift, evidence)
            });
        }
        unexplained_kl -= found.map_or(0.0, |kl| kl.observed);
    }
    Ok(())
}

#[derive(Clone, Copy)]
struct Kl {
    observed: f64,
    predicted: f64,
    limit: f64,
}

/// Measures the KL divergence of recorded logits from their replay, and that of its perturbed replays.
struct Divergences {
    are_logits: bool,
    after_head: AfterHead,
    found: Option<Kl>,
}

impl<S: Span> Reviewer<S> for Divergences {
    fn review(
        &mut self,
        Comparison { span, recorded, judged }: &Comparison<S>,
        _: bool,
    ) -> Option<Judged<S>> {
        let expected = Some(judged.expected()).filter(|_| self.are_logits)?;
        let finish = |x: &Matrix| match self.after_head {
            AfterHead::UNCHANGED => None,
            after_head => Some(columns::finish_logits(x.clone(), after_head)),
        };
        let finished = finish(expected);
        let expected = finished.as_ref().unwrap_or(expected);
        let kl = |other: &Matrix| {
            let finished = finish(other);
            let (reference, engine) =
                span.info().pair(finished.as_ref().unwrap_or(other), expected).sides();
            logits(reference, engine).kl
        };
        let perturbed: Vec<_> = span.perturbed(&judged.replayed).take(PERTURBED_REPLAYS).collect();
        // Small independent errors in the logits add half their variance, weighed by `p · (1 − p)`.
        let shares =
            columns::log_softmax(expected.clone()).map(|log| log.exp() * (1.0 - log.exp()));
        let own =
            columns::dot(shares.values(), span.noise_floor(&judged.replayed).variance.values())
                / f64::from(self.after_head.divisor).powi(2);
        let tokens = expected.tokens() as f64;
        let predicted =
            perturbed.iter().map(kl).sum::<f64>() / PERTURBED_REPLAYS as f64 + own / 2.0 / tokens;
        let margin = KL_MARGIN + (KL_MARGIN_FOR_ONE - KL_MARGIN) / tokens.sqrt();
        let limit = NEGLIGIBLE_KL.max(margin * margin * predicted);
        self.found = Some(Kl { observed: kl(recorded), predicted, limit });
        None
    }
}

/// Gives `take` stage `id` of both runs, for the tokens that both have. Logits are the model's
/// final ones, and large ones come in pieces.
fn for_each_piece(
    reference: &BoundTrace,
    engine: &BoundTrace,
    id: StageId,
    mut take: impl FnMut([Matrix; 2]),
) -> Result<()> {
    let finish = |bound: &BoundTrace, x| {
        if id == bound.head() { columns::finish_logits(x, bound.left_to_apply()) } else { x }
    };
    let mut take =
        |[ours, theirs]: [Matrix; 2]| take([finish(reference, ours), finish(engine, theirs)]);
    let tokens = [reference, engine].map(|bound| bound.rows(id));
    let row = |side: usize, token: usize| {
        tokens[side].map_or(Some(token), |rows| rows.iter().position(|&row| row == token))
    };
    let both_have = engine.trace.ids.len().min(reference.trace.ids.len());
    let shared = (0..both_have).filter_map(|token| row(0, token).zip(row(1, token)));
    let (our_rows, their_rows): (Vec<_>, Vec<_>) = shared.unzip();
    let are_named_alike = reference.tensor(id) == engine.tensor(id);
    if let Some(pieces) = reference.pieces(id)?.or(engine.pieces(id)?).filter(|_| are_named_alike) {
        let step = pieces[0].len();
        for (ours, theirs) in our_rows.chunks(step).zip(their_rows.chunks(step)) {
            take([reference.read_logits(ours.to_vec())?, engine.read_logits(theirs.to_vec())?]);
        }
        return Ok(());
    }

    let Some(first) = reference.read(id, None)? else { return Ok(()) };
    let Some(theirs) = engine.read(id, Some(&first))? else { return Ok(()) };
    let square = reference.has_square_heads(id);
    let ours =
        square.then(|| reference.read(id, Some(&theirs))).transpose()?.flatten().unwrap_or(first);
    if tokens == [None, None] {
        take([ours, theirs]);
    } else if !our_rows.is_empty() {
        take([columns::gather_rows(&ours, &our_rows), columns::gather_rows(&theirs, &their_rows)]);
    }
    Ok(())
}

/// [`logits`] of two runs that both recorded them.
pub fn logits_of(reference: &BoundTrace, engine: &BoundTrace) -> Result<Logits> {
    let mut agreement = Agreement::default();
    for_each_piece(reference, engine, engine.head(), |[ours, theirs]| {
        agreement.add(&ours, &theirs)
    })?;
    Ok(agreement.finish())
}

/// The mean KL divergence of the engine's next-token distribution from the reference's, and the
/// share of tokens for which both pick the same.
fn logits(reference: &Matrix, engine: &Matrix) -> Logits {
    let mut agreement = Agreement::default();
    agreement.add(reference, engine);
    agreement.finish()
}

/// The sums behind [`logits`], over the tokens so far.
#[derive(Default)]
pub struct Agreement {
    kl: f64,
    same: usize,
    tokens: usize,
}

impl Agreement {
    pub fn add(&mut self, reference: &Matrix, engine: &Matrix) {
        let width = reference.width().min(engine.width());
        let log_softmax = |row: &[f32]| {
            let row = &row[..width];
            let best = (0..width).fold(0, |best, id| if row[id] > row[best] { id } else { best });
            let shifted = row.iter().map(|&x| f64::from(x) - f64::from(row[best]));
            let total = shifted.clone().map(f64::exp).sum::<f64>().ln();
            (best, shifted.map(|x| x - total).collect::<Vec<_>>())
        };
        let rows = measure::by_row(reference, engine, |_, ours, theirs| {
            let ((a, p), (b, q)) = (log_softmax(ours), log_softmax(theirs));
            // A masked token has no probability, and so no term.
            let terms = p.iter().zip(&q).filter(|(p, _)| **p != f64::NEG_INFINITY);
            let kl = terms.map(|(p, q)| p.exp() * (p - q)).sum::<f64>();
            (kl, usize::from(a == b && !kl.is_nan()))
        });
        for (kl, same) in rows {
            (self.kl, self.same) = (self.kl + kl, self.same + same);
        }
        self.tokens += reference.tokens();
    }

    pub fn finish(self) -> Logits {
        let tokens = self.tokens as f64;
        Logits { kl: self.kl / tokens, top1: self.same as f64 / tokens }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_that_both_mask_adds_nothing_to_kl() {
        let [even, odds] =
            [0.0, 3f32.ln()].map(|x| Matrix::new(3, vec![x, 0.0, f32::NEG_INFINITY]));
        let expected = 0.5 * (0.5f64 / 0.75).ln() + 0.5 * (0.5f64 / 0.25).ln();
        approx::assert_relative_eq!(logits(&even, &odds).kl, expected, max_relative = 1e-6);
    }
}
