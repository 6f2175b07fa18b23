//! Dense linear algebra in f32. Work is split at fixed places, so the bits of a result do not
//! depend on the number of threads.

use std::ops::Range;

use bloomery_runtime::internal::Matrix;
use rayon::prelude::*;

/// The rows of a result that one task computes.
const BAND: usize = 192;
/// The columns that a factorization or a solve takes between two products.
pub const BLOCK: usize = 64;

/// A part of a matrix, perhaps transposed.
#[derive(Clone, Copy)]
pub struct View<'a> {
    values: &'a [f32],
    shape: [usize; 2],
    strides: [usize; 2],
}

impl<'a> From<&'a Matrix> for View<'a> {
    fn from(x: &'a Matrix) -> Self {
        Self::new(x.values(), x.width())
    }
}

impl<'a> View<'a> {
    pub fn new(values: &'a [f32], width: usize) -> Self {
        Self { values, shape: [values.len() / width, width], strides: [width, 1] }
    }

    pub fn transposed(self) -> Self {
        let Self { values, shape: [rows, columns], strides: [down, across] } = self;
        Self { values, shape: [columns, rows], strides: [across, down] }
    }

    pub fn rows(self, rows: Range<usize>) -> Self {
        assert!(rows.end <= self.shape[0]);
        let values = self.values.get(rows.start * self.strides[0]..).unwrap_or_default();
        Self { values, shape: [rows.len(), self.shape[1]], ..self }
    }

    pub fn columns(self, columns: Range<usize>) -> Self {
        self.transposed().rows(columns).transposed()
    }
}

/// `out += factor · a · b`, on one thread. The rows of `out` are `stride` apart.
pub fn add_product(out: &mut [f32], stride: usize, factor: f32, a: View, b: View) {
    let ([m, k], n) = (a.shape, b.shape[1]);
    assert!(k == b.shape[0] && n <= stride);
    if m == 0 || n == 0 || k == 0 {
        return;
    }
    assert!((m - 1) * stride + n <= out.len());
    let [[a_down, a_across], [b_down, b_across]] = [a, b].map(|x| x.strides.map(|s| s as isize));
    // SAFETY: a view only ever shrinks from a whole slice, so its strides address its values, and
    // `out` was checked above. It is borrowed mutably, so it overlaps neither.
    #[rustfmt::skip]
    unsafe {
        gemm::gemm(
            m, n, k,
            out.as_mut_ptr(), 1, stride as isize, true,
            a.values.as_ptr(), a_across, a_down,
            b.values.as_ptr(), b_across, b_down,
            1.0, factor, false, false, false, gemm::Parallelism::None,
        );
    };
}

pub fn product(a: View, b: View) -> Matrix {
    let (mut out, width) = (Matrix::zeros(a.shape[0], b.shape[1]), b.shape[1]);
    out.values_mut().par_chunks_mut(BAND * width).enumerate().for_each(|(band, out)| {
        add_product(out, width, 1.0, a.rows(band * BAND..band * BAND + out.len() / width), b);
    });
    out
}

/// Overwrites the lower triangle of `h` with the `L` of `h = L · Lᵀ`, if there is one.
pub fn cholesky(mut h: Matrix) -> Option<Matrix> {
    let n = h.width();
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
    for block in blocks(n, BLOCK) {
        let done = View::from(&h).rows(block.start..n).columns(0..block.start);
        let explained = product(done, done.rows(0..block.len()).transposed());
        let mut corner: Vec<Vec<f32>> = Vec::new();
        let solve = |row: &mut [f32], explained: &[f32], corner: &[Vec<f32>]| {
            row.iter_mut().zip(explained).for_each(|(x, explained)| *x -= explained);
            for (k, above) in corner.iter().enumerate() {
                row[k] = (row[k] - dot(&row[..k], above)) / above[k];
            }
        };
        let (top, rest) = h.values_mut()[block.start * n..].split_at_mut(block.len() * n);
        for (k, row) in top.chunks_mut(n).enumerate() {
            let row = &mut row[block.clone()];
            solve(row, explained.row(k), &corner);
            row[k] =
                Some((row[k] - dot(&row[..k], row)).sqrt()).filter(|pivot| pivot.is_normal())?;
            corner.push(row.to_vec());
        }
        rest.par_chunks_mut(n).enumerate().for_each(|(k, row)| {
            solve(&mut row[block.clone()], explained.row(block.len() + k), &corner);
        });
    }
    Some(h)
}

/// `0..count` in runs of `size`.
pub fn blocks(count: usize, size: usize) -> impl DoubleEndedIterator<Item = Range<usize>> {
    (0..count).step_by(size).map(move |start| start..count.min(start + size))
}

#[cfg(test)]
mod tests {
    use bloomery_runtime::internal::cross;

    use super::*;

    /// Sums of a few hundred f32 products, relative to the diagonal.
    const SUMMATION: f32 = 1e-5;

    #[test]
    fn the_factor_of_a_gram_matrix_multiplies_back_to_its_sums() {
        let (rng, n) = (&mut fastrand::Rng::with_seed(1), 203);
        let x = Matrix::zeros(300, n).map(|_| rng.f32() - 0.5);
        let (h, l) = (cross(&x, None), cholesky(cross(&x, None)).unwrap());
        for (i, j) in (0..n).flat_map(|i| (0..n).map(move |j| (i, j))) {
            let sum: f32 = x.rows().map(|row| row[i] * row[j]).sum();
            let back: f32 = (0..=i.min(j)).map(|k| l.row(i)[k] * l.row(j)[k]).sum();
            assert!([h.row(i)[j], back].iter().all(|x| (x - sum).abs() <= SUMMATION * h.row(i)[i]));
        }
    }

    #[test]
    fn a_matrix_that_is_not_positive_definite_has_no_factor() {
        for values in [[1.0, 2.0, 2.0, 1.0], [0.0; 4], [1.0, f32::NAN, f32::NAN, 1.0]] {
            assert!(cholesky(Matrix::new(2, values.into())).is_none());
        }
    }
}
