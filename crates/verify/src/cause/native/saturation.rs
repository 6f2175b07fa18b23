//! Under a wrong scale, an 8-bit cache or activation clips its large values or flushes its small ones.

use std::ops::RangeInclusive;

use bloomery_checkpoint::internal::StageKind;
use bloomery_runtime::internal::Matrix;

use super::sites::{is_causal, is_linear};
use super::{Case, Edit, Hypothesis, Kind, Sites, number};
use crate::phrase::short;
use crate::replay::native::Step;
use crate::replay::native::arithmetic::{Cache, Inputs};
use crate::replay::native::narrow::{Group, Narrow, Rounder};
use crate::tolerance::measure::distance;

pub(super) const KIND: Kind = Kind {
    id: "saturation",
    fix: "calibrate the scale on real text, so that the type's largest value stands for the largest that occurs, and check whether it should multiply or divide",
    propose: |_| Vec::new(),
    search: Some(search),
};

/// The range of a clip, and of a step that flushes values, as shares of the largest value.
const CLIPS: RangeInclusive<f64> = 1e-4..=1.0;
const STEPS: RangeInclusive<f64> = 1.0 / 64.0..=2.0;
/// A step fits only within about a tenth of itself, so the range takes this many tries.
const STEPS_TRIED: usize = 40;
/// E4M3's smallest step.
const E4M3_SUBNORMAL: f32 = 1.0 / 512.0;

/// Inputs of some steps that an engine may hold in 8 bits.
pub(super) struct Held {
    pub sites: Sites,
    pub slots: &'static [usize],
    pub name: String,
    /// What the values are multiplied by on their way through a change, to give them the range of the keys.
    pub values_factor: f32,
}

impl Held {
    pub fn in_caches(case: &Case) -> Vec<Self> {
        let last = case.span.last();
        if last.is_cache() {
            let name = match last.kind() {
                StageKind::KeyCache | StageKind::RotaryCache => "keys",
                StageKind::LatentCache => "latents",
                _ => "values",
            };
            let sites = case.sites("", Step::is_cache).pop();
            return Vec::from_iter(sites.map(|sites| Self {
                sites,
                slots: &[0],
                name: name.into(),
                values_factor: 1.0,
            }));
        }
        let Some(sites) = case.sites("attention", is_causal).into_iter().next() else {
            return Vec::new();
        };
        let parts: [(&[usize], _); 3] =
            [(&[1], "keys"), (&[2], "values"), (&[1, 2], "keys and values")];
        parts
            .map(|(slots, name)| Self {
                sites: sites.clone(),
                slots,
                name: name.into(),
                values_factor: 1.0,
            })
            .into()
    }

    /// An edit that passes these inputs through `change` for the tokens from `first` on.
    pub fn edit<'a>(
        &self,
        first: usize,
        change: impl Fn(f32) -> f32 + Copy + Send + Sync + 'static,
    ) -> Edit<'a> {
        let (slots, factors) = (self.slots, [1.0, 1.0, self.values_factor]);
        let edit = self.sites.each(move |step| {
            step.before(move |inputs| {
                slots.iter().for_each(|&slot| {
                    inputs[slot] = inputs[slot].map(|x| change(x * factors[slot]) / factors[slot])
                })
            })
        });
        if first == 0 { edit } else { super::phase::only(edit, first..usize::MAX) }
    }

    /// The first token to read it. A prefill may bypass the cache.
    pub fn first_reader(&self, case: &Case) -> usize {
        let prefill = case.span.pass.prefill;
        let is_bypassed = is_causal(&self.sites.first)
            && prefill < case.tokens()
            && case.is_right_before(prefill);
        if is_bypassed { prefill } else { 0 }
    }

    /// `edit`, with the noise of the first 8-bit type that lets the span pass, if it needs one.
    pub fn with_rounding<'a>(&self, case: &Case<'a, '_>, edit: Edit<'a>) -> Edit<'a> {
        let noisy = |to| {
            let rounder = Rounder::by_peak(to, Group::Tensor);
            let allow = move |step: &mut Step| match step.stage.op.is_product() {
                true => step.arithmetic.activations = Some(Inputs::Rounded(rounder)),
                false => step.arithmetic.cache = Some(Cache::new(rounder)),
            };
            super::together(vec![edit.clone(), self.sites.each(allow)])
        };
        let mut choices =
            [edit.clone(), noisy(Narrow::Int8), noisy(Narrow::E4M3), noisy(Narrow::E5M2)]
                .into_iter();
        // Rounding is not worth a replay beside an edit that leaves most of the error.
        let halves_error = case.replay(&edit).is_some_and(|output| {
            2.0 * distance(case.recorded, &output).0
                < distance(case.recorded, case.judged.expected()).0
        });
        halves_error
            .then(|| choices.find(|choice| case.judge_with(&[choice]).passes()))
            .flatten()
            .unwrap_or(edit)
    }

    fn peak(&self, case: &Case) -> f64 {
        let peak = |x: &Matrix| x.values().iter().fold(0f32, |peak, x| peak.max(x.abs()));
        let factor = |slot| if slot == 2 { self.values_factor } else { 1.0 };
        self.slots
            .iter()
            .map(|&slot| factor(slot) * peak(case.input(&self.sites.first, slot)))
            .fold(0.0, f32::max)
            .into()
    }
}

fn search<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    // What was clipped cannot be restored.
    if case.undoing() {
        return Vec::new();
    }
    let inputs = case
        .sites("every projection", is_linear)
        .into_iter()
        .filter(|sites| !sites.is_all() || sites.is_single());
    let inputs = inputs.map(|sites| Held {
        name: format!("inputs of {}", sites.name),
        sites,
        slots: &[0],
        values_factor: 1.0,
    });
    // Keys and values have a scale each, which one mistake may put off by the same factor.
    let mut caches = Held::in_caches(case);
    if let [keys, values, both] = &caches[..] {
        let values_factor = (keys.peak(case) / values.peak(case)) as f32;
        let name = "values, in proportion, and its keys".into();
        caches.push(Held { sites: both.sites.clone(), slots: both.slots, name, values_factor });
    }
    let all: Vec<_> =
        caches.into_iter().chain(inputs).filter(|held| held.peak(case).is_normal()).collect();
    let mut found = Vec::new();
    for held in &all {
        let (peak, first, name) = (held.peak(case), held.first_reader(case), &held.name);
        let clip = |limit: f64| held.edit(first, move |x| x.clamp(-limit as f32, limit as f32));
        if let Some(limit) =
            case.fit_number(CLIPS.start() * peak..=CLIPS.end() * peak, 6, peak / 2.0, clip)
        {
            let detail = format!(
                "the engine's {name} clip at {}, though they reach {}: their scale is too small",
                number(limit),
                number(short(peak))
            );
            found.push(Hypothesis::new(held.with_rounding(case, clip(limit)), detail).fitted(1));
        }

        let flush =
            |limit: f64| held.edit(first, move |x| if x.abs() < limit as f32 { 0.0 } else { x });
        let range = STEPS.start() * peak..=STEPS.end() * peak;
        let shares = [1.0 / 64.0, 1.0 / 16.0, 1.0 / 4.0, 1.0];
        if shares.iter().all(|share| !case.is_helped_by(&flush(share * peak))) {
            continue;
        }
        let mut add = |edit, limit: f64| {
            let [limit, peak] = [limit, peak].map(|x| number(short(x)));
            let detail = format!(
                "the engine's {name} flush to zero below {limit}, though they reach only {peak}: their scale is too large"
            );
            found.push(Hypothesis::new(held.with_rounding(case, edit), detail).fitted(1));
        };
        // With E4M3's subnormals flushed, or on the coarse steps that are left.
        case.scan_number(range.clone(), STEPS_TRIED / 4, flush)
            .into_iter()
            .for_each(|limit| add(flush(limit), limit));
        for (to, least) in [(Narrow::Int8, 1.0), (Narrow::E4M3, E4M3_SUBNORMAL)] {
            let grid = |step: f64| {
                held.edit(first, move |x| to.round(x * least / step as f32) * step as f32 / least)
            };
            case.scan_number(range.clone(), STEPS_TRIED, grid)
                .into_iter()
                .for_each(|step| add(grid(step), step / 2.0));
        }
    }
    found
}
