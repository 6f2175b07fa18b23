//! NumPy's `.npz`: a zip of `.npy` arrays, stored or deflated.

use std::collections::BTreeMap;
use std::error::Error;
use std::io::Read;
use std::path::Path;

use bytes::Bytes;
use flate2::bufread::DeflateDecoder;
use rawzip::{CompressionMethod, ZipArchive};

use super::{COPY_AGAIN, names, npy, refuse};
use crate::Result;
use crate::trace::Trace;

/// Activations hardly compress. A file may inflate to this many times its size, plus the slack.
const MAX_INFLATION: u64 = 32;
const SLACK_BYTES: u64 = 64 << 20;

/// `None` for a zip with no arrays.
pub fn open(path: &Path, bytes: &Bytes) -> Result<Option<Trace>> {
    let members = members(bytes)
        .map_err(|cause| refuse(path, format!("is cut off or damaged: {cause}"), COPY_AGAIN))?;
    let mut tensors = BTreeMap::new();
    for (name, bytes) in members {
        let misread = |why| refuse(path, format!("has `{name}`, which {why}"), COPY_AGAIN);
        tensors.insert(name.clone(), npy::parse(bytes).map_err(misread)?);
    }
    (!tensors.is_empty())
        .then(|| Trace::of_dump(path, "NumPy", tensors, names::stage_of))
        .transpose()
}

fn members(bytes: &Bytes) -> Result<Vec<(String, Bytes)>, Box<dyn Error>> {
    let archive = ZipArchive::from_slice(&bytes[..])?;
    let (mut entries, mut members) = (archive.entries(), Vec::new());
    let mut budget = MAX_INFLATION * bytes.len() as u64 + SLACK_BYTES;
    while let Some(header) = entries.next_entry()? {
        let name = String::from_utf8_lossy(header.file_path().as_ref()).into_owned();
        let Some(name) = name.strip_suffix(".npy") else { continue };
        let (entry, size) =
            (archive.get_entry(header.wayfinder())?, header.uncompressed_size_hint());
        budget = budget.checked_sub(size.max(entry.data().len() as u64)).ok_or_else(|| {
            format!("it would inflate to over {MAX_INFLATION} times its size, as no activations do")
        })?;
        let data: Box<dyn Read> = match header.compression_method() {
            CompressionMethod::STORE => Box::new(entry.data()),
            CompressionMethod::DEFLATE => Box::new(DeflateDecoder::new(entry.data())),
            _ => {
                return Err(format!("`{name}` is compressed in a way that NumPy never uses").into());
            }
        };
        let mut array = Vec::new();
        entry.verifying_reader(data.take(size)).read_to_end(&mut array)?;
        members.push((name.into(), array.into()));
    }
    Ok(members)
}
