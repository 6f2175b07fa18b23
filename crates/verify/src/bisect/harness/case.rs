//! The case file: an engine, what it must agree with, and what may be changed. See docs/check.md
//! and docs/bisect.md.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bloomery_checkpoint::internal::ErrorExt;
use bloomery_checkpoint::{self as checkpoint, FloatType};
use serde::{Deserialize, Serialize};

use super::setting::SettingSpec;
use super::{Error, Result, Setting};
use crate::endpoint::Plan;

const FORMAT: u32 = 1;
const MAX_BYTES: u64 = 1 << 20;
const MAX_NEW_TOKENS: usize = 4096;
const DEFAULT_NEW_TOKENS: usize = 16;
/// Compiling a large engine takes tens of minutes.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(3600);
const DEFAULT_REPEATS: usize = 7;

/// A validated case file.
pub struct Case {
    /// What to call it in messages.
    pub(crate) name: String,
    /// The folder that its paths are relative to, and in which its commands run.
    pub(crate) folder: PathBuf,
    pub(crate) spec: Spec,
    pub(super) settings: Vec<Setting>,
}

/// A case given by command-line arguments instead of a file.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Draft {
    pub reference: Option<PathBuf>,
    pub model: Option<PathBuf>,
    /// The options of each `bloomery convert` that `model` goes through.
    pub convert: Vec<Vec<String>>,
    pub prompt: Option<String>,
    pub ids: Option<Vec<u32>>,
    pub max_new_tokens: Option<usize>,
    /// The engine. Where this is empty, bloomery runs `model` itself.
    pub command: Vec<String>,
    /// How `command` prints what it generates, if it does.
    pub prints: Option<Prints>,
    /// Where the engine answers, if it is a server.
    pub url: Option<String>,
    pub served_model: Option<String>,
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Spec {
    pub format: u32,
    pub reference: PathBuf,
    pub model: Option<PathBuf>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub convert: Vec<Vec<String>>,
    pub map: Option<PathBuf>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub layers: Vec<usize>,
    pub prompt: Option<String>,
    pub ids: Option<Vec<u32>>,
    pub tokens: Option<Vec<u32>>,
    pub max_new_tokens: Option<usize>,
    pub dtype: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub set: Vec<String>,
    /// In seconds, for each command.
    pub timeout: Option<f64>,
    pub at_least: Option<Minimum>,
    pub engine: Option<Engine>,
    pub latency: Option<LatencySpec>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub decision: Vec<SettingSpec>,
}

/// The least that a dump must contain for its agreement to count.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Minimum {
    pub coverage: Option<f64>,
    pub stages: Option<usize>,
    pub tokens: Option<usize>,
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Engine {
    /// With a `url`, it starts that server, and may be left out.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub command: Vec<String>,
    pub url: Option<String>,
    pub served_model: Option<String>,
    /// The length of a server's long prompt.
    pub context: Option<usize>,
    pub dump: Option<String>,
    /// Where the commands run, if not beside the case.
    pub folder: Option<PathBuf>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub env: BTreeMap<String, String>,
    pub generate: Option<Generate>,
    pub bench: Option<Bench>,
}

#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Generate {
    pub command: Option<Vec<String>>,
    pub prints: Prints,
    pub pattern: Option<String>,
}

/// The form in which an engine prints what it generates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Prints {
    Ids,
    Text,
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Bench {
    pub command: Option<Vec<String>>,
    pub pattern: Option<String>,
}

#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct LatencySpec {
    pub max_ratio: Option<f64>,
    pub repeats: Option<usize>,
    pub baseline: Option<Baseline>,
}

/// How the baseline that a case is timed against differs from the case itself.
#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Baseline {
    pub model: Option<PathBuf>,
    #[serde(default)]
    pub set: Vec<String>,
    pub command: Option<Vec<String>>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
}

impl Case {
    pub fn open(path: &Path) -> Result<Self> {
        let refuse = |problem: String, hint: &str| checkpoint::Error::file(path, problem, hint);
        // A prompt of several lines must not depend on how git checks the file out.
        let text = checkpoint::internal::file::read_text(path, MAX_BYTES)?.replace("\r\n", "\n");
        let misread = |error: toml::de::Error| {
            let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
            let line = before.matches('\n').count() + 1;
            refuse(
                format!("is not a valid case: line {line}: {}", error.message()),
                "docs/check.md lists the keys; a command is a list, such as [\"engine\", \"-n\", \"8\"]",
            )
        };
        // The version comes first, as a newer format may have other keys.
        let table: toml::Table = toml::from_str(&text).map_err(misread)?;
        match table.get("format").and_then(toml::Value::as_integer) {
            Some(version) if version == i64::from(FORMAT) => {}
            Some(version) if version > i64::from(FORMAT) => {
                let problem = format!("has case format {version}, newer than {FORMAT}");
                return Err(refuse(problem, "upgrade bloomery").into());
            }
            _ => {
                return Err(
                    refuse("has no valid `format`".into(), "begin it with `format = 1`").into()
                );
            }
        }
        let folder = path.with_file_name(".");
        Self::new(path.display().to_string(), &folder, toml::from_str(&text).map_err(misread)?)
    }

    /// The case that `draft` states, with paths from the current folder.
    pub fn from_draft(draft: &Draft) -> Result<Self> {
        Self::new("the command line".into(), Path::new("."), Spec::from(draft))
    }

    pub(crate) fn new(name: String, folder: &Path, spec: Spec) -> Result<Self> {
        let folder = std::path::absolute(folder).map_err(checkpoint::Error::io("find", folder))?;
        let settings = spec.validate().and_then(|()| Setting::read_all(&spec.decision));
        let settings = settings.map_err(|error| error.within(&name))?;
        Ok(Self { name, folder, spec, settings })
    }
}

impl Error {
    /// Puts the case's name before the message.
    pub(super) fn within(self, name: &str) -> Self {
        match self {
            Self::Refused { problem, hint } => Self::refused(format!("{name}: {problem}"), hint),
            other => other,
        }
    }
}

impl From<&Draft> for Spec {
    fn from(draft: &Draft) -> Self {
        let Draft {
            reference,
            model,
            convert,
            prompt,
            ids,
            max_new_tokens,
            command,
            prints,
            url,
            served_model,
        } = draft.clone();
        let generate = prints.map(|prints| Generate { command: None, prints, pattern: None });
        Self {
            format: FORMAT,
            reference: reference.or(model.clone()).unwrap_or_default(),
            model,
            convert,
            prompt,
            ids,
            max_new_tokens,
            engine: (!command.is_empty() || url.is_some()).then(|| Engine {
                command,
                url,
                served_model,
                generate,
                ..Engine::default()
            }),
            ..Self::default()
        }
    }
}

impl Spec {
    /// How many generated tokens are checked.
    pub fn new_tokens(&self) -> usize {
        self.max_new_tokens.or(self.tokens.as_ref().map(Vec::len)).unwrap_or(DEFAULT_NEW_TOKENS)
    }

    pub fn timeout(&self) -> Duration {
        let stated = self.timeout.map(Duration::try_from_secs_f64);
        stated.map_or(DEFAULT_TIMEOUT, |timeout| timeout.unwrap_or(Duration::MAX))
    }

    pub fn repeats(&self) -> usize {
        self.latency.as_ref().and_then(|latency| latency.repeats).unwrap_or(DEFAULT_REPEATS)
    }

    pub fn baseline(&self) -> Option<&Baseline> {
        self.latency.as_ref()?.baseline.as_ref()
    }

    pub fn max_ratio(&self) -> Option<f64> {
        self.latency.as_ref()?.max_ratio
    }

    pub fn dtype(&self) -> Result<Option<FloatType>> {
        let unknown = |hint| Error::refused("`dtype` names no float type", hint);
        self.dtype.as_deref().map(str::parse).transpose().map_err(unknown)
    }

    /// Refuses keys that contradict each other, or that would silently do nothing.
    fn validate(&self) -> Result<()> {
        let positive = |number: Option<f64>| number.is_none_or(|x| x > 0.0 && x.is_finite());
        let (own, baseline) = (self.engine.is_none(), self.baseline());
        let generates = self.engine.as_ref().is_none_or(|engine| engine.generate.is_some());
        let expected = self.tokens.as_ref().map(Vec::len);
        let coverage = self.at_least.and_then(|least| least.coverage);
        let server = self.engine.as_ref().filter(|engine| engine.url.is_some());
        let other = self.engine.as_ref().filter(|engine| engine.url.is_none());
        let rules = [
            (
                other.is_some_and(|own| own.served_model.is_some() || own.context.is_some()),
                "`served_model` and `context` are for a server",
                "give the engine a `url`, or leave them out",
            ),
            (
                server.is_some_and(|own| {
                    own.dump.is_some()
                        || own.generate.is_some()
                        || self.map.is_some()
                        || !self.layers.is_empty()
                        || self.max_new_tokens.is_some()
                        || own.bench.as_ref().is_some_and(|bench| bench.pattern.is_some())
                }),
                "a server has no `dump`, `map`, `layers`, `max_new_tokens`, `generate` or `pattern`",
                "leave them out, or the `url`",
            ),
            (
                server.is_some_and(|own| own.context > Some(Plan::MAX_PROMPT_TOKENS)),
                "`context` is too long",
                "use at most 131072",
            ),
            (
                server.is_some_and(|own| own.command.is_empty())
                    && !(self.decision.is_empty()
                        && self.latency.is_none()
                        && self.convert.is_empty()),
                "`[[decision]]`, `[latency]` and `convert` cannot change a server that runs already",
                "give the `command` that starts it",
            ),
            (
                own && self.model.is_none(),
                "there is nothing to run",
                "give a `model`, or an `[engine]` with a `command`",
            ),
            (
                self.model.is_none() && !self.convert.is_empty(),
                "`convert` has nothing to convert",
                "give a `model`",
            ),
            (
                self.prompt.is_some() && self.ids.is_some(),
                "both `prompt` and `ids` are given",
                "keep one of them",
            ),
            (self.ids.as_ref().is_some_and(Vec::is_empty), "`ids` is empty", "leave it out"),
            (expected == Some(0), "`tokens` is empty", "leave it out"),
            (
                expected.is_some() && !generates,
                "`tokens` are expected of an engine that generates none",
                "add `[engine.generate]`",
            ),
            (
                expected.is_some_and(|count| count > self.new_tokens()),
                "there are more `tokens` than `max_new_tokens`",
                "leave `max_new_tokens` out",
            ),
            (
                self.new_tokens() > MAX_NEW_TOKENS,
                "too many tokens are asked for",
                "use at most 4096",
            ),
            (!positive(self.timeout), "`timeout` is not above 0", "give it in seconds"),
            (!positive(self.max_ratio()), "`max_ratio` is not above 0", "1.2 allows 20% more time"),
            (!(3..=1000).contains(&self.repeats()), "`repeats` is out of range", "use 3 to 1000"),
            (
                coverage.is_some_and(|share| !(0.0..=1.0).contains(&share)),
                "`at_least.coverage` is out of range",
                "it is a fraction, from 0 to 1",
            ),
            (
                own && !self.decision.is_empty(),
                "`[[decision]]` needs an `[engine]`",
                "bloomery searches its own settings without a list; `set` gives their original values",
            ),
            (
                !own && (self.dtype.is_some() || baseline.is_some_and(|b| !b.set.is_empty())),
                "`dtype` and `latency.baseline.set` are for a model that bloomery runs",
                "put the engine's own options in its command",
            ),
            (
                own && (self.map.is_some()
                    || !self.layers.is_empty()
                    || baseline.is_some_and(|b| b.command.is_some() || !b.env.is_empty())),
                "`map`, `layers`, and a baseline's `command` and `env`, need an `[engine]`",
                "add one, or leave them out",
            ),
        ];
        match rules.into_iter().find(|(broken, ..)| *broken) {
            Some((_, problem, hint)) => Err(Error::refused(problem, hint)),
            None => self.dtype().map(drop),
        }
    }
}
