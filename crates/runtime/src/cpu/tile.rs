//! The inner loop of every product over several tokens: six tokens by 64 outputs, in registers.

use bytemuck::cast;

use super::simd::{LANES, Line, Simd};

pub const TOKENS: usize = 6;
pub const LINES: usize = 4;
pub const OUTPUTS: usize = LINES * LANES;
/// The inputs that one call takes. That many rows of a panel stay in L1.
pub const DEPTH: usize = 128;

/// One value for each of [`OUTPUTS`].
pub type Outputs = [Line; LINES];
pub type Inputs = [[f32; DEPTH]; TOKENS];

/// `sums[t][o] += Σₖ x[t][k] · panel[k][o]`.
#[inline(always)]
pub fn accumulate<S: Simd>(s: S, x: &Inputs, panel: &[Outputs], sums: &mut [Outputs; TOKENS]) {
    accumulate_as::<S, false>(s, x, panel, sums);
}

/// With `PAIRS`, each word of `x` and of `panel` is two bf16 values.
#[inline(always)]
pub fn accumulate_as<S: Simd, const PAIRS: bool>(
    s: S,
    x: &Inputs,
    panel: &[Outputs],
    sums: &mut [Outputs; TOKENS],
) {
    if S::WIDE {
        lines::<S, LINES, PAIRS>(s, x, panel, 0, sums);
    } else {
        for first in 0..LINES {
            lines::<S, 1, PAIRS>(s, x, panel, first, sums);
        }
    }
}

#[inline(always)]
fn lines<S: Simd, const N: usize, const PAIRS: bool>(
    s: S,
    x: &Inputs,
    panel: &[Outputs],
    first: usize,
    sums: &mut [Outputs; TOKENS],
) {
    let mut held = [[s.splat(0.0); N]; TOKENS];
    for (k, weights) in panel[..panel.len().min(DEPTH)].iter().enumerate() {
        for (held, x) in held.iter_mut().zip(x) {
            let x = s.splat(x[k]);
            for (n, held) in held.iter_mut().enumerate() {
                let weights = cast(weights[first + n]);
                *held =
                    if PAIRS { s.dot_pairs(x, weights, *held) } else { s.fma(x, weights, *held) };
            }
        }
    }
    for (sums, held) in sums.iter_mut().zip(held) {
        for (n, held) in held.into_iter().enumerate() {
            sums[first + n] = cast(s.add(cast(sums[first + n]), held));
        }
    }
}

/// Copies up to [`DEPTH`] values from each of up to [`TOKENS`] rows. The rest of `x` is left.
#[inline(always)]
pub fn gather<'a>(x: &mut Inputs, rows: impl Iterator<Item = &'a [f32]>) {
    for (x, row) in x.iter_mut().zip(rows) {
        let count = row.len().min(DEPTH);
        x[..count].copy_from_slice(&row[..count]);
    }
}
