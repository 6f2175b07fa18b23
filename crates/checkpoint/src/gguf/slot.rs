//! One role's place in a GGUF file, and how its values are arranged there.

use std::ops::Range;

use super::Type;
use crate::weight::bits;
use crate::{
    Dense, Encoding, FloatType, FloatTypeExt, Granularity, Quantized, Role, StageKind, Weight,
};

pub(super) struct Slot {
    /// One, unless the order is [`Order::Absorbed`].
    pub pieces: Vec<Piece>,
    pub order: Order,
    pub values: Values,
}

/// Some rows of one tensor.
pub(super) struct Piece {
    pub name: String,
    /// The whole tensor's shape.
    pub shape: Vec<usize>,
    /// Counted through all the outer axes.
    pub rows: Vec<Range<usize>>,
}

#[derive(Clone, Copy)]
pub(super) enum Order {
    Same,
    /// The two rows that rope pairs lie side by side, and not half a head apart.
    Paired {
        head_dim: usize,
    },
    TiledRows(ValueHeads),
    TiledColumns(ValueHeads),
    /// Each head's rows for k are transposed in one tensor, and those for v are in another.
    Absorbed {
        heads: usize,
    },
}

/// transformers keeps the value heads that share a key head together: with two key heads, `a a b b`.
/// ggml repeats a whole tensor to broadcast it, and so needs `a b a b`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ValueHeads {
    /// What comes before the value heads stays in place.
    pub start: usize,
    pub key_heads: usize,
    pub value_heads: usize,
    pub head_dim: usize,
}

#[derive(Clone, Copy)]
pub(super) enum Values {
    Same,
    /// A norm's gain, `1 + w`.
    Gain,
    /// `−exp(A_log)`.
    DecayRate,
}

impl Piece {
    /// The shape of its own rows.
    pub fn matrix(&self) -> [usize; 2] {
        [self.rows.iter().map(Range::len).sum(), self.shape[self.shape.len() - 1]]
    }
}

impl Slot {
    /// The role's part of the tensor of biases, where `rows` counts values. A norm is one row, with
    /// a bias for each column.
    pub fn bias(&self) -> Piece {
        let Piece { name, shape, rows } = &self.pieces[0];
        let (shape, rows) = match &shape[..] {
            &[width] => (vec![width], std::iter::once(0..width).collect()),
            all => (all[..all.len() - 1].into(), rows.clone()),
        };
        Piece { name: name.replace(".weight", ".bias"), shape, rows }
    }

    /// The encoding of the role's weight, where its pieces have these types.
    pub fn encoding(&self, kinds: &[Type]) -> Encoding {
        let own = kinds[0].encoding();
        let is_kept = match (self.values, self.order, own.scheme().map(|own| own.granularity)) {
            (Values::Gain | Values::DecayRate, ..) => false,
            (_, Order::Absorbed { .. }, groups) => groups.is_none() && kinds[0] == kinds[1],
            (_, Order::TiledColumns(heads), Some(Granularity::Group(size))) => {
                heads.head_dim.is_multiple_of(size)
            }
            _ => true,
        };
        if is_kept { own } else { Encoding::Dense(FloatType::F32) }
    }

    /// Each piece of the role's weight, or of its bias as a column, as GGUF holds it.
    pub fn stored(&self, weight: &Weight) -> Vec<Weight> {
        let weight = self.values.stored(weight);
        let Order::Absorbed { heads } = self.order else {
            return vec![self.order.apply(&weight, false)];
        };
        let (both, key_dim) = (weight.shape()[0] / heads, self.pieces[0].matrix()[1]);
        let of_head = |head: usize, rows: Range<usize>| {
            rows_of(&weight, head * both + rows.start..head * both + rows.end)
        };
        let keys = (0..heads).map(|head| transposed(&of_head(head, 0..key_dim)));
        vec![stack(keys), stack((0..heads).map(|head| of_head(head, key_dim..both)))]
    }

    /// The reverse of [`Self::stored`].
    pub fn restored(&self, mut pieces: Vec<Weight>) -> Weight {
        let kinds: Vec<_> = pieces.iter().filter_map(|piece| Type::of(piece.encoding())).collect();
        if let Encoding::Dense(dtype) = self.encoding(&kinds) {
            pieces.iter_mut().for_each(|piece| *piece = piece.cast(dtype));
        }
        let Order::Absorbed { heads } = self.order else {
            return self.values.restored(&self.order.apply(&pieces[0], true));
        };
        let of_head = |piece: &Weight, head: usize| {
            let rows = piece.shape()[0] / heads;
            rows_of(piece, head * rows..(head + 1) * rows)
        };
        let both = |head| [transposed(&of_head(&pieces[0], head)), of_head(&pieces[1], head)];
        stack((0..heads).flat_map(both))
    }
}

fn rows_of(weight: &Weight, rows: Range<usize>) -> Weight {
    weight.select_rows(&[rows])
}

fn transposed(weight: &Weight) -> Weight {
    let Weight::Dense(dense) = weight else { unreachable!("blocks cannot be transposed") };
    Weight::Dense(dense.transposed())
}

fn stack(parts: impl Iterator<Item = Weight>) -> Weight {
    Weight::stack(&parts.collect::<Vec<_>>()).expect("floats of one type")
}

impl Order {
    /// Puts `weight` in GGUF's order, or `back` in that of transformers.
    fn apply(self, weight: &Weight, back: bool) -> Weight {
        match self {
            Self::Same | Self::Absorbed { .. } => weight.clone(),
            Self::Paired { head_dim } => {
                let sides = if back { [head_dim / 2, 2] } else { [2, head_dim / 2] };
                let heads = (0..weight.shape()[0]).step_by(head_dim);
                let rows = heads.flat_map(|start| by_column(sides).map(move |row| start + row));
                weight.select_rows(&rows.map(|row| row..row + 1).collect::<Vec<_>>())
            }
            Self::TiledRows(heads) => weight.select_rows(&heads.runs(back)),
            Self::TiledColumns(heads) => select_columns(weight, &heads.runs(back)),
        }
    }
}

/// The indices of a grid, column by column.
fn by_column([rows, columns]: [usize; 2]) -> impl Iterator<Item = usize> {
    (0..rows * columns).map(move |at| at % rows * columns + at / rows)
}

impl ValueHeads {
    pub fn width(self) -> usize {
        self.start + self.value_heads * self.head_dim
    }

    /// The runs of indices that make ggml's order, or that lead `back` from it.
    pub fn runs(self, back: bool) -> Vec<Range<usize>> {
        let Self { start, key_heads, value_heads, head_dim } = self;
        let sharing = value_heads / key_heads;
        let heads = by_column(if back { [sharing, key_heads] } else { [key_heads, sharing] });
        let heads = heads.map(|head| start + head * head_dim..start + (head + 1) * head_dim);
        std::iter::once(0..start).chain(heads).collect()
    }
}

/// The `runs` cover all the columns, in whole groups. A k-quant's super-blocks span several heads,
/// so they stay in the file's order, which is the only one that they are written in.
fn select_columns(weight: &Weight, runs: &[Range<usize>]) -> Weight {
    fn select<T: Copy>(values: &[T], rows: usize, runs: &[Range<usize>]) -> Vec<T> {
        let (width, columns) = (values.len() / rows, runs.iter().map(Range::len).sum::<usize>());
        let scaled = |run: &Range<usize>| run.start * width / columns..run.end * width / columns;
        let parts = values.chunks(width).flat_map(|row| runs.iter().map(|run| &row[scaled(run)]));
        parts.collect::<Vec<_>>().concat()
    }
    let [rows, columns] = weight.shape();
    match weight {
        Weight::Dense(dense) => {
            Weight::Dense(Dense { data: select(&dense.data, rows, runs).into(), ..dense.clone() })
        }
        Weight::Quantized(own) => {
            let codes = select(&own.codes(), rows, runs);
            Weight::Quantized(Quantized {
                codes: bits::pack_rows(&codes, columns, own.scheme.code.bits()).into(),
                scales: select(&own.scales, rows, runs),
                offsets: own.offsets.as_ref().map(|offsets| select(offsets, rows, runs)),
                ..own.clone()
            })
        }
    }
}

impl Values {
    pub fn of(role: &Role) -> Self {
        match role.kind() {
            _ if role.plus_one => Self::Gain,
            StageKind::DecayRate => Self::DecayRate,
            _ => Self::Same,
        }
    }

    fn stored(self, weight: &Weight) -> Weight {
        match self {
            Self::Same => weight.clone(),
            Self::Gain => weight.shifted(1.0),
            Self::DecayRate => mapped(weight, decay_rate),
        }
    }

    fn restored(self, weight: &Weight) -> Weight {
        match self {
            Self::Same => weight.clone(),
            Self::Gain => weight.shifted(-1.0),
            Self::DecayRate => mapped(weight, a_log),
        }
    }
}

/// The values that GGUF holds for `role`'s weight, in the weight's own order.
pub fn stored_values(role: &Role, weight: &Weight) -> Weight {
    Values::of(role).stored(weight)
}

fn mapped(weight: &Weight, f: fn(f32) -> f32) -> Weight {
    Weight::from_f32(weight.shape(), &weight.to_f32().into_iter().map(f).collect::<Vec<_>>())
}

fn decay_rate(a_log: f32) -> f32 {
    -f64::from(a_log).exp() as f32
}

/// Several values may give one rate. Most models were trained in bf16, so that one comes first.
fn a_log(rate: f32) -> f32 {
    let nearest = f64::from(-rate).ln() as f32;
    let near = [FloatType::Bf16.round(nearest), nearest, nearest.next_up(), nearest.next_down()];
    near.into_iter().find(|&x| decay_rate(x) == rate).unwrap_or(nearest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_comes_back_with_the_same_rate_and_from_bf16_as_itself() {
        let rng = &mut fastrand::Rng::with_seed(3);
        for x in (0..20_000).map(|_| 24.0 * rng.f32() - 16.0) {
            assert_eq!(decay_rate(a_log(decay_rate(x))), decay_rate(x), "{x}");
            let short = FloatType::Bf16.round(x);
            assert!(a_log(decay_rate(short)) == short || x.abs() < 1e-4, "{short}");
        }
    }
}
