//! mlx-lm's prompt cache. For layer `N`, `N.0` and `N.1` are K and V as `[1, heads, capacity, d]`,
//! and `N.2` is the number of tokens. The metadata `1.N` names the layer's class of cache.

use std::collections::BTreeMap;
use std::path::Path;

use bloomery_checkpoint::internal::container::{Metadata, Store};

use super::names::attention;
use super::refuse;
use crate::Result;
use crate::trace::Trace;
use crate::trace::assemble::rows;

const PLAIN: &str = "KVCache";

pub fn is_dump(metadata: &Metadata) -> bool {
    metadata.get("1.0").is_some_and(|class| class.contains("Cache"))
}

pub fn open(path: &Path, store: &Store, metadata: &Metadata) -> Result<Trace> {
    let (mut tensors, mut others) = (BTreeMap::new(), Vec::new());
    for (layer, class) in
        (0..).map_while(|layer| Some((layer, metadata.get(&format!("1.{layer}"))?)))
    {
        if class != PLAIN {
            others.push(class);
            continue;
        }
        // Earlier versions cut the cache to its tokens.
        let stated = store.load(&format!("{layer}.2")).ok().and_then(|length| length.to_i64());
        for (half, stage) in ["k_cache", "v_cache"].into_iter().enumerate() {
            let cache = store.load(&format!("{layer}.{half}"))?;
            let capacity = cache
                .shape
                .get(2)
                .copied()
                .filter(|_| cache.shape.len() == 4 && cache.shape[0] == 1);
            let tokens =
                stated.as_ref().map_or(capacity, |stated| usize::try_from(*stated.first()?).ok());
            let fits = |&tokens: &usize| {
                tokens > 0 && Some(tokens) <= capacity && cache.dtype.bitsize() >= 8
            };
            let Some(tokens) = tokens.filter(fits) else {
                let problem = format!(
                    "has `{layer}.{half}` of shape {:?}, which does not hold one prompt's tokens",
                    cache.shape
                );
                return Err(refuse(
                    path,
                    problem,
                    "pass the file as `mlx_lm cache_prompt` wrote it",
                ));
            };
            tensors.insert(attention(layer, stage), rows::along(&cache, 2, 0..tokens));
        }
    }
    if tensors.is_empty() {
        let problem = format!("holds a {}, and only a {PLAIN} is read", others[0]);
        return Err(refuse(
            path,
            problem,
            "leave out `--kv-bits` and `--max-kv-size`, or use `bloomery capture`",
        ));
    }
    let mut trace = Trace::of_dump(path, "mlx-lm", tensors, |_| None)?;
    let note = others
        .first()
        .map(|class| format!("{} layers with a {class} are not compared", others.len()));
    trace.origin.notes.extend(note);
    Ok(trace)
}
