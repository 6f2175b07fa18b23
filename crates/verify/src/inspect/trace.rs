//! Lists a trace's stages, and finds values that are not finite or that f16 could not hold.

use bloomery_checkpoint::internal::family::known_names;
use bloomery_checkpoint::internal::{Role, StageKind};
use bloomery_checkpoint::{FloatType, Progress, Unit};

use super::report::{Inspection, Problem, Stage, TraceSummary};
use crate::Result;
use crate::tolerance::precision::coarser;
use crate::trace::Trace;

const F16_MAX: f32 = 65504.0;
/// Values above this get a warning, as another prompt or quantization can double an outlier.
const NEAR_OVERFLOW: f32 = F16_MAX / 2.0;

pub fn examine(trace: &Trace, inspection: &mut Inspection, progress: &dyn Progress) -> Result<()> {
    let (mut names, unknown): (Vec<_>, Vec<_>) =
        trace.stages().partition(|name| known_names::order(name).is_some());
    if names.is_empty() {
        return Err(trace.error(
            format!("has no known stage among its {} tensors", unknown.len()),
            "name stages by module path, such as `model.layers.0`; see docs/trace.md",
        ));
    }
    names.sort_by_key(|name| known_names::order(name));
    progress.start("reading the stages", names.len() as u64, Unit::Steps);
    for &name in &names {
        inspection.stages.push(measure(trace, name)?);
        progress.advance(1);
    }
    // The values of a lookup have the precision of the weights, not of the engine's activations.
    let lookups: Vec<_> = names
        .iter()
        .copied()
        .filter(|name| known_names::kind(name).is_some_and(StageKind::is_lookup))
        .collect();
    let mut precision = FloatType::F32;
    for name in &names {
        precision = coarser(precision, trace.precision(name, lookups.contains(name))?);
    }
    inspection.trace = Some(TraceSummary {
        tokens: trace.ids.len(),
        prefill: trace.prefill(),
        producer: trace.producer.clone(),
        precision: precision.to_string(),
        unknown_tensors: unknown.into_iter().map(String::from).collect(),
    });
    if trace.ids.is_empty() {
        inspection.notes.push("there are no `input_ids`: give diff `--prompt` or `--ids`".into());
    }
    judge(inspection, precision);
    Ok(())
}

fn measure(trace: &Trace, name: &str) -> Result<Stage> {
    let tensor = trace.tensor(name)?;
    let values = tensor.to_f32().ok_or_else(|| {
        let problem = format!("has `{name}` as {}, which is not a float type", tensor.dtype);
        trace.error(problem, "a stage is a float tensor [tokens, width]; see docs/trace.md")
    })?;
    let (mut peak, mut squares, mut non_finite) = (0f32, 0.0, 0);
    for &x in &values {
        if x.is_finite() {
            peak = peak.max(x.abs());
            squares += f64::from(x).powi(2);
        // Engines rule tokens out with logits of minus infinity.
        } else if name != Role::HEAD || x != f32::NEG_INFINITY {
            non_finite += 1;
        }
    }
    Ok(Stage {
        name: name.into(),
        dtype: tensor.dtype.to_string().to_lowercase(),
        shape: tensor.shape,
        peak,
        rms: (squares / (values.len() - non_finite).max(1) as f64).sqrt() as f32,
        non_finite,
    })
}

/// Whether a norm squares this stage's values.
fn feeds_a_norm(name: &str) -> bool {
    use StageKind::{Embedding, EmbeddingSum, Layer};
    matches!(known_names::kind(name), Some(Embedding | EmbeddingSum | Layer))
        || name.strip_suffix(".input").and_then(known_names::kind).is_some_and(StageKind::is_norm)
}

fn judge(inspection: &mut Inspection, precision: FloatType) {
    let stages = &inspection.stages;
    let gather = |id, test: &dyn Fn(&Stage) -> bool, say: &dyn Fn(&Stage, &Stage) -> String| {
        let found: Vec<_> = stages.iter().filter(|stage| test(stage)).collect();
        let largest = found.iter().max_by(|a, b| a.peak.total_cmp(&b.peak))?;
        let places = found.iter().map(|stage| (stage.name.clone(), say(stage, largest)));
        Problem::of_all(id, places.collect())
    };
    let is_f16 = precision == FloatType::F16;
    let broken = gather(
        if is_f16 { "fp16-overflow" } else { "non-finite" },
        &|stage| stage.non_finite > 0,
        &|first, _| format!("{} values are NaN or infinite", first.non_finite),
    );
    let large = gather("fp16-overflow", &|stage| stage.peak >= NEAR_OVERFLOW, &|_, largest| {
        format!(
            "activations reach {:.0} in {}, {:.0}% of f16's limit of {F16_MAX}",
            largest.peak,
            largest.name,
            100.0 * largest.peak / F16_MAX
        )
    });
    let squared = gather(
        "fp16-overflow",
        &|stage| feeds_a_norm(&stage.name) && stage.peak.powi(2) >= NEAR_OVERFLOW,
        &|_, largest| {
            let square = f64::from(largest.peak).powi(2);
            format!(
                "a norm's input reaches {:.0} in {}, and its square of {square:.1e} {} f16's limit",
                largest.peak,
                largest.name,
                if square > f64::from(F16_MAX) { "exceeds" } else { "is near" }
            )
        },
    );
    if let Some(problem) = broken {
        inspection.find(problem.fix(match is_f16 {
            true => "run in bf16, or keep this stage in f32",
            false => "diff the model against this trace to find the cause",
        }));
    }
    let advice =
        [(large, "run in bf16, or keep these stages in f32"), (squared, "compute norms in f32")];
    for (problem, fix) in advice {
        inspection.warnings.extend(problem.map(|problem| problem.fix(fix)));
    }
}
