//! Products of integer weights with activations that are rounded to 8 bits, in blocks of 32.

use bytemuck::cast;

use super::packed::{Codes, Packed, Task};
use super::simd::{Line, Simd};
use super::tile::{LINES, Outputs};
use crate::Quantizer;

const BLOCK: usize = Quantizer::INT8_BLOCKS.group;

#[derive(Clone, Copy, Default)]
pub struct Block {
    /// Four codes in each, in the order that the weights' bytes come in.
    words: [u32; BLOCK / 4],
    scale: f32,
    /// The sum of the decoded values, which zero points and offsets multiply.
    sum: f32,
}

pub fn serves(weight: &Packed) -> bool {
    matches!(weight.codes, Codes::Nibbles | Codes::Bytes)
        && weight.group.is_multiple_of(BLOCK)
        && weight.takes_plain_input()
}

/// Rounds `x` as [`Quantizer::INT8_BLOCKS`] does.
#[inline(always)]
pub fn round(x: &[f32], codes: Codes, blocks: &mut [Block]) {
    /// Adding this leaves the nearest integer in the low bits.
    const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
    for (x, block) in x.as_chunks::<BLOCK>().0.iter().zip(blocks) {
        // Compared as bits, a NaN is the largest, and so reaches the output.
        let peak = f32::from_bits(x.iter().fold(0, |peak, x| peak.max(x.abs().to_bits())));
        let (scale, mut bytes, mut sum) = (peak / 127.5, [0u8; BLOCK], 0);
        for (byte, x) in bytes.iter_mut().zip(x) {
            *byte = ((x / scale).clamp(-128.0, 127.0) + ROUNDER).to_bits() as u8;
            sum += i32::from(*byte as i8);
        }
        if codes == Codes::Nibbles {
            // A word's low nibbles are its even inputs.
            for eight in bytes.as_chunks_mut().0 {
                let [a, b, c, d, e, f, g, h] = *eight;
                *eight = [a, c, e, g, b, d, f, h];
            }
        }
        *block = Block { words: cast(bytes), scale, sum: scale * sum as f32 };
    }
}

/// The products with each token of `x: [tokens, blocks]`.
#[inline(always)]
pub fn dots<S: Simd>(s: S, task: Task, x: &[Block], out: &mut [Outputs]) {
    match (task.weight.codes == Codes::Nibbles, S::WIDE) {
        (true, true) => in_runs::<S, true, 8>(s, task, x, out),
        (true, false) => in_runs::<S, true, 4>(s, task, x, out),
        (false, true) => in_runs::<S, false, 8>(s, task, x, out),
        (false, false) => in_runs::<S, false, 4>(s, task, x, out),
    }
}

/// Takes `M` tokens over one band at a time, and each token that is left over all the bands.
#[inline(always)]
fn in_runs<S: Simd, const NIBBLES: bool, const M: usize>(
    s: S,
    task: Task,
    x: &[Block],
    out: &mut [Outputs],
) {
    let (blocks, (runs, rest)) = (task.weight.shape[1] / BLOCK, out.as_chunks_mut::<M>());
    let (x, last) = x.split_at(runs.len() * M * blocks);
    for (x, out) in x.chunks_exact(M * blocks).zip(runs) {
        for band in 0..LINES {
            run::<S, NIBBLES, M, 1>(s, task, band, x, out);
        }
    }
    for (x, out) in last.chunks_exact(blocks).zip(rest) {
        run::<S, NIBBLES, 1, LINES>(s, task, 0, x, std::array::from_mut(out));
    }
}

/// `M` tokens by the `N` bands from `first`.
#[inline(always)]
fn run<S: Simd, const NIBBLES: bool, const M: usize, const N: usize>(
    s: S,
    task: Task,
    first: usize,
    x: &[Block],
    out: &mut [Outputs; M],
) {
    let (blocks, count) = (x.len() / M, if NIBBLES { BLOCK / 8 } else { BLOCK / 4 });
    let x: [_; M] = std::array::from_fn(|token| &x[token * blocks..][..blocks]);
    let mut totals = [[s.splat(0.0); M]; N];
    let (per_group, mut group, mut within) = (task.weight.group / BLOCK, 0, 0);
    for block in 0..blocks {
        for (band, totals) in (first..).zip(&mut totals) {
            let lines = &task.bands[band][block * count..][..count];
            let [scale, zero, offset] = task.grid(s, group, band);
            let mut sums = of_block::<S, NIBBLES, M>(s, lines, &x, block, 0);
            if !NIBBLES && S::SPLITS_BYTES {
                let high = of_block::<S, NIBBLES, M>(s, lines, &x, block, 4);
                for (sum, high) in sums.iter_mut().zip(high) {
                    *sum = s.add_words(*sum, s.shl(high, 4));
                }
            }
            let minimum = s.fma(zero, scale, offset);
            for token in 0..M {
                let x = &x[token][block];
                let total = s.fma(minimum, s.splat(x.sum), totals[token]);
                totals[token] =
                    s.fma(s.to_floats(sums[token]), s.mul(scale, s.splat(x.scale)), total);
            }
        }
        (group, within) =
            if within + 1 == per_group { (group + 1, 0) } else { (group, within + 1) };
    }
    for (band, totals) in (first..).zip(totals) {
        for (out, total) in out.iter_mut().zip(totals) {
            out[band] = cast(total);
        }
    }
}

/// The integer products of one block of one band. Where bytes are split, it takes the nibble that
/// starts at bit `from` of each.
#[inline(always)]
fn of_block<S: Simd, const NIBBLES: bool, const M: usize>(
    s: S,
    lines: &[Line],
    x: &[&[Block]; M],
    block: usize,
    from: u32,
) -> [S::V; M] {
    let mut sums = [s.word(0); M];
    for word in 0..BLOCK / 4 {
        let (line, from) =
            if NIBBLES { (&lines[word / 2], 4 * (word as u32 % 2)) } else { (&lines[word], from) };
        if M == 1 && from == 0 {
            s.read_ahead(line);
        }
        let bytes = match NIBBLES || S::SPLITS_BYTES {
            true => s.and(s.shr(cast(*line), from), s.word(0x0f0f_0f0f)),
            false => cast(*line),
        };
        for token in 0..M {
            sums[token] = s.dot_bytes(sums[token], bytes, s.word(x[token][block].words[word]));
        }
    }
    for sum in &mut sums {
        *sum = s.settle(*sum);
    }
    sums
}
