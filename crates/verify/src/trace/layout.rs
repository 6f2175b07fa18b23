//! How an engine may lay a stage out, and the tensors of a trace that are read through that.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use bloomery_checkpoint::FloatType;
use bloomery_checkpoint::internal::gguf::ValueHeads;
use bloomery_checkpoint::internal::{FloatTypeExt, Role, Tensor};
use bloomery_runtime::internal::Matrix;

use super::Trace;
use super::assemble::{rank_of, rows};
use crate::Result;
use crate::tolerance::precision::narrow_roundoff;

/// The parts are undone in this order.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Layout {
    /// The axis of the tokens, if it is not the first of their length. It may be padded.
    pub axis: Option<usize>,
    /// The stage's part of a fused or padded tensor, in each rank.
    pub columns: Option<Range<usize>>,
    pub ranks: Ranks,
    /// The size of a Hadamard matrix that the values were rotated by.
    pub rotation: Option<usize>,
    /// The size of a head, if the columns that rope pairs lie side by side.
    pub pairs: Option<usize>,
    /// The value heads of a delta net, if they take the key heads in turn.
    pub tiled: Option<ValueHeads>,
}

/// What each rank holds of a stage.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Ranks {
    #[default]
    Copies,
    /// Some of its columns. So many ranks in a row hold the same ones.
    Shards(usize),
    PartialSums,
}

/// A stage that is read from other tensors, one for each rank.
#[derive(Clone)]
pub struct View {
    pub parts: Vec<String>,
    pub layout: Layout,
}

impl Layout {
    /// `ranks` are `[tokens, width]`. Of copies, that of `rank` is taken.
    pub fn undo(&self, ranks: &[Matrix], rank: usize) -> Matrix {
        let cut = |x: &Matrix| match &self.columns {
            Some(columns) => x.slice(columns.start, columns.len()),
            None => x.clone(),
        };
        let joined = match self.ranks {
            Ranks::Copies => cut(ranks.get(rank).unwrap_or(&ranks[0])),
            Ranks::PartialSums => {
                let sum = ranks.iter().map(cut).reduce(|a, b| a.zip(&b, |a, b| a + b));
                sum.expect("there is a rank")
            }
            Ranks::Shards(step) => {
                let shards: Vec<_> = ranks.iter().step_by(step).map(cut).collect();
                let row = |token| shards.iter().flat_map(move |shard| shard.row(token)).copied();
                let values = (0..shards[0].tokens()).flat_map(row).collect();
                Matrix::new(shards.len() * shards[0].width(), values)
            }
        };
        Matrix::new(joined.width(), self.reorder(joined.values().to_vec()))
    }

    /// Undoes the rotation, the tiling and the pairing in whole rows of `values`.
    pub fn reorder(&self, mut values: Vec<f32>) -> Vec<f32> {
        if let Some(size) = self.rotation {
            values.chunks_exact_mut(size).for_each(hadamard);
        }
        if let Some(heads) = self.tiled {
            let (rows, runs) = (values.chunks_exact(heads.width()), heads.runs(true));
            values = rows
                .flat_map(|row| runs.iter().flat_map(|run| &row[run.clone()]))
                .copied()
                .collect();
        }
        let Some(head) = self.pairs else { return values };
        let half = head / 2;
        (0..values.len())
            .map(|at| values[at - at % head + at % half * 2 + at % head / half])
            .collect()
    }

    /// The stage's width, if `ranks` tensors of `width` columns can be laid out so.
    fn width(&self, width: usize, ranks: usize) -> Option<usize> {
        let columns = self.columns.clone().unwrap_or(0..width);
        let shards = if let Ranks::Shards(step) = self.ranks { ranks.div_ceil(step) } else { 1 };
        let whole = columns.len() * shards;
        let mut blocks = self.rotation.iter().chain(&self.pairs);
        let fits = columns.end <= width && self.tiled.is_none_or(|heads| heads.width() == whole);
        (fits && blocks.all(|&size| whole.is_multiple_of(size))).then_some(whole)
    }
}

/// Multiplies by Sylvester's orthonormal matrix, which is its own inverse.
fn hadamard(values: &mut [f32]) {
    for step in (0..values.len().ilog2()).map(|level| 1 << level) {
        for pair in values.chunks_exact_mut(2 * step) {
            let (low, high) = pair.split_at_mut(step);
            low.iter_mut().zip(high).for_each(|(a, b)| (*a, *b) = (*a + *b, *a - *b));
        }
    }
    let scale = (values.len() as f32).sqrt().recip();
    values.iter_mut().for_each(|x| *x *= scale);
}

/// The axis on which a tensor of this `shape` has its `tokens`, unless a layout names another.
pub fn usual_axis(shape: &[usize], tokens: usize) -> Option<usize> {
    let known = shape.iter().position(|&size| size == tokens);
    // A dump's tokens are counted from its tensors.
    known.or_else(|| shape.iter().position(|&size| size > 1).filter(|_| tokens == 0))
}

/// Some of the tokens on `axis`, with all else flattened into the columns.
pub fn rows_along(tensor: &Tensor, axis: usize, tokens: Range<usize>) -> Option<Matrix> {
    let fits = tensor.dtype.bitsize() >= 8 && !tensor.data.is_empty();
    tensor.shape.get(axis).filter(|&&size| fits && tokens.end <= size && !tokens.is_empty())?;
    let rows = rows::along(tensor, axis, tokens);
    Some(Matrix::new(rows.shape[1], rows.to_f32()?))
}

impl Trace {
    /// The stored tensors that make up `source`: itself, or each rank's part of it.
    pub(super) fn parts_of(&self, source: &str) -> Vec<String> {
        let ranked = (0..).map(|rank| super::assemble::of_rank(source, rank));
        let parts: Vec<_> = ranked.take_while(|name| self.stores(name)).collect();
        if parts.is_empty() { vec![source.into()] } else { parts }
    }

    /// Reads `stage` from the tensor `source`, which is then no longer listed as unknown.
    pub(crate) fn bind_view(&mut self, stage: &str, source: &str, layout: Layout) -> Result<()> {
        let parts = self.parts_of(source);
        let narrow = narrow_roundoff(self.stored_tensor(&parts[0])?.dtype);
        self.origin.roundoffs.extend((narrow > 0.0).then(|| (stage.into(), narrow)));
        self.names.retain(|_, stored| rank_of(stored).1 != source);
        self.left_out.retain(|stored| rank_of(stored).1 != source);
        self.set_aside(stage);
        super::dump::allow_for_captured_cache(self, stage, source, &layout);
        if stage == Role::HEAD && parts.len() == 1 && layout == Layout::default() {
            self.names.insert(stage.into(), source.into());
            return Ok(());
        }
        let key = format!("{source} -> {stage}{layout}");
        self.names.insert(stage.into(), key.clone());
        self.views.insert(key, View { parts, layout });
        Ok(())
    }

    pub(crate) fn view_of(&self, stage: &str) -> Option<&View> {
        self.views.get(self.names.get(stage)?)
    }

    /// Each rank's part of `view` as `[tokens, width]`, and their type.
    pub(crate) fn parts(&self, view: &View) -> Result<(Vec<Matrix>, FloatType)> {
        let tensors: Vec<_> =
            view.parts.iter().map(|name| self.stored_tensor(name)).collect::<Result<_>>()?;
        let (first, tokens) = (&tensors[0], self.stored_tokens.unwrap_or(self.ids.len()));
        let read = |tensor: &Tensor| {
            let axis = view.layout.axis.or(usual_axis(&tensor.shape, tokens));
            // The logits may be for some tokens alone.
            let axis = axis.or(tensor.shape.len().checked_sub(2))?;
            let stored = *tensor.shape.get(axis).filter(|_| tensor.shape == first.shape)?;
            let rows =
                rows_along(tensor, axis, 0..if tokens == 0 { stored } else { stored.min(tokens) });
            rows.filter(|rows| view.layout.width(rows.width(), tensors.len()).is_some())
        };
        let parts = tensors.iter().map(read).collect::<Option<_>>().ok_or_else(|| {
            let (name, layout) = (&view.parts[0], &view.layout);
            let problem = format!(
                "has `{name}` as {} {:?}, which is no stage of {tokens} tokens{layout}",
                first.dtype, first.shape
            );
            self.error(problem, "check the rules of `--map`")
        })?;
        Ok((parts, FloatType::of(first.dtype).unwrap_or(FloatType::F32)))
    }

    pub(super) fn view_tensor(&self, view: &View) -> Result<Tensor> {
        let (parts, dtype) = self.parts(view)?;
        let rows = view.layout.undo(&parts, self.rank);
        Ok(Tensor::from_f32(dtype, &[rows.tokens(), rows.width()], rows.values()))
    }
}

/// As it follows a stage in a map, with a comma before each part.
impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let parts = [
            self.axis.map(|axis| format!("axis {axis}")),
            self.columns.as_ref().map(|columns| format!("columns {columns:?}")),
            match self.ranks {
                Ranks::Copies => None,
                Ranks::Shards(1) => Some("shards".into()),
                Ranks::Shards(step) => Some(format!("shards {step}")),
                Ranks::PartialSums => Some("sum".into()),
            },
            self.rotation.map(|size| format!("hadamard {size}")),
            self.pairs.map(|size| format!("pairs {size}")),
            self.tiled.map(|ValueHeads { start, key_heads, value_heads, head_dim }| {
                format!("tiled {start} {key_heads} {value_heads} {head_dim}")
            }),
        ];
        parts.iter().flatten().try_for_each(|part| write!(f, ", {part}"))
    }
}

impl FromStr for Layout {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut layout = Self::default();
        for part in text.split(',').map(str::trim).filter(|part| !part.is_empty()) {
            let (key, value) = part.split_once(char::is_whitespace).unwrap_or((part, ""));
            let number = |text: &str| text.trim().parse::<usize>().ok();
            let columns =
                value.split_once("..").and_then(|(start, end)| Some(number(start)?..number(end)?));
            match (key, number(value), columns) {
                ("axis", Some(axis), _) => layout.axis = Some(axis),
                ("columns", _, Some(columns)) if !columns.is_empty() => {
                    layout.columns = Some(columns)
                }
                ("shards", Some(step @ 1..), _) => layout.ranks = Ranks::Shards(step),
                ("shards", ..) if value.is_empty() => layout.ranks = Ranks::Shards(1),
                ("sum", ..) if value.is_empty() => layout.ranks = Ranks::PartialSums,
                ("hadamard", Some(size), _) if size.is_power_of_two() => {
                    layout.rotation = Some(size)
                }
                ("pairs", Some(size @ 2..), _) if size.is_multiple_of(2) => {
                    layout.pairs = Some(size)
                }
                ("tiled", ..) if tiled(value).is_some() => layout.tiled = tiled(value),
                _ => {
                    return Err(format!(
                        "`{part}` is none of `axis N`, `columns A..B`, `shards`, `sum`, `hadamard N`, `pairs N` and `tiled START KEY_HEADS VALUE_HEADS SIZE`"
                    ));
                }
            }
        }
        Ok(layout)
    }
}

fn tiled(text: &str) -> Option<ValueHeads> {
    let numbers = text.split_whitespace().map(|word| word.parse::<u16>().ok().map(usize::from));
    let [start, key_heads, value_heads, head_dim] = numbers.collect::<Option<Vec<_>>>()?[..] else {
        return None;
    };
    let heads = ValueHeads { start, key_heads, value_heads, head_dim };
    (value_heads * head_dim > 0 && value_heads.is_multiple_of(key_heads)).then_some(heads)
}
