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
use crate::trace::assemble::{self, Pass};

const BATCH: &str = ".forward_batch_info.";
const LOGITS: &str = "logits_processor";

/// Whether `name` is that of a rank's folder or of a pass.
pub fn is_entry(name: &str) -> bool {
    rank(name).is_some() || number(name).is_some()
}

/// Of a folder such as `TP1_PP0_Rank1_pid7`.
fn rank(name: &str) -> Option<usize> {
    name.contains("_Rank").then_some(name)?.strip_prefix("TP")?.split('_').next()?.parse().ok()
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
    join(path, &[vec![path.into()]])
}

pub fn open_folder(path: &Path, entries: &[String]) -> Result<Trace> {
    let mut ranks: Vec<_> = entries.iter().filter_map(|name| Some((rank(name)?, name))).collect();
    ranks.sort_unstable();
    let is_one_rank = entries.iter().any(|name| number(name).is_some());
    if !is_one_rank && ranks.len() > 1 && !ranks.iter().map(|(rank, _)| *rank).eq(0..ranks.len()) {
        let names: Vec<_> = ranks.iter().map(|(_, name)| name).collect();
        let problem = format!("holds several runs or pipeline stages: {}", some_of(&names, 3));
        return Err(refuse(path, problem, "give each run an empty folder, and use `--pp-size 1`"));
    }
    let passes_in = |folder: PathBuf| {
        let mut files: Vec<_> =
            list(&folder)?.into_iter().filter(|name| number(name).is_some()).collect();
        files.sort_by_key(|name| number(name));
        match files.is_empty() {
            true => Err(refuse(&folder, "holds no passes", "send the server a request")),
            false => Ok(files.iter().map(|name| folder.join(name)).collect()),
        }
    };
    let folders = if is_one_rank {
        vec![path.into()]
    } else {
        ranks.iter().map(|(_, name)| path.join(name)).collect()
    };
    join(path, &folders.into_iter().map(passes_in).collect::<Result<Vec<_>>>()?)
}

fn number_of(file: &Path) -> Option<usize> {
    number(file.file_name()?.to_str()?)
}

fn read_pass(path: &Path) -> Result<Pass> {
    let mut tensors = load_all(&Store::open_torch(path)?)?;
    let field = |field: &str| {
        let found = tensors.iter().find(|(name, _)| name.ends_with(&format!("{BATCH}{field}")));
        found.and_then(|(_, tensor)| token_ids(tensor)).ok_or_else(|| {
            let problem = format!("has no `model{BATCH}{field}` of whole numbers");
            refuse(path, problem, "pass the files as SGLang wrote them")
        })
    };
    let (ids, positions) = (field("input_ids")?, field("positions")?);
    if ids.len() != positions.len() {
        return Err(refuse(path, "has no position for each token", "send requests of text alone"));
    }
    // In a decode step each sequence has one token.
    let lengths = (field("seq_lens")?.len() == ids.len()).then(|| vec![1; ids.len()]);
    let logits = logits_of(path, &tensors)?;
    tensors.retain(|name, _| !name.contains(BATCH) && name != LOGITS);
    let tensors =
        tensors.into_iter().chain(logits.map(|logits| (Role::HEAD.into(), logits))).collect();
    let positions = Some(positions.into_iter().map(i64::from).collect());
    Ok(Pass { batch: 1, ids, positions, lengths, tensors, ..Pass::default() })
}

/// The logits that the pass in `path` led to. SGLang 1.0.1 writes them into the next pass's file, so
/// its first file has none, and its last pass's are lost.
fn logits_of(path: &Path, own: &BTreeMap<String, Tensor>) -> Result<Option<Tensor>> {
    let of_pass = |number: usize| -> Result<_> {
        let path = path.with_file_name(format!("Pass{number:05}.pt"));
        let store = path.exists().then(|| Store::open_torch(&path)).transpose()?;
        Ok(store.map(|store| store.load(LOGITS).ok()))
    };
    Ok(match (of_pass(0)?, number_of(path)) {
        (Some(Some(_)), _) => own.get(LOGITS).cloned(),
        (Some(None), Some(number)) => of_pass(number + 1)?.flatten(),
        _ => None,
    })
}

/// The last request in each rank's `files`.
fn join(path: &Path, files: &[Vec<PathBuf>]) -> Result<Trace> {
    let of_rank = |files: &Vec<PathBuf>| {
        let read = |(at, file): (usize, &PathBuf)| {
            let follows_gap =
                at > 0 && number_of(&files[at - 1]).map(|before| before + 1) != number_of(file);
            Ok(Pass { follows_gap, ..read_pass(file)? })
        };
        files.iter().enumerate().map(read).collect::<Result<Vec<_>>>()
    };
    let mut request =
        assemble::last_request(&files.iter().map(of_rank).collect::<Result<Vec<_>>>()?);
    if let Some(start) = request.stray {
        let problem =
            format!("starts at position {start}, and the tokens before it were not dumped with it");
        return Err(refuse(
            path,
            problem,
            "run with `--disable-radix-cache`, and name the whole folder",
        ));
    }
    if let Some(before) = request.first_pass.checked_sub(1).and_then(|at| files[0][at].file_name())
    {
        let (path, before) = (path.display(), before.display());
        request.notes.push(format!(
            "only the last request in {path} is compared: the passes after {before}"
        ));
    }
    let mut trace = request.into_trace(path, "SGLang", stage_of)?;
    trace.origin.gives_final_logits = true;
    if !trace.has(Role::HEAD) && !trace.has_ranks() {
        let note = "the logits are not compared: Pass00000.pt and the next pass are needed to tell which pass they belong to";
        trace.origin.notes.push(note.into());
    }
    Ok(trace)
}

/// `rotary_emb` is not a stage: all layers share that module, so each name holds the last one's
/// output.
fn stage_of(name: &str) -> Option<String> {
    let whole = canonical_name(name);
    let stage = match canonical_parent(name) {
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
