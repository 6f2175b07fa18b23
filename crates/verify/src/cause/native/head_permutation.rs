//! The rows of q, k or v are permuted, within heads or by whole heads. Most often that is GGUF's
//! interleaving, on one side only or with the wrong head count.

use bloomery_checkpoint::internal::StageKind;
use bloomery_runtime::internal::Matrix;

use super::sites::{is_attention, is_linear};
use super::{Case, Edit, Hypothesis, Kind, Sites};
use crate::cause::fit::nearest;
use crate::cause::thresholds::MIN_LOSS_FALL;
use crate::columns;
use crate::replay::native::Step;

pub(super) const KIND: Kind = Kind {
    id: "head-permutation",
    fix: "permute q's and k's rows alike, each by its own head count, and only if the engine's rope pairs adjacent dimensions",
    propose,
    search: Some(search),
};

fn is_heads(step: &Step) -> bool {
    step.stage.head_dim.is_some() && is_linear(step)
}

fn is_q_or_k(step: &Step) -> bool {
    is_heads(step) && matches!(step.kind(), StageKind::Query | StageKind::Key)
}

fn propose<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    let (mut found, settings) = (Vec::new(), case.catalog.replayer.model.settings.attention());
    for sites in case.sites("q_proj and k_proj", is_q_or_k) {
        for heads in [None, Some(settings.heads), Some(settings.kv_heads)] {
            for interleaved in [true, false] {
                let edit = permute(&sites, move |step| {
                    let width = step.stage.width;
                    let run = heads.map_or(step.stage.head_dim, |heads| {
                        width.is_multiple_of(2 * heads).then(|| width / heads)
                    })?;
                    let order = columns::deinterleave(width, run);
                    Some(if interleaved { columns::inverse(&order) } else { order })
                });
                let how = if interleaved != case.undoing() {
                    "interleaved as GGUF does it"
                } else {
                    "de-interleaved from GGUF's order once too often"
                };
                let count = heads
                    .map_or(String::new(), |heads| format!(", as if there were {heads} heads"));
                let detail = format!(
                    "the rows of {} are {how}{count}, and the stages that read them do not expect that",
                    sites.name
                );
                found.push(Hypothesis::new(edit, detail).fitted(usize::from(heads.is_some())));
            }
        }
    }
    for sites in case.sites("q_proj and k_proj", is_q_or_k).into_iter().filter(Sites::is_single) {
        for [there, back] in
            [[settings.heads, settings.kv_heads], [settings.kv_heads, settings.heads]]
        {
            for inverted in [false, true].into_iter().filter(|_| there != back) {
                let edit = permute(&sites, move |step| {
                    let width = step.stage.width;
                    let order = |heads: usize| {
                        width
                            .is_multiple_of(2 * heads)
                            .then(|| columns::deinterleave(width, width / heads))
                    };
                    let (there, back) = (order(there)?, order(back)?);
                    let (first, second) = if inverted {
                        (there, columns::inverse(&back))
                    } else {
                        (columns::inverse(&there), back)
                    };
                    Some(second.into_iter().map(|from| first[from]).collect())
                });
                let detail = format!(
                    "the rows of {} were permuted for one head count and back for another, {there} and {back}",
                    sites.name
                );
                found.push(Hypothesis::new(edit, detail).fitted(1));
            }
        }
    }
    for (step, target) in case.targets(|step| step.stage.head_dim.is_some()) {
        let (Some(d), own) = (step.stage.head_dim, case.output(step)) else { continue };
        let sites = Sites::only(step);
        let heads = own.width() / d;
        let [a, b] = [own, &target].map(|x| Matrix::new(d, x.values().to_vec()).transposed());
        let within = nearest(d, d, |to, from| columns::squared_distance(a.row(from), b.row(to)));
        let order = (0..own.width()).map(|column| column / d * d + within[column % d]).collect();
        found.extend(fitted(
            &sites,
            order,
            format!("the columns of {} are permuted within each head", step.name()),
        ));

        let [a, b] =
            [own, &target].map(|x| (0..heads).map(|head| x.slice(head * d, d)).collect::<Vec<_>>());
        let whole = nearest(heads, heads, |to, from| {
            columns::squared_distance(a[from].values(), b[to].values())
        });
        found.extend(whole_heads(case, &sites, &whole, d));

        // A wrong head count moves q's or k's rows across heads too.
        if !step.name().starts_with(['q', 'k']) {
            continue;
        }
        let [a, b] = [own, &target].map(Matrix::transposed);
        let any = nearest(own.width(), own.width(), |to, from| {
            columns::squared_distance(a.row(from), b.row(to))
        });
        let detail = format!("the columns of {} are permuted", step.name());
        found.extend(fitted(&sites, any, detail).map(|hypothesis| hypothesis.fitted(own.width())));
    }
    found
}

/// Where the heads were not recorded, every exchange of two heads is tried.
fn search<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    let hidden = case.sites("", |step| is_heads(step) || is_attention(step)).into_iter();
    let hidden = hidden.filter(|sites| sites.is_single() && sites.first.id != case.span.last().id);
    let search = |sites: Sites| {
        let d = sites.first.stage.head_dim?;
        let heads = sites.first.stage.width / d;
        let (mut order, mut best): (Vec<_>, _) = ((0..heads).collect(), case.loss);
        for round in 0..3 {
            let before = best;
            for (a, b) in (0..heads).flat_map(|a| (a + 1..heads).map(move |b| (a, b))) {
                order.swap(a, b);
                let columns = columns::by_runs(&order, d);
                match case.loss_with(&permute(&sites, move |_| Some(columns.clone()))) {
                    loss if loss < best => best = loss,
                    _ => order.swap(a, b),
                }
            }
            if best > before - MIN_LOSS_FALL * f64::from(round + 1) {
                break;
            }
        }
        whole_heads(case, &sites, &order, d)
    };
    hidden.filter_map(search).collect()
}

fn whole_heads<'a>(
    case: &Case,
    sites: &Sites,
    order: &[usize],
    d: usize,
) -> Option<Hypothesis<'a>> {
    let shown = if case.undoing() { columns::inverse(order) } else { order.to_vec() };
    fitted(
        sites,
        columns::by_runs(order, d),
        format!("the heads of the engine's {} come in the order {shown:?}", sites.name),
    )
}

/// The hypothesis that the columns come in this order, if it is a permutation that moves any.
fn fitted<'a>(sites: &Sites, order: Vec<usize>, detail: String) -> Option<Hypothesis<'a>> {
    let inverse = columns::inverse(&order);
    let whole = order.iter().enumerate().all(|(to, &from)| inverse[from] == to);
    (whole && !order.is_sorted()).then(|| {
        let edit =
            permute(sites, move |step| (step.stage.width == order.len()).then(|| order.clone()));
        Hypothesis::new(edit, detail).fitted(2)
    })
}

fn permute<'a>(sites: &Sites, order: impl Fn(&Step) -> Option<Vec<usize>> + 'a) -> Edit<'a> {
    sites.edit(move |step| {
        order(step).map(|order| step.after(move |y, _| columns::gather(&y, &order)))
    })
}
