//! SGLang's `--debug-tensor-dump-output-folder`: a folder for each rank, and in it a `torch.save`d
//! dict for each pass, from the name of every module with no children to its outputs.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use bloomery_checkpoint::internal::container::Store;
use bloomery_checkpoint::internal::family::{canonical_name, canonical_parent, known_names};
use bloomery_checkpoint::internal::{Role, Tensor, some_of};

use super::{list, load_all, names, refuse, token_ids};
use crate::Result;
use crate::trace::Trace;

const BATCH: &str = ".forward_batch_info.";
const LOGITS: &str = "logits_processor";

struct Pass {
    path: PathBuf,
    ids: Vec<u32>,
    /// The position of the first id.
    start: usize,
    tensors: BTreeMap<String, Tensor>,
}

/// Whether `name` is that of a rank's folder or of a pass.
pub fn is_entry(name: &str) -> bool {
    is_rank(name) || number(name).is_some()
}

fn is_rank(name: &str) -> bool {
    name.starts_with("TP") && name.contains("_Rank")
}

fn number(name: &str) -> Option<usize> {
    name.strip_prefix("Pass")?
        .strip_suffix(".pt")?
        .parse::<u32>()
        .ok()
        .map(|number| number as usize)
}

/// Opens one pass. Any other saved dict of tensors is read by its names.
pub fn open_file(path: &Path) -> Result<Trace> {
    let tensors = load_all(&Store::open_torch(path)?)?;
    if !tensors.keys().any(|name| name.contains(BATCH)) {
        return Trace::of_dump(path, "torch.save", tensors, names::stage_of);
    }
    join(path, &[Pass::open(path)?])
}

/// Opens the last request, as those before it warm the server up.
pub fn open_folder(path: &Path, entries: &[String]) -> Result<Trace> {
    let mut files: Vec<_> = entries.iter().filter_map(|name| Some((number(name)?, name))).collect();
    let ranks: Vec<_> = entries.iter().filter(|name| is_rank(name)).collect();
    match (&files[..], &ranks[..]) {
        ([_, ..], _) => files.sort_unstable(),
        (_, []) => return Err(refuse(path, "holds no passes", "send the server a request")),
        (_, [rank]) => return open_folder(&path.join(rank), &list(&path.join(rank))?),
        _ => {
            let problem = format!("holds several ranks or runs: {}", some_of(&ranks, 3));
            return Err(refuse(
                path,
                problem,
                "run with `--tp-size 1`, and name that run's folder",
            ));
        }
    }
    let mut passes: Vec<Pass> = Vec::new();
    for (_, name) in files.iter().rev() {
        let pass = Pass::open(&path.join(name))?;
        if passes.last().is_some_and(|next| pass.start + pass.ids.len() != next.start) {
            break;
        }
        let is_first = pass.start == 0;
        passes.push(pass);
        if is_first {
            break;
        }
    }
    passes.reverse();
    let mut trace = join(path, &passes)?;
    if let [.., (_, last)] = files[..files.len() - passes.len()] {
        let note =
            format!("only the last request in {} is compared: the passes after {last}", trace.name);
        trace.origin.notes.push(note);
    }
    Ok(trace)
}

impl Pass {
    fn open(path: &Path) -> Result<Self> {
        let mut tensors = load_all(&Store::open_torch(path)?)?;
        let field = |field: &str| {
            let found = tensors.iter().find(|(name, _)| name.ends_with(&format!("{BATCH}{field}")));
            found.and_then(|(_, tensor)| token_ids(tensor)).ok_or_else(|| {
                refuse(
                    path,
                    format!("has no `model{BATCH}{field}` of whole numbers"),
                    "pass the files as SGLang wrote them",
                )
            })
        };
        let (ids, positions) = (field("input_ids")?, field("positions")?);
        let start = positions[0] as usize;
        let in_order = positions.iter().map(|&at| at as usize).eq(start..start + ids.len());
        if field("seq_lens")?.len() > 1 || !in_order {
            return Err(refuse(
                path,
                "holds a batch of several requests",
                "send one request at a time",
            ));
        }
        tensors.retain(|name, _| !name.contains(BATCH));
        Ok(Self { path: path.to_owned(), ids, start, tensors })
    }

    /// The logits that this pass led to. Older versions write them into the next pass's file, which
    /// can be recognised because their very first file has none.
    fn logits(&self) -> Result<Option<Tensor>> {
        let of_pass = |number: usize| -> Result<_> {
            let path = self.path.with_file_name(format!("Pass{number:05}.pt"));
            let store = path.exists().then(|| Store::open_torch(&path)).transpose()?;
            Ok(store.map(|store| store.load(LOGITS).ok()))
        };
        let own = self.path.file_name().and_then(|name| number(name.to_str()?));
        Ok(match (of_pass(0)?, own) {
            (Some(Some(_)), _) => self.tensors.get(LOGITS).cloned(),
            (Some(None), Some(own)) => of_pass(own + 1)?.flatten(),
            _ => None,
        })
    }
}

/// Joins consecutive passes into one sequence.
fn join(path: &Path, passes: &[Pass]) -> Result<Trace> {
    let first = &passes[0];
    if first.start > 0 {
        let problem = format!(
            "starts at position {}, and the tokens before it were not dumped with it",
            first.start
        );
        return Err(refuse(
            &first.path,
            problem,
            "run with `--disable-radix-cache`, and name the whole folder",
        ));
    }
    let (mut tensors, mut partial) = (BTreeMap::new(), Vec::new());
    for (name, tensor) in first.tensors.iter().filter(|(name, _)| *name != LOGITS) {
        if stage_of(name).is_none() {
            tensors.insert(name.clone(), tensor.clone());
            continue;
        }
        let parts =
            passes.iter().map(|pass| Some((pass.tensors.get(name)?.clone(), pass.ids.len())));
        match parts.collect::<Option<Vec<_>>>().and_then(|parts| stack(&parts)) {
            Some(whole) => drop(tensors.insert(name.clone(), whole)),
            None => partial.push(name),
        }
    }
    let (mut rows, mut logits) = (Vec::new(), Vec::new());
    for pass in passes {
        if let Some(row) = pass.logits()? {
            rows.push(pass.start + pass.ids.len() - 1);
            logits.push((row, 1));
        }
    }
    tensors.extend(stack(&logits).map(|logits| (LOGITS.into(), logits)));

    let mut trace = Trace::of_dump(path, "SGLang", tensors, stage_of)?;
    trace.ids = passes.iter().flat_map(|pass| &pass.ids).copied().collect();
    // A long prompt comes in several chunks.
    let last_chunk = passes.iter().rfind(|pass| pass.ids.len() > 1).unwrap_or(first);
    trace.prefill = Some(last_chunk.start + last_chunk.ids.len());
    trace.set_logit_rows(rows);
    if !partial.is_empty() {
        let note = format!(
            "not compared, as some pass lacks a row for each token: {}",
            some_of(&partial, 3)
        );
        trace.origin.notes.push(note);
    }
    if !trace.has(Role::HEAD) && first.tensors.contains_key(LOGITS) {
        let note = "the logits are not compared: Pass00000.pt and the next pass are needed to tell which pass they belong to";
        trace.origin.notes.push(note.into());
    }
    Ok(trace)
}

/// Tensors, each of so many tokens, as one `[tokens, width]`.
fn stack(parts: &[(Tensor, usize)]) -> Option<Tensor> {
    let count = |tensor: &Tensor| tensor.shape.iter().product::<usize>();
    let (first, tokens) =
        parts.first().filter(|(first, tokens)| count(first) > 0 && *tokens > 0)?;
    let width = count(first) / tokens;
    let fits = |(part, tokens): &(Tensor, usize)| {
        part.dtype == first.dtype && count(part) == tokens * width
    };
    parts.iter().all(fits).then(|| {
        let data = parts.iter().map(|(part, _)| &part.data[..]).collect::<Vec<_>>().concat();
        Tensor::new(first.dtype, &[parts.iter().map(|(_, tokens)| tokens).sum(), width], data)
    })
}

/// `rotary_emb` is not a stage: all layers share that module, so each name holds the last one's
/// output.
fn stage_of(name: &str) -> Option<String> {
    let whole = canonical_name(name);
    let stage = match canonical_parent(name) {
        _ if whole == LOGITS => Role::HEAD.into(),
        _ if known_names::order(&whole).is_some() => whole,
        // A norm adds the residual first, and returns that sum too.
        Some((norm, "0")) if norm.ends_with("norm") => norm,
        Some((norm, "1")) if norm.ends_with("norm") => names::input_of(&norm),
        Some((block, "attn")) => format!("{block}.o_proj.input"),
        Some((block, "act_fn")) => format!("{block}.down_proj.input"),
        _ => whole,
    };
    names::is_stage(&stage).then_some(stage)
}
