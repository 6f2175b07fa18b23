//! How far a healthy engine may be from the reference.
//!
//! Roundings are simulated by twins: replays in which every value is nudged up or down by one
//! deviation of its rounding. Nudging, unlike real rounding, never happens to be zero, and does
//! not depend on where an engine rounds. It needs no rule for each operation.

use bloomery_checkpoint::{FloatType, Quantized, Weight};
use bloomery_runtime::{Matrix, Op, Operands, Pass, Stage, reference};
use fastrand::Rng;

use crate::precision;

pub const TWINS: usize = 4;

/// An operation may round twice, as a norm does before and after its gain.
const ROUNDINGS: f32 = 2.0;

/// How a module's weights may differ from those behind the trace.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Allowance {
    /// They may have been rounded to this type.
    pub rounding: Option<FloatType>,
    /// They may be a quantization of the others.
    pub quantization: bool,
}

/// The healthy noise of one stage.
pub struct Noise<'a> {
    stage: &'a Stage,
    operands: &'a Operands,
    pass: Pass<'a>,
    /// The relative deviation of one rounding.
    deviation: f32,
    underflow: f32,
    quantized: Option<&'a Quantized>,
}

impl<'a> Noise<'a> {
    /// `storage` is the roundoff of a type narrower than `dtype` that the output is stored in.
    pub fn new(
        stage: &'a Stage,
        operands: &'a Operands,
        pass: Pass<'a>,
        dtype: FloatType,
        storage: f32,
        allowance: Allowance,
    ) -> Self {
        let weights = allowance.rounding.map_or(0.0, FloatType::unit_roundoff);
        let roundoff = precision::roundoff(dtype).max(weights).max(storage);
        let quantized =
            operands.weights.first().and_then(Weight::quantized).filter(|_| allowance.quantization);
        // A uniform error within ±u has deviation u/√3.
        Self {
            stage,
            operands,
            pass,
            deviation: roundoff / 3f32.sqrt(),
            underflow: precision::underflow(dtype),
            quantized,
        }
    }

    pub fn is_quantized(&self) -> bool {
        self.quantized.is_some()
    }

    /// The variance that rounding `output` itself adds.
    pub fn output_variance(&self, output: &Matrix) -> Matrix {
        let mut variance = output.clone();
        for (position, row) in variance.rows_mut().enumerate() {
            // Engines round position × frequency in f32, so the angle's error grows with it.
            let angle = if matches!(self.stage.op, Op::Rope { .. }) {
                position as f32 * f32::EPSILON
            } else {
                0.0
            };
            let relative = ROUNDINGS * self.deviation.powi(2) + angle.powi(2);
            row.iter_mut().for_each(|y| *y = relative * *y * *y + self.underflow.powi(2));
        }
        variance
    }

    /// The variance that quantizing the weights adds: `Σ x² · step² / 12`.
    pub fn quantization_variance(&self, inputs: &[&Matrix]) -> Option<Matrix> {
        let weight = self.quantized?;
        let squares = inputs.first().map(|x| x.map(|x| x * x));
        Some(self.apply(squares.as_ref(), |row, out| {
            weight.row_steps(row, out);
            out.iter_mut().for_each(|step| *step *= *step / 12.0);
        }))
    }

    /// The stage's output with its inputs and inner values nudged. Nudging a product's input
    /// stands for rounding its weights too, which has the same variance.
    pub fn twin(&self, inputs: &[&Matrix], rng: &mut Rng) -> Matrix {
        let nudge = |x: &&Matrix| match self.stage.op {
            Op::Cache | Op::Copy => (*x).clone(),
            _ => x.map(|x| x * (1.0 + self.deviation * sign(rng.u64(..)))),
        };
        let nudged: Vec<_> = inputs.iter().map(nudge).collect();
        let nudged: Vec<_> = nudged.iter().collect();
        let Op::Attention(shape) = &self.stage.op else {
            return reference::eval(self.stage, self.operands, &nudged, self.pass);
        };
        // Eager attention rounds each score before and after scaling, and then each weight.
        let seed = rng.u64(..);
        reference::attend(shape, &nudged, self.pass, |[head, query, key], score| {
            let place = ((head as u64) << 48) ^ ((query as u64) << 24) ^ key as u64;
            let deviation = self.deviation * (ROUNDINGS * score * score + 1.0).sqrt();
            score + deviation * sign(Rng::with_seed(seed ^ place).u64(..))
        })
    }

    /// A twin that later stages will read: also nudged for its own rounding and its weights'.
    /// The weights' errors are drawn once for all tokens, as attention does not average those out.
    pub fn carried_twin(&self, inputs: &[&Matrix], rng: &mut Rng) -> Matrix {
        let mut twin = self.twin(inputs, rng);
        if let Some(weight) = self.quantized {
            let seed = rng.u64(..);
            let errors = self.apply(inputs.first().copied(), |row, out| {
                let mut rng = Rng::with_seed(seed ^ ((row as u64) << 32));
                weight.row_steps(row, out);
                for steps in out.chunks_mut(64) {
                    let bits = rng.u64(..);
                    steps
                        .iter_mut()
                        .enumerate()
                        .for_each(|(n, step)| *step *= sign(bits >> n) / 12f32.sqrt());
                }
            });
            twin = twin.zip(&errors, |y, error| y + error);
        }
        if self.stage.op == Op::Copy {
            return twin;
        }
        let nudges =
            self.output_variance(&twin).map(|variance| variance.sqrt() * sign(rng.u64(..)));
        twin.zip(&nudges, |y, nudge| y + nudge)
    }

    /// The stage's product with `x`, or its lookup, in a weight whose rows `fill` writes.
    fn apply(&self, x: Option<&Matrix>, fill: impl Fn(usize, &mut [f32]) + Sync) -> Matrix {
        if let Some(x) = x {
            return reference::product(x, self.stage.width, fill);
        }
        let mut y = Matrix::zeros(self.pass.ids.len(), self.stage.width);
        y.rows_mut().zip(self.pass.ids).for_each(|(row, &id)| fill(id as usize, row));
        y
    }
}

/// ±1, by the lowest bit.
fn sign(bits: u64) -> f32 {
    f32::from_bits(1f32.to_bits() | (bits as u32) << 31)
}
