//! How far a healthy engine may be from the reference.
//!
//! Roundings are simulated by twins: replays in which every value is nudged up or down by one
//! deviation of its rounding. Nudging, unlike real rounding, never happens to be zero, and does
//! not depend on where an engine rounds. It needs no rule for each operation.

use bloomery_checkpoint::FloatType;
use bloomery_checkpoint::internal::{Code, FloatTypeExt, Quantized, Scaling};
use bloomery_runtime::internal::{Matrix, Op, Pass, reference};
use fastrand::Rng;

use crate::replay::native::routing::Routes;
use crate::replay::native::step::Step;
use crate::tolerance::precision;

pub const TWINS: usize = 4;

/// An operation may round twice, as a norm does before and after its gain.
const ROUNDINGS: f32 = 2.0;

/// MXFP4's scale cannot follow its group, so weights of one size all round the same way, and their
/// errors add up to a gain. Its levels are a third of their size apart, which over √12 is this.
const MXFP4_GAIN: f32 = 0.096;

/// The largest relative error of one rounding in `step`: of `dtype`, a weight or the stored output.
pub fn roundoff(step: &Step, dtype: FloatType) -> f32 {
    let weights = step.allowances.iter().filter_map(|allowance| allowance.rounding);
    weights
        .map(FloatType::unit_roundoff)
        .fold(precision::roundoff(dtype).max(step.storage), f32::max)
}

/// The healthy noise of one step.
pub struct Noise<'a> {
    step: &'a Step,
    pass: Pass<'a>,
    /// The relative deviation of one rounding.
    deviation: f32,
    underflow: f32,
}

impl<'a> Noise<'a> {
    pub fn new(step: &'a Step, pass: Pass<'a>, dtype: FloatType) -> Self {
        // A uniform error within ±u has deviation u/√3.
        let deviation = roundoff(step, dtype) / 3f32.sqrt();
        Self { step, pass, deviation, underflow: precision::underflow(dtype) }
    }

    /// The codes of a stage that is one quantized product or lookup.
    fn single_quantized(&self) -> Option<&'a Quantized> {
        (self.step.allowances.len() == 1).then(|| self.step.noisy(0))?
    }

    /// The share by which a healthy quantizer may shrink the largest weight of every group. Where
    /// those weights carry the output, that is a gain and not noise.
    pub fn clipping(&self) -> f64 {
        let Some(weight) = self.single_quantized() else { return 0.0 };
        let code = weight.scheme.code;
        let symmetric = || {
            weight
                .row_zeros(0)
                .is_none_or(|zeros| zeros.iter().all(|&zero| zero == code.midpoint()))
        };
        match code {
            // The usual symmetric scale puts it half a step past the top code: 7.5 for INT4.
            Code::Int(bits) if !weight.scheme.offset && symmetric() => {
                1.0 / f64::from((1u16 << bits) - 1)
            }
            // A power of two can leave it just under 8, where the top code is 6.
            Code::Fp4 if weight.scheme.scaling == Scaling::PowerOfTwo => 0.25,
            _ => 0.0,
        }
    }

    /// The variance that rounding `output` itself adds.
    pub fn output_variance(&self, output: &Matrix) -> Matrix {
        let mut variance = output.clone();
        for (position, row) in variance.rows_mut().enumerate() {
            // Engines round position × frequency in f32, so the angle's error grows with it.
            let angle = if matches!(self.step.stage.op, Op::Rope { .. }) {
                position as f32 * f32::EPSILON
            } else {
                0.0
            };
            let relative = ROUNDINGS * self.deviation.powi(2) + angle.powi(2);
            row.iter_mut().for_each(|y| *y = relative * *y * *y + self.underflow.powi(2));
        }
        variance
    }

    /// The variance that quantizing the weights adds: `Σ x² · step² / 12`. It holds for one plain product.
    pub fn quantization_variance(&self, inputs: &[&Matrix], output: &Matrix) -> Option<Matrix> {
        let weight = self.single_quantized().filter(|_| self.step.is_plain())?;
        let gain = self.gain();
        let squares = inputs.first().map(|x| x.map(|x| x * x));
        let variance = self.apply(weight, squares.as_ref(), |row, out| {
            weight.row_steps(row, out);
            out.iter_mut().for_each(|step| *step *= *step * gain * gain / 12.0);
        });
        Some(match (weight.scheme.code, weight.scheme.scaling) {
            (Code::Fp4, Scaling::PowerOfTwo) => {
                variance.zip(output, |own, y| own + (MXFP4_GAIN * y).powi(2))
            }
            _ => variance,
        })
    }

    /// The step's output with its inputs and inner values nudged. Nudging a product's input
    /// stands for rounding its weights too, which has the same variance. Experts keep `routes`.
    /// With `weight_errors`, a single product's quantization is simulated too.
    pub fn twin(
        &self,
        inputs: &[&Matrix],
        routes: Option<&Routes>,
        weight_errors: bool,
        rng: &mut Rng,
    ) -> Matrix {
        let step = self.step;
        if matches!(step.stage.op, Op::Cache | Op::Copy) {
            return step.eval(inputs, self.pass);
        }
        let nudged: Vec<_> = inputs.iter().map(|x| self.nudge(x, rng)).collect();
        let as_quantized = |index: usize, x: &Matrix| {
            step.quantizers[index].map_or_else(|| x.clone(), |quantizer| quantizer.apply(x))
        };
        step.around(&nudged.iter().collect::<Vec<_>>(), |nudged| {
            let y = match (&step.stage.op, routes) {
                (Op::Attention(shape), _) => {
                    // Eager attention rounds each score before and after scaling, and then each weight.
                    let seed = rng.u64(..);
                    step.attend(shape, nudged, self.pass, |[head, query, key], score| {
                        let place = ((head as u64) << 48) ^ ((query as u64) << 24) ^ key as u64;
                        let deviation = self.deviation * (ROUNDINGS * score * score + 1.0).sqrt();
                        score + deviation * sign(Rng::with_seed(seed ^ place).u64(..))
                    })
                }
                (Op::Experts(shape), Some(routes)) => {
                    step.mix(shape, nudged, routes, |index, x| {
                        let x = as_quantized(index, &self.nudge(x, rng));
                        let product = reference::project(&step.operands, index, &x);
                        let product = self.with_weight_errors(product, index, Some(&x), rng);
                        self.nudge(&product, rng)
                    })
                }
                (Op::Linear { .. }, _) => step.operate(&[&as_quantized(0, nudged[0])], self.pass),
                _ => step.operate(nudged, self.pass),
            };
            match self.single_quantized().filter(|_| weight_errors) {
                Some(_) => self.with_weight_errors(y, 0, nudged.first().copied(), rng),
                None => y,
            }
        })
    }

    /// A twin that later stages will read: also nudged for its own rounding and its weights'.
    pub fn carried_twin(
        &self,
        inputs: &[&Matrix],
        routes: Option<&Routes>,
        rng: &mut Rng,
    ) -> Matrix {
        let twin = self.twin(inputs, routes, true, rng);
        if self.step.stage.op == Op::Copy {
            return twin;
        }
        let nudges =
            self.output_variance(&twin).map(|variance| variance.sqrt() * sign(rng.u64(..)));
        twin.zip(&nudges, |y, nudge| y + nudge)
    }

    /// The variance of the router logits `clean`, from their rounding and from their `twins`.
    pub fn logit_variance(&self, clean: &Matrix, twins: &[Matrix]) -> Matrix {
        let mut variance = self.output_variance(clean);
        for twin in twins {
            // Pooled over the experts, as a few twins say little about one logit.
            for ((variance, twin), clean) in variance.rows_mut().zip(twin.rows()).zip(clean.rows())
            {
                let spread = twin.iter().zip(clean).map(|(a, b)| (a - b).powi(2)).sum::<f32>();
                variance
                    .iter_mut()
                    .for_each(|variance| *variance += spread / (clean.len() * twins.len()) as f32);
            }
        }
        variance
    }

    fn nudge(&self, x: &Matrix, rng: &mut Rng) -> Matrix {
        x.map(|x| x * (1.0 + self.deviation * sign(rng.u64(..))))
    }

    /// `y` plus what quantizing weight `index` might add. The errors are drawn once for all
    /// tokens, as attention does not average those out.
    fn with_weight_errors(
        &self,
        y: Matrix,
        index: usize,
        x: Option<&Matrix>,
        rng: &mut Rng,
    ) -> Matrix {
        let Some(weight) = self.step.noisy(index) else { return y };
        let (seed, deviation) = (rng.u64(..), self.gain() / 12f32.sqrt());
        let errors = self.apply(weight, x, |row, out| {
            let mut rng = Rng::with_seed(seed ^ ((row as u64) << 32));
            weight.row_steps(row, out);
            for steps in out.chunks_mut(64) {
                let bits = rng.u64(..);
                steps
                    .iter_mut()
                    .enumerate()
                    .for_each(|(n, step)| *step *= sign(bits >> n) * deviation);
            }
        });
        y.zip(&errors, |y, error| y + error)
    }

    /// What the stage multiplies its weights by.
    fn gain(&self) -> f32 {
        if let Op::Embed { scale, .. } = self.step.stage.op { scale } else { 1.0 }
    }

    /// The product with `x`, or the lookup, in a matrix like `weight` whose rows `fill` writes.
    fn apply(
        &self,
        weight: &Quantized,
        x: Option<&Matrix>,
        fill: impl Fn(usize, &mut [f32]) + Sync,
    ) -> Matrix {
        if let Some(x) = x {
            return reference::product(x, weight.shape[0], fill);
        }
        let mut y = Matrix::zeros(self.pass.ids.len(), self.step.stage.width);
        y.rows_mut().zip(self.pass.ids).for_each(|(row, &id)| fill(id as usize, row));
        y
    }
}

/// ±1, by the lowest bit.
fn sign(bits: u64) -> f32 {
    f32::from_bits(1f32.to_bits() | (bits as u32) << 31)
}
