//! Experts that are stored as one tensor `[experts, …]` for each projection. Engines take quantized
//! experts one matrix at a time, as `experts.E.gate_proj` and so on.

use std::ops::Range;

use super::{Entry, Generic};
use crate::{FloatType, FloatTypeExt};

/// The families that store `[experts, in, out]`, with the gate before the up projection.
const TRANSPOSED: [&str; 4] = ["llama4", "llama4_text", "qwen3_vl_moe", "qwen3_vl_moe_text"];
/// The families that interleave the rows of the two.
const INTERLEAVED: [&str; 2] = ["gpt_oss", "inkling"];
/// Five times the experts of the largest real layer.
const MAX_EXPERTS: usize = 1 << 13;

/// The projections of one layer's experts.
#[derive(Clone, Debug)]
pub struct Stack<'a> {
    /// Such as `model.layers.0.mlp.experts`.
    pub name: &'a str,
    pub(super) gate_up: &'a Entry,
    pub(super) down: &'a Entry,
    transposed: bool,
}

/// Where one expert's matrix lies in a stacked tensor.
#[derive(Clone, Debug)]
pub(super) struct Slice {
    pub expert: usize,
    /// Among the outputs of that expert.
    pub rows: Range<usize>,
    pub transposed: bool,
}

impl<'a> Stack<'a> {
    /// Those whose layout is known: `gate_up_proj` is `[experts, 2·inner, hidden]`, and `down_proj`
    /// `[experts, hidden, inner]`, or both are transposed. They have no biases.
    pub fn all(generic: &'a Generic) -> Vec<Self> {
        generic.entries().iter().filter_map(|entry| Self::of(generic, entry)).collect()
    }

    fn of(generic: &'a Generic, gate_up: &'a Entry) -> Option<Self> {
        let model_type = generic.model_type.as_str();
        let name = gate_up.name.strip_suffix(".gate_up_proj").filter(|n| n.ends_with("experts"))?;
        let down = generic.entry(&format!("{name}.down_proj"))?;
        let transposed =
            TRANSPOSED.contains(&model_type) && gate_up.scheme.or(down.scheme).is_none();
        let (&[experts, a, b], &[also, c, d]) = (&gate_up.shape[..], &down.shape[..]) else {
            return None;
        };
        let prefix = format!("{name}.");
        let members = generic.entries().iter().filter(|entry| entry.name.starts_with(&prefix));
        let usual = (a, b) == (2 * d, c);
        let fits = (usual || (transposed && (a, b) == (d, 2 * c)))
            && experts == also
            && (1..=MAX_EXPERTS).contains(&experts)
            && ![c, d].contains(&0)
            && [gate_up, down].iter().all(|entry| FloatType::of(entry.dtype).is_some())
            && !INTERLEAVED.iter().any(|family| model_type.starts_with(family))
            && members.count() == 2;
        fits.then_some(Self { name, gate_up, down, transposed: !usual })
    }

    pub fn is_quantized(&self) -> bool {
        self.gate_up.scheme.is_some() || self.down.scheme.is_some()
    }

    /// Each expert's projections, with their names and shapes `[out, in]`.
    pub(super) fn matrices(&self) -> Vec<(String, [usize; 2], &'a Entry, Slice)> {
        let (shape, transposed) = (&self.down.shape, self.transposed);
        let (hidden, inner) = if transposed { (shape[2], shape[1]) } else { (shape[1], shape[2]) };
        let parts = [
            ("gate_proj", self.gate_up, 0..inner, hidden),
            ("up_proj", self.gate_up, inner..2 * inner, hidden),
            ("down_proj", self.down, 0..hidden, inner),
        ];
        let of_expert = |expert| {
            parts.clone().map(|(part, entry, rows, inputs)| {
                let name = format!("{}.{expert}.{part}", self.name);
                (name, [rows.len(), inputs], entry, Slice { expert, rows, transposed })
            })
        };
        (0..shape[0]).flat_map(of_expert).collect()
    }
}

/// Whether `entry` holds a matrix for each of a layer's experts, in whatever layout.
pub fn holds_experts(entry: &Entry) -> bool {
    let module = entry.name.strip_suffix(".weight").unwrap_or(&entry.name);
    let is_named = module.contains("experts") || module.ends_with("put_linear");
    is_named && entry.shape.len() == 3 && !entry.shape.contains(&1)
}
