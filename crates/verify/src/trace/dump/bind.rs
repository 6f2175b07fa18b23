//! Fills in what a dump does not record, such as its token ids, from the model, the given tokens
//! and the other side.

use bloomery_checkpoint::internal::{Role, Tokenizer};
use bloomery_checkpoint::{Model, Progress};
use bloomery_runtime::internal::Image;

use super::tokens::Tokens;
use super::{Kind, edge_llm, llama_cpp, meanings, recover, vllm};
use crate::Result;
use crate::trace::{Trace, input};

/// `traces` are the reference and the engine, where those are not models. Of `models`, the first
/// with a tokenizer names the tokens, and the last is the nearest to what the engine loaded.
pub fn bind(
    mut traces: [Option<&mut Trace>; 2],
    models: &[&Model],
    given: Option<&[u32]>,
    image: Option<&Image>,
    progress: &dyn Progress,
) -> Result<()> {
    let has_no_use = |trace: &&&mut Trace| !trace.origin.is_dump() || trace.image.is_some();
    if let (Some(trace), Some(_)) = (traces.iter().flatten().find(has_no_use), image) {
        return Err(trace.error(
            "holds its own `pixel_values`, if it has an image".into(),
            "leave `--image` out",
        ));
    }
    for trace in traces.iter_mut().flatten().filter(|trace| !trace.origin.is_dump()) {
        given.map(|ids| trace.set_ids(ids)).transpose()?;
        models.last().map(|model| meanings::bind(trace, model)).transpose()?;
    }
    if !traces.iter().flatten().any(|trace| trace.origin.is_dump()) {
        return if let [Some(ours), Some(theirs)] = traces {
            share_logits(ours, theirs, models)
        } else {
            Ok(())
        };
    }
    // The tokenizer is only used to show tokens in messages, so an unreadable one is not an error.
    let tokenizer = models.iter().find_map(|model| model.tokenizer().ok().flatten());
    let binder = Binder {
        model: models.last().copied(),
        given: given.map(Tokens::given),
        image,
        tokenizer: tokenizer.as_ref(),
        progress,
    };
    match traces {
        [Some(ours), Some(theirs)] => {
            binder.find_ids(ours, Some(theirs))?;
            binder.find_ids(theirs, Some(ours))?;
            if ours.ids.is_empty() || theirs.ids.is_empty() || !binder.pair_up(ours, theirs)? {
                // The diff stops at the differing ids.
                return Ok(());
            }
            binder.lay_out(ours, Some(theirs))?;
            binder.lay_out(theirs, Some(ours))?;
            share_logits(ours, theirs, models)
        }
        [Some(trace), None] | [None, Some(trace)] => {
            binder.find_ids(trace, None)?;
            binder.lay_out(trace, None)
        }
        [None, None] => Ok(()),
    }
}

struct Binder<'a> {
    model: Option<&'a Model>,
    given: Option<Tokens>,
    image: Option<&'a Image>,
    tokenizer: Option<&'a Tokenizer>,
    progress: &'a dyn Progress,
}

impl Binder<'_> {
    /// Gives a dump its token ids, and checks them against the ones that the user gave.
    fn find_ids(&self, trace: &mut Trace, other: Option<&Trace>) -> Result<()> {
        // A model of images or sounds has no tokens.
        if !trace.origin.is_dump() || (trace.ids.is_empty() && !trace.inputs.is_empty()) {
            return Ok(());
        }
        if let Some(model) = self.model {
            meanings::bind(trace, model)?;
        }
        if trace.ids.is_empty() {
            let theirs = other.filter(|other| !other.ids.is_empty()).map(Tokens::of);
            let expected = self.given.as_ref().or(theirs.as_ref());
            recover::ids(trace, self.model, expected, self.tokenizer, self.progress)?;
        }
        if trace.image.is_none() {
            trace.image = self.image.or(other.and_then(|other| other.image.as_ref())).cloned();
        }
        let Some(given) = &self.given else { return Ok(()) };
        let own = Tokens::of(trace);
        match own.shared(given) {
            Some(shared) if shared < own.ids.len() && own.prompt.is_none() => {
                let rest = recover::show(&own.ids[shared..], self.tokenizer);
                let note = format!(
                    "{} continues after the prompt, as if the engine had generated {rest}",
                    trace.name
                );
                trace.origin.notes.push(note);
            }
            Some(_) => {}
            None => {
                let [ours, theirs] = given.shown(&own);
                trace.origin.finding =
                    input::token_ids(&given.ids[..ours], &own.ids[..theirs], self.tokenizer);
            }
        }
        Ok(())
    }

    /// Cuts both traces to the tokens that they share, if they come from one prompt.
    fn pair_up(&self, reference: &mut Trace, engine: &mut Trace) -> Result<bool> {
        let [mut ours, theirs] = [&*reference, &*engine].map(Tokens::of);
        if ours.prompt.is_none() && theirs.prompt.is_none() {
            ours.prompt = self
                .given
                .as_ref()
                .and_then(|given| given.prompt)
                .map(|prompt| prompt.min(ours.ids.len()));
        }
        let shared = ours.shared(&theirs);
        let kept = shared.map_or_else(|| ours.shown(&theirs), |shared| [shared; 2]);
        if let Some(shared) = shared.filter(|&shared| shared < ours.ids.len().max(theirs.ids.len()))
        {
            engine.origin.notes.push(format!(
                "the reference holds {} tokens and the engine {}; the first {shared}, which they share, are compared",
                ours.ids.len(),
                theirs.ids.len()
            ));
        }
        reference.truncate(kept[0])?;
        engine.truncate(kept[1])?;
        Ok(shared.is_some())
    }

    fn lay_out(&self, trace: &mut Trace, other: Option<&Trace>) -> Result<()> {
        if let Some(model) = self.model {
            trace.check_ids(&model.settings)?;
            if let Some(image) = &trace.image {
                image.check(&model.settings, &trace.ids[..trace.prefill()])?;
            }
        }
        match (&trace.origin.kind, self.model) {
            (Kind::LlamaState(_) | Kind::LlamaLogits, model) => {
                llama_cpp::bind(trace, model, other)
            }
            (Kind::Vllm, model) => vllm::bind(trace, model, self.progress),
            (Kind::EdgeLlm(_), Some(model)) => {
                edge_llm::scale_cache(trace, model)?;
                edge_llm::check_depth(trace, model, self.progress)
            }
            _ => Ok(()),
        }
    }
}

/// With no model to replay them, two traces' logits are compared for the tokens that both have.
fn share_logits(reference: &mut Trace, engine: &mut Trace, models: &[&Model]) -> Result<()> {
    let comparable = |trace: &Trace| trace.has(Role::HEAD) && !trace.ids.is_empty();
    if !models.is_empty()
        || reference.ids != engine.ids
        || !comparable(reference)
        || !comparable(engine)
    {
        return Ok(());
    }
    let (mut rows, theirs) = (reference.rows(Role::HEAD)?, engine.rows(Role::HEAD)?);
    rows.retain(|row| theirs.binary_search(row).is_ok());
    reference.keep_logits(rows.clone())?;
    engine.keep_logits(rows)
}
