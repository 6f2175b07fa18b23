//! Sums of products over tokens, which calibration needs of its activations.

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use rayon::prelude::*;

use super::simd::{Isa, Simd, with_simd};
use super::tile::{self, DEPTH, Inputs, OUTPUTS, Outputs, TOKENS};
use crate::Matrix;

/// `aᵀ · b`, or with no `b` the symmetric `aᵀ · a` in half the time. Its bits do not depend on the
/// number of threads.
pub fn cross(a: &Matrix, b: Option<&Matrix>) -> Matrix {
    let (isa, symmetric, b) = (Isa::best(), b.is_none(), b.unwrap_or(a));
    assert_eq!(a.tokens(), b.tokens());
    let mut tiles = vec![Inputs::zeroed(); a.width().div_ceil(TOKENS)];
    // Each task has some of b's columns. In a symmetric product it skips the rows above them.
    let skipped = |task: usize| if symmetric { task * OUTPUTS / TOKENS } else { 0 };
    let count = tiles.len();
    let blank = |task| vec![<[Outputs; TOKENS]>::zeroed(); count - skipped(task)];
    let mut sums: Vec<_> = (0..b.width().div_ceil(OUTPUTS)).map(blank).collect();
    for (a_rows, b_rows) in
        a.values().chunks(DEPTH * a.width()).zip(b.values().chunks(DEPTH * b.width()))
    {
        tiles.par_iter_mut().enumerate().for_each(|(index, tile)| {
            for (token, row) in (0..DEPTH).zip(a_rows.chunks(a.width())) {
                tile.iter_mut()
                    .zip(&row[index * TOKENS..])
                    .for_each(|(column, &x)| column[token] = x);
            }
        });
        sums.par_iter_mut().enumerate().with_max_len(1).for_each(|(task, sums)| {
            let panel = &mut [Outputs::zeroed(); DEPTH][..b_rows.len() / b.width()];
            let columns = task * OUTPUTS..b.width().min((task + 1) * OUTPUTS);
            for (outputs, row) in panel.iter_mut().zip(b_rows.chunks(b.width())) {
                cast_slice_mut(outputs)[..columns.len()].copy_from_slice(&row[columns.clone()]);
            }
            with_simd!(isa, |s| for (x, sums) in tiles[skipped(task)..].iter().zip(sums) {
                cast_slice::<_, u8>(sums)
                    .chunks(64)
                    .for_each(|line| s.prefetch::<true>(line.as_ptr()));
                tile::accumulate(s, x, panel, sums);
            });
        });
    }
    let sum = |row: usize, column: usize| {
        let outputs =
            &sums[column / OUTPUTS].as_flattened()[row - skipped(column / OUTPUTS) * TOKENS];
        cast_slice::<_, f32>(outputs)[column % OUTPUTS]
    };
    let mut out = Matrix::zeros(a.width(), b.width());
    out.values_mut().par_chunks_mut(b.width()).enumerate().for_each(|(row, out)| {
        for (column, out) in out.iter_mut().enumerate() {
            *out = if symmetric && column > row { sum(column, row) } else { sum(row, column) };
        }
    });
    out
}
