//! What a correct engine may round, as Python's perturbed passes take it.

use std::collections::BTreeSet;

use bloomery_checkpoint::FloatType;
use bloomery_checkpoint::internal::{E2M1_MAX, FloatTypeExt};
use serde_json::{Value, json};

use crate::replay::native::arithmetic::{Arithmetic, Inputs};
use crate::replay::native::narrow::{Group, Narrow, Rounder, Scaling};
use crate::tolerance::precision::roundoff;
use crate::tolerance::thresholds::{ASSUMED_HEADROOM, MEAN_ROUNDING_SHARE};

#[derive(Clone)]
pub struct Numerics {
    /// The type of the trace's activations.
    pub precision: FloatType,
    pub arithmetic: Arithmetic,
    /// Set if the model's weights may be a rounding or a quantization of the trace's, with those that
    /// are known not to be.
    pub same_weights: Option<BTreeSet<String>>,
    /// Whether the quantizer traded one weight's error against another's, and did well by that.
    pub is_calibrated: bool,
}

impl Numerics {
    pub fn new(precision: FloatType, arithmetic: Arithmetic) -> Self {
        Self { precision, arithmetic, same_weights: None, is_calibrated: false }
    }

    pub fn to_json(&self) -> Value {
        let Arithmetic { operands, activations, cache, weights, .. } = self.arithmetic;
        let inputs = activations.and_then(|inputs| match inputs {
            Inputs::Rounded(rounder) => Some(rounding(rounder)),
            Inputs::Stated => None,
        });
        json!({
            "dtype": self.precision.dtype(),
            "roundoff": roundoff(self.precision),
            "mean_rounding_share": MEAN_ROUNDING_SHARE,
            "weights_may_differ": self.same_weights.is_some(),
            "same_weights": self.same_weights.iter().flatten().collect::<Vec<_>>(),
            "assumes_grid": weights.is_some(),
            "inputs": inputs,
            "operands": operands.map(|narrow| rounding(Rounder::unscaled(narrow))),
            "cache": cache.map(|cache| rounding(cache.rounder)),
            "f16_attention": self.arithmetic.f16_attention,
            "stated_inputs": activations == Some(Inputs::Stated),
        })
    }
}

/// `noise.py` explains the fields.
fn rounding(Rounder { to, scaling }: Rounder) -> Value {
    let float = (!matches!(to, Narrow::Int8 | Narrow::Int4)).then(|| {
        let bits = -to.step(1.0).log2();
        (bits, to.step(0.0).log2() + bits)
    });
    let (group, headroom) = match scaling {
        Scaling::None => (Group::Tensor, 1.0),
        Scaling::Peak(group, headroom) => (group, headroom),
        Scaling::Range(group) => (group, 1.0),
    };
    let group = match group {
        Group::Tensor => None,
        Group::Token => Some(0),
        Group::Columns(columns) => Some(columns),
    };
    let ((bits, least), top) = (float.unzip(), to.top().filter(|_| scaling != Scaling::None));
    json!({"bits": bits, "least": least, "top": top, "group": group, "headroom": headroom})
}

/// The same for a module's input, as compressed-tensors states it.
pub fn stated_rounding(stated: &Value) -> Value {
    let group = match (stated["strategy"].as_str(), stated["group_size"].as_u64()) {
        (_, Some(size)) => Group::Columns(size as usize),
        (Some("token"), _) => Group::Token,
        _ => Group::Tensor,
    };
    let headroom = if stated["dynamic"] == false { ASSUMED_HEADROOM } else { 1.0 };
    let is_float = stated["type"] == "float";
    let to = if is_float { Narrow::E4M3 } else { Narrow::Int8 };
    let mut found = rounding(Rounder { to, scaling: Scaling::Peak(group, headroom) });
    match stated["num_bits"].as_u64() {
        Some(4) if is_float => {
            (found["bits"], found["least"], found["top"]) = (json!(1), json!(0), json!(E2M1_MAX))
        }
        Some(bits @ 2..8) => found["top"] = json!((1 << (bits - 1)) - 1),
        _ => {}
    }
    found
}
