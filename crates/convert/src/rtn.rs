//! Round-to-nearest quantization: integers a group at a time, and FP8 a block at a time.

use bloomery_checkpoint::{Code, FloatType, Quantized, Scheme, Weight};
use rayon::prelude::*;

/// Quantizes `weight` to `scheme`, whose integer groups must lie along rows. Each scale is exact
/// both in the scheme's type, which loaders will cast it to, and in `storage`.
pub fn quantize(weight: &Weight, scheme: Scheme, storage: FloatType) -> Quantized {
    if scheme.code == Code::Fp8 {
        return quantize_fp8(weight, scheme);
    }
    let shape @ [rows, cols] = weight.shape();
    let (size, groups) = (scheme.block(shape)[1], scheme.grid(shape)[1]);
    let mut codes = vec![0; rows * cols];
    let mut grids = vec![(0.0, 0); rows * groups];
    let by_row = codes.par_chunks_mut(cols).zip(grids.par_chunks_mut(groups)).enumerate();
    by_row.for_each_init(
        || vec![0.0; cols],
        |values, (row, (codes, grids))| {
            weight.decode_row(row, values);
            for ((values, codes), grid) in
                values.chunks(size).zip(codes.chunks_mut(size)).zip(grids)
            {
                *grid = quantize_group(values, codes, scheme, storage);
            }
        },
    );
    let (scales, zeros) = grids.into_iter().unzip();
    Quantized::new(shape, scheme, &codes, scales, scheme.zero_point.then_some(zeros), None)
}

/// Scales each block's largest magnitude to E4M3's. The scales are f32.
fn quantize_fp8(weight: &Weight, scheme: Scheme) -> Quantized {
    let magnitudes: Vec<_> = (0..0x7f).map(|code| Code::Fp8.value(code)).collect();
    let halfway: Vec<_> = magnitudes.windows(2).map(|pair| (pair[0] + pair[1]) / 2.0).collect();
    let shape = weight.shape();
    let ([height, width], [bands, groups]) = (scheme.block(shape), scheme.grid(shape));
    let peaks = weight.map_rows(|_, values| {
        let peak = |run: &[f32]| run.iter().fold(0f32, |peak, x| peak.max(x.abs()));
        values.chunks(width).map(peak).collect::<Vec<_>>()
    });
    let mut scales = vec![f32::MIN_POSITIVE; bands * groups];
    for (row, peaks) in peaks.iter().enumerate() {
        for (scale, peak) in scales[row / height * groups..].iter_mut().zip(peaks) {
            *scale = scale.max(peak / magnitudes[0x7e]);
        }
    }
    let codes = weight.map_rows(|row, values| {
        let code = |(col, x): (usize, &f32)| {
            let scaled = x.abs() / scales[row / height * groups + col / width];
            halfway.partition_point(|&edge| edge < scaled) as u8 | u8::from(*x < 0.0) << 7
        };
        values.iter().enumerate().map(code).collect::<Vec<_>>()
    });
    Quantized::new(shape, scheme, &codes.concat(), scales, None, None)
}

/// Fills `codes`, and returns the scale and the zero point.
fn quantize_group(
    values: &[f32],
    codes: &mut [u8],
    scheme: Scheme,
    storage: FloatType,
) -> (f32, u8) {
    let top = f32::from(u8::MAX >> (8 - scheme.code.bits()));
    // The range always holds 0, so that the zero point is one of the codes.
    let (min, max) = values.iter().fold((0f32, 0f32), |(min, max), &x| (min.min(x), max.max(x)));
    let range = if scheme.zero_point { max - min } else { 2.0 * max.max(-min) };
    // Rounding the scale up keeps every weight within half a step of a code.
    let scale = storage.round_up(scheme.scale_type.round_up((range / top).max(f32::MIN_POSITIVE)));
    let zero = if scheme.zero_point {
        (-min / scale).round_ties_even()
    } else {
        scheme.code.midpoint().into()
    };
    for (code, x) in codes.iter_mut().zip(values) {
        *code = ((x / scale).round_ties_even() + zero).clamp(0.0, top) as u8;
    }
    (scale, zero as u8)
}

#[cfg(test)]
mod tests {
    use bloomery_checkpoint::{Dense, Granularity};

    use super::*;

    fn int4(
        values: &[f32],
        zero_point: bool,
        scale_type: FloatType,
        storage: FloatType,
    ) -> Quantized {
        let granularity = Granularity::Group(4);
        let scheme = Scheme { zero_point, ..Scheme::new(Code::Int(4), granularity, scale_type) };
        quantize(
            &Weight::Dense(Dense::from_f32(FloatType::F32, [1, values.len()], values)),
            scheme,
            storage,
        )
    }

    #[test]
    fn a_worked_example() {
        let weight = int4(&[-1.5, 0.0, 0.7, 6.0], true, FloatType::F32, FloatType::F32);
        assert_eq!((weight.scales(), weight.row_zeros(0)), (&[0.5][..], Some(&[3][..])));
        assert_eq!(weight.codes(), [0, 3, 4, 15]);
    }

    #[test]
    fn fp8_takes_the_nearest_code() {
        let values = [896.0, -2.1, 0.0, 37.0, 1.0, 0.26, -448.0, 0.001];
        let weight = Weight::Dense(Dense::from_f32(FloatType::F32, [2, 4], &values));
        let scheme = Scheme::new(Code::Fp8, Granularity::Block(2, 2), FloatType::F32);
        let rounded = Weight::Quantized(quantize(&weight, scheme, FloatType::F32)).to_f32();
        assert_eq!(rounded, [896.0, -2.0, 0.0, 36.0, 1.0, 0.25, -448.0, 2f32.powi(-9)]);
    }

    #[test]
    fn every_weight_lands_within_half_a_step() {
        /// The division and the product each round once.
        const F32_SLACK: f32 = 1.0 + 1e-5;
        let mut rng = fastrand::Rng::with_seed(1);
        let types = [FloatType::F32, FloatType::F16, FloatType::Bf16];
        for _ in 0..2000 {
            // Groups that are tiny, all zero, or all of one sign are among them.
            let (size, offset) =
                ([0.0, 1e-9, 1e-5, 1.0, 300.0][rng.usize(..5)], rng.f32() * 4.0 - 2.5);
            let values: Vec<_> = (0..4).map(|_| size * (rng.f32() + offset)).collect();
            let storage = types[rng.usize(..2)];
            let weight = int4(&values, rng.bool(), types[rng.usize(..3)], storage);
            let scale = weight.scales()[0];
            assert!(
                scale > 0.0
                    && storage.round(scale) == scale
                    && weight.scheme.scale_type.round(scale) == scale
            );
            for (decoded, x) in Weight::Quantized(weight).to_f32().iter().zip(&values) {
                assert!(
                    (decoded - x).abs() <= scale / 2.0 * F32_SLACK,
                    "{x} became {decoded}, step {scale}"
                );
            }
        }
    }
}
