//! Runs a case's engine under one combination of settings, to get its tensors, its tokens or its
//! latency.

use std::cell::Cell;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use bloomery_runtime::Options;
use bloomery_runtime::internal::OptionsExt;
use regex::Regex;
use tempfile::TempDir;

use super::case::Engine;
use super::dump::Slot;
use super::process::{Finished, Invocation};
use super::setting::Choice;
use super::template::{FLAGS, Values, mentions};
use super::tokens::Reply;
use super::{
    Case, Error, Failure, Host, Inputs, Outcome, Prints, Proof, ProofStatus, Result, Setting,
    TokenChecker, own, scratch,
};

use crate::capture::{Hooks, Settings};
use crate::schema::Verdict;

const DEFAULT_DUMP: &str = "{out}/dump";

pub(crate) struct CaseRunner<'a> {
    pub case: &'a Case,
    pub host: &'a Host<'a>,
    pub inputs: Inputs,
    pub settings: Vec<Setting>,
    /// Where the commands run.
    pub folder: PathBuf,
    pub engine: Engine,
    pub options: Options,
    values: Values,
    /// Whether its tensors are captured, as it writes no dump.
    is_captured: Cell<bool>,
    reply_pattern: Option<Regex>,
    latency_pattern: Option<Regex>,
}

/// A combination, and the folder `{out}` in which its command may have built the engine.
pub(crate) struct Build {
    /// For each setting, the index of its value.
    pub combination: Vec<usize>,
    out: TempDir,
}

impl Build {
    pub fn empty(combination: &[usize]) -> Result<Self> {
        Ok(Self { combination: combination.into(), out: scratch()? })
    }

    pub fn out(&self) -> &Path {
        self.out.path()
    }
}

impl<'a> CaseRunner<'a> {
    pub fn prepare(case: &'a Case, host: &'a Host<'a>) -> Result<Self> {
        let spec = &case.spec;
        let mut options = host.options;
        options.dtype = spec.dtype()?.or(options.dtype);
        spec.set.iter().try_for_each(|pair| options.set(pair))?;
        let inputs = Inputs::prepare(case, host)?;
        let (engine, settings) = match &spec.engine {
            Some(engine) => (engine.clone(), case.settings.clone()),
            None => {
                let model = inputs.model.as_ref().expect("a case has an engine or a model");
                let model = model.side().model().ok_or_else(|| {
                    let problem = format!("{}: bloomery's own runtime runs only the families that are built in", case.name);
                    Error::refused(problem, "give the case an `[engine]`, or compare the checkpoint with `bloomery diff`")
                })?;
                let with_ids = spec.ids.is_some() || spec.prompt.is_some();
                (own::engine(&options, with_ids), own::settings(&options, model))
            }
        };

        let mut values = Values::default();
        values.set("bloomery", &host.program);
        values.set("reference", &inputs.reference);
        values.set("n", spec.new_tokens().to_string());
        inputs.loaded.iter().for_each(|model| values.set("model", model));
        spec.prompt.iter().for_each(|prompt| values.set("prompt", prompt));
        if !inputs.ids.is_empty() {
            values.set("ids", inputs.ids.iter().map(u32::to_string).collect::<Vec<_>>().join(","));
        }
        let compile =
            |text: Option<&String>| pattern(text).map_err(|error| error.within(&case.name));
        let runner = Self {
            is_captured: Cell::new(
                spec.engine.is_some()
                    && engine.dump.is_none()
                    && !uses(&engine, &settings, "dump")
                    && !uses(&engine, &settings, "out"),
            ),
            reply_pattern: compile(
                engine.generate.as_ref().and_then(|step| step.pattern.as_ref()),
            )?,
            latency_pattern: compile(engine.bench.as_ref().and_then(|step| step.pattern.as_ref()))?,
            folder: engine.folder.iter().fold(case.folder.clone(), |folder, to| folder.join(to)),
            case,
            host,
            inputs,
            settings,
            engine,
            options,
            values,
        };
        runner.validate().map_err(|error| error.within(&case.name))?;
        Ok(runner)
    }

    /// Finds a mistake in any command now, and not after hours of searching.
    fn validate(&self) -> Result<()> {
        let (mut values, _) = self.values(Path::new(""))?;
        if let Some(url) = &self.engine.url {
            if self.engine.command.is_empty() {
                return values.fill(url).map(drop);
            }
            values.set("port", "");
            values.fill(url)?;
        }
        let choices = || self.settings.iter().flat_map(|setting| &setting.values);
        let flags: Vec<_> = choices().flat_map(|choice| &choice.arguments).collect();
        let variables = choices().filter_map(|choice| choice.variable.as_ref()?.1.as_ref());
        variables
            .chain(self.engine.env.values())
            .try_for_each(|value| values.fill(value).map(drop))?;
        for command in
            [Some(&self.engine.command), self.generating(), self.timed()].into_iter().flatten()
        {
            if values.command(command, &flags)?.is_empty() {
                return Err(Error::refused(
                    "a `command` is empty",
                    "list a program and its arguments",
                ));
            }
            let runs_a_build = *command != self.engine.command && self.uses_out(command);
            if !(flags.is_empty() || runs_a_build || command.iter().any(|word| word == FLAGS)) {
                return Err(Error::refused(
                    format!("the settings' flags do not reach `{}`", command[0]),
                    "put \"{flags}\" among its arguments",
                ));
            }
        }
        Ok(())
    }

    pub fn is_own(&self) -> bool {
        self.case.spec.engine.is_none()
    }

    /// The original settings: the first value of each.
    pub fn start(&self) -> Vec<usize> {
        vec![0; self.settings.len()]
    }

    fn choices(&self, combination: &[usize]) -> impl Iterator<Item = &Choice> {
        self.settings.iter().zip(combination).map(|(setting, &value)| &setting.values[value])
    }

    /// The command that generates, unless that is the main one.
    fn generating(&self) -> Option<&Vec<String>> {
        self.engine.generate.as_ref()?.command.as_ref()
    }

    /// The command that is timed, unless that is the main one.
    fn timed(&self) -> Option<&Vec<String>> {
        self.engine.bench.as_ref().and_then(|bench| bench.command.as_ref()).or(self.generating())
    }

    fn uses_out(&self, command: &[String]) -> bool {
        command.iter().chain(self.engine.env.values()).any(|word| mentions(word, "out"))
    }

    /// Whether generating or timing may need what the main command left in `{out}`.
    pub fn needs_build(&self) -> bool {
        self.engine.url.is_none()
            && [self.generating(), self.timed()]
                .into_iter()
                .flatten()
                .any(|command| self.uses_out(command))
    }

    /// The placeholders of one run, and the path of its dump.
    pub(super) fn values(&self, out: &Path) -> Result<(Values, PathBuf)> {
        let mut values = self.values.clone();
        values.set("out", out);
        let dump =
            self.folder.join(values.fill(self.engine.dump.as_deref().unwrap_or(DEFAULT_DUMP))?);
        values.set("dump", &dump);
        Ok((values, dump))
    }

    fn run(
        &self,
        command: &[String],
        build: &Build,
        hooks: Option<&Hooks>,
    ) -> Result<(Finished, Slot)> {
        let (values, dump) = self.values(build.out.path())?;
        let slot = Slot::open(dump)?;
        Ok((self.invocation(command, build, &values, hooks)?.run(self.host)?, slot))
    }

    pub(super) fn invocation(
        &self,
        command: &[String],
        build: &Build,
        values: &Values,
        hooks: Option<&Hooks>,
    ) -> Result<Invocation<'_>> {
        let flags: Vec<_> =
            self.choices(&build.combination).flat_map(|choice| &choice.arguments).collect();
        let fixed = self.engine.env.iter().map(|(name, value)| (name, Some(value)));
        let chosen = self.choices(&build.combination).filter_map(|choice| choice.variable.as_ref());
        let variables = fixed.chain(chosen.map(|(name, value)| (name, value.as_ref())));
        let variables = variables.map(|(name, value)| {
            Ok((name.as_str(), value.map(|value| values.fill(value)).transpose()?))
        });
        let mut variables: Vec<(&str, Option<OsString>)> = variables.collect::<Result<_>>()?;
        let own = |name| {
            variables
                .iter()
                .rfind(|own| own.0 == name)
                .map_or_else(|| std::env::var_os(name), |own| own.1.clone())
        };
        let hooked = hooks.map(|hooks| hooks.variables(own)).unwrap_or_default();
        variables.extend(hooked.into_iter().map(|(name, value)| (name, Some(value))));
        Ok(Invocation {
            words: values.command(command, &flags)?,
            variables,
            folder: &self.folder,
            timeout: self.case.spec.timeout(),
        })
    }

    /// Runs `command` on `build`, or else the main command afresh.
    fn run_step(
        &self,
        command: Option<&Vec<String>>,
        build: &Build,
    ) -> Result<Result<Finished, Failure>> {
        let finished = match command {
            Some(command) => self.run(command, build, None)?.0,
            None => self.run(&self.engine.command, &Build::empty(&build.combination)?, None)?.0,
        };
        Ok(finished.succeeded())
    }

    /// Runs the main command in the empty `build`.
    pub fn build(&self, build: &Build) -> Result<Result<(), Failure>> {
        Ok(self.run_step(Some(&self.engine.command), build)?.map(drop))
    }

    /// Runs the main command in the empty `build`, and compares its dump with the reference.
    pub fn examine(&self, build: &Build) -> Result<Outcome> {
        if self.engine.url.is_some() {
            return self.examine_server(build);
        } else if self.is_captured.get() {
            return self.examine_capture(build);
        }
        let (finished, slot) = self.run(&self.engine.command, build, None)?;
        if self.is_own() && matches!(finished.code(), Some(0 | 1)) {
            return Ok(Outcome::of_report(serde_json::from_str(&finished.stdout)));
        }
        match finished.succeeded().and_then(|_| slot.filled()) {
            // `{out}` may have been only where it builds its engine.
            Err(Failure::NoDump(_))
                if self.engine.dump.is_none() && !uses(&self.engine, &self.settings, "dump") =>
            {
                drop(slot);
                self.examine_capture(&Build::empty(&build.combination)?)
            }
            Err(failure) => Ok(Outcome::NoVerdict(failure)),
            Ok(()) => self.outcome(self.inputs.diff(&slot.path, self.options, self.host)),
        }
    }

    /// As `bloomery diff MODEL -- COMMAND` does, with a second run if the first may hide a fault.
    fn examine_capture(&self, build: &Build) -> Result<Outcome> {
        let capture = |hooks: &Hooks, build: &Build| -> Result<_> {
            let nothing = |error: crate::Error| {
                Failure::NoDump(format!(
                    "the command exited 0, and wrote no `dump`, and {}",
                    error.to_string().replace("\n\n", "\n")
                ))
            };
            let finished = self.run(&self.engine.command, build, Some(hooks))?.0;
            Ok(finished.succeeded().and_then(|_| hooks.collect().map_err(nothing)))
        };
        let diff = |hooks: &Hooks, capture: &crate::capture::Capture| {
            let path = hooks.folder().join("capture.safetensors");
            capture.save(&path).and_then(|()| self.inputs.diff(&path, self.options, self.host))
        };
        let hooks = Hooks::new(Settings::default())?;
        let full = match capture(&hooks, build)? {
            Ok(full) => full,
            Err(failure) => return Ok(Outcome::NoVerdict(failure)),
        };
        self.is_captured.set(true);
        match diff(&hooks, &full) {
            Ok(report) if report.verdict == Verdict::Agree && full.has_switched_off => {
                let hooks = hooks.light()?;
                match capture(&hooks, &Build::empty(&build.combination)?)? {
                    Ok(light) => self.outcome(full.settle(report, &light, || diff(&hooks, &light))),
                    // A light capture sees nothing of a CUDA graph.
                    Err(Failure::NoDump(_)) => self.outcome(Ok(report)),
                    Err(failure) => Ok(Outcome::NoVerdict(failure)),
                }
            }
            report => self.outcome(report),
        }
    }

    pub(super) fn outcome(&self, report: crate::Result<crate::Report>) -> Result<Outcome> {
        self.host.check_interrupt()?;
        Ok(match report {
            Ok(report) => Outcome::of_report(serde_json::to_value(report)),
            Err(error) => {
                Outcome::NoVerdict(Failure::Unreadable(error.to_string().replace("\n\n", "\n")))
            }
        })
    }

    /// Checks the tokens that `combination` generates. `None` if the case has no model or no input.
    pub fn token_checker(&self, combination: &[usize]) -> Result<Option<TokenChecker<'_>>> {
        let mut options = self.options;
        let flags = self
            .choices(combination)
            .flat_map(|choice| &choice.arguments)
            .filter(|_| self.is_own());
        flags
            .filter_map(|flag| flag.strip_prefix("--set="))
            .try_for_each(|pair| options.set(pair))?;
        let Inputs { model, ids, has_image, .. } = &self.inputs;
        let model = model.as_ref().filter(|_| !ids.is_empty() && !has_image);
        model
            .map(|model| {
                TokenChecker::new(
                    model.side(),
                    ids,
                    options.decisions().quantize_activations,
                    self.host,
                )
            })
            .transpose()
    }

    pub fn prove_tokens(&self, build: &Build) -> Result<Proof> {
        let spec = &self.case.spec;
        let (expected, count) = (spec.tokens.as_deref().unwrap_or_default(), spec.new_tokens());
        let skipped = |reason| Ok(ProofStatus::NotMade.with(reason));
        if self.engine.url.is_some() {
            return skipped("a server's tokens are judged with its log-probabilities");
        }
        let token_checker = self.token_checker(&build.combination)?;
        let prints = match &self.engine.generate {
            None => return skipped("the case has no `[engine.generate]`"),
            _ if count == 0 => return skipped("no tokens were asked for"),
            _ if self.inputs.has_image && expected.is_empty() => {
                return skipped("the input has an image");
            }
            _ if token_checker.is_none() && expected.is_empty() => {
                return skipped(
                    "the case has neither `tokens`, nor a model and an input to predict them from",
                );
            }
            Some(generate) => generate.prints,
        };
        let finished = self.run_step(self.generating(), build)?;
        match (finished.and_then(|finished| self.reply(&finished.stdout, prints)), token_checker) {
            (Ok(reply), Some(token_checker)) => token_checker.judge(reply, expected, count),
            (Ok(reply), None) => Ok(reply.judge_exactly(expected)),
            (Err(failure), _) => Ok(ProofStatus::Error.with(failure)),
        }
    }

    fn reply(&self, stdout: &str, prints: Prints) -> Result<Reply, Failure> {
        let text = self
            .reply_pattern
            .as_ref()
            .map_or(Ok(stdout), |pattern| capture(pattern, &[stdout]))?;
        if prints == Prints::Text {
            return Ok(Reply::Text(text.into()));
        }
        let words = text.split(|c: char| c.is_whitespace() || "[],".contains(c));
        let id = |word: &str| word.parse().map_err(|_| misprinted(word, "a token id"));
        words.filter(|word| !word.is_empty()).map(id).collect::<Result<_, _>>().map(Reply::Ids)
    }

    /// One run's latency: the figure that it prints, or else its seconds.
    pub fn time(&self, build: &Build) -> Result<Result<f64, Failure>> {
        if self.engine.url.is_some() {
            return self.time_server(self.timed().unwrap_or(&self.engine.command), build);
        }
        Ok(self.run_step(self.timed(), build)?.and_then(|finished| {
            let Some(pattern) = &self.latency_pattern else {
                return Ok(finished.elapsed.as_secs_f64());
            };
            let figure = capture(pattern, &[&finished.stdout, &finished.stderr])?;
            let time =
                figure.trim().parse().ok().filter(|time: &f64| *time > 0.0 && time.is_finite());
            time.ok_or_else(|| misprinted(figure, "a time above 0"))
        }))
    }

    /// What [`Self::time`] measures, in words.
    pub fn timing_method(&self) -> &'static str {
        match (&self.latency_pattern, self.timed()) {
            _ if self.is_own() => "`bloomery bench`",
            _ if self.engine.url.is_some() => "the time for each token of one reply",
            (Some(_), _) => "the time that the engine prints",
            (None, Some(_)) => "wall time",
            (None, None) => "wall time, including any build and the dump",
        }
    }
}

/// Whether the main command of `engine` is given the placeholder `name`.
fn uses(engine: &Engine, settings: &[Setting], name: &str) -> bool {
    let choices = settings.iter().flat_map(|setting| &setting.values);
    let chosen = choices.flat_map(|choice| {
        choice.arguments.iter().chain(choice.variable.iter().flat_map(|own| &own.1))
    });
    engine.command.iter().chain(engine.env.values()).chain(chosen).any(|word| mentions(word, name))
}

fn pattern(text: Option<&String>) -> Result<Option<Regex>> {
    let Some(text) = text else { return Ok(None) };
    let hint = "write a regular expression with one (group) around what is wanted";
    match Regex::new(text) {
        Ok(pattern) if pattern.captures_len() > 1 => Ok(Some(pattern)),
        Ok(_) => Err(Error::refused(format!("the pattern `{text}` has no group"), hint)),
        Err(error) => Err(Error::refused(format!("a `pattern` is not valid: {error}"), hint)),
    }
}

/// The first group of the first match in `outputs`.
fn capture<'t>(pattern: &Regex, outputs: &[&'t str]) -> Result<&'t str, Failure> {
    let found = outputs.iter().find_map(|output| pattern.captures(output)?.get(1));
    let missing =
        || Failure::Unreadable(format!("the engine printed nothing that matches `{pattern}`"));
    found.map(|found| found.as_str()).ok_or_else(missing)
}

fn misprinted(found: &str, expected: &str) -> Failure {
    let found: String = found.chars().take(40).collect();
    Failure::Unreadable(format!("the engine printed {found:?}, expected {expected}"))
}
