//! `.npy` files, each named after its tensor. trtexec puts a counter before the name, and
//! `_to_float` after it where it widened the values.

use std::collections::btree_map::{BTreeMap, Entry};
use std::path::{Path, PathBuf};

use bloomery_checkpoint::internal::container::map_file;

use super::{COPY_AGAIN, names, npy, refuse};
use crate::Result;
use crate::trace::Trace;

const COUNTER_DIGITS: usize = 4;

pub fn open(path: &Path, files: &[PathBuf]) -> Result<Trace> {
    let mut named: Vec<_> = files.iter().map(|file| (name_of(file), file)).collect();
    named.sort();
    let producer =
        if named.iter().all(|((counter, _), _)| counter.is_some()) { "trtexec" } else { "NumPy" };
    let mut tensors = BTreeMap::new();
    for ((_, name), file) in named {
        if let Entry::Vacant(entry) = tensors.entry(name) {
            entry.insert(npy::parse(map_file(file)?).map_err(|why| refuse(file, why, COPY_AGAIN))?);
        }
    }
    let repeats = files.len() - tensors.len();
    let mut trace = Trace::of_dump(path, producer, tensors, names::stage_of)?;
    if repeats > 0 {
        let note = format!(
            "only the first iteration in {} is compared, and not {repeats} later files",
            trace.name
        );
        trace.origin.notes.push(note);
    }
    Ok(trace)
}

/// The file's counter, if it has one, and its tensor's name.
fn name_of(file: &Path) -> (Option<u64>, String) {
    let stem = file.file_stem().unwrap_or_default().to_string_lossy();
    let counted = stem.split_once('_').filter(|(counter, _)| counter.len() >= COUNTER_DIGITS);
    match counted.and_then(|(counter, name)| Some((counter.parse().ok()?, name))) {
        Some((counter, name)) => (Some(counter), name.trim_end_matches("_to_float").into()),
        None => (None, stem.into_owned()),
    }
}
