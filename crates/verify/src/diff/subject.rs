//! What the names that a user gave turn out to be.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use bloomery_checkpoint::internal::{Checkpoint, Generic, gguf};
use bloomery_checkpoint::{Format, Model, Progress};

use crate::diff::{Side, fallback, fit_and_diff, loaded};
use crate::trace::Trace;
use crate::trace::dump::{self, Map, Place};
use crate::{Error, Report, Request, Result};

/// What recomputes a model's stages.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Replay {
    /// bloomery's own graph where the family is built in, and otherwise PyTorch.
    #[default]
    Either,
    Native,
    Torch,
    /// PyTorch, in the Python that started bloomery. Its live module is the reference.
    Live,
}

impl FromStr for Replay {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim().to_lowercase().as_str() {
            "native" => Ok(Self::Native),
            "torch" => Ok(Self::Torch),
            _ => Err("expected native or torch"),
        }
    }
}

/// A model or a trace, opened from a name that a user gave.
#[expect(clippy::large_enum_variant, reason = "a program holds three")]
pub enum Subject {
    Model(Box<Model>),
    /// A model that PyTorch replays.
    Generic(Box<Generic>),
    Live,
    Trace(Trace),
}

impl Subject {
    /// Opens a trace, another engine's dump, a model's folder, a GGUF file or a hub id.
    pub fn open(name: &Path, progress: &dyn Progress) -> Result<Self> {
        let model = || Self::of(Checkpoint::fetch_any(name, progress)?);
        open_trace(name, Place::Engine)?.map_or_else(model, |trace| Ok(Self::Trace(trace)))
    }

    pub fn open_as(
        name: &Path,
        place: Place,
        replay: Replay,
        progress: &dyn Progress,
    ) -> Result<Self> {
        open_trace(name, place)?.map_or_else(
            || Self::open_model(name, replay, progress),
            |trace| Ok(Self::Trace(trace)),
        )
    }

    pub fn open_model(name: &Path, replay: Replay, progress: &dyn Progress) -> Result<Self> {
        let checkpoint = match replay {
            Replay::Either => fallback::fetch(name, progress)?,
            Replay::Native => Checkpoint::Known(Model::fetch(name, progress)?),
            Replay::Torch | Replay::Live if is_gguf(name) => {
                return Err(Error::Incomparable {
                    problem: format!(
                        "{} is a GGUF file, which PyTorch does not replay",
                        name.display()
                    ),
                    hint: "turn it into a folder first, with `bloomery convert`",
                });
            }
            Replay::Torch | Replay::Live => Checkpoint::Generic(Generic::fetch(name, progress)?),
        };
        Self::of(checkpoint)
    }

    fn of(checkpoint: Checkpoint) -> Result<Self> {
        Ok(match checkpoint {
            Checkpoint::Known(model) => Self::Model(Box::new(gguf::with_rounding_steps(model)?)),
            Checkpoint::Generic(model) => Self::Generic(Box::new(model)),
        })
    }

    pub fn side(&self) -> Side<'_> {
        match self {
            Self::Model(model) => Side::Model(model),
            Self::Generic(model) => Side::Generic(model),
            Self::Live => Side::Live,
            Self::Trace(trace) => Side::Trace(trace),
        }
    }

    fn trace_mut(&mut self) -> Option<&mut Trace> {
        if let Self::Trace(trace) = self { Some(trace) } else { None }
    }
}

/// `None` if `name` is no trace and no dump.
fn open_trace(name: &Path, place: Place) -> Result<Option<Trace>> {
    if name.is_dir() {
        return dump::open_folder(name, place);
    }
    (name.is_file() && !is_gguf(name)).then(|| dump::open_file(name, place)).transpose()
}

fn is_gguf(name: &Path) -> bool {
    name.extension().is_some_and(|ending| ending == "gguf")
        || (name.is_file() && gguf::is_gguf(name))
}

/// Where PyTorch replays one of `subjects`, opens the other models for it too.
pub fn open_alike<'s>(
    subjects: impl IntoIterator<Item = &'s mut Subject>,
    progress: &dyn Progress,
) -> Result<()> {
    let subjects: Vec<_> = subjects.into_iter().collect();
    if subjects.iter().any(|subject| subject.side().needs_torch()) {
        for subject in subjects {
            if let Subject::Model(model) = subject {
                *subject = Subject::open_model(Path::new(&model.name), Replay::Torch, progress)?;
            }
        }
    }
    Ok(())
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
    pub(crate) replay: Replay,
}

/// Both sides of a diff, opened.
pub struct Sides {
    sides: [Subject; 2],
    model: Option<Subject>,
}

impl Sides {
    /// Opens each name: a trace, an engine's dump, a model's folder, a GGUF file or a hub id.
    pub fn open(
        reference: &Path,
        engine: &Path,
        extras: &Extras,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let (map, replay) = (extras.map.as_deref().map(Map::open).transpose()?, extras.replay);
        let reference = match replay {
            Replay::Live => Subject::Live,
            _ => Subject::open_as(reference, Place::Reference, replay, progress)?,
        };
        let mut sides = [reference, Subject::open_as(engine, Place::Engine, replay, progress)?];
        let open = |name| Subject::open_model(name, replay, progress);
        let mut model = extras.model.as_deref().map(open).transpose()?;
        if let ([reference, Subject::Trace(engine)], None) = (&mut sides, &model) {
            model = loaded::open(engine, reference.side(), replay, progress);
        }
        let mut traces = sides.iter().filter_map(|own| own.side().trace());
        if replay == Replay::Either && traces.any(fallback::has_other_inputs) {
            for subject in sides.iter_mut().chain(&mut model) {
                if let Subject::Model(own) = subject
                    && own.naming.family.falls_back_to_torch()
                    && own.format != Format::Gguf
                {
                    *subject = Subject::open_model(Path::new(&own.name), Replay::Torch, progress)?;
                }
            }
        }
        let knows_stages = !sides.iter().chain(&model).any(|own| own.side().needs_torch());
        let mut traces: Vec<_> = sides.iter_mut().filter_map(Subject::trace_mut).collect();
        dump::name_layers(&mut traces, &extras.layers)?;
        map.map(|map| map.apply(&mut traces, knows_stages)).transpose()?;
        open_alike(sides.iter_mut().chain(&mut model), progress)?;
        Ok(Self { sides, model })
    }

    /// The reference and the engine.
    pub(crate) fn sides(&self) -> [Side<'_>; 2] {
        self.sides.each_ref().map(Subject::side)
    }

    /// The reference, the engine, and then the model that the engine loaded.
    pub(crate) fn all(&self) -> impl Iterator<Item = Side<'_>> {
        self.sides.iter().chain(&self.model).map(Subject::side)
    }

    /// What the report calls an engine that is a trace.
    pub(crate) fn name_engine(&mut self, name: String) {
        self.sides[1].trace_mut().into_iter().for_each(|trace| trace.name.clone_from(&name));
    }

    /// Fits each dump to the model and to the input of `request`, and compares the sides.
    pub fn diff(self, request: &Request, progress: &dyn Progress) -> Result<Report> {
        let model = self.model.as_ref().map(Subject::side).or(request.model);
        fit_and_diff(self.sides(), &Request { model, ..request.clone() }, progress)
    }
}

/// Opens the reference trace of a conversion, and renames its tensors by the file `map`.
pub fn open_reference(path: &Path, map: Option<&Path>, is_built_in: bool) -> Result<Trace> {
    let folder =
        path.is_dir().then(|| dump::open_folder(path, Place::Reference)).transpose()?.flatten();
    let mut trace = folder.map_or_else(|| dump::open_file(path, Place::Reference), Ok)?;
    map.map(|map| Map::open(map)?.apply(&mut [&mut trace], is_built_in)).transpose()?;
    Ok(trace)
}
