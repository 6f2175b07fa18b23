//! Attention's scores have the wrong scale: no `1/√d`, or the wrong `d`.

use bloomery_checkpoint::internal::Op;

use super::sites::is_attention;
use super::{Case, Hypothesis, Kind, Sites, number};

pub(super) const KIND: Kind = Kind {
    id: "attention-scale",
    fix: "scale the scores by 1/√head_dim, or by 1/√`query_pre_attn_scalar` where the config has one",
    propose,
    search: None,
};

const LEAST_D: f64 = 1e-2;

fn propose<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    let fit = |sites: Sites| {
        let Op::Attention(own) = &sites.first.stage.op else { return None };
        // The fitted number is the `d` of `1/√d`, which is round where the scale is not.
        let edit = |d: f64| {
            sites.each(move |step| {
                if let Op::Attention(shape) = &mut step.stage.op {
                    shape.scale = d.sqrt().recip() as f32;
                }
            })
        };
        let own = f64::from(own.scale).powi(-2);
        let d = case.fit_number(LEAST_D..=1e7, 6, own, edit)?;
        let (engine, reference) = case.sides(number(own), number(d));
        let detail = format!(
            "the engine divides attention's scores by √{engine}, the reference by √{reference}"
        );
        // There each token attends to one other alone, as it does after any large gain.
        Some(Hypothesis::new(edit(d), detail).fitted(1).vague_if(d <= 2.0 * LEAST_D))
    };
    case.sites("attention", is_attention).into_iter().filter_map(fit).collect()
}
