//! Reads each module once, and reports the faults that show in its weights.

use std::collections::BTreeMap;

use bloomery_checkpoint::internal::generic::{CarriedTensors, holds_experts};
use bloomery_checkpoint::internal::{
    Class, Entry, FloatTypeExt, Generic, Module, Of, Place, Quantized, Role, Scaling, StageKind,
    Weight, Weights, some_of,
};
use bloomery_checkpoint::{FloatType, Format, Model, Progress, Unit};

use super::report::{Inspection, Problem};
use super::{generic, groups};
use crate::Result;
use crate::cause::signs::{Clamp, Draw, Shift, looks_initialised};
use crate::replay::native::scales::{MISSING, implausible};

/// Models no wider than this are made for tests, and are often random on purpose.
const TOY_WIDTH: usize = 256;
/// Where scales can underflow to zero, dead rows may explain the loss of up to this fraction of the
/// weights.
const UNDERFLOWED_SHARE: f64 = 0.1;

/// Names, each with its evidence.
type Places = Vec<(String, String)>;

#[derive(Default)]
struct Survey {
    bad_scales: Places,
    zero_scales: Places,
    implausible_scales: Places,
    bad_weights: Places,
    constant_norms: Places,
    /// Matrices that look random, each with whether a known initialiser gives its standard
    /// deviation.
    random: Vec<(Role, String, bool)>,
    clamps: Vec<(String, Clamp)>,
    /// By bit width.
    shifts: BTreeMap<u8, Vec<(String, Shift)>>,
}

pub fn examine(model: Weights, inspection: &mut Inspection, progress: &dyn Progress) -> Result<()> {
    let mut survey = Survey::default();
    let bytes = |module: &Module| model.bytes(&module.role.name) as u64;
    progress.start("reading the weights", groups::stored(model).map(bytes).sum(), Unit::Bytes);
    for module in groups::stored(model) {
        survey.read(model, &module.role)?;
        progress.advance(bytes(module));
    }
    if let Of::Generic(all) = model.of {
        all.others.iter().try_for_each(|entry| survey.read_other(all.generic, entry))?;
    }
    if let Some(carried) = model.model().map(CarriedTensors::of).transpose()?.flatten() {
        let mut entries = carried.generic.entries().iter();
        entries.try_for_each(|entry| survey.read_other(&carried.generic, entry))?;
    }
    for (name, tensor) in model.activation_scales()? {
        let values = tensor.to_f32().filter(|_| name.ends_with("scale")).unwrap_or_default();
        if let Some(x) = values.iter().find(|&&x| !x.is_finite() || x == 0.0) {
            let list = if *x == 0.0 { &mut survey.zero_scales } else { &mut survey.bad_scales };
            list.push((name, format!("this activation scale is {x}")));
        } else if let Some(evidence) = values.iter().find_map(|&x| implausible(&name, x)) {
            survey.implausible_scales.push((name, evidence));
        }
    }
    let missing = model.missing_scales()?.into_iter();
    survey.implausible_scales.extend(missing.map(|name| (name, MISSING.into())));

    let again =
        "quantize again, from finite weights and with calibration data that reaches every module";
    let mut find = |id, places, fix: &str| {
        Problem::of_all(id, places).into_iter().for_each(|found| inspection.find(found.fix(fix)));
    };
    find("non-finite-scale", survey.bad_scales, again);
    find("zero-scale", survey.zero_scales, again);
    find("uncalibrated-scale", survey.implausible_scales, again);
    find(
        "non-finite-weight",
        survey.bad_weights,
        "fetch or export the checkpoint again; a cast to f16 may have overflowed",
    );
    find(
        "zero-point-clamp",
        clamped(survey.clamps),
        "export the zero points as they are; `clamp(q − z + 8, 0, 15)` cannot be undone",
    );
    find(
        "zero-point-offset",
        survey.shifts.into_values().flat_map(shifted).collect(),
        match model.format {
            Format::Gptq => {
                "exchange \"gptq\" and \"gptq_v2\" in `checkpoint_format` and `format`, in \
                 config.json and quantize_config.json"
            }
            _ => {
                "convert it again from its GPTQ source, with a tool that respects `checkpoint_format`"
            }
        },
    );
    unloaded(model, survey.random, survey.constant_norms, inspection);
    Ok(())
}

impl Survey {
    fn read(&mut self, model: Weights, role: &Role) -> Result<()> {
        let (name, weight) = (&role.name, model.weight(&role.name)?);
        let place = |evidence| (name.clone(), evidence);
        let bad_bias = model.bias(name)?.as_ref().and_then(|bias| non_finite(bias, "biases"));
        if let Some(quantized) = weight.quantized() {
            let scales = quantized.scales();
            let bad = scales.iter().filter(|scale| !scale.is_finite()).count();
            if bad > 0 {
                let evidence = format!("{bad} of its {} scales are NaN or infinite", scales.len());
                self.bad_scales.push(place(evidence));
                return Ok(());
            }
            if let Some(evidence) = zero_scales(quantized, role, model.format) {
                self.zero_scales.push(place(evidence));
                return Ok(());
            }
            self.clamps.extend(Clamp::of(quantized).map(|clamp| (name.clone(), clamp)));
            let shifts = self.shifts.entry(quantized.scheme.code.bits()).or_default();
            shifts.extend(Shift::of(quantized).map(|shift| (name.clone(), shift)));
        }
        self.bad_weights.extend(non_finite(&weight, "weights").or(bad_bias).map(place));
        match looks_initialised(&weight, role.class) {
            Some(evidence) if role.class == Class::Norm => {
                self.constant_norms.push(place(evidence))
            }
            Some(evidence) => {
                let usual = Draw::of(&weight).is_none_or(|draw| is_usual(draw, role, model));
                self.random.push((role.clone(), evidence, usual));
            }
            None => {}
        }
        Ok(())
    }

    /// Reads a tensor that is no module's weight. A buffer such as a mask may hold infinities.
    fn read_other(&mut self, model: &Generic, entry: &Entry) -> Result<()> {
        if FloatType::of(entry.dtype).is_none() || entry.bytes == 0 {
            return Ok(());
        }
        let weight = model.matrix(&entry.name)?;
        let has_nan = || weight.map_rows(|_, row| row.iter().any(|x| x.is_nan())).contains(&true);
        let is_parameter = entry.name.ends_with("weight")
            || (entry.name.ends_with(".bias") && entry.shape.len() == 1)
            || holds_experts(entry);
        if !weight.is_finite() && (is_parameter || has_nan()) {
            self.bad_weights
                .extend(non_finite(&weight, "values").map(|why| (entry.name.clone(), why)));
        }
        Ok(())
    }
}

fn non_finite(weight: &Weight, what: &str) -> Option<String> {
    let by_row = weight.map_rows(|_, row| row.iter().filter(|x| !x.is_finite()).count());
    let first = by_row.iter().position(|&count| count > 0)?;
    let (count, [rows, columns]) = (by_row.iter().sum::<usize>(), weight.shape());
    Some(format!(
        "{count} of its {} {what} are NaN or infinite, first in row {first}",
        rows * columns
    ))
}

/// A scale of zero is right for a block of zeros, whose codes are then all alike.
fn zero_scales(weight: &Quantized, role: &Role, format: Format) -> Option<String> {
    if !weight.scales().contains(&0.0) {
        return None;
    }
    let [rows, columns] = weight.shape;
    let (mut codes, mut erased) = (vec![0; columns], 0);
    for row in (0..rows).filter(|&row| weight.row_scales(row).contains(&0.0)) {
        weight.row_codes(row, &mut codes);
        let scales = weight.row_scales(row);
        let mut firsts = vec![None; scales.len()];
        for (column, &code) in codes.iter().enumerate() {
            let group = weight.group_of(column);
            let value = weight.scheme.code.value(code);
            erased +=
                usize::from(scales[group] == 0.0 && *firsts[group].get_or_insert(value) != value);
        }
    }
    // Scales of a few bits underflow beside a large one, and any do in a token's untrained row.
    let may_underflow = format == Format::Gguf
        || weight.scheme.scaling != Scaling::Plain
        || role.spans_vocabulary();
    let allowed = if may_underflow { UNDERFLOWED_SHARE * (rows * columns) as f64 } else { 0.0 };
    let zeros = weight.scales().iter().filter(|&&scale| scale == 0.0).count();
    (erased as f64 > allowed).then(|| {
        let all = weight.scales().len();
        format!(
            "{zeros} of its {all} scales are zero although their codes are not: those weights are lost"
        )
    })
}

/// Whether transformers or PyTorch would initialise this weight with about this standard deviation.
fn is_usual(draw: Draw, role: &Role, model: Weights) -> bool {
    let stated = model.config.get("initializer_range").and_then(|range| range.as_f64());
    let by_torch = (3.0 * role.shape[1] as f64).sqrt().recip();
    let near = |deviation: f64| (draw.deviation / deviation - 1.0).abs() < 0.15;
    draw.deviation < 0.06 || [by_torch, 1.0].into_iter().chain(stated).any(near)
}

fn unloaded(
    model: Weights,
    random: Vec<(Role, String, bool)>,
    mut norms: Places,
    inspection: &mut Inspection,
) {
    let roles = || model.modules().iter().map(|module| &module.role);
    let random_projections = random.iter().filter(|(role, ..)| role.is_projection()).count();
    let odd_ones_out = 2 * random_projections < roles().filter(|role| role.is_projection()).count();
    let hidden_size = match model.of {
        Of::Known(model) => Some(model.settings.hidden_size),
        Of::Generic(all) => all.generic.size(&generic::HIDDEN_SIZE),
    };
    let (mut sure, mut intended, mut unsure) = (Places::new(), Places::new(), Places::new());
    for (role, evidence, usual) in random {
        let is_toy = hidden_size.is_some_and(|size| size <= TOY_WIDTH);
        let garbles = !is_toy || usual || (odd_ones_out && role.is_projection());
        // With no family, it may be a part that is never used, such as BERT's pooler, or an adapter
        // that starts at zero.
        let is_used = match model.of {
            Of::Known(_) => true,
            Of::Generic(all) => {
                let has_token_rows = generic::vocabulary(all) == Some(role.shape[0]);
                role.is_projection() || (role.spans_vocabulary() && has_token_rows)
            }
        };
        let list = match (garbles, is_used) {
            (false, _) => &mut intended,
            (true, true) => &mut sure,
            (true, false) => &mut unsure,
        };
        list.push((role.name, evidence));
    }
    if let Some(problem) = Problem::of_all("unloaded-weight", unsure) {
        let detail = format!(
            "it looks freshly initialised, which is a fault if the model uses it: {}",
            problem.detail
        );
        inspection.warn(Problem { detail, ..problem });
    }
    if let Some(model) = model.model().filter(|_| sure.is_empty()) {
        excuse_folded_norms(model, &mut norms, inspection);
    }

    sure.extend(norms);
    sure.sort_by_cached_key(|(name, _)| roles().position(|role| role.name == *name));
    if let Some(problem) = Problem::of_all("unloaded-weight", sure) {
        let detail = format!("it looks freshly initialised: {}", problem.detail);
        inspection.find(Problem { detail, ..problem }.fix(
            "export it again, and make the loader fail on keys that match nothing; for the head, \
             check `tie_word_embeddings`",
        ));
    }
    if !intended.is_empty() {
        let names: Vec<_> = intended.into_iter().map(|(name, _)| name).collect();
        inspection.notes.push(format!(
            "these look random, but probably on purpose, as the model is tiny and no usual initialiser gives their standard deviation: {}",
            some_of(&names, 3)
        ));
    }
}

/// A rotation such as QuaRot first folds every norm's gain into the projections after it.
fn excuse_folded_norms(model: &Model, norms: &mut Places, inspection: &mut Inspection) {
    let roles = || model.modules().iter().map(|module| &module.role);
    let on_the_stream = |role: &Role| {
        let on_heads = matches!(role.kind(), StageKind::QueryNorm | StageKind::KeyNorm);
        role.class == Class::Norm && !role.place.in_tower && !on_heads
    };
    let role_of = |name: &str| Some(&model.module(name)?.role).filter(|role| on_the_stream(role));
    let is_neutral = |(name, why): &&(String, String)| {
        role_of(name).is_some_and(|role| why.ends_with(if role.plus_one { "0" } else { "1" }))
    };
    if norms.iter().filter(is_neutral).count() == roles().filter(|role| on_the_stream(role)).count()
    {
        norms.retain(|(name, _)| role_of(name).is_none());
        let last = model.settings.name_of(Place::outer(StageKind::FinalNorm));
        let detail = "every norm of the residual stream multiplies by 1: that is right only if their \
                      weights were folded into the projections, as for a rotation";
        inspection.warn(Problem::new("unloaded-weight", &last, detail.into()));
    }
}

/// One small module has too few groups to be sure, so the modules are also tested together.
fn clamped(modules: Vec<(String, Clamp)>) -> Places {
    let mut all = Clamp::default();
    modules.iter().for_each(|(_, clamp)| all += *clamp);
    let together = all.evidence();
    let judge = |(name, clamp): (String, Clamp)| {
        Some((name, together.clone().filter(|_| clamp.leans()).or_else(|| clamp.evidence())?))
    };
    modules.into_iter().filter_map(judge).collect()
}

fn shifted(modules: Vec<(String, Shift)>) -> Places {
    let mut all = Shift::default();
    modules.iter().for_each(|(_, shift)| all += shift);
    let together = all.evidence();
    let judge = |(name, shift): (String, Shift)| {
        Some((name, together.clone().filter(|_| !shift.is_centred()).or_else(|| shift.evidence())?))
    };
    modules.into_iter().filter_map(judge).collect()
}
