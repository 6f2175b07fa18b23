//! Drift: how far two whole runs are apart at each stage, with all earlier error carried along.

use bloomery_checkpoint::Progress;
use bloomery_runtime::internal::Matrix;

use crate::replay::{Replayer, StageId};
use crate::report::builder::ReportBuilder;
use crate::schema::{Check, Finding, Logits};
use crate::tolerance::measure;
use crate::tolerance::thresholds::END_TO_END_MARGIN;
use crate::trace::BoundTrace;
use crate::{Result, columns};

/// Enters the distance between two whole runs, wherever both are recorded in the model's basis.
pub fn add(
    builder: &mut ReportBuilder,
    stages: usize,
    reference: &BoundTrace,
    engine: &BoundTrace,
) -> Result<()> {
    for id in (0..stages).filter(|&id| reference.has(id) && engine.has(id)) {
        let Some([ours, theirs]) =
            pair(reference, engine, id)?.filter(|_| !builder.is_in_other_basis(id))
        else {
            continue;
        };
        builder.add_drift(id, measure::distance(&ours, &theirs));
        if id == stages - 1 {
            builder.report.logits = Some(logits(&ours, &theirs));
        }
    }
    Ok(())
}

/// Errors that each pass can still add up. Where the runs end further apart than the noise floors
/// of their stages explain, each trace is replayed as one span, from the ids to its last stage.
pub fn check(
    builder: &mut ReportBuilder,
    replayers: &[&impl Replayer],
    progress: &dyn Progress,
) -> Result<()> {
    builder.report.checks.push(Check::Drift);
    if !builder.has_unexplained_drift() {
        return Ok(());
    }
    for replayer in replayers {
        let is_usable = |&id: &StageId| {
            replayer.is_recorded(id) && builder.is_judged(id) && !builder.is_in_other_basis(id)
        };
        let Some(last) = (0..replayer.stages().len()).rfind(is_usable) else { continue };
        let failed = replayer.replay_end_to_end(last, "simulating the drift", progress)?;
        let Some(mut measure) = failed else { continue };
        measure.test.limit *= END_TO_END_MARGIN;
        if !measure.test.passes() {
            let evidence =
                format!("every stage passes alone, but end to end: {}", measure.describe());
            let stage = &replayer.stages()[last].name;
            builder.report.findings.push(Finding::bare(stage, Check::Drift, evidence));
            break;
        }
    }
    Ok(())
}

/// Stage `id` of both runs, for the tokens that both have.
fn pair(reference: &BoundTrace, engine: &BoundTrace, id: StageId) -> Result<Option<[Matrix; 2]>> {
    let Some(first) = reference.read(id, None)? else { return Ok(None) };
    let Some(theirs) = engine.read(id, Some(&first))? else { return Ok(None) };

    let square = reference.has_square_heads(id);
    let ours =
        square.then(|| reference.read(id, Some(&theirs))).transpose()?.flatten().unwrap_or(first);
    let tokens = [reference, engine].map(|bound| bound.rows(id));
    if tokens == [None, None] {
        return Ok(Some([ours, theirs]));
    }
    let row = |side: usize, token: usize| {
        tokens[side].map_or(Some(token), |rows| rows.iter().position(|&row| row == token))
    };
    let shared = (0..engine.trace.ids.len()).filter_map(|token| row(0, token).zip(row(1, token)));
    let (our_rows, their_rows): (Vec<_>, Vec<_>) = shared.unzip();
    Ok((!our_rows.is_empty()).then(|| {
        [columns::gather_rows(&ours, &our_rows), columns::gather_rows(&theirs, &their_rows)]
    }))
}

/// The mean KL divergence of the engine's next-token distribution from the reference's, and the
/// share of tokens for which both pick the same.
pub fn logits(reference: &Matrix, engine: &Matrix) -> Logits {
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
    let (kl, same) = rows.iter().fold((0.0, 0), |sums, row| (sums.0 + row.0, sums.1 + row.1));
    let tokens = reference.tokens() as f64;
    Logits { kl: kl / tokens, top1: same as f64 / tokens }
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
