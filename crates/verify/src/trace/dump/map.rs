//! `--map FILE`: rules that give stage names to tensors. Each line is `REGEX -> STAGE`.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use bloomery_checkpoint::internal::family::canonical_name;
use bloomery_checkpoint::internal::some_of;
use bloomery_checkpoint::{self as checkpoint};
use regex::{Regex, RegexBuilder};

use super::{is_stage, refuse};
use crate::trace::{IDS, PIXELS, Trace};
use crate::{Error, Result};

const MAX_BYTES: u64 = 1 << 20;
const MAX_RULES: usize = 4096;
/// For one compiled pattern.
const MAX_PATTERN_BYTES: usize = 1 << 18;
const FORM: &str = r"write one rule a line, such as `blk\.(\d+)\.out -> model.layers.$1`";

/// `$1`, `${1}` or `\1`.
static GROUP: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\$\{([0-9]+)\}|[$\\]([0-9]+)").expect("valid pattern"));

pub struct Map {
    path: PathBuf,
    rules: Vec<Rule>,
}

struct Rule {
    line: usize,
    pattern: Regex,
    stage: String,
}

impl Map {
    pub fn open(path: &Path) -> Result<Self> {
        let text = checkpoint::internal::file::read_given_text(path, MAX_BYTES)?;
        // A lone CR ends a line too, or a comment would swallow the rules after it.
        let lines = text.lines().flat_map(|line| line.split('\r'));
        let lines = (1..).zip(lines.map(str::trim));
        let mut rules = Vec::new();
        for (line, text) in lines.filter(|(_, text)| !text.is_empty() && !text.starts_with('#')) {
            let rule = Rule::parse(line, text);
            rules.push(rule.map_err(|why| refuse(path, format!("line {line}: {why}"), FORM))?);
            if rules.len() > MAX_RULES {
                return Err(refuse(path, format!("has over {MAX_RULES} rules"), FORM));
            }
        }
        Ok(Self { path: path.to_owned(), rules })
    }

    /// Renames each tensor by the first rule that matches its whole name, unless it is stored
    /// under a stage's name.
    pub fn apply(&self, traces: &mut [&mut Trace]) -> Result<()> {
        let (mut used, mut unknown) = (vec![false; self.rules.len()], Vec::new());
        for trace in traces.iter_mut() {
            let mut renames = HashMap::new();
            for (_, stored) in trace.stored_names() {
                if is_stage(&canonical_name(&stored)) {
                    continue;
                }
                let Some(at) = self.rules.iter().position(|rule| rule.pattern.is_match(&stored))
                else {
                    unknown.push(stored);
                    continue;
                };
                let (rule, stage) = (&self.rules[at], self.rules[at].stage_of(&stored));
                if !is_stage(&stage) && stage != IDS && stage != PIXELS {
                    let problem = format!("`{stored}` would be `{stage}`, which is not a stage");
                    return Err(self.error(rule, problem, "docs/trace.md lists the stages"));
                }
                if let Some(other) = renames.insert(stage.clone(), stored.clone()) {
                    let problem = format!("`{other}` and `{stored}` would both be `{stage}`");
                    return Err(self.error(rule, problem, "narrow the pattern, or use its groups"));
                }
                used[at] = true;
            }
            trace.rename(renames.into_iter().map(|(stage, stored)| (stored, stage)).collect())?;
        }
        let Some(trace) = traces.last_mut().filter(|_| used.contains(&true)) else {
            let names = if unknown.is_empty() { "none".into() } else { some_of(&unknown, 4) };
            let problem = format!("renames no tensor; those that it could rename are: {names}");
            return Err(refuse(&self.path, problem, "a pattern must match a tensor's whole name"));
        };
        let idle = self.rules.iter().zip(used).filter(|(_, used)| !used);
        let idle: Vec<_> = idle.map(|(rule, _)| rule.line.to_string()).collect();
        if !idle.is_empty() {
            let (path, lines) = (self.path.display(), some_of(&idle, 8));
            trace.origin.notes.push(format!("these lines of {path} renamed no tensor: {lines}"));
        }
        Ok(())
    }

    fn error(&self, rule: &Rule, problem: String, hint: &'static str) -> Error {
        refuse(&self.path, format!("line {}: {problem}", rule.line), hint)
    }
}

impl Rule {
    fn parse(line: usize, text: &str) -> Result<Self, String> {
        let (pattern, stage) = text.rsplit_once("->").ok_or("expected `REGEX -> STAGE`")?;
        let (pattern, stage) = (pattern.trim(), stage.split('#').next().unwrap_or_default().trim());
        let compile = |pattern: &str| {
            let compiled = RegexBuilder::new(pattern).size_limit(MAX_PATTERN_BYTES).build();
            compiled.map_err(|cause| cause.to_string())
        };
        // Alone first, so that an error shows the user's own text.
        let groups = compile(pattern)?.captures_len();
        for found in GROUP.captures_iter(stage) {
            let (whole, [number]) = found.extract();
            if !number.parse().is_ok_and(|number: usize| number < groups) {
                return Err(format!("`{whole}` names no group of `{pattern}`"));
            }
        }
        Ok(Self { line, pattern: compile(&format!("^(?:{pattern})$"))?, stage: stage.into() })
    }

    fn stage_of(&self, stored: &str) -> String {
        let groups = self.pattern.captures(stored).expect("the rule matches");
        let stage = GROUP.replace_all(&self.stage, |found: &regex::Captures| {
            let number = found.extract::<1>().1[0].parse().expect("checked when parsed");
            let text = groups.get(number).map_or("", |group| group.as_str());
            // A layer's number may be padded with zeros.
            text.parse::<usize>().map_or(text.into(), |number| number.to_string())
        });
        canonical_name(&stage)
    }
}
