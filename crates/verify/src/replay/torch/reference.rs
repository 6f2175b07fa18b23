//! The values that a model in PyTorch expects, for matching tensors by value.

use bloomery_checkpoint::internal::Generic;
use bloomery_runtime::Device;
use serde::Deserialize;
use serde_json::json;

use super::{Python, Server, TorchModel};
use crate::Result;
use crate::trace::Trace;
use crate::trace::matching::{Expected, Reference, Survey};

pub struct TorchReference<'a> {
    /// `None` for a live module.
    pub stored: Option<&'a Generic>,
    pub python: &'a Python,
    pub device: Device,
}

#[derive(Deserialize)]
struct Reply {
    stages: Vec<About>,
    unknown: Vec<String>,
    misfits: Vec<String>,
}

/// Its expected values follow the reply, and then the recorded ones if it has any.
#[derive(Deserialize)]
struct About {
    names: Vec<String>,
    is_recorded: bool,
    head_dim: Option<usize>,
}

impl Reference for TorchReference<'_> {
    fn survey(&self, trace: &Trace, tokens: &[usize]) -> Result<Survey> {
        let server = Server::start(self.python, self.device)?;
        let model = TorchModel::load(&server, self.stored)?;
        let request =
            json!({"model": model.id, "recording": model.open(trace)?.id, "tokens": tokens});
        let (Reply { stages, unknown, misfits }, matrices) = server.call("survey", request)?;
        let mut matrices = matrices.into_iter();
        let expected = |About { names, is_recorded, head_dim }| {
            let values = matrices.next()?;
            Some(Expected {
                tiled: None,
                names,
                values,
                recorded: is_recorded.then(|| matrices.next()).flatten(),
                head_dim,
            })
        };
        let stages = stages.into_iter().map_while(expected).collect();
        Ok(Survey { stages, unknown, misfits, vocabulary: model.about.vocabulary })
    }
}
