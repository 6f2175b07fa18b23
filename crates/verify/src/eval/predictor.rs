//! A model's logits for a window of text, from bloomery's runtime or from PyTorch.

use bloomery_checkpoint::internal::Logits;
use bloomery_checkpoint::{FloatType, Model, Progress, Unit};
use bloomery_runtime::Options;
use bloomery_runtime::internal::{Activations, Matrix, OptionsExt, Session};

use super::{Request, Windows};
use crate::columns::finish_logits;
use crate::diff::Side;
use crate::replay::native::arithmetic::{Arithmetic, Inputs};
use crate::replay::torch::{Numerics, Server, TorchModel};
use crate::{Error, Result};

pub enum Predictor<'a> {
    Native(&'a Model),
    Torch(TorchModel<'a>),
}

pub enum Running<'a> {
    Native(Box<Session<'a>>, Logits),
    Torch(TorchModel<'a>, Options),
}

impl<'a> Predictor<'a> {
    pub fn of(
        sides: [Side<'a>; 2],
        request: &Request,
        progress: &dyn Progress,
    ) -> Result<[Self; 2]> {
        if let [Side::Model(reference), Side::Model(engine)] = sides {
            return Ok([reference, engine].map(Self::Native));
        }
        progress.start("starting PyTorch", 0, Unit::Steps);
        let server = Server::start(&request.python, request.options.device)?;
        let [reference, engine] = sides.map(|side| {
            let model = TorchModel::load(&server, side.generic())?;
            model.about.vocabulary.map(|_| Self::Torch(model.clone())).ok_or(Error::Incomparable {
                problem: format!("{} takes no text", model.about.class),
                hint: "this needs a causal language model; `bloomery diff` takes any other",
            })
        });
        Ok([reference?, engine?])
    }

    pub fn native(&self) -> Option<&'a Model> {
        match self {
            Self::Native(model) => Some(model),
            Self::Torch(_) => None,
        }
    }

    pub fn name(&self) -> String {
        match self {
            Self::Native(model) => model.name.clone(),
            Self::Torch(model) => {
                model.stored.map_or(&model.about.class, |stored| &stored.name).clone()
            }
        }
    }

    pub fn vocabulary(&self) -> usize {
        match self {
            Self::Native(model) => model.settings.vocab_size,
            Self::Torch(model) => model.about.vocabulary.unwrap_or_default(),
        }
    }

    /// The ids of `windows`, if it can run each.
    pub fn check(&self, windows: Windows) -> Result<Vec<Vec<u32>>> {
        match self {
            Self::Native(model) => windows.for_model(model),
            Self::Torch(_) => windows.for_vocabulary(&self.name(), self.vocabulary()),
        }
    }

    /// What the reader should know of how it is run.
    pub fn note(&self, options: &Options) -> Option<String> {
        let Self::Torch(model) = self else { return None };
        let activations =
            ", with the engine's quantized activations simulated as noise of their size";
        let activations = numerics(model, options).map_or("", |_| activations);
        Some(format!("PyTorch ran both models{activations}"))
    }

    pub fn start(&self, options: &Options, tokens: usize) -> Result<Running<'a>> {
        Ok(match self {
            Self::Native(model) => {
                let session = Session::for_logits(model, options, tokens)?;
                Running::Native(Box::new(session), model.settings.logits)
            }
            Self::Torch(model) => Running::Torch(model.clone(), *options),
        })
    }
}

fn numerics(model: &TorchModel, options: &Options) -> Option<Numerics> {
    let mut entries = model.stored.iter().flat_map(|stored| stored.entries());
    let is_asked = options.decisions().quantize_activations == Activations::AsStated;
    let arithmetic = Arithmetic { activations: Some(Inputs::Stated), ..Arithmetic::default() };
    (is_asked && entries.any(|entry| entry.activations.input.is_some()))
        .then(|| Numerics::new(FloatType::F32, arithmetic))
}

impl Running<'_> {
    /// A row for each of `ids`, of which [`Self::head`] makes the logits.
    pub fn before_head(&mut self, ids: &[u32]) -> Result<Matrix> {
        match self {
            Self::Native(session, _) => Ok(session.before_head(ids)?),
            Self::Torch(model, options) => model.logits(ids, numerics(model, options).as_ref()),
        }
    }

    pub fn head(&mut self, rows: Matrix) -> Result<Matrix> {
        match self {
            Self::Native(session, logits) => Ok(finish_logits(session.head(rows)?, *logits)),
            Self::Torch(..) => Ok(rows),
        }
    }

    pub fn options(&self) -> Options {
        match self {
            Self::Native(session, _) => session.options(),
            Self::Torch(_, options) => {
                let mut options = *options;
                options.dtype = Some(FloatType::F32);
                options
            }
        }
    }
}
