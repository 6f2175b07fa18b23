//! Files of named tensors. Headers are checked once, at the door; data is mapped on demand.

mod folder;
mod safetensors;

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use memmap2::{Mmap, MmapOptions};

pub use self::folder::is_weights_file;
pub(crate) use self::folder::{INDEX, open_folder, shards};
pub use self::safetensors::{Metadata, Writer};
use crate::{Dtype, Error, Result, Tensor};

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

struct Source {
    path: PathBuf,
    file: File,
}

impl Source {
    fn open(path: &Path) -> Result<Arc<Self>> {
        let file = File::open(path).map_err(Error::io("read", path))?;
        Ok(Arc::new(Self { path: path.to_owned(), file }))
    }

    fn map(&self, options: &MmapOptions) -> Result<Mmap> {
        // SAFETY: the map is read-only and its bytes are only ever read as plain numbers. As with
        // every loader that maps weights, the file must not be rewritten while it is in use.
        unsafe { options.map(&self.file) }.map_err(Error::io("read", &self.path))
    }
}

struct Entry {
    spec: Spec,
    source: Arc<Source>,
    offset: u64,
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
        let Entry { spec, source, offset } =
            self.entries.get(name).ok_or_else(|| Error::tensor(name, "is not stored"))?;
        let data = match spec.bytes() {
            0 => Bytes::new(),
            len => Bytes::from_owner(source.map(MmapOptions::new().offset(*offset).len(len))?),
        };
        Ok(Tensor::new(spec.dtype, &spec.shape, data))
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
