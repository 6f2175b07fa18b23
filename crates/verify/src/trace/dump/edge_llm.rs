//! TensorRT-Edge-LLM's dump. Round 0 is the prefill, and each later one a decode step:
//!
//! ```text
//! round_R.logits               [batch, vocab], of the last token
//! round_R.layer_I.kv           [batch, 2, kv_heads, capacity, head_dim], K then V
//! round_R.context_lengths      [batch]
//! round_R.generated_token_ids  [batch]
//! ```

use std::collections::BTreeMap;
use std::path::Path;

use bloomery_checkpoint::internal::container::Store;
use bloomery_checkpoint::internal::{Dtype, ModelExt, Role, Tensor};
use bloomery_checkpoint::{FloatType, Model, Progress};
use bloomery_runtime::internal::Pass;

use super::names::attention;
use super::{Kind, chain, refuse};
use crate::Result;
use crate::tolerance::precision;
use crate::trace::Trace;

const LAYOUT: &str = "docs/dumps.md gives the layout that bloomery reads";

pub fn is_dump(store: &Store) -> bool {
    store.names().any(|name| name.starts_with("round_0."))
}

pub fn is_file(name: &str) -> bool {
    name.starts_with("edgellm_dump") && name.ends_with(".safetensors")
}

pub fn open(path: &Path, store: &Store) -> Result<Trace> {
    let integers = |round: usize, key| store.load(&format!("round_{round}.{key}")).ok()?.to_i64();
    let batch = integers(0, "context_lengths").map_or(0, |lengths| lengths.len());
    // Once a sequence has ended, the rows of the batch move.
    let rounds = (0..)
        .map_while(|round| integers(round, "context_lengths").filter(|all| all.len() == batch));
    let lengths = rounds.map_while(|all| usize::try_from(*all.first()?).ok());
    // Each round, with the number of tokens after it. A round of speculative decoding may add none.
    let mut rounds: Vec<_> = lengths.enumerate().collect();
    rounds.dedup_by_key(|(_, length)| *length);
    let (Some(&(_, prompt @ 1..)), Some(&(last, tokens)), true) =
        (rounds.first(), rounds.last(), rounds.is_sorted_by_key(|(_, length)| length))
    else {
        return Err(refuse(
            path,
            "has no `round_R.context_lengths` that start above 0 and rise",
            LAYOUT,
        ));
    };

    let (mut tensors, last) = (BTreeMap::new(), format!("round_{last}.layer_"));
    for name in store.names().filter(|name| name.starts_with(&last)) {
        let tensor = store.load(name)?;
        let Some(layer) =
            name[last.len()..].strip_suffix(".kv").and_then(|layer| layer.parse().ok())
        else {
            tensors.insert(name.to_owned(), tensor);
            continue;
        };
        for (half, stage) in ["k_cache", "v_cache"].into_iter().enumerate() {
            let cache = cache(&tensor, half, tokens).ok_or_else(|| {
                let expected = format!("[batch, 2, kv_heads, at least {tokens}, head_dim]");
                refuse(
                    path,
                    format!("has `{name}` of shape {:?}, expected {expected}", tensor.shape),
                    LAYOUT,
                )
            })?;
            tensors.insert(attention(layer, stage), cache);
        }
    }
    // The cache bounds the token count.
    if !tensors.contains_key(&attention(0, "k_cache")) {
        return Err(refuse(path, format!("has no `{last}0.kv`"), LAYOUT));
    }
    tensors.insert(Role::HEAD.into(), logits(path, store, &rounds)?);

    let mut sampled = vec![None; tokens + 1];
    for &(round, length) in &rounds {
        let id = integers(round, "generated_token_ids").and_then(|ids| ids.first().copied());
        sampled[length] = id.and_then(|id| u32::try_from(id).ok());
    }
    sampled.truncate(tokens);
    let mut trace = Trace::of_dump(path, "TensorRT-Edge-LLM", tensors, |_| None)?;
    (trace.prefill, trace.origin.kind) = (Some(prompt), Kind::EdgeLlm(sampled));
    trace.set_logit_rows(rounds.iter().map(|(_, length)| length - 1).collect());
    if trace.tensor(&attention(0, "k_cache"))?.dtype.bitsize() == 8 {
        // An FP8 cache does not show the type of the activations, which is always this.
        trace.dtype = Some(FloatType::F16);
        // Some GPUs' attention takes the queries in FP8 too.
        let layers = (0..).take_while(|&layer| trace.has(&attention(layer, "k_cache")));
        let roundoff = precision::narrow_roundoff(Dtype::F8_E4M3);
        trace.origin.roundoffs =
            layers.map(|layer| (attention(layer, "q_rope"), roundoff)).collect();
    }
    if batch > 1 {
        let note = format!("only the first of {batch} sequences in {} is compared", trace.name);
        trace.origin.notes.push(note);
    }
    Ok(trace)
}

/// The first sequence's K (`half` 0) or V, as `[tokens, width]`.
fn cache(kv: &Tensor, half: usize, tokens: usize) -> Option<Tensor> {
    let [(1..), 2, heads @ (1..), capacity, head_dim @ (1..)] = kv.shape[..] else { return None };
    if capacity < tokens || kv.dtype.bitsize() < 8 {
        return None;
    }
    let bytes = head_dim * kv.dtype.bitsize() / 8;
    let mut data = Vec::new();
    for (token, head) in (0..tokens).flat_map(|token| (0..heads).map(move |head| (token, head))) {
        data.extend(&kv.data[((half * heads + head) * capacity + token) * bytes..][..bytes]);
    }
    Some(Tensor::new(kv.dtype, &[tokens, heads * head_dim], data))
}

/// The first sequence's logits, a row for each round.
fn logits(path: &Path, store: &Store, rounds: &[(usize, usize)]) -> Result<Tensor> {
    let (mut all, mut width) = (Vec::new(), None);
    for name in rounds.iter().map(|(round, _)| format!("round_{round}.logits")) {
        let tensor = store.load(&name).ok();
        match tensor.as_ref().and_then(|tensor| Some((&tensor.shape[..], tensor.to_f32()?))) {
            Some((&[(1..), vocab], values)) if *width.get_or_insert(vocab) == vocab => {
                all.extend(&values[..vocab])
            }
            _ => {
                return Err(refuse(
                    path,
                    format!("has no `{name}` of floats [batch, vocab]"),
                    LAYOUT,
                ));
            }
        }
    }
    Ok(Tensor::from_f32(FloatType::F32, &[rounds.len(), width.unwrap_or(0)], &all))
}

/// An FP8 cache holds its values divided by the checkpoint's `k_scale` and `v_scale`.
pub fn scale_cache(trace: &mut Trace, model: &Model) -> Result<()> {
    let scales = model.activation_scales()?;
    for (layer, half) in
        (0..model.settings.layers.len()).flat_map(|layer| [(layer, 'k'), (layer, 'v')])
    {
        let stage = attention(layer, &format!("{half}_cache"));
        let keys = [format!("{half}_scale"), format!("{half}_proj.{half}_scale")];
        let block = model.settings.names.attention(layer);
        let scale = keys.iter().find_map(|key| scales.get(&format!("{block}.{key}"))?.to_f32());
        let (Some(&[scale]), true) = (scale.as_deref(), trace.has(&stage)) else { continue };
        let tensor = trace.tensor(&stage)?;
        let roundoff = precision::narrow_roundoff(tensor.dtype);
        if let Some(codes) = tensor.to_f32().filter(|_| roundoff > 0.0) {
            let values: Vec<_> = codes.iter().map(|code| code * scale).collect();
            trace.replace(&stage, Tensor::from_f32(FloatType::F32, &tensor.shape, &values));
            trace.origin.roundoffs.insert(stage, roundoff);
        }
    }
    Ok(())
}

/// The few-layer validation builds an engine of the first layers alone. Its logits are then not the
/// model's, and are not compared.
pub fn check_depth(trace: &mut Trace, model: &Model, progress: &dyn Progress) -> Result<()> {
    let layers = (0..).take_while(|&layer| trace.has(&attention(layer, "k_cache"))).count();
    if layers >= model.settings.layers.len() || !trace.has(Role::HEAD) {
        return Ok(());
    }
    let (mut short, found) = (model.settings.clone(), trace.readings(Role::HEAD)?.swap_remove(0));
    short.layers.truncate(layers);
    let prompt = Pass { ids: &trace.ids[..trace.prefill()], ..trace.pass() };
    let distance = |model: &Model| -> Result<f64> {
        let logits = chain::record(model, prompt, progress)?.pop().expect("a graph has a head").1;
        Ok(chain::separation(logits.row(prompt.ids.len() - 1), found.row(0)))
    };
    if distance(&model.with_settings(short))? < distance(model)? / 2.0 {
        trace.set_aside(Role::HEAD);
        let note = format!(
            "the logits are those of an engine cut to {layers} layers, and are not compared"
        );
        trace.origin.notes.push(note);
    }
    Ok(())
}
