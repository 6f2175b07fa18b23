//! How far a correct engine's output of one step may be from the reference's.
//!
//! Rounding is simulated by perturbed replays, in which every value is moved up or down by one
//! standard deviation of its rounding error. Unlike real rounding, that never happens to be zero,
//! and does not depend on where an engine rounds. It needs no rule for each operation.

use bloomery_checkpoint::FloatType;
use bloomery_checkpoint::internal::{Category, Code, FloatTypeExt, Op, Quantized, Scaling, State};
use bloomery_runtime::internal::{Matrix, Pass, reference};
use fastrand::Rng;

use super::routing::Routes;
use super::step::Step;
use crate::tolerance::precision;
use crate::tolerance::thresholds::{MXFP4_CLIPPING, MXFP4_GAIN_DEVIATION, ROUNDINGS_PER_OP};

/// The largest relative error of one rounding in `step`: of `dtype`, a weight or the stored output.
pub fn roundoff(step: &Step, dtype: FloatType) -> f32 {
    let weights = step.allowances.iter().filter_map(|allowance| allowance.rounding);
    weights
        .map(FloatType::unit_roundoff)
        .fold(precision::roundoff(dtype).max(step.storage_roundoff), f32::max)
}

/// The noise that a correct engine adds in one step.
pub struct Noise<'a> {
    step: &'a Step,
    pass: Pass<'a>,
    /// The relative standard deviation of one rounding.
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
        (self.step.allowances.len() == 1).then(|| self.step.noisy_codes(0))?
    }

    /// The share by which a correct quantizer may shrink the largest weight of every group. Where
    /// those weights dominate the output, that is a gain and not noise.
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
            Code::Fp4 if weight.scheme.scaling == Scaling::PowerOfTwo => MXFP4_CLIPPING,
            _ => 0.0,
        }
    }

    /// The variance that rounding `output` itself adds.
    pub fn output_variance(&self, output: &Matrix) -> Matrix {
        let mut variance = output.clone();
        for (position, row) in variance.rows_mut().enumerate() {
            // Engines round position × frequency in f32, so the angle's error grows with it.
            let angle = if self.step.stage.op.category() == Category::Rope {
                position as f32 * f32::EPSILON
            } else {
                0.0
            };
            let relative = ROUNDINGS_PER_OP * self.deviation.powi(2) + angle.powi(2);
            row.iter_mut().for_each(|y| *y = relative * *y * *y + self.underflow.powi(2));
        }
        variance
    }

    /// Whether [`Self::quantization_variance`] applies: the step is one product or lookup, with no hooks.
    pub fn predicts_quantization(&self) -> bool {
        self.single_quantized().is_some() && !self.step.has_hooks()
    }

    /// The variance that quantizing the weights adds: `Σ x² · step² / 12`.
    pub fn quantization_variance(&self, inputs: &[&Matrix], output: &Matrix) -> Option<Matrix> {
        let weight = self.single_quantized().filter(|_| self.predicts_quantization())?;
        let gain = self.gain();
        let squares = inputs.first().map(|x| x.map(|x| x * x));
        let variance = self.apply(weight, squares.as_ref(), |row, out| {
            weight.row_steps(row, out);
            out.iter_mut().for_each(|step| *step *= *step * gain * gain / 12.0);
        });
        Some(match (weight.scheme.code, weight.scheme.scaling) {
            (Code::Fp4, Scaling::PowerOfTwo) => {
                variance.zip(output, |own, y| own + (MXFP4_GAIN_DEVIATION * y).powi(2))
            }
            _ => variance,
        })
    }

    /// The step's output with its inputs and inner values perturbed. Perturbing a product's input
    /// stands for rounding its weights too, which has the same variance. Experts keep `routes`.
    /// With `weight_errors`, a single product's quantization is simulated too.
    pub fn perturb(
        &self,
        inputs: &[&Matrix],
        routes: Option<&Routes>,
        weight_errors: bool,
        rng: &mut Rng,
    ) -> Matrix {
        let step = self.step;
        if step.stage.op.only_copies() {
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
                        let deviation =
                            self.deviation * (ROUNDINGS_PER_OP * score * score + 1.0).sqrt();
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

    /// A perturbed output that later stages will read, so with its own rounding and its weights' too.
    pub fn perturb_and_round(
        &self,
        inputs: &[&Matrix],
        routes: Option<&Routes>,
        rng: &mut Rng,
    ) -> Matrix {
        let output = self.perturb(inputs, routes, true, rng);
        // A cache may round what it stores.
        let op = &self.step.stage.op;
        if op.only_copies() && op.state() == State::None {
            return output;
        }
        let nudges =
            self.output_variance(&output).map(|variance| variance.sqrt() * sign(rng.u64(..)));
        output.zip(&nudges, |y, nudge| y + nudge)
    }

    /// The variance of the router logits `clean`, from their rounding and from their `perturbed` values.
    pub fn logit_variance(&self, clean: &Matrix, perturbed: &[Matrix]) -> Matrix {
        let mut variance = self.output_variance(clean);
        for logits in perturbed {
            // Pooled over the experts, as a few replays say little about one logit.
            for ((variance, logits), clean) in
                variance.rows_mut().zip(logits.rows()).zip(clean.rows())
            {
                let spread = logits.iter().zip(clean).map(|(a, b)| (a - b).powi(2)).sum::<f32>();
                variance.iter_mut().for_each(|variance| {
                    *variance += spread / (clean.len() * perturbed.len()) as f32
                });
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
        let Some(weight) = self.step.noisy_codes(index) else { return y };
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
        self.step.stage.op.lookup().map_or(1.0, |lookup| lookup.scale)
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
        let lookup = self.step.stage.op.lookup().expect("a weight that has no input is looked up");
        y.rows_mut().zip(self.pass.rows(lookup)).for_each(|(row, id)| fill(id as usize, row));
        y
    }
}

/// ±1, by the lowest bit.
fn sign(bits: u64) -> f32 {
    f32::from_bits(1f32.to_bits() | (bits as u32) << 31)
}

#[cfg(test)]
mod tests {
    use approx::assert_relative_eq;
    use bloomery_checkpoint::internal::{Granularity, Scheme, Stage, Weight};
    use bloomery_runtime::internal::Operands;

    use super::*;

    /// bf16 has 8 significant bits, and f16 has 11.
    const BF16_ROUNDOFF: f32 = 1.0 / 256.0;
    const F16_ROUNDOFF: f32 = 1.0 / 2048.0;
    const INPUTS: usize = 64;
    /// The step sizes of a row's two groups.
    const STEPS: [f32; 2] = [0.01, 0.04];

    fn linear(weight: Weight) -> Step {
        let op = Op::Linear { modules: vec!["proj".into()], epilogues: Vec::new() };
        let (name, width) = (Some("proj".into()), weight.shape()[0]);
        let stage = Stage { name, inputs: vec![0], ..Stage::alone(op, width) };
        let quantized = weight.quantized().is_some();
        let mut step =
            Step::new(1, stage, Operands { weights: vec![weight], ..Operands::default() });
        step.allowances[0].quantization = quantized;
        step
    }

    fn noise(step: &Step, dtype: FloatType) -> Noise<'_> {
        Noise::new(step, Pass::together(&[], 0), dtype)
    }

    fn uniform(rows: usize, width: usize, seed: u64) -> Matrix {
        let mut rng = Rng::with_seed(seed);
        Matrix::zeros(rows, width).map(|_| 2.0 * rng.f32() - 1.0)
    }

    fn mean_square(a: &Matrix, b: &Matrix) -> f32 {
        mean(&a.zip(b, |a, b| (a - b).powi(2)))
    }

    fn mean(x: &Matrix) -> f32 {
        x.values().iter().sum::<f32>() / x.values().len() as f32
    }

    fn step_of(at: usize) -> f32 {
        STEPS[at % INPUTS / (INPUTS / 2)]
    }

    /// Random float weights, and the same rounded to the nearest INT4 code with zero point `zero`.
    fn floats_and_int4(rows: usize, zero: u8) -> [Step; 2] {
        let in_steps = uniform(rows, INPUTS, 1).map(|x| 4.5 * x);
        let floats: Vec<_> =
            in_steps.values().iter().enumerate().map(|(at, x)| x * step_of(at)).collect();
        let codes: Vec<_> =
            in_steps.values().iter().map(|x| (x.round() + f32::from(zero)) as u8).collect();
        let scheme = Scheme::new(Code::Int(4), Granularity::Group(INPUTS / 2), FloatType::F32);
        let scheme = Scheme { zero_point: true, ..scheme };
        let (shape, zeros) = ([rows, INPUTS], Some(vec![zero; 2 * rows]));
        let int4 = Quantized::new(shape, scheme, &codes, STEPS.repeat(rows), zeros, None);
        [Weight::from_f32(shape, &floats), Weight::Quantized(int4)].map(linear)
    }

    fn product(step: &Step, x: &Matrix) -> Matrix {
        step.eval(&[x], Pass::together(&[], 0))
    }

    #[test]
    fn an_output_has_the_variance_of_two_uniform_rounding_errors() {
        let [step, _] = floats_and_int4(1, 8);
        let f32_roundoff = 2f32.powi(-17);
        for (dtype, u) in [
            (FloatType::Bf16, BF16_ROUNDOFF),
            (FloatType::F16, F16_ROUNDOFF),
            (FloatType::F32, f32_roundoff),
        ] {
            let variance = noise(&step, dtype).output_variance(&Matrix::new(1, vec![-5.0]));
            let expected = 2.0 * (5.0 * u).powi(2) / 3.0;
            assert_relative_eq!(variance.values()[0] / expected, 1.0, max_relative = 1e-5);
        }
    }

    #[test]
    fn only_f16_has_noise_at_zero_which_is_half_its_smallest_subnormal() {
        let [step, _] = floats_and_int4(1, 8);
        let at_zero = |dtype| noise(&step, dtype).output_variance(&Matrix::zeros(1, 1)).values()[0];
        assert_eq!(at_zero(FloatType::F16).sqrt(), 2f32.powi(-24) / 2.0);
        assert_eq!(at_zero(FloatType::Bf16), 0.0);
    }

    #[test]
    fn the_coarsest_of_activations_weights_and_storage_sets_the_roundoff() {
        let [mut step, _] = floats_and_int4(1, 8);
        assert_eq!(roundoff(&step, FloatType::F16), F16_ROUNDOFF);
        step.allowances[0].rounding = Some(FloatType::Bf16);
        assert_eq!(roundoff(&step, FloatType::F16), BF16_ROUNDOFF);
        step.storage_roundoff = 1.0 / 16.0;
        assert_eq!(roundoff(&step, FloatType::F16), 1.0 / 16.0);
    }

    /// The model takes each value to lie at the bottom of its binade. For a significand `m` that is
    /// log-uniform in [1, 2), a real rounding has E[1/m²] = 3 / (8 ln 2) of that variance.
    #[test]
    fn one_real_rounding_has_the_share_of_the_variance_that_theory_gives() {
        let [step, _] = floats_and_int4(1, 8);
        let exact = uniform(100, 200, 2).map(|x| (4.0 * x).exp2());
        let squares = exact.map(|x| (FloatType::Bf16.round(x) - x).powi(2));
        let variance = noise(&step, FloatType::Bf16).output_variance(&exact);
        let share = mean(&squares.zip(&variance, |square, variance| square / variance));
        assert_relative_eq!(share, 3.0 / (8.0 * 2f32.ln()) / 2.0, max_relative = 0.03);
    }

    /// Independent relative errors of variance u²/3 on `x` give `Σ (x·w)² · u²/3`.
    #[test]
    fn a_perturbed_product_has_the_variance_of_its_rounded_terms() {
        let ([step, _], x) = (floats_and_int4(1, 8), uniform(1, INPUTS, 3));
        let terms = x.values().iter().zip(step.weight().to_f32()).map(|(x, w)| (x * w).powi(2));
        let expected = terms.sum::<f32>() * BF16_ROUNDOFF.powi(2) / 3.0;
        // The mean of n squares has a relative deviation of √(2/n), here 1.4%.
        let many = Matrix::new(INPUTS, x.values().repeat(10_000));
        let perturbed =
            noise(&step, FloatType::Bf16).perturb(&[&many], None, false, &mut Rng::with_seed(0));
        let variance = mean_square(&perturbed, &product(&step, &many));
        assert_relative_eq!(variance / expected, 1.0, max_relative = 0.05);
    }

    #[test]
    fn predicted_and_simulated_quantization_noise_are_those_of_real_rounding() {
        let ([floats, int4], x) = (floats_and_int4(10_000, 8), uniform(1, INPUTS, 4));
        let terms = x.values().iter().enumerate().map(|(at, x)| (x * step_of(at)).powi(2) / 12.0);
        let theory = terms.sum::<f32>();
        let (noise, output) = (noise(&int4, FloatType::F32), product(&int4, &x));

        let real = mean_square(&output, &product(&floats, &x));
        let predicted = noise.quantization_variance(&[&x], &output).unwrap();
        let simulated = noise.perturb(&[&x], None, true, &mut Rng::with_seed(0));
        assert_relative_eq!(real / theory, 1.0, max_relative = 0.05);
        assert_relative_eq!(predicted.values()[0] / theory, 1.0, max_relative = 1e-4);
        assert_relative_eq!(mean_square(&simulated, &output) / theory, 1.0, max_relative = 0.05);
    }

    #[test]
    fn equal_tokens_meet_the_same_weight_errors() {
        let [_, int4] = floats_and_int4(100, 8);
        let x = Matrix::new(INPUTS, uniform(1, INPUTS, 5).values().repeat(2));
        let simulated =
            noise(&int4, FloatType::F32).perturb(&[&x], None, true, &mut Rng::with_seed(0));
        let [first, second] = [0, 1].map(|token| Matrix::new(100, simulated.row(token).to_vec()));
        let error = mean_square(&simulated, &product(&int4, &x));
        assert!(mean_square(&first, &second) < 1e-6 * error);
    }

    #[test]
    fn codes_that_made_the_trace_get_no_quantization_noise() {
        let ([_, mut int4], x) = (floats_and_int4(4, 8), uniform(1, INPUTS, 6));
        int4.allowances[0].quantization = false;
        let variance =
            noise(&int4, FloatType::F32).quantization_variance(&[&x], &product(&int4, &x));
        assert!(variance.is_none());
    }

    /// A symmetric scale puts the largest weight at 7.5 steps, and it is stored as 7.
    #[test]
    fn only_a_symmetric_scale_clips() {
        let clipping = |zero| noise(&floats_and_int4(4, zero)[1], FloatType::F32).clipping();
        assert_relative_eq!(clipping(8), 0.5 / 7.5);
        assert_eq!(clipping(6), 0.0);
    }
}
