//! What can be found in a model or a trace with no reference. See docs/inspect.md.

mod generic;
mod groups;
mod hashes;
mod report;
mod text;
mod tokens;
mod trace;
mod weights;

use std::path::Path;

use bloomery_checkpoint::internal::{Imbalance, Ledger};
use bloomery_checkpoint::{self as checkpoint, Model, Progress};

pub use self::report::Inspection;
use self::report::{ModelSummary, Problem, TensorUsage};
use crate::diff::Subject;
use crate::{Error, Result};

/// Inspects a model's folder, GGUF file or hub id, or a trace.
///
/// A checkpoint that contradicts its own config is a finding here, although every other subcommand
/// refuses it.
pub fn inspect(name: &Path, progress: &dyn Progress) -> Result<Inspection> {
    let mut inspection = Inspection::new(name.display().to_string());
    let subject = Subject::open(name, progress);
    let path = match &subject {
        Ok(Subject::Model(model)) => &model.folder,
        Ok(Subject::Generic(model)) => &model.folder,
        _ => name,
    };
    hashes::examine(path, &mut inspection, progress)?;
    let changed = !inspection.passed();
    let examined = match subject {
        Ok(Subject::Model(model)) => examine(&model, &mut inspection, progress),
        Ok(Subject::Generic(model)) => generic::examine(&model, &mut inspection, progress),
        Ok(Subject::Live) => unreachable!("no name stands for a live module"),
        Ok(Subject::Trace(trace)) => trace::examine(&trace, &mut inspection, progress),
        Err(Error::Checkpoint(refusal)) => explain(refusal, &mut inspection),
        Err(error) => Err(error),
    };
    match examined {
        // A changed file probably caused this error, and is the more useful thing to report.
        Err(error) if changed => {
            let cause = error.to_string();
            inspection.notes.push(format!(
                "the rest was not checked: {}",
                cause.lines().next().unwrap_or_default()
            ));
        }
        examined => examined?,
    }
    Ok(inspection)
}

fn examine(model: &Model, inspection: &mut Inspection, progress: &dyn Progress) -> Result<()> {
    let settings = &model.settings;
    inspection.groups = groups::of(model.into());
    inspection.model = Some(ModelSummary {
        family: model.naming.model_type().into(),
        built_in: true,
        format: model.format.to_string(),
        layers: Some(settings.layers.len()),
        hidden_size: Some(settings.hidden_size),
        heads: Some(settings.attention().heads),
        kv_heads: Some(settings.attention().kv_heads),
        experts: settings.moe().map(|moe| moe.router.experts),
        vocab_size: Some(settings.vocab_size),
        tied: Some(settings.tied),
        weights: inspection.groups.iter().map(|group| group.weights).sum(),
        bytes: inspection.groups.iter().map(|group| group.bytes).sum(),
    });
    note_ledger(&model.ledger, Some(model.modules().len()), inspection);
    weights::examine(model.into(), inspection, progress)?;
    tokens::examine(model.into(), inspection)
}

fn note_ledger(ledger: &Ledger, roles: Option<usize>, inspection: &mut Inspection) {
    inspection.ledger = Some(TensorUsage {
        balanced: true,
        used: Some(ledger.used()),
        roles,
        ignored: ledger.ignored.clone(),
        unknown_keys: ledger.unknown_keys.clone(),
        ..TensorUsage::default()
    });
    for warning in &ledger.warnings {
        inspection.warn(Problem::new("ledger", "checkpoint", warning.clone()));
    }
}

/// Turns a load error that shows a fault in the checkpoint into a finding. Any other error is
/// returned.
fn explain(refusal: checkpoint::Error, inspection: &mut Inspection) -> Result<()> {
    use checkpoint::Error::{Ledger, Shape, ZeroPoints};
    let problem = match refusal {
        Ledger(imbalance) => {
            let Imbalance { family, unmatched, empty, suggestion, .. } = *imbalance;
            let detail = format!(
                "the tensors do not fit the `{family}` model that the checkpoint describes \
                 (unexpected tensors: {}, missing weights: {}); a lenient loader drops the \
                 unexpected ones and leaves the missing ones random",
                unmatched.len(),
                empty.len()
            );
            let fix = match suggestion {
                Some(family) => {
                    format!("the keys fit the family `{family}`; set \"model_type\": \"{family}\"")
                }
                None => "check that the config belongs to these weights: its layer count, biases, \
                         tied head and quantization"
                    .into(),
            };
            let at = empty.first().or(unmatched.first()).cloned().unwrap_or_default();
            let id = if empty.is_empty() { "ledger" } else { "unloaded-weight" };
            inspection.ledger =
                Some(TensorUsage { unmatched, empty, suggestion, ..TensorUsage::default() });
            Problem::new(id, at, detail).fix(fix)
        }
        Shape { name, file, found, expected, hint } => {
            let detail = format!("in {file} it is {found}, expected {expected}");
            Problem::new("ledger", name, detail).fix(hint)
        }
        ZeroPoints { name, problem, hint } => {
            Problem::new("zero-point-offset", name, format!("it {problem}")).fix(hint)
        }
        other => return Err(other.into()),
    };
    inspection.find(problem);
    inspection.notes.push("the weights and the tokenizer are checked once this is fixed".into());
    Ok(())
}
