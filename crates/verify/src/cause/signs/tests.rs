use bloomery_checkpoint::FloatType;
use bloomery_checkpoint::internal::{Class, Code, Dense, Granularity, Quantized, Scheme, Weight};
use fastrand::Rng;

use super::*;

const SHAPE: [usize; 2] = [256, 512];
const GROUP: usize = 32;

fn normal(rng: &mut Rng) -> f32 {
    (-2.0 * (1.0 - rng.f32()).ln()).sqrt() * (std::f32::consts::TAU * rng.f32()).cos()
}

/// A matrix of `draw(rng, row, column)`.
fn values(mut draw: impl FnMut(&mut Rng, usize, usize) -> f32) -> Vec<f32> {
    let mut rng = Rng::with_seed(5);
    (0..SHAPE[0] * SHAPE[1]).map(|at| draw(&mut rng, at / SHAPE[1], at % SHAPE[1])).collect()
}

fn initialised(values: &[f32]) -> Option<String> {
    let weight = Weight::Dense(Dense::from_f32(FloatType::Bf16, SHAPE, values));
    looks_initialised(&weight, Class::Linear)
}

/// Normal weights, whose groups have means of up to `skew` deviations.
fn skewed(skew: f32) -> Vec<f32> {
    let mut centre = 0.0;
    values(|rng, _, column| {
        if column % GROUP == 0 {
            centre = skew * (2.0 * rng.f32() - 1.0);
        }
        centre + normal(rng)
    })
}

/// INT4 with the scale and zero point that `grid(min, max)` gives each group. `store` then maps
/// each code and zero point to what is stored.
fn int4(
    values: &[f32],
    grid: impl Fn(f32, f32) -> (f32, f32),
    store: impl Fn(f32, f32) -> (f32, f32),
) -> Quantized {
    let (mut codes, mut scales, mut zeros) = (Vec::new(), Vec::new(), Vec::new());
    for group in values.chunks(GROUP) {
        let [min, max] = [f32::min, f32::max].map(|f| group.iter().copied().fold(0.0, f));
        let (scale, zero) = grid(min, max);
        let code = |x: &f32| ((x / scale).round() + zero).clamp(0.0, 15.0);
        codes.extend(group.iter().map(|x| store(code(x), zero).0 as u8));
        scales.push(scale);
        zeros.push(store(0.0, zero).1 as u8);
    }
    let scheme = Scheme::new(Code::Int(4), Granularity::Group(GROUP), FloatType::F32);
    Quantized::new(SHAPE, Scheme { zero_point: true, ..scheme }, &codes, scales, Some(zeros), None)
}

fn min_max(min: f32, max: f32) -> (f32, f32) {
    let scale = (max - min) / 15.0;
    (scale, (-min / scale).round())
}

fn as_is(code: f32, zero: f32) -> (f32, f32) {
    (code, zero)
}

#[test]
fn each_initialiser_is_named_even_when_quantized() {
    let truncated = |rng: &mut Rng, _, _| {
        std::iter::repeat_with(|| normal(rng)).find(|x| x.abs() < 2.0).unwrap()
    };
    for (values, words) in [
        (values(|rng, _, _| 0.02 * normal(rng)), "independent normal draws of deviation 0.020"),
        (values(|rng, _, _| rng.f32() - 0.5), "uniform"),
        (values(truncated), "truncated normal"),
    ] {
        assert!(initialised(&values).unwrap().contains(words), "{words}");
        let quantized = Weight::Quantized(int4(&values, min_max, as_is));
        assert!(looks_initialised(&quantized, Class::Linear).is_some(), "{words}");
    }
}

#[test]
fn any_structure_clears_a_matrix() {
    let wave = |index: usize| (index as f32).sin();
    for values in [
        values(|rng, row, _| normal(rng) * (1.0 + 0.05 * wave(row))),
        values(|rng, _, column| normal(rng) * (1.0 + 0.1 * wave(column))),
        values(|rng, row, column| normal(rng) + 0.3 * wave(row).signum() * wave(column).signum()),
        values(|rng, _, _| normal(rng) * (0.7 + 0.6 * rng.f32())),
        values(|rng, row, column| if row + column == 0 { f32::NAN } else { normal(rng) }),
    ] {
        assert_eq!(initialised(&values), None);
    }
}

#[test]
fn only_a_constant_norm_looks_initialised() {
    let norm = |gains: &[f32]| {
        let weight = Weight::from_f32([1, gains.len()], gains);
        looks_initialised(&weight, Class::Norm).is_some()
    };
    assert!(norm(&[1.0; 8]) && norm(&[0.0; 8]) && !norm(&[1.0, 1.0, 1.01]));
}

fn looks_clamped(weight: &Quantized) -> Option<String> {
    Clamp::of(weight)?.evidence()
}

#[test]
fn the_clamp_is_told_from_honest_clipping() {
    for values in [0.0, 0.7, 2.5].map(skewed) {
        let clamp = |code: f32, zero: f32| ((code - zero + 8.0).clamp(0.0, 15.0), 8.0);
        assert!(looks_clamped(&int4(&values, min_max, clamp)).is_some());
        assert_eq!(looks_clamped(&int4(&values, min_max, as_is)), None);
        for reach in [7.0, 7.5, 8.0, 9.0, 11.0] {
            let symmetric = |min: f32, max: f32| (max.max(-min) / reach, 8.0);
            assert_eq!(looks_clamped(&int4(&values, symmetric, as_is)), None, "{reach}");
        }
        let q4_0 = |min: f32, max: f32| (if max > -min { max } else { min } / -8.0, 8.0);
        assert_eq!(looks_clamped(&int4(&values, q4_0, as_is)), None);
    }
}

#[test]
fn shifted_zero_points_show_their_direction_even_when_they_wrap() {
    for values in [0.0, 2.5].map(skewed) {
        let shifted = |by: f32| {
            let store = |code, zero: f32| (code, (zero + by).rem_euclid(16.0));
            Shift::of(&int4(&values, min_max, store)).unwrap().evidence()
        };
        assert_eq!(shifted(0.0), None);
        assert!(shifted(1.0).unwrap().contains("one too high"));
        assert!(shifted(-1.0).unwrap().contains("one too low"));
    }
}
