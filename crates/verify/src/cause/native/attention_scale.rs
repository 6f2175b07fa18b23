//! Attention's scores have the wrong scale: no `1/√d`, or the wrong `d`.

use bloomery_checkpoint::internal::{Mixer, Op, RopeScaling, Temperature};

use super::sites::is_attention;
use super::{Case, Hypothesis, Kind, Sites, number};
use crate::cause::thresholds::STORED_SCALE_MATCH;
use crate::replay::native::Step;

pub(super) const KIND: Kind = Kind {
    id: "attention-scale",
    fix: "scale the scores by 1/√head_dim, or by 1/√`query_pre_attn_scalar` where the config has one",
    propose,
    search: None,
};

const LEAST_D: f64 = 1e-2;

fn propose<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    let fit = |sites: Sites| {
        let Op::Attention(shape) = &sites.first.stage.op else { return None };
        // The fitted number is the `d` of `1/√d`, which is round where the scale is not.
        let edit = |d: f64| {
            sites.each(move |step| {
                if let Op::Attention(shape) = &mut step.stage.op {
                    shape.scale = d.sqrt().recip() as f32;
                }
            })
        };
        let own = f64::from(shape.scale).powi(-2);
        let d = case.fit_number(LEAST_D..=1e7, 6, own, edit)?;
        let (engine, reference) = case.sides(number(own), number(d));
        let known = recognise(case, &sites.first, d)
            .map_or(String::new(), |what| format!(": the {} {what}", case.recorded_side()));
        let detail = format!(
            "the engine divides attention's scores by √{engine}, the reference by √{reference}{known}"
        );
        // There each token attends to one other alone, as it does after any large gain.
        Some(Hypothesis::new(edit(d), detail).fitted(1).vague_if(d <= 2.0 * LEAST_D))
    };
    let sites = case.sites("attention", is_attention);
    let cooled = sites.iter().map(|sites| {
        let edit = sites.edit(|step| {
            let Op::Attention(shape) = &mut step.stage.op else { return None };
            shape.temperature.take().map(drop)
        });
        Hypothesis::new(
            edit,
            format!(
                "the {} lacks the temperature that sharpens attention past the trained length",
                case.recorded_side()
            ),
        )
    });
    let added = sites.iter().filter_map(|sites| with_temperature(case, sites));
    sites.iter().cloned().filter_map(fit).chain(cooled).chain(added).collect()
}

/// Another temperature, or one where the config has none. It starts where YaRN does.
fn with_temperature<'a>(case: &Case<'a, '_>, sites: &Sites) -> Option<Hypothesis<'a>> {
    let model = case.catalog.replayer.model;
    let RopeScaling::Yarn { trained, .. } = model.settings.rope()?.scaling else { return None };
    (trained < case.tokens() && case.is_right_before(trained)).then_some(())?;
    let with = |beta: f64| Temperature { beta: beta as f32, trained };
    let edit = |beta: f64| {
        let temperature = Some(with(beta));
        sites.each(move |step| {
            if let Op::Attention(shape) = &mut step.stage.op {
                shape.temperature = temperature;
            }
        })
    };
    let beta = case.fit_number(0.01..=10.0, 3, 0.1, edit)?;
    let detail = format!(
        "the {} sharpens attention by a temperature with {}",
        case.recorded_side(),
        with(beta)
    );
    Some(Hypothesis::new(edit(beta), detail).fitted(1))
}

/// The slip that would make latent attention divide its scores by `√d`.
fn recognise(case: &Case, step: &Step, d: f64) -> Option<&'static str> {
    let layer = case.catalog.replayer.model.settings.layer_at(step.stage.place)?;
    let Mixer::Latent(latent) = layer.mixer.body else { return None };
    let turned = latent.attention.head_dim;
    let whole = (latent.qk_nope_head_dim + turned) as f64;
    // What YaRN's mscale multiplies `d` by.
    let yarn = latent.attention.query_pre_attn_scalar / whole;
    let slips = [
        (whole, "leaves out YaRN's mscale"),
        (whole * yarn.sqrt(), "multiplies by YaRN's mscale, and not by its square"),
        (
            (latent.kv_lora_rank + turned) as f64 * yarn,
            "takes the width of the cached latent for the head size",
        ),
        (latent.qk_nope_head_dim as f64 * yarn, "leaves the rotated part out of the head size"),
        (latent.v_head_dim as f64 * yarn, "takes the head size of the values"),
        (turned as f64 * yarn, "takes the rotated part alone for the head size"),
    ];
    let is_near = |known: f64| {
        (d / known - 1.0).abs()
            <= STORED_SCALE_MATCH.min((known / (whole * yarn) - 1.0).abs() / 4.0)
    };
    slips.into_iter().find(|slip| is_near(slip.0)).map(|slip| slip.1)
}
