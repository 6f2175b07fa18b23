//! The checkpoint that an ONNX graph holds: the reference, with the graph's quantized weights in
//! the places of those that they are nearest to.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;

use bloomery_checkpoint::internal::{
    Code, Encoding, FloatTypeExt, Granularity, ModelExt, Module, Quantized, Scheme, StageKind,
    Tensor, Weight,
};
use bloomery_checkpoint::{FloatType, Model};
use bloomery_runtime::internal::Matrix;

use super::records::Records;
use crate::trace::assemble::rows::along;
use crate::{Result, columns};

/// The rows by which a weight is recognised.
const SAMPLED_ROWS: usize = 64;
/// 2-bit codes keep a cosine of 0.9, and another module's weights have next to none.
const MIN_COSINE: f64 = 0.5;
/// A column's gain is fitted to the sampled rows, within an eighth of the weights' relative error.
/// If gains spread this many times as widely, the export has folded scales into its norms.
const MAX_GAIN_SPREAD: f64 = 4.0;

pub fn is_file(path: &Path) -> bool {
    path.extension().is_some_and(|ending| ending == "weights")
}

/// One node's weight, `[out, in]`.
#[derive(Clone)]
struct Stored {
    scheme: Scheme,
    is_lookup: bool,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor,
}

impl Stored {
    /// `None` unless its zero points are whole numbers, and its shapes fit.
    fn new([about, codes, scales, zeros]: [&Tensor; 4]) -> Option<Self> {
        let ([bits @ 2..=8, group @ (1..), is_lookup], &[rows, width]) =
            (<[i64; 3]>::try_from(about.to_i64()?).ok()?, &codes.shape[..])
        else {
            return None;
        };
        let (code, group, points) = (Code::Int(bits as u8), group as usize, zeros.to_f32()?);
        let granularity =
            if group >= width { Granularity::Channel } else { Granularity::Group(group) };
        let scheme = Scheme {
            zero_point: points.iter().any(|&zero| zero != f32::from(code.midpoint())),
            ..Scheme::new(code, granularity, FloatType::of(scales.dtype)?)
        };
        let fits = [scales, zeros].iter().all(|part| part.shape == scheme.grid([rows, width]))
            && codes.data.len() == rows * width
            && points.iter().all(|&zero| f32::from(zero as u8) == zero);
        let [codes, scales, zeros] = [codes, scales, zeros].map(Tensor::clone);
        fits.then_some(Self { scheme, is_lookup: is_lookup != 0, codes, scales, zeros })
    }

    fn weight(&self, rows: Range<usize>) -> Weight {
        let [codes, scales, zeros] =
            [&self.codes, &self.scales, &self.zeros].map(|part| along(part, 0, rows.clone()));
        let floats = |part: Tensor| part.to_f32().expect("checked when it was read");
        let zeros =
            self.scheme.zero_point.then(|| floats(zeros).iter().map(|&zero| zero as u8).collect());
        let shape = [rows.len(), codes.shape[1]];
        Weight::Quantized(Quantized::new(
            shape,
            self.scheme,
            &codes.data,
            floats(scales),
            zeros,
            None,
        ))
    }

    /// Where the rows of `module` may start in it. A fused weight holds several modules.
    fn starts(&self, module: &Module) -> Vec<usize> {
        let ([rows, width], all) = (module.role.shape, self.codes.shape[0]);
        let fits = width == self.codes.shape[1] && self.is_lookup == module.role.kind().is_lookup();
        let starts = [Some(0), Some(rows), all.checked_sub(2 * rows), all.checked_sub(rows)];
        starts.into_iter().flatten().filter(|start| fits && start + rows <= all).collect()
    }
}

fn first_rows(weight: &Weight, count: usize) -> Matrix {
    let mut rows = Matrix::zeros(count.min(weight.shape()[0]), weight.shape()[1]);
    rows.rows_mut().enumerate().for_each(|(row, out)| weight.decode_row(row, out));
    rows
}

fn cosine(a: &[f32], b: &[f32]) -> f64 {
    columns::dot(a, b) / (columns::dot(a, a) * columns::dot(b, b)).sqrt()
}

fn has_folded_scales(ours: &Matrix, theirs: &Matrix) -> bool {
    let (a, b) = (ours.transposed(), theirs.transposed());
    let of_column = |(a, b): (&[f32], &[f32])| {
        let (gain, length) = (columns::dot(a, b) / columns::dot(a, a), columns::dot(a, a));
        let left = (columns::dot(b, b) - gain * gain * length) / length;
        (gain - 1.0).abs() / (left / a.len() as f64).sqrt()
    };
    columns::median(a.rows().zip(b.rows()).map(of_column).filter(|own| own.is_finite()))
        .is_some_and(|spread| spread > MAX_GAIN_SPREAD)
}

/// `None` if the weights in the file `path` cannot stand in for those of `reference`.
pub fn loaded_model(reference: &Model, path: &Path) -> Result<Option<Model>> {
    let tensors = Records::read(path)?.tensors;
    let read =
        |parts: &[(String, Tensor); 4]| Stored::new(parts.each_ref().map(|(_, tensor)| tensor));
    let Some(stored) = tensors.as_chunks().0.iter().map(read).collect::<Option<Vec<_>>>() else {
        return Ok(None);
    };
    let mut places = HashMap::new();
    for module in reference.modules().iter().filter(|module| module.role.shape[0] > 1) {
        let ours = first_rows(&reference.weight(&module.role.name)?, SAMPLED_ROWS);
        let sample = |(own, start): (&Stored, usize), rows: usize| {
            first_rows(&own.weight(start..start + rows), rows)
        };
        let candidates = stored
            .iter()
            .flat_map(|own| own.starts(module).into_iter().map(move |start| (own, start)));
        let last = ours.tokens() - 1;
        let likeness = |(own, start): (_, usize)| {
            cosine(ours.row(last), sample((own, start + last), 1).values())
        };
        let scored = candidates
            .map(|place| (likeness(place), place))
            .filter(|(cosine, _)| *cosine >= MIN_COSINE);
        let Some((_, place @ (own, start))) = scored.max_by(|a, b| a.0.total_cmp(&b.0)) else {
            continue;
        };
        let is_lookup = module.role.kind() == StageKind::Embedding;
        if !is_lookup && has_folded_scales(&ours, &sample(place, ours.tokens())) {
            return Ok(None);
        }
        places.insert(module.role.name.clone(), (own.clone(), start..start + module.role.shape[0]));
    }
    let encodings = places
        .iter()
        .map(|(name, (own, _))| (name.clone(), Encoding::Quantized(own.scheme)))
        .collect();
    let is_any = !places.is_empty();
    let mut model = reference
        .with_other_weights(encodings, move |role| places[role].0.weight(places[role].1.clone()));
    model.name = "the graph's weights".into();
    Ok(is_any.then_some(model))
}
