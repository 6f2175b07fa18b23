//! The ways in which a server may differ from the model as a whole: the values to try, and the words.

use serde::{Deserialize, Serialize};

use super::distribution::RECENT_TOKENS;
use crate::cause::native::fix_for;
use crate::phrase::{number, short};

pub const TOP_P: [f64; 12] = [0.99, 0.98, 0.97, 0.95, 0.92, 0.9, 0.85, 0.8, 0.75, 0.7, 0.6, 0.5];
pub const TOP_K: [f64; 8] = [100.0, 64.0, 50.0, 40.0, 30.0, 20.0, 10.0, 5.0];

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Edit {
    pub kind: Kind,
    pub value: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    /// The weights of `--base`.
    Base,
    Theta,
    /// Divides every frequency.
    Linear,
    Yarn,
    /// The context that YaRN takes the model to have been trained on.
    YarnLength,
    NoScaling,
    /// 0 pairs adjacent dimensions, and 1 undoes such an order that was never made.
    Pairing,
    Eps,
    /// Multiplies the scores.
    AttentionScale,
    /// Of every layer. 0 is none.
    Window,
    /// The tokens that are kept of a prompt's end.
    Cut,
    /// An index into [`Settings::other_activations`].
    Activation,
    /// An index into [`Settings::keys`].
    Key,
    Temperature,
    TopP,
    TopK,
    MinP,
    Repetition,
    RecentRepetition,
    Frequency,
    Presence,
}

/// What a model has that an edit could change.
#[derive(Clone, Default, Deserialize)]
pub struct Settings {
    pub vocabulary: usize,
    /// The length that it was made for, and the most that it can run at all.
    pub context: Option<usize>,
    pub positions: Option<usize>,
    pub theta: Option<f64>,
    pub has_rope_scaling: bool,
    pub eps: Option<f64>,
    pub attention_scale: Option<f64>,
    pub window: Option<usize>,
    pub activation: String,
    pub other_activations: Vec<String>,
    /// Other keys of its config, each with a value that an engine which ignores it would have, and
    /// its own.
    pub keys: Vec<[String; 3]>,
    /// Whether a token chooses among experts.
    pub has_choices: bool,
    #[serde(skip)]
    pub is_quantized: bool,
}

/// How a value moves the logits, about in proportion.
#[derive(Clone, Copy, PartialEq)]
pub enum Axis {
    Logarithm,
    Plain,
    /// As its logarithm, among whole numbers.
    Whole,
}

/// The values to try of one kind.
pub struct Range {
    pub kind: Kind,
    /// For a number that is fitted, its axis and the value that changes nothing.
    pub fit: Option<(Axis, f64)>,
    /// Each leads away from the model, and is followed until it moves the logits by more than they are off.
    pub rays: Vec<Vec<f64>>,
}

impl Kind {
    pub fn is_samplers(self) -> bool {
        use Kind::*;
        matches!(self, Temperature | TopP | TopK | MinP) || self.is_penalty()
    }

    pub fn is_penalty(self) -> bool {
        matches!(self, Self::Repetition | Self::RecentRepetition | Self::Frequency | Self::Presence)
    }

    pub fn changes_frequencies(self) -> bool {
        use Kind::*;
        matches!(self, Theta | Linear | Yarn | YarnLength | NoScaling)
    }

    /// Whether long prompts may show it where short ones do not.
    pub fn grows_with_length(self) -> bool {
        use Kind::*;
        matches!(self, Window | Cut) || self.changes_frequencies()
    }

    /// The id of its cause, and what to change.
    pub fn cause(self) -> (&'static str, &'static str) {
        use Kind::*;
        let id = match self {
            Base => {
                return (
                    "low-rank-update",
                    "load the adapter, and ask for it by the name that it is served under",
                );
            }
            Cut => return TRUNCATED_CONTEXT,
            Key => {
                return (
                    "config-key",
                    "read this setting from the model's config, and apply it as the model's code does",
                );
            }
            Temperature | TopP | TopK | MinP | Repetition | RecentRepetition | Frequency
            | Presence => {
                return (
                    "sampler",
                    "take the log-probabilities before the sampler, as vLLM's `--logprobs-mode raw_logprobs` does, or apply the same to the model's before comparing them",
                );
            }
            Theta => "rope-theta",
            Linear | Yarn | YarnLength | NoScaling => "rope-scaling",
            Pairing => "rope-pairing",
            Eps => "norm-eps",
            AttentionScale => "attention-scale",
            Window => "sliding-window",
            Activation => "activation",
        };
        (id, fix_for(id))
    }
}

pub const TRUNCATED_CONTEXT: (&str, &str) = (
    "truncated-context",
    "raise the server's context, such as Ollama's `num_ctx`, or have it refuse what does not fit",
);

impl Settings {
    /// Of two kinds that fit equally well, the earlier is named. `longest` is the last position,
    /// and `made` are the edits so far.
    pub fn ranges(&self, longest: usize, has_base: bool, made: &[Edit]) -> Vec<Range> {
        use Axis::{Logarithm, Plain, Whole};
        let fitted = |kind, axis, own: f64, rays: &[&[f64]]| {
            let from = if own == 0.0 { 1.0 } else { own };
            let rays = rays.iter().map(|ray| ray.iter().map(|factor| from * factor).collect());
            Range { kind, fit: Some((axis, own)), rays: rays.collect() }
        };
        let listed = |kind, values: &[f64]| Range {
            kind,
            fit: None,
            rays: values.iter().map(|&value| vec![value]).collect(),
        };
        let indexed =
            |kind, count: usize| listed(kind, &Vec::from_iter((0..count).map(|n| n as f64)));
        let mut all = vec![indexed(Kind::Base, has_base.into())];
        if let Some(context) =
            self.context.filter(|_| made.iter().any(|own| own.kind == Kind::Yarn))
        {
            all.push(listed(
                Kind::YarnLength,
                &[2, 4, 8, 16, 32].map(|part| (context / part).max(1) as f64),
            ));
        }
        if let Some(theta) = self.theta {
            all.extend([
                fitted(
                    Kind::Theta,
                    Logarithm,
                    theta,
                    &[&[0.3, 0.1, 0.02, 0.002], &[3.0, 10.0, 100.0]],
                ),
                indexed(Kind::NoScaling, self.has_rope_scaling.into()),
                fitted(
                    Kind::Linear,
                    Logarithm,
                    1.0,
                    &[&[1.1, 1.4, 2.0, 4.0, 8.0, 32.0], &[0.9, 0.7, 0.5, 0.25]],
                ),
                indexed(Kind::Pairing, 2),
            ]);
            all.extend(
                (!self.has_rope_scaling)
                    .then(|| fitted(Kind::Yarn, Logarithm, 1.0, &[&[4.0, 32.0]])),
            );
        }
        if let Some(eps) = self.eps {
            let up = [10.0, 100.0, 1e3, 1e4, 1e5];
            all.push(fitted(Kind::Eps, Plain, eps, &[&up, &[0.1, 1e-3]]));
        }
        if let Some(scale) = self.attention_scale {
            let rays: [&[f64]; 2] = [&[0.9, 0.7, 0.5, scale], &[1.1, 1.4, 2.0, 1.0 / scale]];
            all.push(fitted(Kind::AttentionScale, Logarithm, 1.0, &rays));
        }
        all.push(indexed(Kind::Activation, self.other_activations.len()));
        let shorter =
            (3..longest.next_power_of_two().ilog2()).rev().map(|power| f64::from(1 << power));
        let lengths = |kind| Range {
            kind,
            fit: Some((Whole, longest as f64)),
            rays: vec![shorter.clone().collect()],
        };
        let is_windowed = self.window.is_some_and(|window| window < longest);
        all.extend([
            indexed(Kind::Window, is_windowed.into()),
            lengths(Kind::Window),
            lengths(Kind::Cut),
        ]);
        all.extend([
            indexed(Kind::Key, self.keys.len()),
            fitted(Kind::Temperature, Logarithm, 1.0, &[&[0.9, 0.7, 0.4, 0.1], &[1.1, 1.5]]),
            listed(Kind::TopP, &TOP_P),
            listed(Kind::TopK, &TOP_K),
            listed(Kind::MinP, &[0.01, 0.02, 0.05, 0.1]),
            fitted(Kind::Repetition, Logarithm, 1.0, &[&[1.05, 1.2, 1.5]]),
            fitted(Kind::RecentRepetition, Logarithm, 1.0, &[&[1.05, 1.2, 1.5]]),
            fitted(Kind::Frequency, Plain, 0.0, &[&[0.3, 1.0]]),
            fitted(Kind::Presence, Plain, 0.0, &[&[0.3, 1.0]]),
        ]);
        all
    }

    /// What is wrong, if `edit` reproduces the `engine`, as in "the server". Of a sampler, it is the step.
    pub fn describe(&self, Edit { kind, value }: Edit, engine: &str) -> String {
        let (shown, own) = (number(value), |own: Option<f64>| own.map(number).unwrap_or_default());
        match kind {
            Kind::Base => {
                format!("{engine} runs the base model, without the adapter or fine-tuning")
            }
            Kind::Theta => {
                format!("{engine}'s rope theta is {shown}, the model's {}", own(self.theta))
            }
            Kind::Linear => {
                format!("{engine}'s rope has a linear scaling of {shown} over the model's")
            }
            Kind::Yarn => {
                format!("{engine}'s rope has a YaRN scaling of {shown}, the model's none")
            }
            Kind::YarnLength => format!("its original context is {shown}"),
            Kind::NoScaling => format!("{engine} ignores the model's rope scaling"),
            Kind::Pairing if value == 0.0 => format!(
                "{engine}'s rope pairs adjacent dimensions, the model's the halves of a head"
            ),
            Kind::Pairing => {
                format!("{engine}'s q and k rows are interleaved once more than its rope undoes")
            }
            Kind::Eps => {
                format!("{engine}'s norm epsilon is {shown}, the model's {}", own(self.eps))
            }
            Kind::AttentionScale => format!(
                "{engine}'s attention scale is {shown} times the model's {}",
                own(self.attention_scale)
            ),
            Kind::Window => {
                let window =
                    |tokens: f64| if tokens == 0.0 { "none".into() } else { number(tokens) };
                let own = window(self.window.unwrap_or(0) as f64);
                format!("{engine}'s sliding window is {}, the model's {own}", window(value))
            }
            Kind::Cut => format!("{engine} keeps only the last {shown} tokens of a prompt"),
            Kind::Activation => format!(
                "{engine}'s activation is {}, the model's {}",
                self.other_activations[value as usize], self.activation
            ),
            Kind::Key => {
                let [name, theirs, ours] = &self.keys[value as usize];
                format!("{engine} behaves as if `{name}` were {theirs}; the model's is {ours}")
            }
            Kind::Temperature => format!("a temperature of {}", short(value)),
            Kind::TopP => format!("renormalising over a top-p of {shown}"),
            Kind::TopK => format!("renormalising over a top-k of {shown}"),
            Kind::MinP => format!("renormalising over a min-p of {shown}"),
            Kind::Repetition => format!("a repetition penalty of {shown}"),
            Kind::RecentRepetition => {
                format!("a repetition penalty of {shown} on the last {RECENT_TOKENS} tokens")
            }
            Kind::Frequency => format!("a frequency penalty of {shown}"),
            Kind::Presence => format!("a presence penalty of {shown}"),
        }
    }
}
