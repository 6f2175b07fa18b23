//! A role: one weight that a model's settings call for, with its bias.

use super::builder::Builder;
use super::{Place, Settings, StageKind};

/// The torch class of a module, as quantization targets see it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Class {
    Embedding,
    Linear,
    Norm,
    Conv,
    /// A bare tensor, stored with no `.weight` after its name.
    Parameter,
}

impl Class {
    pub fn is_quantizable(self) -> bool {
        matches!(self, Self::Embedding | Self::Linear)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Role {
    pub name: String,
    pub place: Place,
    pub class: Class,
    /// `[out, in]`; a norm is one row.
    pub shape: [usize; 2],
    /// The shape of its tensor when it is dense.
    pub stored_shape: Vec<usize>,
    pub bias: bool,
    /// Whether it is a norm whose gain is `1 + w`.
    pub plus_one: bool,
    /// Whether its dense tensor is `[in, out]`, as in a `Conv1D` module. Only a stored role can be.
    pub transposed: bool,
}

impl Role {
    /// The embedding under Llama's names. `Contents::embedding` finds any model's.
    pub const EMBEDDING: &str = "model.embed_tokens";
    /// The head, in every family.
    pub const HEAD: &str = "lm_head";

    pub(crate) fn new(name: String, place: Place, class: Class, shape: [usize; 2]) -> Self {
        let vector = matches!(class, Class::Norm | Class::Parameter);
        let stored_shape = shape[usize::from(vector)..].to_vec();
        Self {
            name,
            place,
            class,
            shape,
            stored_shape,
            bias: false,
            plus_one: false,
            transposed: false,
        }
    }

    /// Every role, in the order of use.
    pub(crate) fn all(settings: &Settings) -> Vec<Self> {
        Builder::of(settings, true).roles
    }

    pub fn kind(&self) -> StageKind {
        self.place.kind
    }

    /// The name of its tensor when it is dense.
    pub fn weight_key(&self) -> String {
        if self.class == Class::Parameter {
            self.name.clone()
        } else {
            format!("{}.weight", self.name)
        }
    }

    /// The length of its bias.
    pub fn outputs(&self) -> usize {
        self.shape[usize::from(self.class == Class::Norm)]
    }

    /// The same role as a `Conv1D` module stores it.
    pub(crate) fn into_transposed(self) -> Self {
        Self { stored_shape: vec![self.shape[1], self.shape[0]], transposed: true, ..self }
    }

    /// What is added to the stored weight before it is used.
    pub fn gain_offset(&self) -> f32 {
        if self.plus_one { 1.0 } else { 0.0 }
    }

    /// Whether it is one of the decoder's projections, which quantizers take by default. The head,
    /// routers, gates and the vision tower are not.
    pub fn is_projection(&self) -> bool {
        let Place { in_tower, layer, kind, .. } = self.place;
        self.class == Class::Linear && !in_tower && layer.is_some() && !kind.is_gate()
    }

    /// Whether it has a row for each token of the vocabulary.
    pub fn spans_vocabulary(&self) -> bool {
        matches!(self.kind(), StageKind::Embedding | StageKind::Head)
    }
}
