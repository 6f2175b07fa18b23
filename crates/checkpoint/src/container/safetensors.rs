//! The safetensors container: an 8-byte header length, a JSON header, then the tensors end to end.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use memmap2::MmapOptions;
use safetensors::{SafeTensorError, SafeTensors};
use serde_json::json;

use super::{Entry, Source, Spec, Store, refuse_lfs_pointer};
use crate::json::Object;
use crate::{Error, Result, Tensor};

pub type Metadata = BTreeMap<String, String>;

impl Store {
    pub fn open_safetensors(path: &Path) -> Result<(Self, Metadata)> {
        let source = Source::open(path)?;
        let bytes = source.map(&MmapOptions::new())?;
        refuse_lfs_pointer(path, &bytes)?;
        let (header_len, header) =
            SafeTensors::read_metadata(&bytes).map_err(|cause| explain(path, &bytes, &cause))?;
        let entry = |(name, info): (String, &safetensors::tensor::TensorInfo)| {
            let offset = (8 + header_len + info.data_offsets.0) as u64;
            let spec = Spec::new(&name, info.dtype, &info.shape);
            (name, Entry::new(spec, &source, offset))
        };
        let entries = header.tensors().into_iter().map(entry).collect();
        Ok((Self { entries }, header.metadata().clone().into_iter().flatten().collect()))
    }
}

fn explain(path: &Path, bytes: &[u8], cause: &SafeTensorError) -> Error {
    use SafeTensorError::{HeaderTooSmall, InvalidHeaderLength, MetadataIncompleteBuffer};
    match cause {
        HeaderTooSmall | InvalidHeaderLength | MetadataIncompleteBuffer => Error::file(
            path,
            format!("is cut off or damaged: its {} bytes do not match its header", bytes.len()),
            "download or copy the file again",
        ),
        _ => Error::file(
            path,
            format!("is not a valid safetensors file: {cause}"),
            "check that this is the right file, or download it again",
        ),
    }
}

/// Writes a file whose tensors are announced first and then arrive one at a time, in any order.
pub struct Writer {
    path: PathBuf,
    file: File,
    pending: HashMap<String, (Spec, u64)>,
}

impl Writer {
    pub fn create(path: &Path, mut specs: Vec<Spec>, metadata: &Metadata) -> Result<Self> {
        // The format allows no gaps, so the widest types go first to keep every tensor aligned.
        specs.sort_by_key(|spec| Reverse(spec.dtype.bitsize()));
        let mut header = Object::from_iter([("__metadata__".into(), json!(metadata))]);
        let mut starts = Vec::new();
        let mut end = 0;
        for spec in &specs {
            starts.push(end);
            let offsets = [end, end + spec.bytes()];
            let info = json!({"dtype": spec.dtype, "shape": spec.shape, "data_offsets": offsets});
            header.insert(spec.name.clone(), info);
            end = offsets[1];
        }
        let mut header = serde_json::Value::from(header).to_string().into_bytes();
        header.resize(header.len().next_multiple_of(8), b' ');

        let mut file = File::create(path).map_err(Error::io("create", path))?;
        file.write_all(&[&(header.len() as u64).to_le_bytes(), &header[..]].concat())
            .map_err(Error::io("write", path))?;
        let place =
            |(spec, at): (Spec, usize)| (spec.name.clone(), (spec, (8 + header.len() + at) as u64));
        let pending = specs.into_iter().zip(starts).map(place).collect();
        Ok(Self { path: path.to_owned(), file, pending })
    }

    /// # Panics
    /// If `tensor` is not what was announced under `name`.
    pub fn write(&mut self, name: &str, tensor: &Tensor) -> Result<()> {
        let (spec, offset) = self.pending.remove(name).expect("each tensor is announced once");
        assert_eq!((spec.dtype, &spec.shape), (tensor.dtype, &tensor.shape), "{name}");
        self.file
            .seek(SeekFrom::Start(offset))
            .and_then(|_| self.file.write_all(&tensor.data))
            .map_err(Error::io("write", &self.path))
    }

    /// # Panics
    /// If an announced tensor was not written.
    pub fn finish(self) {
        assert!(self.pending.is_empty(), "unwritten tensors: {:?}", self.pending.keys());
    }
}
