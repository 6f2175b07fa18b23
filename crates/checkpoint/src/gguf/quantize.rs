//! Rounds weights to GGUF's types, choosing the codes that llama-quantize chooses when it has no
//! importance matrix.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

use super::Type;
use crate::model::Source;
use crate::{
    Dense, Encoding, FloatType, Model, Module, Quantized, Result, Role, Tensor, Tokenizer, Weight,
};

/// A quantized model keeps this many bytes of its weights, and rounds the others on every read.
const KEPT_BYTES: usize = 1 << 29;

/// One row's codes, and each group's scale and offset.
#[derive(Default)]
struct Row {
    codes: Vec<u8>,
    scales: Vec<f32>,
    offsets: Vec<f32>,
}

/// `weight`, whose rows are whole blocks, in a float type, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0 or Q6_K.
/// The last can be computed with, but not written.
///
/// # Panics
/// On any other type.
pub fn quantize(weight: &Weight, kind: Type) -> Weight {
    let scheme = match kind.encoding() {
        encoding if encoding == weight.encoding() => return weight.clone(),
        Encoding::Dense(dtype) => {
            let data = weight.map_rows(|_, values| dtype.encode(values)).concat().into();
            return Weight::Dense(Dense { shape: weight.shape(), dtype, data });
        }
        Encoding::Quantized(scheme) => scheme,
    };
    let top = ((1u16 << scheme.code.bits()) - 1) as u8;
    let rows = weight.map_rows(|_, values| {
        let mut row = Row::default();
        for block in values.chunks(kind.block_len()) {
            match kind {
                Type::Q8_0 => row.push_q8(block),
                Type::Q4_0 | Type::Q5_0 => row.push_symmetric(block, top),
                Type::Q4_1 | Type::Q5_1 => row.push_offset(block, top),
                Type::Q6_K => row.push_q6(block),
                _ => panic!("{kind} has no quantizer"),
            }
        }
        row
    });
    let mut all = Row::default();
    for row in rows {
        all.codes.extend(row.codes);
        all.scales.extend(row.scales);
        all.offsets.extend(row.offsets);
    }
    let zeros = scheme.zero_point.then(|| vec![0; all.scales.len()]);
    let codes = Quantized::new(weight.shape(), scheme, &all.codes, all.scales, zeros, None);
    Weight::Quantized(if scheme.offset { codes.with_offsets(all.offsets) } else { codes })
}

impl Row {
    fn push_q8(&mut self, block: &[f32]) {
        let inverse = self.push_scale(peak(block).abs() / 127.0);
        self.codes.extend(block.iter().map(|x| ((x * inverse).round() + 128.0) as u8));
    }

    /// The peak gets the lowest code, whatever its sign, so that every code is used.
    fn push_symmetric(&mut self, block: &[f32], top: u8) {
        let middle = f32::from(top / 2 + 1);
        let inverse = self.push_scale(peak(block) / -middle);
        self.codes.extend(block.iter().map(|x| ((x * inverse + (middle + 0.5)) as u8).min(top)));
    }

    fn push_offset(&mut self, block: &[f32], top: u8) {
        let least = block.iter().copied().fold(f32::MAX, f32::min);
        let most = block.iter().copied().fold(f32::MIN, f32::max);
        let inverse = self.push_scale((most - least) / f32::from(top));
        self.offsets.push(FloatType::F16.round(least));
        self.codes.extend(block.iter().map(|x| (((x - least) * inverse + 0.5) as u8).min(top)));
    }

    /// Each group of 16 has a fitted scale, which is stored as a signed byte times one f16.
    fn push_q6(&mut self, block: &[f32]) {
        let fitted: Vec<_> = block.chunks(16).map(fit_q6).collect();
        let per_unit = if peak(&fitted) == 0.0 { 0.0 } else { -128.0 / peak(&fitted) };
        let unit = FloatType::F16.round(reciprocal(per_unit));
        for (group, fitted) in block.chunks(16).zip(fitted) {
            let scale = unit * (fitted * per_unit).round_ties_even().min(127.0);
            self.codes.extend(group.iter().map(|x| (q6_code(x / scale) + 32.0) as u8));
            self.scales.push(scale);
        }
    }

    /// Returns the reciprocal of the scale before it is rounded, which is what sets the codes.
    fn push_scale(&mut self, scale: f32) -> f32 {
        self.scales.push(FloatType::F16.round(scale));
        reciprocal(scale)
    }
}

/// The first value of the largest magnitude.
fn peak(values: &[f32]) -> f32 {
    values.iter().fold(0f32, |peak, &x| if x.abs() > peak.abs() { x } else { peak })
}

fn reciprocal(x: f32) -> f32 {
    if x == 0.0 { 0.0 } else { 1.0 / x }
}

fn q6_code(x: f32) -> f32 {
    x.round_ties_even().clamp(-32.0, 31.0)
}

/// The least-squares scale, weighted by x², of the best of 19 roundings, which put the peak at
/// −31.1 to −32.9.
fn fit_q6(group: &[f32]) -> f32 {
    let (peak, mut scale, mut explained) = (peak(group), 0.0, 0.0);
    for tenths in [0i8].into_iter().chain((-9..=9).filter(|&tenths| tenths != 0)) {
        let inverse = -(32.0 + 0.1 * f32::from(tenths)) / peak;
        let (cross, square) = group.iter().fold((0.0, 0.0), |(cross, square), &x| {
            let code = q6_code(inverse * x);
            (cross + x * x * x * code, square + x * x * code * code)
        });
        if square > 0.0 && cross * cross > explained * square {
            scale = cross / square;
            explained = scale * cross;
        }
    }
    scale
}

/// `model` as it would be after a conversion to `via` and llama-quantize. `choose` gives the type
/// of each role that changes. Weights are rounded when they are read.
pub fn quantized_model(
    model: &Model,
    via: Option<FloatType>,
    choose: impl Fn(&Role) -> Option<Type>,
) -> Model {
    let chosen = |module: &Module| Some((module.role.name.clone(), choose(&module.role)?));
    let kinds: HashMap<_, _> = model.modules().iter().filter_map(chosen).collect();
    let requantized = |module: &Module| Module {
        encoding: kinds.get(&module.role.name).map_or(module.encoding, |kind| kind.encoding()),
        ..module.clone()
    };
    let modules: Vec<_> = model.modules().iter().map(requantized).collect();
    let source = Rounding { inner: model.source.clone(), via, kinds, kept: Mutex::default() };
    Model {
        modules: modules.into(),
        source: Arc::new(source),
        ..model.with_settings(model.settings.clone())
    }
}

struct Rounding {
    inner: Arc<dyn Source>,
    via: Option<FloatType>,
    kinds: HashMap<String, Type>,
    /// The weights that are kept, and their bytes.
    kept: Mutex<(HashMap<String, Weight>, usize)>,
}

impl Source for Rounding {
    fn weight(&self, role: &str) -> Result<Weight> {
        let Some(&kind) = self.kinds.get(role) else { return self.inner.weight(role) };
        let kept = || self.kept.lock().expect("nothing panics while it is held");
        if let Some(weight) = kept().0.get(role) {
            return Ok(weight.clone());
        }
        let mut weight = self.inner.weight(role)?;
        for kind in self.via.map(Type::from).into_iter().chain([kind]) {
            weight = quantize(&weight, kind);
        }
        let ([rows, columns], (weights, bytes)) = (weight.shape(), &mut *kept());
        if *bytes + rows * kind.row_bytes(columns) <= KEPT_BYTES {
            *bytes += rows * kind.row_bytes(columns);
            weights.insert(role.into(), weight.clone());
        }
        Ok(weight)
    }

    fn bias(&self, role: &str) -> Result<Option<Weight>> {
        self.inner.bias(role)
    }

    fn activation_scales(&self) -> Result<BTreeMap<String, Tensor>> {
        self.inner.activation_scales()
    }

    fn tokenizer(&self) -> Result<Option<Tokenizer>> {
        self.inner.tokenizer()
    }
}
