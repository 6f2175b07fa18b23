//! Rope pairs adjacent dimensions where it should pair a head's two halves, or turns backwards.

use bloomery_checkpoint::internal::{Op, Run, StageKind};

use super::rotation::{rope_of, with_angles};
use super::sites::is_rope;
use super::{Case, Hypothesis, Kind};
use crate::columns;
use crate::replay::native::Step;

pub(super) const KIND: Kind = Kind {
    id: "rope-pairing",
    fix: "pair dimension j with j + d/2 (NeoX style), or else interleave the q and k rows as GGUF does",
    propose,
    search: None,
};

fn propose<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    let mut found = Vec::from_iter(of_latent(case));
    // A checkpoint does not set how rope pairs dimensions. If it seems to, its rows are permuted.
    if case.undoing() && case.span.steps.iter().any(|step| step.kind() == StageKind::Query) {
        return found;
    }
    for sites in case.sites("rope", is_rope) {
        let adjacent = sites.each(|step| {
            let (rope, head_dim) = rope_of(step);
            let rotated = rope.rotary_dim(head_dim) / 2 * 2;
            let head: Vec<_> = columns::deinterleave(rotated, rotated)
                .into_iter()
                .chain(rotated..head_dim)
                .collect();
            let order: Vec<_> = (0..step.stage.width)
                .map(|n| n / head_dim * head_dim + head[n % head_dim])
                .collect();
            let back = columns::inverse(&order);
            step.before(move |inputs| inputs[0] = columns::gather(&inputs[0], &order));
            step.after(move |y, _| columns::gather(&y, &back));
        });
        let (engine, reference) = case.sides("each head's two halves", "adjacent dimensions");
        found.push(Hypothesis::new(
            adjacent,
            format!("the engine's rope pairs {engine}, the reference's {reference}"),
        ));

        let backwards =
            with_angles(&sites, case.span.pass.prefill, |position, f| -(position as f32 * f));
        found.push(Hypothesis::new(backwards, "the engine's rope turns each pair the other way"));
    }
    found
}

/// Latent attention says in `rope_interleave` whether its projections give each pair side by side.
fn of_latent<'a>(case: &Case<'a, '_>) -> Option<Hypothesis<'a>> {
    let is_rotary =
        |step: &Step| matches!(step.kind(), StageKind::QueryRotary | StageKind::KeyRotary);
    let sites = case.sites("the rotated parts", is_rotary).into_iter().next()?;
    let edit = sites.edit(|step| {
        let Op::Gather { runs, .. } = &mut step.stage.op else { return None };
        *runs = match runs[..] {
            [evens, _] => vec![Run { len: 2 * evens.len, step: 1, ..evens }],
            [all] => (0..2)
                .map(|odd| Run { start: all.start + odd, len: all.len / 2, step: 2, ..all })
                .collect(),
            _ => return None,
        };
        Some(())
    });
    let is_interleaved =
        matches!(&sites.first.stage.op, Op::Gather { runs, .. } if runs.len() == 2);
    let [own, other] = [is_interleaved, !is_interleaved]
        .map(|is| if is { "adjacent dimensions" } else { "each head's two halves" });
    let (engine, reference) = case.sides(own, other);
    Some(Hypothesis::new(
        edit,
        format!(
            "the engine's rope pairs {engine}, the reference's {reference}: see `rope_interleave`"
        ),
    ))
}
