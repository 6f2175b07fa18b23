//! The noise model, against theory and against real rounding.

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
    let mut step = Step::new(1, stage, Operands { weights: vec![weight], ..Operands::default() });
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
    let simulated = noise(&int4, FloatType::F32).perturb(&[&x], None, true, &mut Rng::with_seed(0));
    let [first, second] = [0, 1].map(|token| Matrix::new(100, simulated.row(token).to_vec()));
    let error = mean_square(&simulated, &product(&int4, &x));
    assert!(mean_square(&first, &second) < 1e-6 * error);
}

#[test]
fn codes_that_made_the_trace_get_no_quantization_noise() {
    let ([_, mut int4], x) = (floats_and_int4(4, 8), uniform(1, INPUTS, 6));
    int4.allowances[0].quantization = false;
    let variance = noise(&int4, FloatType::F32).quantization_variance(&[&x], &product(&int4, &x));
    assert!(variance.is_none());
}

/// A symmetric scale puts the largest weight at 7.5 steps, and it is stored as 7.
#[test]
fn only_a_symmetric_scale_clips() {
    let clipping = |zero| noise(&floats_and_int4(4, zero)[1], FloatType::F32).clipping();
    assert_relative_eq!(clipping(8), 0.5 / 7.5);
    assert_eq!(clipping(6), 0.0);
}
