//! Compares two models' decoded weights. This reaches what no prompt does, such as the embedding
//! of a rare token, and tells replay what each module may differ by.

use std::collections::HashMap;

use bloomery_checkpoint::{
    Class, Dense, FloatType, Model, Progress, Quantized, Role, Unit, Weight,
};
use rayon::prelude::*;

use crate::measure::{Measure, Scope, Sums, Test, is_padding};
use crate::noise::Allowance;
use crate::{Error, Result, precision};

/// A weight may be rounded twice on its way, or cut off instead of rounded.
const ROUNDINGS: f32 = 2.0;
/// The values that are looked at to tell a weight's real type.
const SAMPLE: usize = 1 << 14;

#[derive(Default)]
pub struct Comparison {
    /// By module, where it differs by more than it may.
    pub divergences: HashMap<String, Measure>,
    pub allowances: HashMap<String, Allowance>,
    pub identical: usize,
    pub compared: usize,
}

pub fn compare(reference: &Model, engine: &Model, progress: &dyn Progress) -> Result<Comparison> {
    let roles = shared_roles(reference, engine)?;
    let transcoded = is_transcoding(reference, engine, &roles)?;
    let mut comparison = Comparison { compared: roles.len(), ..Comparison::default() };
    progress.start("comparing weights", roles.len() as u64, Unit::Steps);
    for role in roles {
        let mut pairs = vec![(reference.weight(&role.name)?, engine.weight(&role.name)?)];
        // Gemma computes with `1 + w`, which is all that GGUF keeps of a norm.
        let is_gain =
            role.class == Class::Norm && reference.settings.gemma && engine.settings.gemma;
        pairs.retain(|(reference, engine)| {
            !is_gain || reference.shifted(1.0) != engine.shifted(1.0)
        });
        let biases = [reference.bias(&role.name)?, engine.bias(&role.name)?];
        if biases.iter().any(Option::is_some) {
            let [reference, engine] = biases.map(|bias| as_row(bias, role.outputs()));
            pairs.push((reference, engine));
        }
        let mut allowance = Allowance::default();
        let mut identical = true;
        for (reference, engine) in pairs.iter().filter(|(reference, engine)| reference != engine) {
            let types = [reference, engine].map(precision_of);
            let rounding = (types[0] != types[1]).then(|| precision::coarser(types[0], types[1]));
            let mut measure =
                judge(reference, engine, Allowance { rounding, ..Allowance::default() });
            if measure.error == 0.0 {
                continue;
            }
            identical = false;
            allowance.rounding =
                allowance.rounding.or(rounding).or(narrowed_scales(reference, engine));
            let same_grid = transcoded && could_move(reference, engine);
            if !measure.test.passes() && engine.quantized().is_some() && !same_grid {
                allowance = Allowance {
                    rounding: Some(engine.encoding().float_type()),
                    quantization: true,
                    from_codes: reference.quantized().is_some(),
                };
                measure = judge(reference, engine, allowance);
            }
            if !measure.test.passes() {
                comparison.divergences.entry(role.name.clone()).or_insert(measure);
            }
        }
        comparison.identical += usize::from(identical);
        comparison.allowances.insert(role.name.clone(), allowance);
        progress.advance(1);
    }
    Ok(comparison)
}

fn shared_roles<'a>(reference: &'a Model, engine: &Model) -> Result<Vec<&'a Role>> {
    let mut roles = Vec::new();
    for role in reference.modules().iter().map(|module| &module.role) {
        let Some(other) = engine.module(&role.name).map(|module| module.role.shape) else {
            continue;
        };
        let by_token = role.class == Class::Embedding || role.name == Role::HEAD;
        if role.shape != other
            && !(by_token && role.shape[1] == other[1] && is_padding(role.shape[0], other[0]))
        {
            return Err(Error::Incomparable {
                problem: format!(
                    "`{}` is {:?} in the reference and {other:?} in the engine",
                    role.name, role.shape
                ),
                hint: "these are different models; compare an engine with the checkpoint it was made from",
            });
        }
        roles.push(role);
    }
    Ok(roles)
}

/// Whether the engine took its scales from the reference. Then its codes must be the same too.
fn is_transcoding(reference: &Model, engine: &Model, roles: &[&Role]) -> Result<bool> {
    let mut votes = 0;
    for role in roles {
        let quantized =
            |model: &Model| model.module(&role.name).and_then(|module| module.encoding.scheme());
        if quantized(reference).is_none() || quantized(engine).is_none() {
            continue;
        }
        let (reference, engine) = (reference.weight(&role.name)?, engine.weight(&role.name)?);
        let same =
            reference.quantized().zip(engine.quantized()).is_some_and(|(a, b)| same_scales(a, b));
        votes += if same { 1 } else { -1 };
    }
    Ok(votes >= 0)
}

/// Whether each weight has the same scale in both, though one may repeat it in smaller groups.
fn same_scales(a: &Quantized, b: &Quantized) -> bool {
    let scale = |weight: &Quantized, row, column: usize| {
        weight.row_scales(row)
            [weight.g_idx().map_or(column / weight.group_size(), |g_idx| g_idx[column] as usize)]
    };
    let columns = (0..a.shape[1]).step_by(a.group_size().min(b.group_size()));
    (0..a.shape[0].min(b.shape[0]))
        .flat_map(|row| columns.clone().map(move |column| (row, column)))
        .all(|(row, column)| {
            let (a, b) = (scale(a, row, column), scale(b, row, column));
            (a - b).abs() <= FloatType::Bf16.unit_roundoff() * a.abs()
        })
}

/// Whether the reference has codes of a kind that the engine could have kept.
fn could_move(reference: &Weight, engine: &Weight) -> bool {
    let kind = |weight: &Weight| {
        weight
            .encoding()
            .scheme()
            .map(|scheme| (std::mem::discriminant(&scheme.code), scheme.column_scale.is_some()))
    };
    kind(reference) == kind(engine)
}

/// The type that scales may have been narrowed to where the codes were kept.
fn narrowed_scales(reference: &Weight, engine: &Weight) -> Option<FloatType> {
    let types = [reference, engine].map(|weight| weight.encoding().float_type());
    (reference.quantized().is_some() && types[0] != types[1]).then_some(types[1])
}

/// A bias as one row. An absent one is zero.
fn as_row(bias: Option<Weight>, width: usize) -> Weight {
    let dtype = bias.as_ref().map_or(FloatType::F32, |bias| bias.encoding().float_type());
    let values = bias.map_or_else(|| vec![0.0; width], |bias| bias.to_f32());
    Weight::Dense(Dense::from_f32(dtype, [1, width], &values))
}

/// The type that a weight's values were last rounded to.
fn precision_of(weight: &Weight) -> FloatType {
    match weight {
        Weight::Dense(dense) => {
            let [rows, cols] = dense.shape;
            let mut sample = vec![0.0; rows.min(SAMPLE.div_ceil(cols)) * cols];
            sample.chunks_mut(cols).enumerate().for_each(|(row, out)| weight.decode_row(row, out));
            precision::of_values(&sample, dense.dtype)
        }
        // A code times its scale is exact in f32.
        Weight::Quantized(_) => FloatType::F32,
    }
}

fn judge(reference: &Weight, engine: &Weight, allowance: Allowance) -> Measure {
    let ([rows, cols], other_rows) = (reference.shape(), engine.shape()[0]);
    let types = [reference, engine].map(|weight| weight.encoding().float_type());
    let scales = narrowed_scales(reference, engine);
    let dtype =
        [allowance.rounding, scales].into_iter().flatten().fold(FloatType::F32, precision::coarser);
    let roundoff = ROUNDINGS * precision::roundoff(dtype);
    let underflow = types.into_iter().chain([dtype]).map(precision::underflow).fold(0.0, f32::max);
    let quantized = engine.quantized().filter(|_| allowance.quantization);

    let scratch = || [(); 3].map(|()| vec![0.0; cols]);
    let measured =
        (0..rows.min(other_rows)).into_par_iter().map_init(scratch, |[r, e, steps], row| {
            reference.decode_row(row, r);
            engine.decode_row(row, e);
            if let Some(weight) = quantized {
                weight.row_steps(row, steps);
            }
            let bound = |r: f32| roundoff * r.abs() + underflow;
            let sums = Sums::of(
                r,
                e,
                r.iter().zip(&*steps).map(|(&r, step)| (bound(r).powi(2) + step * step) / 12.0),
            );
            // Rounding is bounded for each element, so one stray value cannot hide in a long row.
            let stray =
                r.iter().zip(&*e).find(|&(&r, e)| quantized.is_none() && (e - r).abs() > bound(r));
            let rms = (sums.norm() / cols as f64).sqrt();
            let relative = |x: f32| f64::from(x) / rms;
            (
                sums,
                stray.map(|(&r, e)| Test {
                    scope: Scope::Row(row),
                    error: relative((e - r).abs()),
                    limit: relative(bound(r)),
                }),
            )
        });
    let (sums, strays): (Vec<_>, Vec<_>) = measured.unzip();
    let mut measure = Measure::of_rows(&sums, Scope::Row);
    measure.also(Test::worst(strays.into_iter().flatten()));
    measure
}
