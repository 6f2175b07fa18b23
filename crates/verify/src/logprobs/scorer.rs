//! Runs a whole model on some sequences: as it is, under edits, or with an engine's noise.

use bloomery_runtime::Device;
use bloomery_runtime::internal::Matrix;

use super::edit::{Edit, Settings};
use super::native::NativeScorer;
use super::torch::TorchScorer;
use crate::diff::Side;
use crate::replay::torch::{Numerics, Python};
use crate::{Error, Result};

pub struct Query {
    pub ids: Vec<u32>,
    /// The tokens that ran together. Some ropes depend on it.
    pub prefill: usize,
    /// The positions whose logits are wanted, in order.
    pub rows: Vec<usize>,
}

/// Takes the next rows of logits. They come in the order of the queries.
pub type Receiver<'a> = dyn FnMut(&Matrix) + 'a;

pub trait Scorer {
    fn settings(&self) -> &Settings;

    fn describe(&self) -> String;

    /// Whether the tokens of a sequence this long get the same logits wherever its prefill ends.
    fn ignores_prefill(&self, tokens: usize) -> bool;

    /// Gives `receive` every row, or none at all if the model's code refuses `edits`.
    fn score(
        &self,
        queries: &[Query],
        edits: &[Edit],
        noise: Option<&Numerics>,
        receive: &mut Receiver,
    ) -> Result<()>;
}

pub fn scorer<'a>(side: Side<'a>, python: &Python, device: Device) -> Result<Box<dyn Scorer + 'a>> {
    match side {
        Side::Model(model) => Ok(Box::new(NativeScorer::new(model))),
        Side::Generic(model) => Ok(Box::new(TorchScorer::start(model, python, device)?)),
        Side::Live | Side::Trace(_) => Err(Error::Incomparable {
            problem: "log-probabilities can be compared only with a model".into(),
            hint: "give the model's folder, GGUF file or hub id as REF",
        }),
    }
}
