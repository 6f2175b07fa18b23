//! What a name that a user gave turns out to be.

use std::path::Path;

use bloomery_checkpoint::{Model, Progress};

use crate::{Result, Side, Trace};

/// A model or a trace, opened from a name that a user gave.
pub enum Subject {
    Model(Box<Model>),
    Trace(Trace),
}

impl Subject {
    /// A file is a trace, unless it is GGUF. Anything else is a model's folder or hub id.
    pub fn open(name: &Path, progress: &dyn Progress) -> Result<Self> {
        let named_gguf = name.extension().is_some_and(|ending| ending == "gguf");
        if name.is_file() && !named_gguf && !bloomery_checkpoint::gguf::is_gguf(name) {
            Ok(Self::Trace(Trace::open(name)?))
        } else {
            Ok(Self::Model(Box::new(Model::fetch(name, progress)?)))
        }
    }

    pub fn side(&self) -> Side<'_> {
        match self {
            Self::Model(model) => Side::Model(model),
            Self::Trace(trace) => Side::Trace(trace),
        }
    }
}
