//! `bloomery diff` of a server, of its saved replies, or of rollouts.

use std::path::Path;

use anyhow::{Result, ensure};
use bloomery_verify::Report;
use bloomery_verify::internal::endpoint::{Plan, Transcript, are_rollouts, read_rollouts};
use bloomery_verify::internal::{Checker, OutputKind, Subject};

use super::Args;
use crate::console::Console;

impl Args {
    /// Whether `engine` is known only by its log-probabilities.
    pub(super) fn has_logprobs(&self, engine: &Path) -> bool {
        self.server.endpoint(engine).is_some()
            || Transcript::is_file(engine)
            || are_rollouts(engine)
    }

    pub(super) fn diff_logprobs(
        &self,
        reference: &Path,
        engine: &Path,
        console: &Console,
    ) -> Result<Report> {
        let (endpoint, prompt) = (self.server.endpoint(engine), self.input.for_server()?);
        ensure!(
            self.model.is_none(),
            "`--model` is for a trace or a dump\n\nhint: give the checkpoint that the engine loaded as REF"
        );
        ensure!(
            self.map.is_none()
                && self.layers.is_empty()
                && self.dtype.is_none()
                && !self.capture.is_given(),
            "`--map`, `--layers`, `--dtype` and the options of a capture are not for log-probabilities\n\nhint: leave them out"
        );
        let asks = prompt.is_some()
            || self.save.is_some()
            || self.context.is_some()
            || self.server.is_given();
        ensure!(
            endpoint.is_some() || !asks,
            "{} holds its own tokens, so the options that say what to ask a server do nothing\n\nhint: leave them out",
            engine.display()
        );
        let open = |name| Subject::open_model(name, self.replayer(), console);
        let (model, base) = (open(reference)?, self.base.as_deref().map(open).transpose()?);
        console.opened_side(model.side());
        let (python, device) = (self.replay.python.python(), self.common.options(None)?.device);
        let checker = Checker::new(
            model.side(),
            base.as_ref().map(Subject::side),
            (&python, device),
            console,
        )?;
        let evidence = match endpoint {
            Some(endpoint) => {
                let context = self.context.map_or(Plan::DEFAULT_CONTEXT, |tokens| tokens as usize);
                let transcript = checker
                    .survey(&endpoint, &prompt.map_or(Plan::Standard(context), Plan::Own))?;
                self.save
                    .iter()
                    .try_for_each(|path| OutputKind::Replies.write(path, &transcript.to_json()))?;
                checker.read(&transcript)?
            }
            None if Transcript::is_file(engine) => checker.read(&Transcript::open(engine)?)?,
            None => read_rollouts(engine)?,
        };
        let report = checker.judge(evidence, self.policy())?;
        bloomery_checkpoint::internal::mapped::check_all()?;
        Ok(report)
    }
}
