//! `--map FILE`: rules that give stage names to tensors. Each line is `REGEX -> STAGE`, and
//! then any parts of a [`Layout`].

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use bloomery_checkpoint::internal::family::canonical_name;
use bloomery_checkpoint::internal::some_of;
use bloomery_checkpoint::{self as checkpoint};
use regex::{Regex, RegexBuilder};

use super::{is_stage, refuse};
use crate::trace::assemble::rank_of;
use crate::trace::layout::Layout;
use crate::trace::{IDS, PIXELS, Trace};
use crate::{Error, Result};

const MAX_BYTES: u64 = 1 << 20;
const MAX_RULES: usize = 4096;
/// For one compiled pattern.
const MAX_PATTERN_BYTES: usize = 1 << 18;
const FORM: &str = r"write one rule a line, such as `blk\.(\d+)\.out -> model.layers.$1`";

/// `$1`, `${1}` or `\1`. `${1-1}` is a number less one.
static GROUP: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\$\{([0-9]+(?:[-+][0-9]{1,6})?)\}|[$\\]([0-9]+)").expect("valid pattern")
});

pub struct Map {
    path: PathBuf,
    rules: Vec<Rule>,
}

struct Rule {
    line: usize,
    pattern: Regex,
    stage: String,
    layout: Layout,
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

    /// Renames each tensor by the first rule that matches its whole name, unless it is stored under
    /// a stage's name. A fused one takes every rule for its columns. With `knows_stages`, the model is
    /// built in, so that a name which is no stage's can be refused.
    pub fn apply(&self, traces: &mut [&mut Trace], knows_stages: bool) -> Result<()> {
        let (mut used, mut unknown) = (vec![false; self.rules.len()], Vec::new());
        for trace in traces.iter_mut() {
            let (mut sources, mut renames, mut views) = (HashMap::new(), Vec::new(), Vec::new());
            for (_, stored) in trace.stored_names() {
                let (rank, name) = rank_of(&stored);
                if rank.map_or_else(|| is_stage(&canonical_name(name)), |rank| rank > 0) {
                    continue;
                }
                let mut matching =
                    (0..).zip(&self.rules).filter(|(_, rule)| rule.pattern.is_match(name));
                let Some(first) = matching.next() else {
                    unknown.push(stored);
                    continue;
                };
                let is_fused = |rule: &Rule| rule.layout.columns.is_some();
                for (at, rule) in [first]
                    .into_iter()
                    .chain(matching.filter(|(_, rule)| is_fused(first.1) && is_fused(rule)))
                {
                    let stage = rule.stage_of(name, knows_stages);
                    let is_input = stage == IDS || stage == PIXELS;
                    if knows_stages && !is_stage(&stage) && !is_input {
                        let problem = format!("`{name}` would be `{stage}`, which is not a stage");
                        return Err(self.error(rule, problem, "docs/trace.md lists the stages"));
                    }
                    if let Some(other) = sources.insert(stage.clone(), name.to_owned()) {
                        let problem = format!("`{other}` and `{name}` would both be `{stage}`");
                        return Err(self.error(
                            rule,
                            problem,
                            "narrow the pattern, or use its groups",
                        ));
                    }
                    // PyTorch would go by the stored name, and a capture's cache may be coarse.
                    let is_plain = knows_stages
                        && !trace.origin.is_capture()
                        && rank.is_none()
                        && rule.layout == Layout::default();
                    match is_input || is_plain {
                        true => renames.push((stored.clone(), stage)),
                        false => views.push((stage, name.to_owned(), rule.layout.clone())),
                    }
                    used[at] = true;
                }
            }
            trace.rename(renames)?;
            views
                .into_iter()
                .try_for_each(|(stage, name, layout)| trace.bind_view(&stage, &name, layout))?;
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
        // A `#` starts a comment, unless it numbers a module's call.
        let is_comment = |&(at, _): &(usize, &str)| {
            stage[..at].ends_with(char::is_whitespace)
                || !stage[at + 1..].starts_with(|c: char| c.is_ascii_digit())
        };
        let stage =
            &stage[..stage.match_indices('#').find(is_comment).map_or(stage.len(), |(at, _)| at)];
        let (stage, layout) = stage.split_once(',').unwrap_or((stage, ""));
        let (pattern, stage, layout) = (pattern.trim(), stage.trim(), layout.parse()?);
        let compile = |pattern: &str| {
            let compiled = RegexBuilder::new(pattern).size_limit(MAX_PATTERN_BYTES).build();
            compiled.map_err(|cause| cause.to_string())
        };
        // Alone first, so that an error shows the user's own text.
        let groups = compile(pattern)?.captures_len();
        for found in GROUP.captures_iter(stage) {
            let (whole, [number]) = found.extract();
            if group_and_offset(number).0.is_none_or(|number| number >= groups) {
                return Err(format!("`{whole}` names no group of `{pattern}`"));
            }
        }
        Ok(Self {
            line,
            pattern: compile(&format!("^(?:{pattern})$"))?,
            stage: stage.into(),
            layout,
        })
    }

    fn stage_of(&self, stored: &str, is_built_in: bool) -> String {
        let groups = self.pattern.captures(stored).expect("the rule matches");
        let stage = GROUP.replace_all(&self.stage, |found: &regex::Captures| {
            let (number, offset) = group_and_offset(found.extract::<1>().1[0]);
            let text =
                number.and_then(|number| groups.get(number)).map_or("", |group| group.as_str());
            // A layer's number may be padded with zeros.
            text.parse::<u32>()
                .map_or(text.into(), |number| (i64::from(number) + offset).to_string())
        });
        if is_built_in { canonical_name(&stage) } else { stage.into() }
    }
}

/// Of `1` or `1-1`.
fn group_and_offset(text: &str) -> (Option<usize>, i64) {
    let (group, offset) = text.split_at(text.find(['-', '+']).unwrap_or(text.len()));
    (group.parse().ok(), offset.parse().unwrap_or(0))
}
