//! Turns an assessment, and the edits that explain it, into a report's stages and findings.

use super::assess::{Assessment, Group, Judge, Precision};
use super::edit::{Edit, Kind};
use super::prompts::Difference;
use super::search::Explanation;
use super::thresholds::{CONFIRMING_SHARES, LEAST_SHARE, LONG_FROM, SUSPICIOUS_RATIO, UNEVENNESS};
use super::tokens::Token;
use crate::endpoint::{Evidence, Purpose};
use crate::phrase::{counted, percent, short};
use crate::schema::{Cause, Check, Finding, Healthy, Logits, Report, StageReport, Status};

pub struct Findings<'a> {
    pub judge: Judge<'a>,
    pub evidence: &'a Evidence,
    pub before: &'a Assessment,
    pub explanation: Option<&'a Explanation>,
}

/// Two significant digits.
pub fn brief(x: f64) -> String {
    crate::phrase::number(format!("{x:.1e}").parse().unwrap_or(x))
}

fn mean(values: impl Iterator<Item = f64>) -> f64 {
    let (sum, count) = values.fold((0.0, 0.0), |(sum, count), x| (sum + x, count + 1.0));
    sum / count
}

impl<'a> Findings<'a> {
    /// Under every edit that was found.
    pub fn after(&self) -> &'a Assessment {
        self.explanation.map_or(self.before, |found| &found.after)
    }

    pub fn engine(&self) -> &'static str {
        if self.evidence.server.is_some() { "the server" } else { "the engine" }
    }

    fn tokens(&self, chosen: impl Fn(&Token) -> bool) -> Vec<&'a Token<'a>> {
        self.judge.tokens.iter().filter(|token| chosen(token)).collect()
    }

    /// `None` if there is only text.
    pub fn kl(&self, state: &Assessment, groups: impl Fn(Group) -> bool) -> Option<f64> {
        let tokens = self.tokens(|token| groups(Group::of(token)) && !token.is_choice());
        let each = tokens.iter().filter_map(|token| token.kl(&state.expected[token.index]));
        (!tokens.is_empty()).then(|| mean(each))
    }

    pub fn write(&self, differences: Vec<Difference>, report: &mut Report) {
        let (before, after) = (self.before, self.after());
        let known = self.tokens(|token| token.likeliest().is_some());
        let same = known
            .iter()
            .map(|token| token.likeliest() == Some(before.expected[token.index].0[0].0));
        let top1 = mean(same.map(|same| f64::from(u8::from(same))));
        report.logits = self.kl(before, |_| true).map(|kl| Logits { kl, top1 });

        for Difference { mut finding, in_chats, is_stated } in differences {
            let own = self.groups_where(|token| token.sequence.prompt.is_chat() == in_chats);
            let precision = after.precision_of(|group| own.contains(&group));
            let is_shown = precision.is_some_and(|own| {
                own < Precision::Weights || self.judge.allowance.is_known_quantized
            });
            finding.cause.iter_mut().for_each(|cause| cause.confirmed = is_stated || is_shown);
            report.findings.push(finding);
        }
        let (improved, mut wrong) = (after.improved_on(before), Vec::new());
        for edits in self.faults() {
            // A sampler may choose as it likes, and text shows nothing else of it.
            if edits[0].kind.is_samplers() && self.judge.tokens.iter().all(Token::is_choice) {
                report.healthy.push(Healthy { id: "sampler", detail: self.describe(&edits) });
            } else {
                report.findings.push(self.explained(&edits, &improved));
                wrong.clone_from(&improved);
            }
        }
        let mut failing: Vec<_> =
            after.groups.iter().map(|own| own.group).filter(|&own| after.fails(own)).collect();
        wrong.extend(&failing);
        for (finding, groups) in [false, true]
            .into_iter()
            .filter_map(|in_chats| self.miscount(in_chats, report))
            .collect::<Vec<_>>()
        {
            failing.retain(|group| !groups.contains(group));
            wrong.extend(groups);
            report.findings.push(finding);
        }
        // What a suspected cause leaves may be more of the same fault.
        if wrong.is_empty()
            || after.edits.is_empty()
            || failing.iter().any(|own| !improved.contains(own))
        {
            report.findings.extend(self.unexplained(&failing));
        }
        let shown = if wrong.is_empty() { after } else { before };
        for judged in &shown.groups {
            let status = if wrong.contains(&judged.group) { Status::Diverged } else { Status::Ok };
            // An edit may leave less error than the limit allowed.
            let left =
                after.groups.iter().find(|own| own.group == judged.group).map(|own| own.error);
            let limit = match (status, left) {
                (Status::Diverged, Some(left)) if judged.passes() && left < judged.error => {
                    left / (1.0 - LEAST_SHARE)
                }
                _ => judged.limit,
            };
            let (name, error, limit) =
                (judged.group.name().into(), Some(judged.error), Some(limit));
            report.stages.push(StageReport {
                name,
                status,
                error,
                limit,
                drift: None,
                cosine: None,
            });
        }
    }

    fn groups_where(&self, chosen: impl Fn(&Token) -> bool) -> Vec<Group> {
        let groups = self.judge.groups().into_iter();
        groups
            .filter(|(_, own)| own.iter().any(|token| chosen(token)))
            .map(|(group, _)| group)
            .collect()
    }

    /// The edits by fault. A sampler's settings are one, and so are YaRN's.
    fn faults(&self) -> Vec<Vec<Edit>> {
        let is_one = |a: Kind, b: Kind| {
            a.is_samplers() && b.is_samplers() || (a, b) == (Kind::Yarn, Kind::YarnLength)
        };
        let mut faults: Vec<Vec<Edit>> = Vec::new();
        for &edit in &self.after().edits {
            match faults.iter_mut().find(|own| is_one(own[0].kind, edit.kind)) {
                Some(own) => own.push(edit),
                None => faults.push(vec![edit]),
            }
        }
        faults
    }

    fn describe(&self, edits: &[Edit]) -> String {
        let (settings, engine) = (self.judge.models.reference.settings(), self.engine());
        let parts =
            Vec::from_iter(edits.iter().map(|&own| settings.describe(own, engine))).join(", and ");
        match edits {
            [first, ..] if !first.kind.is_samplers() => parts,
            _ if self.judge.tokens.iter().all(Token::is_choice) => {
                format!("{engine}'s tokens are chosen after {parts}")
            }
            [Edit { kind: Kind::Temperature, value }] => format!(
                "{engine}'s log-probabilities are taken after {parts}, or its logits are otherwise scaled by {}",
                short(value.recip())
            ),
            _ => format!("{engine}'s log-probabilities are taken after {parts}"),
        }
    }

    fn explained(&self, edits: &[Edit], groups: &[Group]) -> Finding {
        let edit = edits[0];
        let (before, after, is_own) = (self.before, self.after(), |group| groups.contains(&group));
        let tokens = self.tokens(|token| is_own(Group::of(token)));
        let error = |state: &Assessment| {
            mean(tokens.iter().map(|token| state.errors[token.index] / after.floors[token.index]))
        };
        let share = 1.0 - error(after) / error(before);
        let precision = after.precision_of(is_own);
        let is_enough = precision.is_some_and(|own| {
            own <= Precision::Assumed
                || share >= CONFIRMING_SHARES[usize::from(!self.judge.allowance.is_known_quantized)]
        });
        // Two changes of the frequencies can imitate a third, down to all but the finest rounding.
        let is_alike = |own: &&Edit| own.kind.changes_frequencies() && own.kind != Kind::YarnLength;
        let may_stand_in = is_alike(&&edit)
            && after.edits.iter().filter(is_alike).count() > 1
            && precision != Some(Precision::F16);
        let changes = if after.edits.len() > 1 { "these changes" } else { "that change" };
        let effect = match self.kl(before, is_own).zip(self.kl(after, is_own)) {
            Some((from, to)) => {
                let to = match precision {
                    Some(Precision::F16 | Precision::Bf16) => "rounding".into(),
                    Some(_) if is_enough => format!("quantization noise, {}", brief(to)),
                    _ => brief(to),
                };
                format!("KL falls from {} to {to}", brief(from))
            }
            None => {
                let misses = |state: &Assessment| {
                    tokens.iter().filter(|token| state.errors[token.index] > 0.0).count()
                };
                format!(
                    "the tokens that are not the model's likeliest fall from {} to {}",
                    misses(before),
                    misses(after)
                )
            }
        };
        let (id, fix) = edit.kind.cause();
        let rivals = self.explanation.iter().flat_map(|found| &found.rivals);
        let mut alternatives: Vec<_> = rivals
            .filter(|(own, _)| *own == edit.kind)
            .map(|(_, other)| other.cause().0)
            .filter(|other| *other != id)
            .collect();
        alternatives.dedup();
        let detail = format!("{}; with {changes} {effect}", self.describe(edits));
        let cause = Cause {
            id,
            confirmed: is_enough && alternatives.is_empty() && !may_stand_in,
            detail,
            fix: fix.into(),
            alternatives,
        };
        let groups = if groups.is_empty() { &[before.groups[0].group] } else { groups };
        Finding {
            cause: Some(cause),
            ..self.bare(before, groups, !matches!(edit.kind, Kind::Window | Kind::Cut))
        }
    }

    /// A window or a cut says by itself where it shows, and needs no `extent`.
    fn bare(&self, state: &Assessment, groups: &[Group], extent: bool) -> Finding {
        let first = state.groups.iter().find(|own| own.group == groups[0]).expect("it was judged");
        let size = match (first.error.is_finite(), first.passes()) {
            (false, _) => "its log-probabilities are not numbers".into(),
            (_, true) => format!(
                "error {}, which could pass for noise, if no change removed it",
                percent(first.error)
            ),
            (_, false) => format!("error {}, limit {}", percent(first.error), percent(first.limit)),
        };
        let evidence = Vec::from_iter(
            [size].into_iter().chain(extent.then(|| self.extent(state, groups)).flatten()),
        )
        .join("; ");
        let also = groups[1..].iter().map(|group| group.name().into()).collect();
        Finding { also, ..Finding::bare(groups[0].name(), Check::Engine, evidence) }
    }

    /// Where a fault shows, if some tokens are free of it.
    fn extent(&self, state: &Assessment, groups: &[Group]) -> Option<String> {
        let is_right =
            |group| state.groups.iter().any(|own| own.group == group) && !groups.contains(&group);
        let ratio = |chosen: &dyn Fn(Group) -> bool| {
            self.judge.ratio(
                &self.tokens(|token| chosen(Group::of(token))),
                &state.errors,
                &state.floors,
                true,
            )
        };
        if ratio(&|group| group == groups[0]) < SUSPICIOUS_RATIO * ratio(&is_right) {
            return None;
        }
        let place = |group: &Group| match group {
            Group::Own => Some("on the given prompt"),
            Group::Chat => Some("in chats"),
            Group::Cached => Some("on a prefix that was sent before"),
            Group::Concurrent => Some("when several requests run at once"),
            _ => None,
        };
        Some(match groups[0] {
            Group::Prefill if is_right(Group::Decode) => "only in prefill".into(),
            // One greedy choice for each prompt is too little to clear the prefill.
            Group::Decode if self.judge.tokens.iter().all(Token::is_choice) => return None,
            Group::Decode if is_right(Group::Prefill) => {
                "only in decode: what the prefill predicts is right".into()
            }
            Group::Prefill | Group::Decode | Group::Rollouts => return None,
            _ if state.groups[0].group == groups[0] => return None,
            Group::Long => {
                let (right, wrong) = self.onset(state);
                format!(
                    "only past some length: it is right at {right} tokens, and wrong at {wrong}"
                )
            }
            _ => format!(
                "only {}",
                groups.iter().filter_map(place).collect::<Vec<_>>().join(", and ")
            ),
        })
    }

    /// The positions between which the tokens turn from right to wrong.
    fn onset(&self, state: &Assessment) -> (usize, usize) {
        let early = self.tokens(|token| Group::of(token) < Group::Long);
        let usual = self.judge.ratio(&early, &state.errors, &state.floors, false);
        let mut late = self.tokens(|token| {
            Group::of(token) <= Group::Long || token.sequence.purpose == Purpose::Cached
        });
        late.sort_by_key(|token| token.position());
        let is_wrong = |token: &&&Token| {
            state.errors[token.index] > UNEVENNESS.powi(2) * usual * state.floors[token.index]
        };
        let (mut misplaced, mut best) = (0, (isize::MAX, 1));
        for (at, token) in late.iter().enumerate().take(late.len() - 1) {
            misplaced += if is_wrong(&token) { 1 } else { -1 };
            best = best.min((misplaced, at + 1));
        }
        (late[best.1 - 1].position(), late[best.1].position())
    }

    fn unexplained(&self, groups: &[Group]) -> Option<Finding> {
        let after = self.after();
        let mut hints = Vec::new();
        if let Some(bits) =
            after.bits.filter(|bits| *bits >= 2.0 && groups.len() == after.groups.len())
        {
            let bits = (bits as u8).min(8);
            let bits = if bits == 7 { 6 } else { bits };
            let has_floats =
                self.evidence.server.as_ref().is_some_and(|own| own.weight_bits == Some(16));
            hints.push(match has_floats {
                true => "if its cache has under 8 bits, `--assume cache=int4` allows for that".into(),
                false => format!("if its weights are quantized, `--assume weights=int{bits}` allows for noise of this size"),
            });
        }
        if let Some(adapter) =
            self.evidence.server.as_ref().and_then(|server| server.adapters.first())
        {
            hints.push(format!(
                "it serves an adapter as `{adapter}`, which `--served-model` asks for"
            ));
        }
        hints.push(format!(
            "to find the first wrong tensor, start {} under `bloomery diff MODEL -- COMMAND`",
            self.engine()
        ));
        (!groups.is_empty())
            .then(|| Finding { hint: Some(hints.join("; ")), ..self.bare(after, groups, true) })
    }

    /// A finding, and its groups, if the server counts other tokens than any known prompt has and
    /// its log-probabilities bear that out.
    fn miscount(&self, in_chats: bool, report: &mut Report) -> Option<(Finding, Vec<Group>)> {
        let (after, is_own) =
            (self.after(), |token: &Token| token.sequence.prompt.is_chat() == in_chats);
        let own = self
            .evidence
            .sequences
            .iter()
            .filter(|own| own.prompt.is_chat() == in_chats && own.purpose != Purpose::Cached);
        let shortest = own.min_by_key(|own| own.prompt_ids.len().min(LONG_FROM))?;
        let extra = shortest.stated_count? as isize - shortest.prompt_ids.len() as isize;
        let groups = self.groups_where(is_own);
        let what = if in_chats { "a chat" } else { "a prompt" };
        let more = if extra > 0 { "more" } else { "fewer" };
        let said = format!(
            "the server counts {} {more} in {what} than the model's tokenizer gives",
            counted(extra.unsigned_abs(), "token")
        );
        let ratio = |own: bool| {
            self.judge.ratio(
                &self.tokens(|token| is_own(token) == own),
                &after.errors,
                &after.floors,
                false,
            )
        };
        let precision = after.precision_of(|group| groups.contains(&group));
        if extra == 0 || groups.is_empty() {
            return None;
        }
        if precision.is_some_and(|own| {
            own <= Precision::Assumed || ratio(true) <= SUSPICIOUS_RATIO * ratio(false)
        }) {
            report.notes.push(format!("{said}, but its log-probabilities do not show it"));
            return None;
        }
        let reason = if in_chats {
            "it has another system prompt or chat template"
        } else {
            "it adds or drops text, or has another tokenizer"
        };
        let fix =
            "have the server use the model's own tokenizer and chat template, and add no text"
                .into();
        let cause = Cause {
            id: "token-ids",
            confirmed: false,
            detail: format!("{said}: {reason}"),
            fix,
            alternatives: Vec::new(),
        };
        let evidence = self
            .kl(after, |group| groups.contains(&group))
            .map_or("its choices differ".into(), |kl| format!("KL there is {}", brief(kl)));
        Some((
            Finding { cause: Some(cause), ..Finding::bare("input_ids", Check::Input, evidence) },
            groups,
        ))
    }
}
