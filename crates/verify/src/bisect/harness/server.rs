//! An engine that is a server: one that runs already, or one that the case's command starts.

use std::net::{Ipv4Addr, TcpListener};

use bloomery_checkpoint::internal::ErrorExt;

use super::{Build, CaseRunner, Error, Failure, Outcome, Result};
use crate::diff::{Policy, Subject};
use crate::endpoint::{Endpoint, Plan, Prompt, time_one};
use crate::logprobs::Checker;

/// A port of the loopback interface that was free just now.
fn free_port() -> Result<u16> {
    let bound = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|own| own.local_addr());
    Ok(bound
        .map_err(bloomery_checkpoint::Error::io("find a port of", "127.0.0.1".as_ref()))?
        .port())
}

impl CaseRunner<'_> {
    /// Compares the server's log-probabilities with the reference's.
    pub(super) fn examine_server(&self, build: &Build) -> Result<Outcome> {
        let (host, spec) = (self.host, &self.case.spec);
        let model = Subject::open_model(&self.inputs.reference, host.replay, host.progress)?;
        let checker =
            Checker::new(model.side(), None, (&host.python, self.options.device), host.progress)?;
        let own = spec.prompt.clone().map(Prompt::Text).or(spec.ids.clone().map(Prompt::Ids));
        let standard = Plan::Standard(self.engine.context.unwrap_or(Plan::DEFAULT_CONTEXT));
        let plan = own.map_or(standard, Plan::Own);
        let command = &self.engine.command;
        let transcript =
            match self.with_server(command, build, |endpoint| checker.survey(endpoint, &plan))? {
                Ok(transcript) => transcript,
                Err(failure) => return Ok(Outcome::NoVerdict(failure)),
            };
        let report =
            checker.read(&transcript).and_then(|own| checker.judge(own, Policy::default()));
        Ok(self.outcome(report)?.of_any_length())
    }

    pub(super) fn time_server(
        &self,
        command: &[String],
        build: &Build,
    ) -> Result<Result<f64, Failure>> {
        let model = self.inputs.model.as_ref().map(|model| model.side().tokenizer()).transpose()?;
        let has_template = model.flatten().is_some_and(|own| own.chat_template().is_some());
        let name = self.case.spec.reference.to_string_lossy();
        self.with_server(command, build, |endpoint| {
            time_one(endpoint, &name, has_template, self.host.progress)
        })
    }

    /// Gives `ask` the server, which `command` starts unless it is empty.
    fn with_server<T>(
        &self,
        command: &[String],
        build: &Build,
        ask: impl FnOnce(&Endpoint) -> crate::Result<T>,
    ) -> Result<Result<T, Failure>> {
        let (mut values, _) = self.values(build.out())?;
        if !command.is_empty() {
            values.set("port", free_port()?.to_string());
        }
        let endpoint = Endpoint {
            url: values
                .fill(self.engine.url.as_deref().unwrap_or_default())?
                .to_string_lossy()
                .into(),
            served_model: self.engine.served_model.clone(),
            timeout: self.case.spec.timeout(),
        };
        let unreadable =
            |error: crate::Error| Failure::Unreadable(error.to_string().replace("\n\n", "\n"));
        if command.is_empty() {
            return Ok(ask(&endpoint).map_err(unreadable));
        }
        if endpoint.is_ready()? {
            return Err(Error::refused(
                format!("{} answers before the case's command has run", endpoint.url),
                "stop that server, or put `{port}` in the `url` and in the command",
            ));
        }
        let server = self.invocation(command, build, &values, None)?.start(self.host)?;
        Ok(match server.wait_until(self.host, || Ok(endpoint.is_ready()?))? {
            Err(finished) => Err(finished.failure()),
            Ok(server) => match ask(&endpoint) {
                Ok(found) => Ok(found),
                // Its own last words say more than a broken connection.
                Err(error) => Err(server.crash()?.unwrap_or_else(|| unreadable(error))),
            },
        })
    }
}
