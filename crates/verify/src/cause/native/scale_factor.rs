//! An output is right but for one factor: a scale dropped, inverted, shared or applied twice.

use bloomery_checkpoint::internal::{Op, Quantized, Scaling, StageKind};

use super::codes::edit_codes;
use super::sites::{has_codes, is_convolution, is_experts, is_product};
use super::{Case, Edit, Hypothesis, Kind, Sites, at, number, together};
use crate::cause::thresholds::STORED_SCALE_MATCH;
use crate::replay::native::Step;

pub(super) const KIND: Kind = Kind {
    id: "scale-factor",
    fix: "find the scale that is dropped, inverted or applied twice on the way to this stage",
    propose,
    search: Some(search),
};

const GAINS: std::ops::RangeInclusive<f64> = 1e-5..=1e5;

fn propose<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    let weighted = |step: &Step| !step.operands.weights.is_empty() && !is_product(step);
    let mut sites = case.sites("every projection", is_product);
    sites.extend(case.sites("every norm", weighted).into_iter().filter(Sites::is_single));
    sites.extend(case.sites("every multiplier", is_multiplier));
    sites.extend(case.sites("the convolutions", is_convolution));
    if case.span.last().operands.weights.is_empty() {
        sites.extend(case.sites("", |_| true).pop());
    }
    let mut found: Vec<_> = sites.iter().filter_map(|sites| by_gain(case, sites)).collect();
    for sites in case.sites("every projection", has_codes) {
        found.extend(by_stored_scale(&sites));
    }
    for sites in
        case.sites("every projection", |step| is_product(step) && !step.operands.bias.is_empty())
    {
        found.extend(by_weights_alone(case, &sites));
    }
    found.extend(by_hidden_embedding(case));
    found.extend(
        case.sites("the experts", is_experts)
            .iter()
            .map(|sites| without_expert_scales(case, sites)),
    );
    found
}

fn is_multiplier(step: &Step) -> bool {
    matches!(step.stage.op, Op::Times(_))
}

fn without_expert_scales<'a>(case: &Case<'a, '_>, sites: &Sites) -> Hypothesis<'a> {
    let edit = sites.edit(|step| {
        let Op::Experts(shape) = &mut step.stage.op else { return None };
        shape.weight_scales.take().map(drop)
    });
    Hypothesis::new(
        edit,
        format!("the {} drops the scale of each expert's weight", case.recorded_side()),
    )
}

/// A factor on the weights, which leaves the bias as it is.
fn by_weights_alone<'a>(case: &Case<'a, '_>, sites: &Sites) -> Option<Hypothesis<'a>> {
    let edit = |gain: f64| {
        sites.each(move |step| {
            step.before(move |inputs| inputs[0] = inputs[0].map(|x| x * gain as f32))
        })
    };
    let gain = case.fit_number(GAINS, 4, 1.0, edit)?;
    let mut hypothesis = describe(case, sites, gain, edit(gain))?;
    hypothesis.detail += ", before its bias";
    Some(hypothesis)
}

/// The first norm hides a factor on an embedding that was not recorded. It shows only when the
/// first sum reads the embedding, in a later span.
fn by_hidden_embedding<'a>(case: &Case<'a, '_>) -> Option<Hypothesis<'a>> {
    let (catalog, steps) = (case.catalog, &case.span.steps);
    let is_hidden = |id: usize| {
        matches!(
            catalog.replayer.graph.stages[id].kind(),
            StageKind::Embedding | StageKind::ScaledEmbedding
        ) && !catalog.replayer.bound.has(id)
            && steps.iter().all(|step| step.id != id)
    };
    let sum = steps
        .iter()
        .find(|step| step.kind().is_residual_sum() && is_hidden(step.stage.inputs[0]))?;
    let embed = catalog.load(sum.stage.inputs[0])?;
    let rows: Vec<_> =
        embed.stage.inputs.iter().map(|&id| case.value_of(id)).collect::<Option<_>>()?;
    let own = embed.eval(&Vec::from_iter(&rows), case.span.pass);
    let edit = |gain: f64| {
        let scaled = own.map(|x| x * gain as f32);
        at(sum, move |step| {
            let scaled = scaled.clone();
            step.before(move |inputs| inputs[0] = scaled.clone());
        })
    };
    let gain = case.fit_number(GAINS, 4, 1.0, edit)?;
    // A fitted gain is rounded, and so fits a little worse than the multiplier's own inverse.
    let lost =
        if let Op::Times(factor) = embed.stage.op { f64::from(factor).recip() } else { gain };
    let gain = if case.fits_alike(&edit(gain), &edit(lost)) { lost } else { gain };
    describe(case, &Sites::only(&embed), gain, edit(gain))
}

/// A factor of its own on each projection in the span, as when fused ones share one scale.
fn search<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    let products: Vec<_> =
        case.span.steps.iter().filter(|step| is_product(step)).map(Sites::only).collect();
    let edit = |p: &[f64]| {
        together(products.iter().zip(p).map(|(sites, p)| times(sites, p.exp())).collect())
    };
    let fitted =
        (products.len() > 1).then(|| case.fit([vec![0.0; products.len()]], edit)).flatten();
    let hypothesis = |(p, _): (Vec<f64>, _)| {
        let detail = "several projections in the span are each off by a factor of their own";
        Hypothesis::new(edit(&p), detail).fitted(p.len())
    };
    fitted.map(hypothesis).into_iter().collect()
}

fn times<'a>(sites: &Sites, gain: f64) -> Edit<'a> {
    sites.each(move |step| step.after(move |y, _| y.map(|x| x * gain as f32)))
}

fn by_gain<'a>(case: &Case<'a, '_>, sites: &Sites) -> Option<Hypothesis<'a>> {
    let output = case.judged.expected();
    let gain = if sites.is_single() && sites.first.id == case.span.last().id {
        let ratios = case.recorded.rows().zip(output.rows()).map(|(recorded, own)| {
            crate::columns::dot(recorded, own) / crate::columns::dot(own, own)
        });
        let mut ratios: Vec<_> = ratios.filter(|ratio| ratio.is_finite()).collect();
        ratios.sort_by(f64::total_cmp);
        let middle = *ratios.get(ratios.len() / 2)?;
        let (p, loss) = case.fit([vec![1.0]], |p| times(sites, middle * p[0]))?;
        case.round(middle * p[0], loss, |gain| times(sites, gain))
    } else {
        case.fit_number(GAINS, 4, 1.0, |gain| times(sites, gain))?
    };
    let edit = times(sites, gain);
    // Past some size, a norm that follows gives the same output for every gain.
    if gain > 1.0 && case.fits_alike(&edit, &times(sites, 10.0 * gain)) {
        let (size, _) = case.sides("smaller", "larger");
        let detail = format!(
            "the engine's output of {} is {size} than the reference's, by a factor that the next norm hides",
            sites.name
        );
        return Some(Hypothesis::new(edit, detail).fitted(1));
    }
    describe(case, sites, gain, edit)
}

fn describe<'a>(case: &Case, sites: &Sites, gain: f64, edit: Edit<'a>) -> Option<Hypothesis<'a>> {
    let factor = if case.undoing() { gain.recip() } else { gain };
    let mut detail = format!(
        "the engine's output of {} is {} times the reference's",
        sites.name,
        number(short(factor))
    );
    let known = recognise(case, &sites.first, factor);
    if let Some(known) = &known {
        detail += &format!(", which is {known}");
    }
    // A gain ahead of a softmax flattens or sharpens it, as a wrong mask or scoring function does.
    let is_temperature = sites.first.id != case.span.last().id
        && matches!(sites.first.kind(), StageKind::Query | StageKind::Key | StageKind::Router);
    let is_vague = is_temperature && sites.is_single() && known.is_none();
    // Before a norm, a gain on either side of a sum fits alike. Only one is a multiplier's own.
    let is_predicted = known.is_some() && is_multiplier(&sites.first);
    let hypothesis =
        Hypothesis::new(edit, detail).fitted(usize::from(!is_predicted)).vague_if(is_vague);
    // A stored scale differs from module to module, and is one fault all the same.
    (factor.is_normal() && factor.abs() > 1e-12)
        .then(|| if known.is_some() { hypothesis } else { hypothesis.sized(factor) })
}

fn short(value: f64) -> f64 {
    format!("{value:.3e}").parse().unwrap_or(value)
}

/// The one scale that a whole matrix shares, as what its codes are multiplied by.
fn shared_scale(weight: &Quantized) -> Option<f64> {
    let global = weight.global_scale().map(|(_, global)| match weight.scheme.scaling {
        Scaling::OverGlobal => global.recip(),
        _ => global,
    });
    global.or(<[f32; 1]>::try_from(weight.scales()).ok().map(|[scale]| scale)).map(f64::from)
}

/// Looks a factor up among the numbers that the model holds.
fn recognise(case: &Case, step: &Step, factor: f64) -> Option<String> {
    let scale_of = |step: &Step| shared_scale(step.operands.weights.first()?.quantized()?);
    let mut known = Vec::new();
    if step.kind() == StageKind::Embedding {
        known.push(((step.stage.width as f64).sqrt(), "√hidden_size".to_owned()));
    }
    match &step.stage.op {
        Op::Times(factor) => known.push((f64::from(*factor), "its multiplier".into())),
        Op::Experts(shape) if shape.router.scale != 1.0 => {
            known.push((shape.router.scale.into(), "`routed_scaling_factor`".into()))
        }
        Op::Scale { .. } if step.kind() == StageKind::Layer => {
            known.push((step.weight().to_f32()[0].into(), "its `layer_scalar`".into()))
        }
        _ if step.logits.divisor != 1.0 => {
            known.push((step.logits.divisor.into(), "`logits_scaling`".into()))
        }
        _ => {}
    }
    if let Some(own) = scale_of(step) {
        known.extend([
            (own, "its global scale".into()),
            (own * own, "its global scale squared".into()),
        ]);
        // Those of the same block, which engines fuse with each other.
        let fused: &[StageKind] = match step.kind() {
            StageKind::AttentionOutput => &StageKind::QKV,
            StageKind::Down | StageKind::Router => &StageKind::GATE_UP,
            kind => kind.fused_group(),
        };
        for sibling in fused.iter().filter_map(|&kind| case.catalog.sibling(step, kind)) {
            let other = scale_of(&sibling).filter(|&other| other != own);
            let name = sibling.name();
            known.extend(
                other.map(|other| (other / own, format!("{name}'s global scale over its own"))),
            );
        }
    }
    let is = |value: f64| {
        (factor / value - 1.0).abs() <= STORED_SCALE_MATCH.min((value - 1.0).abs() / 4.0)
    };
    known.into_iter().find_map(|(value, name)| match (is(value), is(value.recip())) {
        (true, _) => Some(name),
        (_, true) => Some(format!("one over {name}")),
        _ => None,
    })
}

/// Faults that give each module, or each block, a factor of its own.
fn by_stored_scale<'a>(sites: &Sites) -> Vec<Hypothesis<'a>> {
    let name = &sites.name;
    let mut found = Vec::new();
    for (power, what) in [
        (-1, "is dropped"),
        (-2, "divides where it should multiply, or the reverse"),
        (1, "is applied twice"),
    ] {
        let edit = edit_codes(sites, move |parts, weight| {
            let factor = shared_scale(weight)?.powi(power) as f32;
            parts.scales.iter_mut().for_each(|scale| *scale *= factor);
            Some(())
        });
        found.push(Hypothesis::new(edit, format!("the global scale of {name} {what}")));
    }
    for (power, what) in
        [(0, "are dropped"), (-1, "divide where they should multiply, or the reverse")]
    {
        let edit = edit_codes(sites, move |parts, _| {
            parts.scales.iter_mut().for_each(|scale| *scale = scale.powi(power));
            Some(())
        });
        found.push(Hypothesis::new(edit, format!("the scales of {name} {what}")));
    }
    found
}
