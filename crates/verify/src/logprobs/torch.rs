//! Scores with the model's own PyTorch code. Python's side is `_replay/scores.py`.

use bloomery_checkpoint::internal::Generic;
use bloomery_runtime::Device;
use bloomery_runtime::internal::logit_pieces;
use serde_json::json;

use super::edit::{Edit, Settings};
use super::scorer::{Query, Receiver, Scorer};
use crate::Result;
use crate::replay::torch::{Numerics, Python, Server, TorchModel};

pub struct TorchScorer<'a> {
    model: TorchModel<'a>,
    settings: Settings,
}

impl<'a> TorchScorer<'a> {
    pub fn start(stored: &'a Generic, python: &Python, device: Device) -> Result<Self> {
        let model = TorchModel::load(&Server::start(python, device)?, Some(stored))?;
        let mut settings: Settings = model.ask("editable", json!({}))?.0;
        settings.is_quantized = stored.entries().iter().any(|entry| entry.scheme.is_some());
        Ok(Self { model, settings })
    }
}

impl Scorer for TorchScorer<'_> {
    fn settings(&self) -> &Settings {
        &self.settings
    }

    fn describe(&self) -> String {
        self.model.describe()
    }

    fn ignores_prefill(&self, _: usize) -> bool {
        !self.settings.has_rope_scaling
    }

    fn score(
        &self,
        queries: &[Query],
        edits: &[Edit],
        noise: Option<&Numerics>,
        receive: &mut Receiver,
    ) -> Result<()> {
        self.model.server.assumed_codes.set(noise.and_then(|noise| noise.arithmetic.weights));
        for Query { ids, prefill, rows } in queries {
            let request = json!({"ids": ids, "prefill": prefill, "rows": rows, "edits": edits, "numerics": noise.map(Numerics::to_json)});
            let Some(logits) = self.model.ask::<()>("score", request)?.1.pop() else { break };
            for piece in logit_pieces(logits.tokens(), logits.width()) {
                receive(&logits.piece(piece));
            }
        }
        Ok(())
    }
}
