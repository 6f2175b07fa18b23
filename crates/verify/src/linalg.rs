//! The few matrix factorizations that fits need. The products are the reference backend's.

use bloomery_checkpoint::internal::Weight;
use bloomery_runtime::internal::{Matrix, reference};
use fastrand::Rng;
use rayon::prelude::*;

use crate::columns::dot;

/// Enough for directions whose singular value is 1.5 times the next to settle to a part in 1000.
const POWER_ITERATIONS: usize = 9;
/// Each multiplies a small singular value by 1.5, so this reaches a condition number of 10⁶.
const MAX_POLAR_ITERATIONS: usize = 40;

pub fn of_weight(weight: &Weight) -> Matrix {
    Matrix::new(weight.shape()[1], weight.to_f32())
}

/// `a · bᵀ`.
pub fn times_transposed(a: &Matrix, b: &Matrix) -> Matrix {
    reference::product(a, b.tokens(), |row, out| out.copy_from_slice(b.row(row)))
}

/// `a · b`.
pub fn times(a: &Matrix, b: &Matrix) -> Matrix {
    times_transposed(a, &b.transposed())
}

pub fn squared_norm(x: &Matrix) -> f64 {
    dot(x.values(), x.values())
}

/// The normal equations of a least-squares fit, factored once for any number of right-hand sides.
pub struct Normal(pub Vec<Vec<f64>>);

impl Normal {
    /// Cholesky's factor of `gram`. A direction that the data say nothing of is left at zero.
    pub fn new(mut gram: Vec<Vec<f64>>) -> Self {
        for i in 0..gram.len() {
            let size = gram[i][i];
            for j in 0..=i {
                let rest = gram[i][j] - (0..j).map(|k| gram[i][k] * gram[j][k]).sum::<f64>();
                gram[i][j] = match j == i {
                    true if rest > 1e-10 * size => rest.sqrt(),
                    true => f64::INFINITY,
                    false => rest / gram[j][j],
                };
            }
        }
        Self(gram)
    }

    pub fn solve(&self, mut x: Vec<f64>) -> Vec<f64> {
        let (factor, n) = (&self.0, x.len());
        for i in 0..n {
            x[i] = (x[i] - (0..i).map(|k| factor[i][k] * x[k]).sum::<f64>()) / factor[i][i];
        }
        for i in (0..n).rev() {
            x[i] = (x[i] - (i + 1..n).map(|k| factor[k][i] * x[k]).sum::<f64>()) / factor[i][i];
        }
        x
    }
}

/// The `x` for which `a · x` is nearest to `b`.
pub fn least_squares(a: &Matrix, b: &Matrix) -> Matrix {
    /// The normal equations square the condition number, and solving for the residual wins that back.
    const REFINEMENTS: usize = 3;
    let (columns, size) = (a.transposed(), a.width());
    let gram = times_transposed(&columns, &columns);
    let normal =
        Normal::new(gram.rows().map(|row| row.iter().map(|&x| x.into()).collect()).collect());
    let unit = |at| (0..size).map(|n| f64::from(n == at)).collect();
    let inverse =
        (0..size).into_par_iter().flat_map_iter(|at| normal.solve(unit(at))).map(|x| x as f32);
    let inverse = Matrix::new(size, inverse.collect());
    (0..REFINEMENTS).fold(Matrix::zeros(size, b.width()), |x, _| {
        let residual = b.zip(&times(a, &x), |b, fitted| b - fitted);
        x.zip(&times(&inverse, &times(&columns, &residual)), |x, step| x + step)
    })
}

/// Gram–Schmidt on the rows. One that adds no new direction becomes zero.
fn orthonormal(x: &Matrix) -> Matrix {
    let mut done = Matrix::zeros(0, x.width());
    for row in x.rows() {
        let (mut row, size) = (row.to_vec(), dot(row, row));
        for earlier in done.rows().chain(done.rows()) {
            let share = dot(&row, earlier) as f32;
            row.iter_mut().zip(earlier).for_each(|(x, earlier)| *x -= share * earlier);
        }
        let left = dot(&row, &row);
        let factor = if left > 1e-12 * size { left.sqrt().recip() as f32 } else { 0.0 };
        done.append(&Matrix::new(x.width(), row).map(|x| x * factor));
    }
    done
}

/// The leading terms of a singular value decomposition, largest first.
pub struct LowRank {
    /// `[rows, rank]`, with the singular values multiplied in.
    left: Matrix,
    /// `[rank, columns]`, orthonormal.
    right: Matrix,
}

impl LowRank {
    pub fn of(x: &Matrix, rank: usize) -> Self {
        let (mut rng, transposed) = (Rng::with_seed(0), x.transposed());
        let mut right = Matrix::zeros(rank, x.width()).map(|_| rng.f32() - 0.5);
        for _ in 0..POWER_ITERATIONS {
            right = orthonormal(&times_transposed(
                &orthonormal(&times_transposed(&right, x)),
                &transposed,
            ));
        }
        Self { left: times_transposed(x, &right), right }
    }

    /// The square of each singular value.
    pub fn energies(&self) -> Vec<f64> {
        self.left.transposed().rows().map(|column| dot(column, column)).collect()
    }

    /// The sum of the first `rank` terms.
    pub fn truncated(&self, rank: usize) -> Matrix {
        times_transposed(&self.left.slice(0, rank), &self.right.transposed().slice(0, rank))
    }
}

/// The orthogonal matrix nearest to the square `x`, by Newton–Schulz. `None` if `x` is singular.
pub fn nearest_orthogonal(x: &Matrix) -> Option<Matrix> {
    let largest = LowRank::of(x, 1).energies()[0].sqrt() as f32;
    let mut x = x.map(|x| x / largest);
    let mut before = f64::INFINITY;
    for _ in 0..MAX_POLAR_ITERATIONS {
        let excess = crate::columns::edit(times_transposed(&x, &x), |row, column, x| {
            x - f32::from(row == column)
        });
        let off = squared_norm(&excess);
        // Near the end each round squares the error, until f32's own rounding stops that.
        if off < 1e-3 && off >= before / 4.0 {
            return Some(x);
        }
        (before, x) = (off, x.zip(&times(&excess, &x), |x, excess| x - 0.5 * excess));
    }
    None
}

#[cfg(test)]
mod tests {
    use approx::assert_relative_eq;

    use super::*;

    #[test]
    fn normal_equations_are_solved_and_an_undetermined_direction_stays_zero() {
        let gram = vec![vec![4.0, 2.0, 0.0], vec![2.0, 3.0, 0.0], vec![0.0, 0.0, 0.0]];
        let solved = Normal::new(gram).solve(vec![2.0, -1.0, 0.0]);
        assert_relative_eq!(solved[..], [1.0, -1.0, 0.0]);
    }

    /// A rotation by the angle whose cosine is 0.6.
    fn rotation() -> Matrix {
        Matrix::new(2, vec![0.6, -0.8, 0.8, 0.6])
    }

    #[test]
    fn the_leading_term_of_a_known_decomposition_is_found() {
        let x = times(&Matrix::new(2, vec![0.0, 1.0, 5.0, 0.0, 0.0, 0.0]), &rotation());
        let found = LowRank::of(&x, 2);
        assert_relative_eq!(found.energies()[..], [25.0, 1.0], max_relative = 1e-5);
        assert_relative_eq!(
            found.truncated(1).values(),
            &[0.0, 0.0, 3.0, -4.0, 0.0, 0.0][..],
            epsilon = 1e-5
        );
    }

    #[test]
    fn a_stretched_rotation_gives_the_rotation_and_a_singular_matrix_none() {
        let stretched = times(&Matrix::new(2, vec![100.0, 1.0, 1.0, 0.5]), &rotation());
        assert_relative_eq!(
            nearest_orthogonal(&stretched).unwrap().values(),
            rotation().values(),
            epsilon = 1e-5
        );
        assert!(nearest_orthogonal(&Matrix::new(2, vec![1.0, 0.0, 0.0, 0.0])).is_none());
    }
}
