//! The wrong activation function.

use bloomery_checkpoint::internal::{Activation, ClampedSwiglu, Experts, Op, Setting, StageKind};

use super::{Case, Edit, Hypothesis, Kind, Sites, number};
use crate::replay::native::Step;

pub(super) const KIND: Kind = Kind {
    id: "activation",
    fix: "use the function that `hidden_act` names in the reference's config",
    propose,
    search: Some(search),
};

type Function = fn(f32) -> f32;

/// Those that no supported family has.
const OTHERS: [(&str, Function); 7] = [
    ("relu", |x| x.max(0.0)),
    ("relu²", |x| x.max(0.0).powi(2)),
    ("leaky relu", |x| x.max(0.01 * x)),
    ("sigmoid", |x| 1.0 / (1.0 + (-x).exp())),
    ("tanh", f32::tanh),
    ("mish", |x| x * x.exp().ln_1p().tanh()),
    ("no activation", |x| x),
];
/// The points that a fitted, piecewise linear function passes through.
const KNOTS: usize = 48;

fn own(step: &mut Step) -> Option<&mut Activation> {
    match &mut step.stage.op {
        Op::Gated(own) | Op::Activate(own) | Op::Experts(Experts { activation: own, .. }) => {
            Some(own)
        }
        _ => None,
    }
}

fn has_activation(step: &Step) -> bool {
    step.stage.op.settings().iter().any(|setting| matches!(setting, Setting::Activation(_)))
}

/// A gate's function is fixed, whatever the config says.
fn follows_config(step: &Step) -> bool {
    has_activation(step)
        && !matches!(step.kind(), StageKind::GatedAttention | StageKind::DeltaGatedNorm)
}

fn is_in_mlp(step: &Step) -> bool {
    follows_config(step)
        && !matches!(step.kind(), StageKind::ConvolutionActivation | StageKind::InputGated)
}

fn sites(case: &Case) -> Vec<Sites> {
    let count = |pick: fn(&Step) -> bool| case.span.steps.iter().filter(|step| pick(step)).count();
    let mut sites = case.sites("every activation", has_activation);
    for pick in [follows_config, is_in_mlp] {
        if (2..count(has_activation)).contains(&count(pick)) {
            sites.extend(case.sites("the activations", pick).into_iter().next());
        }
    }
    sites
}

fn named<'a>(case: &Case, sites: &Sites, edit: Edit<'a>, name: &str) -> Hypothesis<'a> {
    let mut first = sites.first.clone();
    let own = if clamp(&mut first).is_some() {
        "a clamped SwiGLU"
    } else {
        own(&mut first).map_or("", |own| own.name())
    };
    let (engine, reference) = case.sides(own, name);
    Hypothesis::new(edit, format!("the engine applies {engine}, the reference {reference}"))
}

fn clamp(step: &mut Step) -> Option<&mut ClampedSwiglu> {
    let Op::Experts(shape) = &mut step.stage.op else { return None };
    shape.clamped.as_mut()
}

/// A clamped SwiGLU has lost its clamp, or has another limit or another alpha.
fn of_clamped<'a>(case: &Case<'a, '_>, sites: &Sites) -> Vec<Hypothesis<'a>> {
    let Some(&mut own) = clamp(&mut sites.first.clone()) else { return Vec::new() };
    let with = |other: ClampedSwiglu| sites.edit(move |step| clamp(step).map(|own| *own = other));
    let unclamped = with(ClampedSwiglu { limit: f32::INFINITY, ..own });
    let detail = format!(
        "the {} does not clamp the experts' gate and up at {}",
        case.recorded_side(),
        own.limit
    );
    let mut found = vec![Hypothesis::new(unclamped, detail)];
    type Set = fn(ClampedSwiglu, f32) -> ClampedSwiglu;
    let settings: [(Set, f32); 2] = [
        (|own, limit| ClampedSwiglu { limit, ..own }, own.limit),
        (|own, alpha| ClampedSwiglu { alpha, ..own }, own.alpha),
    ];
    for (set, near) in settings {
        let fitted = case.fit_number(0.1..=100.0, 4, near.into(), |x| with(set(own, x as f32)));
        found.extend(fitted.map(|x| set(own, x as f32)).map(|other| {
            let (engine, reference) = case.sides(own, other);
            Hypothesis::new(
                with(other),
                format!("the engine's clamped SwiGLU has {engine}, the reference's {reference}"),
            )
            .fitted(1)
        }));
    }
    found
}

fn propose<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    let mut found = Vec::new();
    for sites in sites(case) {
        found.extend(of_clamped(case, &sites));
        for other in [Activation::Silu, Activation::Gelu, Activation::GeluTanh] {
            let edit = sites
                .edit(move |step| own(step).filter(|own| **own != other).map(|own| *own = other));
            found.push(named(case, &sites, edit, other.name()));
        }
        for (name, function) in OTHERS {
            found.push(named(
                case,
                &sites,
                sites.each(move |step| step.set_activation(function)),
                name,
            ));
        }
        let swish = |beta: f64| {
            sites.each(move |step| {
                step.set_activation(move |x| x / (1.0 + (-beta as f32 * x).exp()))
            })
        };
        if let Some(beta) = case.fit_number(0.1..=10.0, 2, 1.0, swish) {
            found.push(
                named(case, &sites, swish(beta), &format!("x · sigmoid({} x)", number(beta)))
                    .fitted(1),
            );
        }
    }
    found
}

/// Any smooth function: straight lines between quantiles of its input.
fn search<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    let (Some(sites), [step]) = (sites(case).pop(), &case.span.steps[..]) else {
        return Vec::new();
    };
    if matches!(step.stage.op, Op::Experts(_)) {
        return Vec::new();
    }
    let mut inputs = case.input(step, 0).values().to_vec();
    inputs.sort_by(f32::total_cmp);
    // Evenly by rank and by value, as the few large inputs carry most of the output.
    let (low, high) = (inputs[0], inputs[inputs.len() - 1]);
    let by_rank = (0..KNOTS / 2).map(|n| inputs[n * inputs.len() * 2 / KNOTS]);
    let mut knots: Vec<_> = by_rank
        .chain((1..=KNOTS / 2).map(|n| low + (high - low) * (2 * n) as f32 / KNOTS as f32))
        .collect();
    knots.sort_by(f32::total_cmp);
    knots.dedup();
    let through = |heights: Vec<f64>| {
        let knots = knots.clone();
        sites.each(move |step| {
            let (knots, heights) = (knots.clone(), heights.clone());
            step.set_activation(move |x| {
                let right = knots.partition_point(|&knot| knot < x).clamp(1, knots.len() - 1);
                let share = f64::from((x - knots[right - 1]) / (knots[right] - knots[right - 1]));
                (heights[right - 1] * (1.0 - share) + heights[right] * share) as f32
            });
        })
    };
    if knots.len() < 2 {
        return Vec::new();
    }
    let peak = |n: usize| {
        case.replay(&through(
            (0..knots.len()).map(|other| f64::from(u8::from(other == n))).collect(),
        ))
    };
    let slopes: Vec<_> = (0..knots.len()).filter_map(peak).collect();
    let heights = case.least_squares(&slopes, &case.recorded.map(|_| 0.0));
    vec![
        named(case, &sites, through(heights), "another smooth function of the same input")
            .fitted(knots.len()),
    ]
}
