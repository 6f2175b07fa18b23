//! Checks that two traces were made from the same input. Replay cannot show a difference here, as
//! each trace may be correct for its own input.

use std::time::{Duration, Instant};

use bloomery_checkpoint::FloatType;
use bloomery_checkpoint::internal::{FloatTypeExt, Tensor, Tokenizer, some_of};
use similar::{Algorithm, DiffOp, DiffTag, capture_diff_slices_deadline};

use crate::Result;
use crate::schema::{Cause, Check, Finding, Report};
use crate::trace::Trace;

/// Aligning two long and unrelated sequences is quadratic. After this long, a coarser alignment is
/// used.
const ALIGNMENT_DEADLINE: Duration = Duration::from_secs(2);
const EDITS_SHOWN: usize = 3;
const IDS_SHOWN: usize = 8;

/// The whole report on two traces, if their inputs differ.
pub fn report_difference(reference: &Trace, engine: &Trace) -> Result<Option<Report>> {
    let finding =
        token_ids(&reference.ids, &engine.ids, None).or_else(|| pixels(reference, engine));
    let finding = finding.map_or_else(|| others(reference, engine), |found| Ok(Some(found)))?;
    Ok(finding.map(|finding| Report {
        checks: vec![Check::Input],
        findings: vec![finding],
        ..Report::new(reference.name.clone(), engine.name.clone(), engine.ids.len())
    }))
}

/// Either side may have stored its inputs in 16 bits.
fn are_alike(a: f32, b: f32) -> bool {
    (a - b).abs() <= 2.0 * FloatType::Bf16.unit_roundoff() * a.abs()
}

/// The first of the inputs that both traces list, and that differs.
fn others(reference: &Trace, engine: &Trace) -> Result<Option<Finding>> {
    for (name, stated) in
        reference.inputs.iter().filter(|(name, _)| engine.inputs.contains_key(*name))
    {
        let values = |trace: &Trace| -> Result<Vec<f32>> {
            let tensor = trace.has(name).then(|| trace.tensor(name)).transpose()?;
            let whole =
                |tensor: &Tensor| Some(tensor.to_i64()?.iter().map(|&n| n as f32).collect());
            Ok(tensor
                .and_then(|tensor| whole(&tensor).or_else(|| tensor.to_f32()))
                .unwrap_or_default())
        };
        let (ours, theirs) = (values(reference)?, values(engine)?);
        let is_same = |(&a, &b): (&f32, &f32)| {
            a == b || (a.fract() != 0.0 || b.fract() != 0.0) && are_alike(a, b)
        };
        if *stated != engine.inputs[name]
            || ours.len() != theirs.len()
            || !ours.iter().zip(&theirs).all(is_same)
        {
            return Ok(Some(Finding::bare(name, Check::Input, "its values differ".into())));
        }
    }
    Ok(None)
}

fn pixels(reference: &Trace, engine: &Trace) -> Option<Finding> {
    let [ours, theirs] = [reference, engine]
        .map(|trace| trace.image.as_ref().map_or(&[][..], |image| &image.pixels));
    let alike = |(a, b): &(&f32, &f32)| are_alike(**a, **b);
    let evidence = match ours.len() - ours.iter().zip(theirs).filter(alike).count() {
        _ if ours.len() != theirs.len() => {
            format!("the reference has {} values and the engine {}", ours.len(), theirs.len())
        }
        0 => return None,
        count => format!("{count} of {} values differ", ours.len()),
    };
    Some(Finding::bare("pixel_values", Check::Input, evidence))
}

/// The `token-ids` finding, if the ids differ. `tokenizer` is the reference's, and lets it show
/// text and tell more kinds apart.
pub(crate) fn token_ids(
    reference: &[u32],
    engine: &[u32],
    tokenizer: Option<&Tokenizer>,
) -> Option<Finding> {
    if reference == engine {
        return None;
    }
    let pair = Pair { reference, engine, tokenizer };
    let edits = pair.edits();
    let (detail, fix) = pair.kind(&edits);
    let mut shown: Vec<_> = edits.iter().take(EDITS_SHOWN).map(|edit| pair.show(edit)).collect();
    shown.extend((edits.len() > EDITS_SHOWN).then(|| format!("{} edits in all", edits.len())));
    let evidence = format!(
        "the reference has {} ids and the engine {}; {}",
        reference.len(),
        engine.len(),
        shown.join("; ")
    );
    let alternatives = Vec::new();
    let cause = Cause { id: "token-ids", confirmed: true, detail, fix: fix.into(), alternatives };
    Some(Finding { cause: Some(cause), ..Finding::bare("input_ids", Check::Input, evidence) })
}

/// Some ids for a message, each with its token where that is known.
pub(crate) fn show_ids(ids: &[u32], tokenizer: Option<&Tokenizer>) -> String {
    let show = |&id: &u32| match tokenizer.and_then(|tokenizer| tokenizer.token(id)) {
        Some(token) => format!("{id} {token:?}"),
        None => id.to_string(),
    };
    match ids {
        [] => "none".into(),
        _ => some_of(&ids.iter().map(show).collect::<Vec<_>>(), IDS_SHOWN),
    }
}

struct Pair<'a> {
    reference: &'a [u32],
    engine: &'a [u32],
    tokenizer: Option<&'a Tokenizer>,
}

/// Where the reference has `ours`, the engine has `theirs`.
struct Edit<'a> {
    position: usize,
    ours: &'a [u32],
    theirs: &'a [u32],
}

impl<'a> Pair<'a> {
    fn edits(&self) -> Vec<Edit<'a>> {
        let Self { reference, engine, .. } = *self;
        let deadline = Some(Instant::now() + ALIGNMENT_DEADLINE);
        let steps = capture_diff_slices_deadline(Algorithm::Myers, reference, engine, deadline);
        let edit = |step: &DiffOp| Edit {
            position: step.old_range().start,
            ours: &reference[step.old_range()],
            theirs: &engine[step.new_range()],
        };
        steps.iter().filter(|step| step.tag() != DiffTag::Equal).map(edit).collect()
    }

    fn ids(&self, ids: &[u32]) -> String {
        show_ids(ids, self.tokenizer)
    }

    fn show(&self, &Edit { position, ours, theirs }: &Edit) -> String {
        let [removed, put] = [ours, theirs].map(|ids| self.ids(ids));
        match (ours, theirs) {
            ([], _) => format!("at position {position} the engine adds [{put}]"),
            (_, []) => format!("at position {position} the engine lacks [{removed}]"),
            _ => format!("at position {position} the engine has [{put}] instead of [{removed}]"),
        }
    }

    /// What is wrong, and what to change.
    fn kind(&self, edits: &[Edit]) -> (String, &'static str) {
        let plain = || {
            let detail = match edits {
                [edit] => self.show(edit),
                _ => format!("the ids differ in {} places", edits.len()),
            };
            (detail, "give both sides the same prompt, tokenizer and chat template")
        };
        self.bos().or_else(|| self.by_text(edits)).or_else(|| self.ends()).unwrap_or_else(plain)
    }

    /// One side is the other with one more id in front.
    fn bos(&self) -> Option<(String, &'static str)> {
        let after_one = |long: &[u32], short| long.get(1..) == Some(short);
        let (long, engine_has_it) = if after_one(self.engine, self.reference) {
            (self.engine, true)
        } else if after_one(self.reference, self.engine) {
            (self.reference, false)
        } else {
            return None;
        };
        let name = match self.tokenizer {
            Some(tokenizer) if !tokenizer.added_ids().contains(&long[0]) => return None,
            Some(tokenizer) if tokenizer.bos_id() == Some(long[0]) => "BOS",
            _ => "likely BOS",
        };
        let id = self.ids(&long[..1]);
        Some(match (engine_has_it, long.get(1) == Some(&long[0])) {
            (true, true) => (
                format!("the first token is doubled in the engine: {id} ({name})"),
                "encode a rendered chat template without adding special tokens, as it holds its own BOS",
            ),
            (false, true) => (
                format!("the first token is doubled in the reference: {id} ({name})"),
                "encode the reference's prompt with `add_special_tokens=False`",
            ),
            (true, false) => (
                format!("the engine adds a first token that the reference lacks: {id} ({name})"),
                "turn `add_bos_token` off in the engine's tokenizer",
            ),
            (false, false) => (
                format!("the first token is missing in the engine: {id} ({name})"),
                "turn `add_bos_token` on in the engine's tokenizer, or put BOS in its chat template",
            ),
        })
    }

    /// The kinds of difference that can only be recognised with a tokenizer.
    fn by_text(&self, edits: &[Edit]) -> Option<(String, &'static str)> {
        const TEMPLATE: &str = "apply the same chat template on both sides, once";
        let tokenizer = self.tokenizer?;
        let added = tokenizer.added_ids();
        let special = |ids: &[u32]| -> Vec<u32> {
            ids.iter().copied().filter(|id| added.contains(id)).collect()
        };
        let ours: Vec<_> = edits.iter().flat_map(|edit| special(edit.ours)).collect();
        let theirs: Vec<_> = edits.iter().flat_map(|edit| special(edit.theirs)).collect();
        // Decoding drops an id that is not in the vocabulary, which would hide it.
        let known = |ids: &[u32]| ids.iter().all(|&id| tokenizer.token(id).is_some());
        let text = |ids| tokenizer.spell(ids).ok().filter(|_| known(ids));
        let (our_text, their_text) = (text(self.reference)?, text(self.engine)?);
        let unspaced = |text: &str| text.split_whitespace().collect::<String>();
        let [lost, gained] = [&ours, &theirs].map(|ids| self.ids(ids));
        Some(match (&ours[..], &theirs[..]) {
            ([_, ..], []) if unspaced(&our_text) == unspaced(&their_text) => (
                format!("the engine spells special tokens out as plain text: {lost}"),
                "register them as special tokens in the engine's tokenizer, and let it parse them",
            ),
            _ if our_text == their_text => (
                "the engine splits the same text into different tokens".into(),
                "use the reference's pre-tokenizer and merges; in GGUF, check `tokenizer.ggml.pre`",
            ),
            ([], []) if unspaced(&our_text) == unspaced(&their_text) => (
                "the engine's text differs in its whitespace".into(),
                "check `add_prefix_space`, the normalizer, and the line ends of the chat template",
            ),
            ([], []) => return None,
            ([], [id])
                if tokenizer.eos_id() == Some(*id)
                    && *self.engine == [self.reference, &[*id]].concat() =>
            {
                (
                    format!("the engine ends the prompt with EOS: {gained}"),
                    "turn `add_eos_token` off in the engine's tokenizer",
                )
            }
            ([], _) => (format!("the engine has extra template tokens: {gained}"), TEMPLATE),
            (_, []) => (format!("the engine lacks template tokens: {lost}"), TEMPLATE),
            _ => (
                format!("the engine has different template tokens: {gained} instead of {lost}"),
                TEMPLATE,
            ),
        })
    }

    /// One side holds the whole of the other.
    fn ends(&self) -> Option<(String, &'static str)> {
        const MAX_TEMPLATE_TOKENS: usize = 4096;
        let (long, short, who) = match self.engine.len() > self.reference.len() {
            true => (self.engine, self.reference, "engine"),
            false => (self.reference, self.engine, "reference"),
        };
        let before = (0..=MAX_TEMPLATE_TOKENS.min(long.len() - short.len()))
            .find(|&at| long[at..].starts_with(short))?;
        let after = long.len() - short.len() - before;
        Some(match before {
            0 => (
                format!("the ids are the same, but the {who} has {after} more at the end"),
                "record the same tokens on both sides: check for an added EOS, a cut prompt, or generated tokens",
            ),
            _ => (
                format!(
                    "the {who} has {before} more ids before the prompt and {after} after it, as a chat template adds"
                ),
                "apply the same chat template on both sides, once",
            ),
        })
    }
}
