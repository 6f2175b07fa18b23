//! A folder with a trace for each rank of one run, such as `rank0.safetensors` and `rank1.safetensors`.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::LazyLock;

use bloomery_checkpoint::internal::container::Store;
use regex::Regex;

use super::{Kind, load_all, refuse, stage_of};
use crate::Result;
use crate::trace::assemble::{Sequence, side_by_side};
use crate::trace::{IDS, Trace};

static FILE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?i)rank[-_]?([0-9]{1,4})\.safetensors$").expect("valid pattern")
});

pub fn rank_of(file: &str) -> Option<usize> {
    FILE.captures(file)?[1].parse().ok()
}

pub fn open(path: &Path, files: &[String]) -> Result<Trace> {
    let mut files: Vec<_> =
        files.iter().filter_map(|name| Some((rank_of(name)?, path.join(name)))).collect();
    files.sort();
    if !files.iter().map(|(rank, _)| *rank).eq(0..files.len()) {
        return Err(refuse(
            path,
            "does not hold one file for each rank, from 0 on",
            "give each run a folder of its own",
        ));
    }
    let of_rank = |(_, file): &(usize, _)| -> Result<_> {
        let tensors = load_all(&Store::open_safetensors(file as &std::path::PathBuf)?.0)?;
        Ok(Sequence { tensors: tensors.into_iter().collect(), ..Sequence::default() })
    };
    let ranks = files.iter().map(of_rank).collect::<Result<_>>()?;
    let tensors: BTreeMap<_, _> = side_by_side(ranks).tensors.into_iter().collect();
    if tensors.contains_key(&crate::trace::assemble::of_rank(IDS, 0)) {
        return Err(refuse(
            path,
            "holds ranks that ran different tokens",
            "compare each rank's file by itself",
        ));
    }
    let first = Trace::open(&files[0].1)?;
    let mut trace = Trace::of_dump(path, &format!("{} ranks", files.len()), tensors, stage_of)?;
    trace.origin.kind = Kind::Trace;
    trace.order = first.order;
    trace.set_steps(first.batch)?;
    Ok(trace)
}
