//! What the names that a user gave turn out to be.

use std::path::{Path, PathBuf};

use bloomery_checkpoint::{Model, Progress};

use crate::diff::{Side, diff};
use crate::trace::Trace;
use crate::trace::dump::{self, Map, Place};
use crate::{Report, Request, Result};

/// A model or a trace, opened from a name that a user gave.
#[expect(clippy::large_enum_variant, reason = "a program holds two")]
pub enum Subject {
    Model(Box<Model>),
    Trace(Trace),
}

impl Subject {
    /// Opens a trace, another engine's dump, a model's folder, a GGUF file or a hub id.
    pub fn open(name: &Path, progress: &dyn Progress) -> Result<Self> {
        Self::open_as(name, Place::Engine, progress)
    }

    fn open_as(name: &Path, place: Place, progress: &dyn Progress) -> Result<Self> {
        let named_gguf = name.extension().is_some_and(|ending| ending == "gguf");
        let trace = if name.is_dir() {
            dump::open_folder(name, place)?
        } else if name.is_file()
            && !named_gguf
            && !bloomery_checkpoint::internal::gguf::is_gguf(name)
        {
            Some(dump::open_file(name, place)?)
        } else {
            None
        };
        Ok(match trace {
            Some(trace) => Self::Trace(trace),
            None => Self::Model(Box::new(Model::fetch(name, progress)?)),
        })
    }

    pub fn side(&self) -> Side<'_> {
        match self {
            Self::Model(model) => Side::Model(model),
            Self::Trace(trace) => Side::Trace(trace),
        }
    }

    /// One of the two is set.
    fn parts(&mut self) -> (Option<&Model>, Option<&mut Trace>) {
        match self {
            Self::Model(model) => (Some(model), None),
            Self::Trace(trace) => (None, Some(trace)),
        }
    }
}

/// What a user may know about the sides of a diff, beyond their names.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Extras {
    /// The checkpoint that the engine loaded, where the engine is given as a trace or a dump.
    pub model: Option<PathBuf>,
    /// A file of rules that rename tensors.
    pub map: Option<PathBuf>,
    /// The layer ids of vLLM's hidden states. With none, they are inferred.
    pub layers: Vec<usize>,
}

/// Both sides of a diff, opened.
pub struct Sides {
    sides: [Subject; 2],
    model: Option<Model>,
}

impl Sides {
    /// Opens each name: a trace, an engine's dump, a model's folder, a GGUF file or a hub id.
    pub fn open(
        reference: &Path,
        engine: &Path,
        extras: &Extras,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let map = extras.map.as_deref().map(Map::open).transpose()?;
        let mut sides = [
            Subject::open_as(reference, Place::Reference, progress)?,
            Subject::open_as(engine, Place::Engine, progress)?,
        ];
        let mut traces: Vec<_> = sides.iter_mut().filter_map(|side| side.parts().1).collect();
        dump::name_layers(&mut traces, &extras.layers)?;
        map.map(|map| map.apply(&mut traces)).transpose()?;
        let model = extras.model.as_deref().map(|name| Model::fetch(name, progress)).transpose()?;
        Ok(Self { sides, model })
    }

    /// The reference and the engine.
    pub(crate) fn sides(&self) -> [Side<'_>; 2] {
        self.sides.each_ref().map(Subject::side)
    }

    /// The models among the sides, the reference first, and then the one that the engine loaded.
    pub(crate) fn models(&self) -> Vec<&Model> {
        self.sides().into_iter().filter_map(Side::model).chain(&self.model).collect()
    }

    /// Fits each dump to the model and to the input of `request`, and compares the sides.
    pub fn diff(mut self, request: &Request, progress: &dyn Progress) -> Result<Report> {
        let loaded = self.model.as_ref().or(request.model);
        let [(reference, ours), (engine, theirs)] = self.sides.each_mut().map(Subject::parts);
        let models: Vec<_> = [reference, engine, loaded].into_iter().flatten().collect();
        dump::bind(
            [ours, theirs],
            &models,
            request.ids.as_deref(),
            request.image.as_ref(),
            progress,
        )?;
        let [reference, engine] = self.sides();
        diff(reference, engine, &Request { model: loaded, ..request.clone() }, progress)
    }
}
