//! The result of an inspection. It is rendered as text, or serialized as the JSON report.

use std::collections::BTreeMap;

use serde::Serialize;

const FORMAT: u32 = 1;

#[derive(Debug, Default, Serialize)]
pub struct Inspection {
    format: u32,
    pub(super) name: String,
    verdict: Verdict,
    /// Faults that would garble replies or keep them from stopping.
    pub(super) findings: Vec<Problem>,
    /// Things that may be intended, or that matter only to some engines.
    pub(super) warnings: Vec<Problem>,
    pub(super) model: Option<ModelSummary>,
    pub(super) ledger: Option<TensorUsage>,
    /// The files that have the hashes in bloomery.json, if there is one.
    pub(super) unchanged_files: Option<usize>,
    pub(super) groups: Vec<Group>,
    pub(super) tokenizer: Option<TokenizerSummary>,
    pub(super) trace: Option<TraceSummary>,
    pub(super) stages: Vec<Stage>,
    /// What was not checked.
    pub(super) notes: Vec<String>,
}

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    #[default]
    Ok,
    Broken,
}

impl Inspection {
    pub(super) fn new(name: String) -> Self {
        Self { format: FORMAT, name, ..Self::default() }
    }

    /// Whether nothing was found that would garble output.
    pub fn passed(&self) -> bool {
        self.findings.is_empty()
    }

    pub(super) fn find(&mut self, problem: Problem) {
        self.verdict = Verdict::Broken;
        self.findings.push(problem);
    }

    pub(super) fn warn(&mut self, problem: Problem) {
        self.warnings.push(problem);
    }

    pub(super) fn add(&mut self, garbles: bool, problem: Problem) {
        if garbles { self.find(problem) } else { self.warn(problem) }
    }
}

#[derive(Debug, Serialize)]
pub(super) struct Problem {
    /// The id of diff's cause, where there is one for this.
    pub id: &'static str,
    /// The first module, stage or setting that shows it.
    pub at: String,
    pub also: Vec<String>,
    pub detail: String,
    pub fix: Option<String>,
}

impl Problem {
    pub fn new(id: &'static str, at: impl Into<String>, detail: String) -> Self {
        Self { id, at: at.into(), also: Vec::new(), detail, fix: None }
    }

    /// One problem for many places, with the first one's evidence.
    pub fn of_all(id: &'static str, places: Vec<(String, String)>) -> Option<Self> {
        let mut places = places.into_iter();
        let (at, detail) = places.next()?;
        Some(Self { also: places.map(|(at, _)| at).collect(), ..Self::new(id, at, detail) })
    }

    pub fn fix(self, fix: impl Into<String>) -> Self {
        Self { fix: Some(fix.into()), ..self }
    }
}

#[derive(Debug, Serialize)]
pub(super) struct ModelSummary {
    pub family: String,
    /// If it is not, the sizes are what the config states, and may be unknown.
    pub built_in: bool,
    pub format: String,
    pub layers: Option<usize>,
    pub hidden_size: Option<usize>,
    pub heads: Option<usize>,
    pub kv_heads: Option<usize>,
    pub experts: Option<usize>,
    pub vocab_size: Option<usize>,
    pub tied: Option<bool>,
    pub weights: usize,
    pub bytes: usize,
}

/// How the stored tensors match the weights that the model needs. The JSON calls this the `ledger`,
/// and a needed weight a role.
#[derive(Debug, Default, Serialize)]
pub(super) struct TensorUsage {
    pub balanced: bool,
    /// The number of stored tensors that are read, and of weights that the model needs.
    pub used: Option<usize>,
    pub roles: Option<usize>,
    pub ignored: BTreeMap<String, &'static str>,
    pub unknown_keys: Vec<String>,
    pub unmatched: Vec<String>,
    pub empty: Vec<String>,
    pub suggestion: Option<&'static str>,
}

/// The modules of one part of the model that have the same format.
#[derive(Debug, Serialize)]
pub(super) struct Group {
    pub part: &'static str,
    pub encoding: String,
    /// How an engine should quantize their inputs.
    pub activations: Option<String>,
    /// Their compressed-tensors config group.
    pub config_group: Option<String>,
    pub modules: usize,
    pub weights: usize,
    pub bytes: usize,
    pub bits_per_weight: f64,
}

#[derive(Debug, Serialize)]
pub(super) struct TokenizerSummary {
    /// One past the largest id.
    pub tokens: usize,
    /// The ids put before a plain prompt.
    pub bos: Vec<u32>,
    /// The ids that end a reply.
    pub eos: Vec<u32>,
    pub chat_template: bool,
    #[serde(skip)]
    pub in_words: String,
}

#[derive(Debug, Serialize)]
pub(super) struct TraceSummary {
    pub tokens: usize,
    pub prefill: usize,
    pub producer: Option<String>,
    /// The coarsest type that the values were rounded to.
    pub precision: String,
    pub unknown_tensors: Vec<String>,
}

#[derive(Debug, Serialize)]
pub(super) struct Stage {
    pub name: String,
    pub dtype: String,
    pub shape: Vec<usize>,
    /// The largest magnitude and the root mean square of its finite values.
    pub peak: f32,
    pub rms: f32,
    pub non_finite: usize,
}
