//! A bias is dropped, added twice or permuted.

use bloomery_checkpoint::Model;
use bloomery_checkpoint::internal::StageKind;
use bloomery_runtime::internal::Matrix;

use super::sites::{is_linear, is_recurrence};
use super::{Case, Edit, Hypothesis, Kind, at};
use crate::cause::thresholds::{SIGNIFICANT_DEVIATIONS, STEADY_BIAS};
use crate::columns;
use crate::replay::native::Step;

pub(super) const KIND: Kind = Kind {
    id: "missing-bias",
    fix: "load the bias, move it with its weight's rows, and check `attention_bias` and `mlp_bias` in the config",
    propose,
    search: Some(search),
};

fn propose<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    let mut found = Vec::new();
    for sites in case.sites("every projection", |step| !step.operands.bias.is_empty()) {
        for (factor, what) in [(0.0, "drops"), (2.0, "doubles")] {
            let edit = sites.each(move |step| {
                step.operands_mut().bias.iter_mut().for_each(|bias| *bias *= factor)
            });
            found.push(Hypothesis::new(
                edit,
                format!("the {} {what} the bias of {}", case.recorded_side(), sites.name),
            ));
        }
    }
    for sites in case.sites("the delta rule", is_recurrence) {
        let edit = sites.each(|step| step.operands_mut().parameters[1].fill(0.0));
        found.push(Hypothesis::new(
            edit,
            format!("the {} drops the delta rule's dt_bias", case.recorded_side()),
        ));
    }
    found
}

/// Any bias: the same error at every token.
fn search<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    let mean_error = |target: &Matrix, output: &Matrix| {
        let total: f64 = columns::token_weights(target).iter().sum();
        let sums = columns::weighted_sums(target, &target.zip(output, |a, b| a - b));
        sums.into_iter().map(|sum| (sum / total) as f32).collect::<Vec<_>>()
    };
    let targets = case.targets(is_linear);
    let mut fitted: Vec<_> = targets
        .iter()
        .map(|(step, target)| (*step, mean_error(target, case.output(step))))
        .collect();

    // o_proj's bias reaches the layer's output along the residual, so the error there points the way.
    let is_o_proj = |step: &&Step| {
        step.kind() == StageKind::AttentionOutput && step.stage.width == case.recorded.width()
    };
    for step in case
        .span
        .steps
        .iter()
        .filter(is_o_proj)
        .filter(|step| targets.iter().all(|target| target.0.id != step.id))
    {
        let (mut bias, mut loss, mut stride) = (vec![0.0; step.stage.width], case.loss, 1.0);
        let mut guide = mean_error(case.recorded, case.judged.expected());
        for _ in 0..40 {
            let next: Vec<_> =
                bias.iter().zip(&guide).map(|(bias, guide)| bias + stride * guide).collect();
            match case.replay(&add(step, next.clone())).map(|y| (case.loss_of(&y), y)) {
                Some((better, y)) if better < loss - 0.1 => {
                    (bias, loss, guide) = (next, better, mean_error(case.recorded, &y))
                }
                _ if stride > 0.2 => stride /= 2.0,
                _ => break,
            }
        }
        fitted.push((step, bias));
    }
    // With both models at hand, their biases say whether one differs.
    let (replayer, source) = (case.catalog.replayer, case.catalog.replayer.source);
    let biases = |model: &Model, step: &Step| {
        model.bias(&step.stage.op.modules()[0]).ok().flatten().map(|bias| bias.to_f32())
    };
    fitted.retain(|(step, _)| {
        source.is_none_or(|source| biases(source, step) != biases(replayer.model, step))
    });
    fitted.retain(|(step, bias)| {
        targets.iter().all(|(other, target)| {
            other.id != step.id || is_steady(target, case.output(step), bias)
        })
    });
    let hypothesis = |(step, bias): (&Step, Vec<f32>)| {
        let lacking = case.undoing() && step.operands.bias.iter().all(|&bias| bias == 0.0);
        let what = if lacking { "the engine lacks its bias" } else { "its bias differs" };
        let detail = format!("{} is off by the same vector at every token: {what}", step.name());
        Hypothesis::new(add(step, bias), detail).fitted(step.stage.width)
    };
    fitted.into_iter().map(hypothesis).collect()
}

/// Whether every token has as much of `bias` in its error as the next. A wrong weight adds the same
/// vector too where inputs are much alike, but more to some tokens than to others.
fn is_steady(target: &Matrix, output: &Matrix, bias: &[f32]) -> bool {
    let rest = columns::edit(target.zip(output, |a, b| a - b), |_, column, x| x - bias[column]);
    let shares = rest.rows().map(|row| {
        columns::dot(row, bias).powi(2) / (columns::dot(row, row) * columns::dot(bias, bias))
    });
    // Noise leaves each token one part in the width along any direction.
    columns::median(shares).is_none_or(|share| {
        share.is_nan() || share <= STEADY_BIAS.max(SIGNIFICANT_DEVIATIONS / bias.len() as f64)
    })
}

fn add<'a>(step: &Step, bias: Vec<f32>) -> Edit<'a> {
    at(step, move |step| {
        let bias = bias.clone();
        step.after(move |y, _| columns::edit(y, |_, column, x| x + bias[column]));
    })
}
