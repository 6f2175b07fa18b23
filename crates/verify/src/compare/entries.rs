//! Compares two checkpoints of any family, tensor by tensor under their stored names.

use std::collections::BTreeSet;

use bloomery_checkpoint::internal::{FloatTypeExt, Generic, Weight};
use bloomery_checkpoint::{Progress, Unit};

use crate::Result;
use crate::phrase::percent;
use crate::replay::torch::weights::matrix;
use crate::schema::{Check, Finding};
use crate::tolerance::precision::underflow;
use crate::tolerance::thresholds::{MIN_MOVED_CODES, TUNED_MARGIN, WEIGHT_ROUNDINGS};

#[derive(Default)]
pub struct Comparison {
    /// The engine's tensors that have the reference's values exactly.
    pub same: BTreeSet<String>,
    /// Whether both store the same tensors, so that none was left out.
    pub is_whole: bool,
    /// Whether most quantized tensors have codes that are not the nearest to their weights.
    pub is_calibrated: bool,
    /// For the tensors with a row that no rounding or quantization explains.
    pub finding: Option<Finding>,
}

/// The sums over one row.
struct Row {
    error: f64,
    /// The squared error that is allowed.
    limit: f64,
    norm: f64,
    moved_codes: usize,
}

pub fn compare(
    reference: &Generic,
    engine: &Generic,
    progress: &dyn Progress,
) -> Result<Comparison> {
    let (mut found, mut calibrated) = (Comparison::default(), Vec::new());
    progress.start("comparing weights", engine.entries().len() as u64, Unit::Steps);
    for entry in engine.entries() {
        progress.advance(1);
        let Some(own) = reference.entry(&entry.name).filter(|own| own.shape == entry.shape) else {
            continue;
        };
        let (Some(ours), Some(theirs)) =
            (matrix(reference, &own.name)?, matrix(engine, &entry.name)?)
        else {
            continue;
        };
        let ours = match (own.transposed == entry.transposed, ours) {
            (true, ours) => ours,
            (false, Weight::Dense(dense)) => Weight::Dense(dense.each_transposed(own.matrices())),
            (false, Weight::Quantized(_)) => continue,
        };
        let rows = if ours == theirs { Vec::new() } else { rows(&ours, &theirs) };
        if rows.iter().all(|row| row.error == 0.0) {
            found.same.insert(entry.name.clone());
            continue;
        }
        let moved: usize = rows.iter().map(|row| row.moved_codes).sum();
        let values = entry.shape.iter().product::<usize>() as f64;
        calibrated.extend(entry.scheme.map(|_| moved as f64 >= MIN_MOVED_CODES * values));
        let is_within = |row: &Row| row.error <= row.limit;
        let Some((index, row)) = rows.iter().enumerate().find(|(_, row)| !is_within(row)) else {
            continue;
        };
        let name = entry.name.strip_suffix(".weight").unwrap_or(&entry.name);
        let [error, limit] =
            [row.error, row.limit].map(|square| percent((square / row.norm).sqrt()));
        match &mut found.finding {
            Some(finding) => finding.also.push(name.into()),
            none => {
                *none = Some(Finding::bare(
                    name,
                    Check::Weights,
                    format!("error {error} in row {index}, limit {limit}"),
                ))
            }
        }
    }
    let shapes = |model: &Generic| -> BTreeSet<_> {
        model.entries().iter().map(|entry| (entry.name.clone(), entry.shape.clone())).collect()
    };
    found.is_whole = shapes(reference) == shapes(engine);
    found.is_calibrated = 2 * calibrated.iter().filter(|&&is| is).count() > calibrated.len();
    Ok(found)
}

fn rows(reference: &Weight, engine: &Weight) -> Vec<Row> {
    let dtype = engine.encoding().float_type();
    engine.map_rows(|index, theirs| {
        let (mut ours, mut steps) = (vec![0.0; theirs.len()], vec![0.0; theirs.len()]);
        reference.decode_row(index, &mut ours);
        engine.quantized().inspect(|codes| codes.row_steps(index, &mut steps));
        let mut row = Row { error: 0.0, limit: 0.0, norm: 0.0, moved_codes: 0 };
        for ((&ours, &theirs), &step) in ours.iter().zip(theirs).zip(&steps) {
            // A mask may be infinite on both sides.
            let error = if ours == theirs { 0.0 } else { f64::from(theirs - ours) };
            let rounding =
                WEIGHT_ROUNDINGS * (dtype.unit_roundoff() * ours.abs() + underflow(dtype));
            row.error += error * error;
            row.limit +=
                f64::from(rounding).powi(2) + (TUNED_MARGIN * f64::from(step)).powi(2) / 12.0;
            row.norm += f64::from(ours).powi(2);
            row.moved_codes += usize::from(error.abs() > f64::from(step / 2.0 + rounding));
        }
        row
    })
}
