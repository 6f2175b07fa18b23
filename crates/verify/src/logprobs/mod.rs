//! Judges an engine by its log-probabilities alone. See docs/endpoints.md.
//!
//! No inner value is known, so the whole model is one span: it is run on the engine's own tokens, as
//! it is, with a correct engine's noise, and under the edits that may explain what is left.

mod assess;
mod distribution;
mod edit;
mod findings;
mod fit;
mod native;
mod prompts;
mod replies;
mod reservations;
mod sampler;
mod scorer;
mod search;
mod shifts;
mod templates;
mod thresholds;
mod tokens;
mod torch;

use std::collections::BTreeSet;

use bloomery_checkpoint::internal::Tokenizer;
use bloomery_checkpoint::{Progress, Unit};
use bloomery_runtime::Device;

use self::assess::{Allowance, Judge};
use self::findings::Findings;
use self::prompts::{Difference, Prompts};
use self::replies::Replies;
use self::scorer::{Scorer, scorer};
use self::tokens::{Models, tokens_of};
use crate::compare::stops::Stops;
use crate::diff::{Policy, Side};
use crate::endpoint::{
    self, Endpoint, Evidence, Plan, Purpose, Sequence, Transcript, UNREAD_PROMPT,
};
use crate::replay::torch::Python;
use crate::schema::{Check, Finding, Report, Verdict};
use crate::{Error, Result};

/// A model, ready to judge engines.
pub struct Checker<'a> {
    name: &'a str,
    reference: Box<dyn Scorer + 'a>,
    base: Option<Box<dyn Scorer + 'a>>,
    tokenizer: Option<Tokenizer>,
    stop_ids: BTreeSet<u32>,
    progress: &'a dyn Progress,
}

/// How one token of a text compares.
pub struct Score {
    pub kl: f64,
    pub same_top: bool,
    /// In a prompt, its negative log-probability in the model and in the server.
    pub losses: Option<[f64; 2]>,
}

impl<'a> Checker<'a> {
    /// `base` is the model that `reference` was tuned from.
    pub fn new(
        reference: Side<'a>,
        base: Option<Side<'a>>,
        (python, device): (&Python, Device),
        progress: &'a dyn Progress,
    ) -> Result<Self> {
        let (own, tokenizer) = (scorer(reference, python, device)?, reference.tokenizer()?);
        let base = base.map(|base| scorer(base, python, device)).transpose()?;
        if base.as_ref().is_some_and(|base| base.settings().vocabulary != own.settings().vocabulary)
        {
            let problem = "`--base` has another vocabulary than the model".into();
            return Err(Error::Incomparable {
                problem,
                hint: "give the model that it was tuned from",
            });
        }
        let (name, stops) = match reference {
            Side::Model(model) => (&model.name, Stops::of(model, tokenizer.as_ref())?),
            Side::Generic(model) => (&model.name, Stops::of_generic(model, tokenizer.as_ref())?),
            Side::Live | Side::Trace(_) => unreachable!("only a model has a scorer"),
        };
        let stop_ids =
            if stops.stated.is_empty() { stops.named.into_iter().collect() } else { stops.stated };
        Ok(Self { name, reference: own, base, tokenizer, stop_ids, progress })
    }

    pub fn name(&self) -> &str {
        self.name
    }

    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        self.tokenizer.as_ref().ok_or_else(|| Error::Incomparable {
            problem: format!("{} has no tokenizer, and a server takes text", self.name),
            hint: "add its tokenizer.json",
        })
    }

    pub fn survey(&self, endpoint: &Endpoint, plan: &Plan) -> Result<Transcript> {
        let settings = self.reference.settings();
        let limits = [settings.context, settings.positions].map(|own| own.unwrap_or(usize::MAX));
        endpoint::survey(endpoint, plan, (self.name, self.tokenizer()?, limits), self.progress)
    }

    pub fn read(&self, transcript: &Transcript) -> Result<Evidence> {
        Evidence::of(transcript, self.tokenizer()?)
    }

    fn models(&self) -> Models<'_> {
        Models { reference: &*self.reference, base: self.base.as_deref() }
    }

    pub fn judge(&self, mut evidence: Evidence, policy: Policy) -> Result<Report> {
        let settings = self.reference.settings();
        let mut report = Report::new(
            self.reference.describe(),
            format!("{}, by {}", evidence.name, evidence.kind()),
            0,
        );
        (report.checks, report.coverage) = (vec![Check::Input, Check::Engine], 1.0);
        (report.notes, report.leads_with_cause) = (evidence.notes.clone(), true);
        self.progress.start("replaying the tokens", 0, Unit::Steps);
        let differences = self.prepare(&mut evidence, &mut report.findings)?;
        let tokens = tokens_of(&evidence.sequences);
        report.tokens = tokens.len();
        if !tokens.is_empty() {
            let allowance = Allowance::new(&evidence, policy.assumed, settings.is_quantized);
            let judge = Judge { models: self.models(), tokens: &tokens, allowance };
            let before = judge.assess(&[])?;
            if policy.announces && !before.passes() {
                self.progress.announce("the log-probabilities diverge; seeking the cause");
            }
            let explanation = search::explain(judge, &before, self.progress)?;
            let findings = Findings {
                judge,
                evidence: &evidence,
                before: &before,
                explanation: explanation.as_ref(),
            };
            findings.write(differences, &mut report);
            reservations::write(&findings, &mut report);
        }
        let is_own = |sequence: &Sequence| sequence.purpose == Purpose::Own;
        let lacks_own = evidence.sequences.iter().any(is_own)
            && !tokens.iter().any(|token| is_own(token.sequence));
        if report.findings.is_empty() && (tokens.is_empty() || lacks_own) {
            let what =
                if lacks_own { UNREAD_PROMPT } else { "gives no token that can be compared" };
            let problem = format!("{} {what}", evidence.name);
            return Err(Error::Incomparable {
                problem,
                hint: "have the server return log-probabilities",
            });
        }
        policy.apply(&mut report)?;
        if !report.findings.is_empty() {
            report.verdict = Verdict::Diverge;
        }
        Ok(report)
    }

    /// Makes the sequences what the engine really ran, and leaves out what cannot be replayed.
    fn prepare(
        &self,
        evidence: &mut Evidence,
        findings: &mut Vec<Finding>,
    ) -> Result<Vec<Difference>> {
        let (models, tokenizer) = (self.models(), self.tokenizer.as_ref());
        if let Some(finding) = self.check_ids(evidence)? {
            findings.push(finding);
            evidence.sequences.clear();
        }
        let sequences = &mut evidence.sequences;
        if evidence.server.is_none() {
            findings.extend(shifts::realign(models, tokenizer, sequences)?);
        }
        let differences = Prompts { models, tokenizer }.settle(sequences)?;
        for sequence in sequences.iter_mut() {
            let (ids, start) = (sequence.ids(), sequence.prompt_ids.len());
            sequence.observations.retain(|seen| {
                let position = start.checked_add_signed(seen.at).filter(|&position| position > 0);
                seen.at >= 0 || position.is_some_and(|position| Some(ids[position]) == seen.chosen)
            });
        }
        if let Some(tokenizer) = tokenizer.filter(|_| evidence.server.is_some()) {
            findings
                .extend(Replies { models, tokenizer, stop_ids: &self.stop_ids }.review(sequences)?);
        }
        Ok(differences)
    }

    /// A server with ids that the model lacks runs another model. In a file, they are bad input.
    fn check_ids(&self, evidence: &Evidence) -> Result<Option<Finding>> {
        let settings = self.reference.settings();
        let refuse = |problem| Error::Trace {
            trace: evidence.name.clone(),
            problem,
            hint: "check that it was made by this model",
        };
        let limit = settings.positions.unwrap_or(usize::MAX).min(2 * Plan::MAX_PROMPT_TOKENS);
        if let Some(length) =
            evidence.sequences.iter().map(|own| own.ids().len()).find(|&length| length > limit)
        {
            return Err(refuse(format!(
                "has a sequence of {length} tokens, and at most {limit} can be run"
            )));
        }
        let ids = |own: &Sequence| [own.ids(), own.stated_ids.clone().unwrap_or_default()].concat();
        let listed = evidence
            .observations()
            .flat_map(|seen| seen.logprobs.iter().map(|(id, _)| *id).chain(seen.chosen));
        let last = evidence.sequences.iter().flat_map(ids).chain(listed).max();
        let Some(id) = last.filter(|&id| id as usize >= settings.vocabulary) else {
            return Ok(None);
        };
        let problem =
            format!("has the token id {id}, and the model only {} tokens", settings.vocabulary);
        if evidence.server.is_none() {
            return Err(refuse(problem));
        }
        let hint = Some("it serves another model; check `--served-model`".into());
        Ok(Some(Finding {
            hint,
            ..Finding::bare("input_ids", Check::Input, format!("the server {problem}"))
        }))
    }

    /// The tokens of each sequence that have log-probabilities, for `eval`. Faults of the prompts are
    /// allowed for, and added to the notes.
    pub fn score(&self, evidence: &mut Evidence) -> Result<Vec<Vec<Score>>> {
        let mut findings = Vec::new();
        let differences = self.prepare(evidence, &mut findings)?;
        for finding in findings.into_iter().chain(differences.into_iter().map(|own| own.finding)) {
            let said = finding.cause.map_or(finding.evidence, |cause| cause.detail);
            evidence
                .notes
                .push(format!("KL does not count this, which `bloomery diff` reports: {said}"));
        }
        let mut all = Vec::new();
        self.progress.start("evaluating", evidence.sequences.len() as u64, Unit::SlowSteps);
        for sequence in evidence.sequences.chunks(1) {
            let tokens = tokens_of(sequence);
            let mut scores = Vec::new();
            for (token, predicted) in
                tokens.iter().zip(self.models().predict(&tokens, &[], None)?)
            {
                let expected = token.logprobs(&predicted, &[]);
                let own = token.seen.logprobs.iter().find(|(id, _)| Some(*id) == token.seen.chosen);
                let losses = own
                    .filter(|_| token.seen.at < 0)
                    .map(|&(id, own)| [-expected.of(id), -f64::from(own)]);
                let same_top = token.likeliest() == Some(expected.0[0].0);
                scores.extend(token.kl(&expected).map(|kl| Score { kl, same_top, losses }));
            }
            all.extend((!scores.is_empty()).then_some(scores));
            self.progress.advance(1);
        }
        Ok(all)
    }
}
