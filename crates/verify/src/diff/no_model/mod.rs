//! Compares two traces with no model to replay them, whatever their architecture.
//!
//! Only drift can be measured, and a correct engine's grows slowly from layer to layer. So each layer is
//! held to a multiple of the worst before it. A tensor's error is the median over its tokens, which a
//! token that took another expert does not move.

mod order;
mod tensors;

use bloomery_checkpoint::internal::family::known_names;
use bloomery_checkpoint::internal::{Role, StageKind};

use self::order::{Position, is_lookup};
use self::tensors::Compared;
use super::{Policy, evidence};
use crate::phrase::{listed, percent};
use crate::replay::native::arithmetic::Arithmetic;
use crate::schema::{Check, Finding, Report, StageReport, Status, Untested};
use crate::tolerance::precision::{coarser, roundoff};
use crate::tolerance::thresholds::{
    ASSUMED_LAYERS, DRIFT_JUMP, FIRST_DRIFT, GAIN_EXPLAINS, GAIN_JUMP, GARBLED_TOKEN,
    MIN_WRONG_RUN, PART_MARGIN,
};
use crate::trace::Trace;
use crate::{Error, Result};

const ONLY_DRIFT: &str = "with no `--model` only drift is compared: a small fault can pass, a quantized engine fails, and a first fault hides later ones";

pub fn diff(reference: &Trace, engine: &Trace, policy: Policy) -> Result<Report> {
    // A limit that let such noise add up over the layers would let anything pass.
    if let Some(trace) = [reference, engine].into_iter().find(|trace| trace.origin.int8_activations)
    {
        return Err(trace.error(
            "was run with 8-bit activations, whose noise cannot be predicted without the model"
                .into(),
            "pass `--model`, or record it with `--set quantize.activations=off`",
        ));
    }
    if policy.assumed != Arithmetic::default() {
        let problem =
            "the noise of what `--assume` declares cannot be predicted without the model".into();
        return Err(Error::Incomparable {
            problem,
            hint: "pass `--model`, or leave `--assume` out",
        });
    }
    let (mut compared, left_out) = tensors::compare(reference, engine)?;
    order::sort(&mut compared, reference, engine);
    let both = format!("{} and {}", reference.name, engine.name);
    if compared.is_empty() {
        return Err(Error::Incomparable {
            problem: format!("{both} have no stage in common, so there is nothing to compare"),
            hint: "record the same stages in both, or pass `--model` to replay each",
        });
    }
    let precisions = [0, 1].map(|side| {
        compared.iter().map(|tensor| tensor.precisions[side]).reduce(coarser).expect("there is one")
    });
    let [ours, theirs] = [(reference, 0), (engine, 1)]
        .map(|(trace, side)| format!("{} ({} trace)", trace.name, precisions[side]));
    let mut report = Report::new(ours, theirs, reference.ids.len());
    let roundoff = roundoff(coarser(precisions[0], precisions[1])).into();
    judge(&compared, roundoff, TokenRule::of(&compared, &left_out), &mut report);

    let mut computed = compared.iter().filter(|tensor| !is_lookup(&tensor.name)).peekable();
    if report.findings.is_empty() && computed.peek().is_none() {
        return Err(evidence::nothing_past_the_embedding(&both));
    }
    if report.findings.is_empty() && computed.all(|tensor| tensor.is_constant) {
        return Err(evidence::all_constant(&both));
    }
    if report.tokens == 1 {
        let untested = [
            ("rope", "positions, as the only token is the first"),
            ("attention", "attention's scores and mask, as the only token attends to itself alone"),
        ];
        report.untested =
            untested.map(|(id, detail)| Untested { id, detail: detail.into() }).into();
    }
    // With no model there is no list of stages, so the two traces' own tensors stand in.
    let judged = report.stages.iter().filter(|stage| stage.status != Status::Unchecked).count();
    report.coverage = judged as f64 / (compared.len() + left_out.len()) as f64;
    report.logits = compared.iter().find_map(|tensor| tensor.logits);
    report.unknown_tensors =
        left_out.into_iter().filter(|name| known_names::order(name).is_none()).collect();
    report.checks = vec![Check::Drift];
    report.notes.push(ONLY_DRIFT.into());
    Ok(report)
}

/// Enters each of `compared`, which are in order, and the first that fails.
fn judge(compared: &[Compared], roundoff: f64, tokens: TokenRule, report: &mut Report) {
    let last_layer = compared.iter().filter_map(|tensor| tensor.position.layer()).max();
    let (mut worst, mut known_depth, mut stray_tokens) = (0f64, 0, None);
    for layer in compared.chunk_by(|a, b| a.position == b.position) {
        // Rounding errors add up like a random walk, over the layers that were not recorded too.
        let depth = match layer[0].position {
            Position::Before => 0,
            Position::Layer(index) => index + 1,
            Position::After => last_layer.map_or(ASSUMED_LAYERS, |last| last + 1),
        };
        let unseen = depth.saturating_sub(known_depth + 1) + usize::from(known_depth == 0);
        let usual = worst
            .hypot(FIRST_DRIFT * roundoff * (unseen as f64).sqrt())
            .max(FIRST_DRIFT * roundoff);
        for tensor in layer {
            let failure = failure(tensor, usual, tokens);
            let status = match (&failure, report.findings.is_empty()) {
                (None, _) => Status::Ok,
                (Some(_), true) => Status::Diverged,
                (Some(_), false) => Status::Unchecked,
            };
            let (error, limit) = failure
                .as_ref()
                .map_or((tensor.median, DRIFT_JUMP * usual), |failure| (failure.0, failure.1));
            if let Some((.., evidence)) = failure.filter(|_| status == Status::Diverged) {
                report.findings.push(Finding::bare(&tensor.name, Check::Drift, evidence));
            }
            let (name, drift, cosine) =
                (tensor.name.clone(), Some(tensor.drift), Some(tensor.cosine));
            report.stages.push(StageReport {
                name,
                status,
                error: Some(error),
                limit: Some(limit),
                drift,
                cosine,
            });
            let far = far_tokens(tensor, usual);
            stray_tokens = stray_tokens.or((!far.is_empty()).then_some((&tensor.name, far)));
        }
        if report.findings.is_empty() {
            worst = layer.iter().map(|tensor| tensor.median).fold(worst, f64::max);
            known_depth = depth;
        }
    }
    if let Some((name, far)) = stray_tokens.filter(|_| report.findings.is_empty()) {
        let far = listed("token", &far);
        let detail = format!(
            "single tokens: {name} is far off at {far}, which another choice of experts would explain, and a fault too"
        );
        report.untested.push(Untested { id: "single-tokens", detail });
    }
}

/// Which tokens may be far off in a correct engine.
#[derive(Clone, Copy, PartialEq)]
enum TokenRule {
    /// None, as the model is a plain transformer.
    Dense,
    /// A few, but not wholly: it is a transformer that may have experts.
    Outline,
    /// A few, as the names do not tell. A recurrent state can amplify one token's error without bound.
    Unknown,
    /// Any, as the model chooses between experts or keys.
    Chooses,
}

impl TokenRule {
    /// The names that one trace alone has tell of the model too.
    fn of(compared: &[Compared], left_out: &[String]) -> Self {
        let names =
            || compared.iter().map(|tensor| &tensor.name).chain(left_out).map(String::as_str);
        let is_choice = |name: &str| {
            ["expert", "router", "moe", "indexer"].iter().any(|word| name.contains(word))
                || known_names::kind(name) == Some(StageKind::Router)
        };
        let is_known = |name: &str| known_names::order(name).is_some() || name == Role::HEAD;
        let has_mlp = names()
            .any(|name| matches!(known_names::kind(name), Some(StageKind::Up | StageKind::Down)));
        let is_transformer =
            names().all(|name| Position::of(name).layer().is_none() || is_known(name));
        match (names().any(is_choice), is_transformer, has_mlp) {
            (true, ..) => Self::Chooses,
            (_, true, true) => Self::Dense,
            (_, true, false) => Self::Outline,
            (_, false, _) => Self::Unknown,
        }
    }
}

fn far_tokens(tensor: &Compared, usual: f64) -> Vec<usize> {
    let limit = PART_MARGIN * DRIFT_JUMP * usual;
    tensor.by_token.iter().filter(|(_, error)| *error > limit).map(|(token, _)| *token).collect()
}

/// The error of the first test that `tensor` fails, its limit, and both in words. `usual` is the most
/// drift that came before.
fn failure(tensor: &Compared, usual: f64, rule: TokenRule) -> Option<(f64, f64, String)> {
    let Compared { median, gain, cosine, .. } = *tensor;
    if !tensor.drift.is_finite() {
        return Some((f64::NAN, DRIFT_JUMP * usual, "it holds NaN or infinite values".into()));
    }
    // Noise never scales every token alike.
    let is_gain = (gain - 1.0).powi(2) >= GAIN_EXPLAINS * median * median;
    let limit = if is_gain { GAIN_JUMP } else { DRIFT_JUMP } * usual;
    if median > limit {
        let shape = match is_gain {
            true => format!("the engine's values are {gain:.3} times the reference's"),
            false => format!("cosine {cosine:.4}"),
        };
        let [error, most, usual] = [median, limit, usual].map(percent);
        return Some((
            median,
            limit,
            format!(
                "error {error}, limit {most}, where the drift before it is {usual} or less; {shape}"
            ),
        ));
    }
    let far = far_tokens(tensor, usual);
    let (worst, limit) = (
        tensor.by_token.iter().map(|token| token.1).fold(0.0, f64::max),
        PART_MARGIN * DRIFT_JUMP * usual,
    );
    let mut runs = far.chunk_by(|a, b| a + 1 == *b).filter(|run| run.len() >= MIN_WRONG_RUN);
    let is_fault = match rule {
        TokenRule::Dense => !far.is_empty(),
        TokenRule::Outline if !far.is_empty() && worst > GARBLED_TOKEN => true,
        TokenRule::Outline | TokenRule::Unknown => runs.next().is_some(),
        // A fault that begins somewhere, as in decode, lasts to the end.
        TokenRule::Chooses => {
            runs.any(|run| run.last() == tensor.by_token.last().map(|token| &token.0))
        }
    };
    is_fault.then(|| {
        (
            worst,
            limit,
            format!(
                "error up to {} at {}, limit {}",
                percent(worst),
                listed("token", &far),
                percent(limit)
            ),
        )
    })
}
