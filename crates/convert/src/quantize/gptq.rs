//! GPTQ (Frantar et al., 2022): each column is rounded in turn, and the remaining columns
//! compensate for its error. For one row with error `e = w − ŵ`, the loss is `eᵀHe + 2eᵀr`, where
//! `H` is the inputs' Hessian and `r`, the pull, moves the outputs towards the float model's when
//! earlier layers are already quantized.
//!
//! Scales are chosen first, for groups of consecutive columns. The columns can then be taken in
//! order of importance with no `g_idx`.

use bloomery_checkpoint::internal::{Quantized, Scaling, Weight, vectorized};
use bloomery_runtime::internal::Matrix;
use rayon::prelude::*;

use super::levels::Levels;
use super::linalg::{self, BLOCK, View, add_product, blocks};
use super::{Column, ROWS, Rounder};

/// This share of the mean diagonal is added to each, as in the original GPTQ.
const DAMPING: f32 = 0.01;
/// The fewer the tokens, the more of the correlations between columns are chance. So each diagonal
/// also grows by this share of itself for each column per token.
const SHRINKAGE: f32 = 0.3;
/// The fraction of a pull that is applied. Applying all of it would overfit the calibration
/// text. Fitted: SmolLM2's KL on other text is 0.081 with a third, and 0.087 with a half.
const PULL_FRACTION: f32 = 1.0 / 3.0;
/// The passes that refit scales and codes afterwards.
const SWEEPS: usize = 2;

/// What the matrices that read one input share.
pub struct Hessian {
    damped: Matrix,
    /// The columns from the least important up. They are rounded from the last.
    order: Vec<usize>,
    /// The Cholesky factor of `damped` in that order.
    lower: Matrix,
}

impl Hessian {
    /// From `Σ x·xᵀ` over `tokens` inputs. `None` if it is singular even when damped.
    pub fn new(mut h: Matrix, tokens: usize) -> Option<Self> {
        let n = h.width();
        let diagonal: Vec<_> = (0..n).map(|k| h.row(k)[k]).collect();
        let floor = DAMPING * diagonal.iter().sum::<f32>() / n as f32;

        let chance = SHRINKAGE * n as f32 / tokens as f32;
        h.values_mut().iter_mut().step_by(n + 1).for_each(|x| *x += floor + chance * *x);
        let mut order: Vec<_> = (0..n).collect();
        order.sort_by(|&a, &b| diagonal[a].total_cmp(&diagonal[b]));
        let rows = order.iter().map(|&row| h.row(row));
        let ordered = rows.flat_map(|row| order.iter().map(|&column| row[column])).collect();
        let lower = linalg::cholesky(Matrix::new(n, ordered))?;
        Some(Self { damped: h, order, lower })
    }

    /// What a unit of squared error costs in each column, once the later ones have made up for it.
    fn importance(&self) -> Vec<f32> {
        let mut costs = vec![0.0; self.order.len()];
        for (k, &column) in self.order.iter().enumerate() {
            costs[column] = self.lower.row(k)[k].powi(2);
        }
        costs
    }
}

/// `pull` is `r` for each row, as `[in, out]`.
pub fn quantize(
    rounder: &Rounder,
    weight: &Weight,
    hessian: &Hessian,
    pull: Option<&Matrix>,
) -> Quantized {
    let start = rounder.nearest(weight, Some(&hessian.importance()));
    let (shape @ [rows, columns], groups) = (start.shape, start.row_scales(0).len());
    let (mut codes, mut scales) = (vec![0; rows * columns], vec![0.0; rows * groups]);
    let bands = codes.par_chunks_mut(ROWS * columns).zip(scales.par_chunks_mut(ROWS * groups));
    bands.enumerate().with_max_len(1).for_each(|(index, (codes, scales))| {
        let mut band = Band::new(weight, &start, pull, index * ROWS..rows.min((index + 1) * ROWS));
        vectorized(
            #[inline(always)]
            || {
                band.round_in_turn(hessian);
                for _ in 0..SWEEPS {
                    band.refine(&hessian.damped, rounder);
                }
            },
        );
        for (lane, (codes, scales)) in
            codes.chunks_mut(columns).zip(scales.chunks_mut(groups)).enumerate()
        {
            codes
                .iter_mut()
                .zip(&band.chosen)
                .for_each(|(code, level)| *code = band.levels.code(level[lane]));
            scales.iter_mut().zip(&band.grids).for_each(|(scale, grid)| *scale = grid.scale[lane]);
        }
    });
    if !rounder.tunes_scales() {
        return start.with_codes(&codes);
    }
    let zeros = (0..rows).filter_map(|row| start.row_zeros(row)).flatten().copied().collect();
    rounder.assemble(shape, &codes, scales, zeros)
}

/// One group of each row of a band.
#[derive(Clone, Copy)]
struct Grid {
    scale: Column,
    zero: Column,
    offset: Column,
}

impl Grid {
    /// The level nearest to each of `wanted`, and what it decodes to.
    #[inline(always)]
    fn round(&self, levels: Levels, wanted: &Column) -> [Column; 2] {
        let mut out = [[0.0; ROWS]; 2];
        for (n, wanted) in wanted.iter().enumerate() {
            out[0][n] = levels.nearest((wanted - self.offset[n]) / self.scale[n] + self.zero[n]);
            out[1][n] = (out[0][n] - self.zero[n]) * self.scale[n] + self.offset[n];
        }
        out
    }
}

/// Up to [`ROWS`] rows, column by column.
struct Band {
    levels: Levels,
    group: usize,
    grids: Vec<Grid>,
    weights: Vec<Column>,
    pull: Vec<Column>,
    chosen: Vec<Column>,
    errors: Vec<Column>,
}

impl Band {
    fn new(
        weight: &Weight,
        start: &Quantized,
        pull: Option<&Matrix>,
        rows: std::ops::Range<usize>,
    ) -> Self {
        let blank = vec![[0.0; ROWS]; start.shape[1]];
        let (mut weights, mut values) = (blank.clone(), vec![0.0; blank.len()]);
        let midpoint = [start.scheme.code.midpoint().into(); ROWS];
        let plain = Grid { scale: [1.0; ROWS], zero: midpoint, offset: [0.0; ROWS] };
        let mut grids = vec![plain; start.row_scales(0).len()];
        for (lane, row) in rows.clone().enumerate() {
            weight.decode_row(row, &mut values);
            weights.iter_mut().zip(&values).for_each(|(column, &x)| column[lane] = x);
            for (group, grid) in grids.iter_mut().enumerate() {
                grid.scale[lane] = start.row_scales(row)[group];
                grid.zero[lane] =
                    start.row_zeros(row).map_or(midpoint[0], |zeros| zeros[group].into());
                grid.offset[lane] = start.row_offsets(row).map_or(0.0, |offsets| offsets[group]);
            }
        }
        let mut pulls = blank.clone();
        if let Some(pull) = pull {
            for (k, column) in pulls.iter_mut().enumerate() {
                column
                    .iter_mut()
                    .zip(&pull.row(k)[rows.clone()])
                    .for_each(|(own, pull)| *own = PULL_FRACTION * pull);
            }
        }
        let (levels, group) = (Levels::of(start.scheme.code), start.group_size());
        Self { levels, group, grids, weights, pull: pulls, chosen: blank.clone(), errors: blank }
    }

    /// With `H = L·Lᵀ` the loss is `|Lᵀe + L⁻¹r|²`. Term `k` of that holds only the errors from
    /// column `k` on, so going backwards each column can make its own term least.
    #[inline(always)]
    fn round_in_turn(&mut self, hessian: &Hessian) {
        let Hessian { order, lower, .. } = hessian;
        let (n, l) = (order.len(), View::from(lower));
        let mut terms = self.whitened_pull(hessian);
        let mut errors = vec![[0.0; ROWS]; n];
        for block in blocks(n, BLOCK).rev() {
            let below = l.rows(block.end..n).columns(block.clone()).transposed();
            add_product(
                terms[block.clone()].as_flattened_mut(),
                ROWS,
                1.0,
                below,
                view(&errors[block.end..]),
            );
            for k in block.clone().rev() {
                let (column, l) = (order[k], lower.row(k));
                let mut wanted = self.weights[column];
                add_times(&mut wanted, l[k].recip(), &terms[k]);
                self.set(column, &wanted);
                errors[k] = self.errors[column];
                for earlier in block.start..k {
                    add_times(&mut terms[earlier], l[earlier], &errors[k]);
                }
            }
        }
    }

    /// `L⁻¹r`, whose length is how far the pull moves a row's outputs.
    #[inline(always)]
    fn whitened_pull(&self, Hessian { order, lower, .. }: &Hessian) -> Vec<Column> {
        let mut terms: Vec<_> = order.iter().map(|&column| self.pull[column]).collect();
        for block in blocks(order.len(), BLOCK) {
            let (done, own) = terms[..block.end].split_at_mut(block.start);
            let left = View::from(lower).rows(block.clone()).columns(0..block.start);
            add_product(own.as_flattened_mut(), ROWS, -1.0, left, view(done));
            for k in block.clone() {
                let (l, mut term) = (lower.row(k), terms[k]);
                for earlier in block.start..k {
                    add_times(&mut term, -l[earlier], &terms[earlier]);
                }
                terms[k] = term.map(|term| term / l[k]);
            }
        }
        terms
    }

    /// One pass of coordinate descent over the groups: each one's scale, and then its codes.
    #[inline(always)]
    fn refine(&mut self, h: &Matrix, rounder: &Rounder) {
        let refits = rounder.tunes_scales() && rounder.scheme.scaling != Scaling::PowerOfTwo;
        let size = if refits { BLOCK.next_multiple_of(self.group) } else { BLOCK };
        for block in blocks(h.width(), size) {
            // Half the loss's gradient with respect to the block's errors.
            let mut slopes = self.pull[block.clone()].to_vec();
            let rows = View::from(h).rows(block.clone());
            add_product(slopes.as_flattened_mut(), ROWS, 1.0, rows, view(&self.errors));
            for group in blocks(block.len(), self.group).filter(|_| refits) {
                let columns = block.start + group.start..block.start + group.end;
                let (grid, mut centred) = (
                    &mut self.grids[columns.start / self.group],
                    self.chosen[columns.clone()].to_vec(),
                );
                centred.iter_mut().for_each(|levels| add_times(levels, -1.0, &grid.zero));
                let mut response = vec![[0.0; ROWS]; block.len()];
                add_product(
                    response.as_flattened_mut(),
                    ROWS,
                    1.0,
                    rows.columns(columns.clone()),
                    view(&centred),
                );
                let [slope, curvature] =
                    [&slopes, &response].map(|of| dots(&centred, &of[group.clone()]));
                let mut change = [0.0; ROWS];
                for (n, scale) in grid.scale.iter_mut().enumerate() {
                    // A group of zeros has no best scale, and none may change its sign.
                    let wanted = *scale + slope[n] / curvature[n];
                    if (0.5..2.0).contains(&(wanted / *scale)) {
                        change[n] = rounder.storable(wanted) - *scale;
                        *scale = rounder.storable(wanted);
                    }
                }
                let pairs = self.errors[columns]
                    .iter_mut()
                    .zip(&centred)
                    .chain(slopes.iter_mut().zip(&response));
                for (values, per_scale) in pairs {
                    (0..ROWS).for_each(|n| values[n] -= change[n] * per_scale[n]);
                }
            }
            for (at, column) in block.clone().enumerate() {
                let (h, before) = (&h.row(column)[block.clone()], self.errors[column]);
                let mut wanted = self.weights[column];
                add_times(&mut wanted, -1.0, &before);
                add_times(&mut wanted, h[at].recip(), &slopes[at]);
                self.set(column, &wanted);
                let mut change = self.errors[column];
                add_times(&mut change, -1.0, &before);
                for (slope, &h) in slopes.iter_mut().zip(h).skip(at + 1) {
                    add_times(slope, h, &change);
                }
            }
        }
    }

    /// Gives a column the levels nearest to `wanted`.
    #[inline(always)]
    fn set(&mut self, column: usize, wanted: &Column) {
        let [levels, decoded] = self.grids[column / self.group].round(self.levels, wanted);
        (self.chosen[column], self.errors[column]) = (levels, self.weights[column]);
        add_times(&mut self.errors[column], -1.0, &decoded);
    }
}

fn view(columns: &[Column]) -> View<'_> {
    View::new(columns.as_flattened(), ROWS)
}

#[inline(always)]
fn add_times(sums: &mut Column, factor: f32, values: &Column) {
    sums.iter_mut().zip(values).for_each(|(sum, x)| *sum += factor * x);
}

/// Each row's dot product.
#[inline(always)]
fn dots(a: &[Column], b: &[Column]) -> Column {
    let mut sums = [0.0; ROWS];
    for (a, b) in a.iter().zip(b) {
        (0..ROWS).for_each(|n| sums[n] += a[n] * b[n]);
    }
    sums
}
