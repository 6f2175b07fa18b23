//! The small changes that a span which passes is still tested for.

use std::rc::Rc;

use bloomery_checkpoint::internal::{Activation, Category, Op, StageKind};

use super::span::{Edit, NativeSpan};
use super::step::Step;

/// Far above f32's noise, and small enough for the output to follow in a straight line.
const FACTOR: f32 = 1.01;
/// The same for an epsilon, beside the mean squares of 10⁻⁴ and more that norms meet.
const ADDED_EPS: f32 = 1e-5;

/// Gemma 2 caps its scores at this. A cap that is much lower is no small fault.
const CAP: f32 = 50.0;

type Change = fn(&mut Step) -> Option<()>;

/// Each setting in all the steps that have it, and then a gain on each step with weights.
pub fn of<'a>(span: &NativeSpan<'a>) -> Vec<Edit<'a>> {
    let products = span.steps.iter().filter(|step| step.stage.op.is_product()).count();
    let every_product: Change = |step| step.stage.op.is_product().then(|| gain(step));
    let settings: [Change; 8] =
        [eps, norm_offset, theta, score_scale, soft_cap, bias, activation, parameters];
    let settings = settings.into_iter().chain((products > 1).then_some(every_product));
    let has_gain = |step: &&Step| !step.operands.weights.is_empty() || step.id == span.last().id;
    let gain_of = |id| -> Edit { Rc::new(move |step| (step.id == id).then(|| gain(step))) };
    let gains = span.steps.iter().filter(has_gain).map(|step| gain_of(step.id));
    settings.map(|change| -> Edit { Rc::new(change) }).chain(gains).collect()
}

fn gain(step: &mut Step) {
    step.after(|y, _| y.map(|y| y * FACTOR));
}

fn eps(step: &mut Step) -> Option<()> {
    let (Op::RmsNorm { eps, .. } | Op::LayerNorm { eps, .. } | Op::UnitNorm { eps, .. }) =
        &mut step.stage.op
    else {
        return None;
    };
    *eps += ADDED_EPS;
    Some(())
}

fn norm_offset(step: &mut Step) -> Option<()> {
    let shifted = (step.stage.op.category() == Category::Norm && !step.operands.weights.is_empty())
        .then(|| step.weight().shifted(FACTOR - 1.0))?;
    step.operands_mut().weights[0] = shifted;
    Some(())
}

fn soft_cap(step: &mut Step) -> Option<()> {
    let cap = |x: f32| CAP * (x / CAP).tanh();
    match step.kind() {
        StageKind::Attention => step.on_score(move |_, score| cap(score)),
        StageKind::Head => step.after(move |y, _| y.map(cap)),
        _ => return None,
    }
    Some(())
}

fn bias(step: &mut Step) -> Option<()> {
    if step.stage.op.category() == Category::Recurrence {
        step.operands_mut().parameters[1].iter_mut().for_each(|dt_bias| *dt_bias *= FACTOR);
        return Some(());
    }
    (!step.operands.bias.is_empty())
        .then(|| step.operands_mut().bias.iter_mut().for_each(|bias| *bias *= FACTOR))
}

/// A sink that takes little of the softmax leaves little error when it is lost.
fn parameters(step: &mut Step) -> Option<()> {
    (step.stage.op.mixes_tokens() && !step.operands.parameters.is_empty())
        .then(|| step.operands_mut().parameters[0].iter_mut().for_each(|x| *x += FACTOR - 1.0))
}

fn theta(step: &mut Step) -> Option<()> {
    let Op::Rope { rope, .. } = &mut step.stage.op else { return None };
    rope.theta *= f64::from(FACTOR);
    Some(())
}

fn score_scale(step: &mut Step) -> Option<()> {
    let Op::Attention(shape) = &mut step.stage.op else { return None };
    shape.scale *= FACTOR;
    Some(())
}

/// GELU and its tanh approximation are the only two that are close enough to need it.
fn activation(step: &mut Step) -> Option<()> {
    let (Op::Gated(activation) | Op::Activate(activation)) = &mut step.stage.op else {
        return None;
    };
    *activation = match activation {
        Activation::Gelu => Activation::GeluTanh,
        Activation::GeluTanh => Activation::Gelu,
        Activation::Silu | Activation::Sigmoid => return None,
    };
    Some(())
}
