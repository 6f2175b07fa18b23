//! The container of `torch.save`: a zip, not compressed, of `ROOT/data.pkl` and the raw storages
//! `ROOT/data/KEY`.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::path::Path;

use rawzip::{CompressionMethod, ZipArchive};

use super::pickle::{self, View};
use super::{Entry, MappedFile, Spec, Store};
use crate::{Error, ErrorExt, Result};

const RESAVE: &str = "if you trust the file, load it with torch and save it as safetensors";

/// Tied weights share a storage two or three times over.
const MAX_SHARING: usize = 16;

impl Store {
    /// Opens a saved dict of tensors. Those in a short list are named `KEY.0`, `KEY.1` and so on.
    pub fn open_torch(path: &Path) -> Result<Self> {
        let source = MappedFile::open(path)?;
        let file = source.file.try_clone().map_err(Error::io("read", path))?;
        let refuse = |problem: &str| Error::file(path, problem, RESAVE);
        if source.map_part(0..1)?[..] == [0x80] {
            return Err(refuse("is a bare pickle, as torch wrote before 1.6, and not a zip"));
        }
        let members = members(file, source.size()?).map_err(|cause| {
            let problem = format!("is cut off or damaged: {cause}");
            Error::file(path, problem, "download or copy the file again")
        })?;
        let member = |name: &str| match members.get(name.as_bytes()) {
            Some(Some(range)) => Ok(range.clone()),
            Some(None) => Err(refuse("is a compressed zip, which `torch.save` never writes")),
            None => Err(refuse(&format!("lacks `{name}`, so it is not a torch checkpoint"))),
        };
        if let Ok(range) = member("byteorder")
            && source.map_part(range)?[..] != *b"little"
        {
            return Err(refuse("was saved on a big-endian machine"));
        }

        let mut store = Self::default();
        let pickle = source.map_part(member("data.pkl")?)?;
        for (name, view) in pickle::state_dict(&pickle).map_err(|problem| refuse(&problem))? {
            let storage = member(&format!("data/{}", view.storage))?;
            let start = first_byte(&view, storage.len())
                .ok_or_else(|| refuse(&format!("gives `{name}` more than its storage holds")))?;
            let spec = Spec::new(&name, view.dtype, &view.shape);
            let entry = Entry::new(spec, &source, (storage.start + start) as u64);
            store.entries.insert(name, entry.with_strides(view.strides));
        }
        let sizes = store.entries.values().map(|entry| entry.spec.bytes());
        if sizes.fold(0, usize::saturating_add) / MAX_SHARING > source.size()? {
            return Err(refuse(&format!(
                "describes over {MAX_SHARING} times the data that it holds"
            )));
        }
        Ok(store)
    }
}

/// Where each member lies, by its name below the root. A compressed one has no place.
type Members = HashMap<Vec<u8>, Option<Range<usize>>>;

fn members(file: File, size: usize) -> Result<Members, Box<dyn std::error::Error>> {
    let mut buffer = vec![0; rawzip::RECOMMENDED_BUFFER_SIZE];
    let archive = ZipArchive::from_file(file, &mut buffer)?;
    let (mut entries, mut members) = (archive.entries(&mut buffer), Members::new());
    while let Some(header) = entries.next_entry()? {
        let (start, end) = archive.get_entry(header.wayfinder())?.compressed_data_range();
        if start > end || end > size as u64 {
            return Err("a member runs past the end of the file".into());
        }
        let path = header.file_path();
        let name = path.as_ref().splitn(2, |&byte| byte == b'/').last().unwrap_or_default();
        let stored = header.compression_method() == CompressionMethod::STORE;
        members.insert(name.to_vec(), stored.then_some(start as usize..end as usize));
    }
    Ok(members)
}

/// The start of `view` in a storage of `available` bytes, if all of it lies inside. It may not
/// have more elements than the storage either, as strides of 0 would allow.
fn first_byte(view: &View, available: usize) -> Option<usize> {
    let width = view.dtype.bitsize() / 8;
    let count = view.shape.iter().try_fold(1usize, |count, &len| count.checked_mul(len.max(1)))?;
    if view.shape.contains(&0) {
        return Some(0);
    }
    let mut axes = view.shape.iter().zip(&view.strides);
    let last = axes.try_fold(view.offset, |last, (len, stride)| {
        last.checked_add(stride.checked_mul(len - 1)?)
    })?;
    (last < available / width && count <= available / width).then(|| view.offset * width)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Dtype;

    #[test]
    fn a_view_must_lie_inside_its_storage() {
        let start = |offset, shape: &[usize], strides: &[usize]| {
            let (shape, strides) = (shape.to_vec(), strides.to_vec());
            first_byte(&View { storage: "0", dtype: Dtype::F16, offset, shape, strides }, 14)
        };
        assert_eq!(start(1, &[2, 3], &[1, 2]), Some(2));
        assert_eq!(start(2, &[2, 3], &[1, 2]), None);
        assert_eq!(start(0, &[1 << 40], &[0]), None);
        assert_eq!(start(0, &[3, 1 << 63], &[usize::MAX, 1]), None);
    }
}
