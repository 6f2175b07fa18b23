//! Query heads read the wrong KV heads: `h % Hkv` in place of `h / (H / Hkv)`.

use bloomery_checkpoint::internal::Op;

use super::sites::{is_attention, is_recurrence};
use super::{Case, Edit, Hypothesis, Kind, Sites};
use crate::columns;
use crate::replay::native::Step;

pub(super) const KIND: Kind = Kind {
    id: "gqa-mapping",
    fix: "repeat each KV head in place (repeat_interleave), so that query head h reads KV head h / (H / Hkv)",
    propose,
    search: None,
};

fn propose<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    let (mut found, side) = (Vec::new(), case.recorded_side());
    for sites in case.sites("attention", is_attention) {
        let Op::Attention(shape) = &sites.first.stage.op else { continue };
        let (heads, kv_heads, d) = (shape.heads, shape.kv_heads, shape.value_dim);
        let tiled = (0..heads).map(|head| head % kv_heads).collect();
        found.push(Hypothesis::new(
            reads(&sites, tiled),
            format!("in the {side}, query head h reads KV head h % {kv_heads}"),
        ));
        found.push(Hypothesis::new(
            reads(&sites, vec![0; heads]),
            format!("in the {side}, every query head reads KV head 0"),
        ));

        if sites.first.id == case.span.last().id {
            let outputs: Vec<_> = (0..kv_heads)
                .filter_map(|kv| case.replay(&reads(&sites, vec![kv; heads])))
                .collect();
            let distance = |head: usize, kv: usize| {
                let [a, b] = [&outputs[kv], case.recorded].map(|x| x.slice(head * d, d));
                columns::squared_distance(a.values(), b.values())
            };
            let best = |head| {
                (0..kv_heads).min_by(|&a, &b| distance(head, a).total_cmp(&distance(head, b)))
            };
            let map: Vec<_> = (0..heads).filter_map(best).collect();
            let detail = format!("the {side}'s query heads read the KV heads {map:?}");
            found.push(Hypothesis::new(reads(&sites, map), detail).fitted(2));
        }
    }
    for sites in case.sites("the delta rule", is_recurrence) {
        let detail = format!(
            "in the {side}'s delta rule, the value heads take the key heads in turn, where neighbours should share one"
        );
        found.push(Hypothesis::new(sites.edit(tile_key_heads), detail));
    }
    found
}

/// Makes value head `h` read key head `h % key_heads`.
fn tile_key_heads(step: &mut Step) -> Option<()> {
    let Op::DeltaRule(shape) = &mut step.stage.op else { return None };
    let (keys, values) = (shape.key_heads * shape.key_dim, shape.value_heads * shape.value_dim);
    let tiled =
        |start: usize| (start..start + keys).cycle().take(shape.value_heads * shape.key_dim);
    let order: Vec<_> = tiled(0).chain(tiled(keys)).chain(2 * keys..2 * keys + values).collect();
    shape.key_heads = shape.value_heads;
    step.before(move |inputs| inputs[0] = columns::gather(&inputs[0], &order));
    Some(())
}

/// An edit after which query head `h` reads KV head `map[h]`.
fn reads<'a>(sites: &Sites, map: Vec<usize>) -> Edit<'a> {
    sites.edit(move |step| {
        let Op::Attention(shape) = &mut step.stage.op else { return None };
        let fits = map.len() == shape.heads && map.iter().all(|&kv| kv < shape.kv_heads);
        let order =
            fits.then(|| [shape.head_dim, shape.value_dim].map(|d| columns::by_runs(&map, d)))?;
        shape.kv_heads = shape.heads;
        step.before(move |inputs| {
            inputs[1..].iter_mut().zip(&order).for_each(|(x, order)| *x = columns::gather(x, order))
        });
        Some(())
    })
}
