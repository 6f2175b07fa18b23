//! Carries out a GGUF plan, holding one module at a time.

use std::path::Path;

use bloomery_checkpoint::gguf::{Layout, Type, Writer, quantize};
use bloomery_checkpoint::{Encoding, Model, Progress, Unit, Weight};

use super::codes;
use crate::write::{Written, carry_out, cast};
use crate::{Action, Plan, Result, Step};

/// Writes the file, and returns what became of each step.
pub fn write(
    source: &Model,
    plan: &Plan,
    path: &Path,
    progress: &dyn Progress,
) -> Result<Vec<Written>> {
    let modules: Vec<_> = plan.steps.iter().map(|step| &step.target).collect();
    let mut writer =
        Writer::create(path, Layout::new(source, &plan.settings)?, &plan.config, &modules)?;
    progress.start("writing", plan.steps.iter().map(|step| step.bytes as u64).sum(), Unit::Bytes);
    let mut written = Vec::new();
    for step in &plan.steps {
        let (weight, bias, outcome) = carry_out(source, step, recode)?;
        writer.write(&step.target.role, &weight, bias.as_ref())?;
        written.push(outcome);
        progress.advance(step.bytes as u64);
    }
    writer.finish()?;
    Ok(written)
}

/// `old` in the type that `step` gives it.
pub(super) fn recode(old: &Weight, step: &Step) -> Weight {
    let kind = Type::of(step.target.encoding).expect("a plan names GGUF types");
    match (step.target.encoding, old) {
        (Encoding::Dense(dtype), _) => cast(old, dtype),
        (encoding, _) if encoding == old.encoding() => old.clone(),
        (_, Weight::Quantized(weight)) if step.action != Action::Quantize => {
            codes::moved(weight, kind)
        }
        _ => quantize(old, kind),
    }
}
