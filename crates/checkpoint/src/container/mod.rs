//! Files of named tensors. Headers are checked once, at the door; data is mapped on demand.

mod folder;
mod names;
mod output;
mod pickle;
mod safetensors;
mod scratch;
mod torch;

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use memmap2::{Mmap, MmapOptions};

pub use self::folder::is_weights_file;
pub(crate) use self::folder::{NAMINGS, open_folder, shards};
pub(crate) use self::output::Output;
pub use self::safetensors::{Metadata, Writer};
pub use self::scratch::Scratch;
use crate::ErrorExt;
use crate::{Dtype, Error, Result, Tensor, file};

/// A tensor's name, type and shape.
#[derive(Clone, Debug, PartialEq)]
pub struct Spec {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
}

impl Spec {
    pub fn new(name: impl Into<String>, dtype: Dtype, shape: &[usize]) -> Self {
        Self { name: name.into(), dtype, shape: shape.to_vec() }
    }

    pub fn bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.bitsize() / 8
    }
}

pub(crate) struct Source {
    path: PathBuf,
    file: File,
}

impl Source {
    pub fn open(path: &Path) -> Result<Arc<Self>> {
        file::refuse_lfs_pointer(path, &file::head(path, 64)?)?;
        Ok(Arc::new(Self { path: path.to_owned(), file: file::open(path)? }))
    }

    pub fn size(&self) -> Result<usize> {
        Ok(self.file.metadata().map_err(Error::io("read", &self.path))?.len() as usize)
    }

    /// Maps as much of `range` as the file has. A whole file might not fit under `ulimit -v`.
    pub fn map_part(&self, range: Range<usize>) -> Result<Mmap> {
        let end = range.end.min(self.size()?);
        let start = range.start.min(end);
        self.map(MmapOptions::new().offset(start as u64).len(end - start))
    }

    pub fn map(&self, options: &MmapOptions) -> Result<Mmap> {
        // SAFETY: the map is read-only and its bytes are only ever read as plain numbers. As with
        // every loader that maps weights, the file must not be rewritten while it is in use.
        unsafe { options.map(&self.file) }.map_err(Error::io("read", &self.path))
    }
}

/// Maps a whole file. The file itself is closed again, so that thousands can be held.
pub fn map_file(path: &Path) -> Result<Bytes> {
    Ok(Bytes::from_owner(Source::open(path)?.map(&MmapOptions::new())?))
}

#[derive(Clone)]
struct Entry {
    spec: Spec,
    source: Arc<Source>,
    offset: u64,
    /// The elements from one index of each axis to the next.
    strides: Vec<usize>,
}

impl Entry {
    fn new(spec: Spec, source: &Arc<Source>, offset: u64) -> Self {
        Self { strides: row_major(&spec.shape), spec, source: source.clone(), offset }
    }

    fn with_strides(self, strides: Vec<usize>) -> Self {
        Self { strides, ..self }
    }

    fn load(&self) -> Result<Bytes> {
        let Spec { dtype, shape, .. } = &self.spec;
        let map = |len| self.source.map(MmapOptions::new().offset(self.offset).len(len));
        if self.spec.bytes() == 0 {
            return Ok(Bytes::new());
        }
        if self.strides == row_major(shape) {
            return Ok(Bytes::from_owner(map(self.spec.bytes())?));
        }
        let axes: Vec<_> = shape.iter().copied().zip(self.strides.iter().copied()).collect();
        let last: usize = axes.iter().map(|(len, stride)| (len - 1) * stride).sum();
        let width = dtype.bitsize() / 8;
        let mut data = Vec::with_capacity(self.spec.bytes());
        gather(&map((last + 1) * width)?, &axes, width, &mut data);
        Ok(data.into())
    }
}

fn row_major(shape: &[usize]) -> Vec<usize> {
    let mut strides = vec![1usize; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis].saturating_mul(shape[axis]);
    }
    strides
}

/// Appends a strided tensor in row-major order. Each axis is a length and a stride.
fn gather(from: &[u8], axes: &[(usize, usize)], width: usize, out: &mut Vec<u8>) {
    match axes {
        [] => out.extend(&from[..width]),
        [(len, 1)] => out.extend(&from[..len * width]),
        [(len, stride), inner @ ..] => {
            (0..*len).for_each(|at| gather(&from[at * stride * width..], inner, width, out));
        }
    }
}

/// The tensors of one or more files.
#[derive(Default)]
pub struct Store {
    entries: BTreeMap<String, Entry>,
}

impl Store {
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    pub fn spec(&self, name: &str) -> Option<&Spec> {
        self.entries.get(name).map(|entry| &entry.spec)
    }

    /// The name of the file that holds `name`, for messages.
    pub(crate) fn file_of(&self, name: &str) -> String {
        let file = self.entries.get(name).and_then(|entry| entry.source.path.file_name());
        file.unwrap_or_default().to_string_lossy().into_owned()
    }

    /// Maps one tensor. Each has a map of its own, so dropping it gives its pages back.
    pub fn load(&self, name: &str) -> Result<Tensor> {
        let entry = self.entries.get(name).ok_or_else(|| Error::tensor(name, "is not stored"))?;
        Ok(Tensor::new(entry.spec.dtype, &entry.spec.shape, entry.load()?))
    }

    /// Adds another shard's tensors.
    fn merge(&mut self, shard: Self) -> Result<()> {
        for (name, entry) in shard.entries {
            if self.entries.contains_key(&name) {
                let problem = format!("holds `{name}`, and so does {}", self.file_of(&name));
                let hint = "remove the shards that belong to another save";
                return Err(Error::file(&entry.source.path, problem, hint));
            }
            self.entries.insert(name, entry);
        }
        Ok(())
    }
}
