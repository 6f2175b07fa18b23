//! Tensors that wait on disk, in a file with no name, which goes when they do.

use std::io::Write;
use std::sync::Arc;

use super::{Entry, Source, Spec, Store};
use crate::{Error, ErrorExt, Result, Tensor, room};

pub struct Scratch {
    source: Arc<Source>,
    end: u64,
    pub store: Store,
}

impl Scratch {
    /// With room for about `bytes`, in the folder for temporary files.
    pub fn new(bytes: u64) -> Result<Self> {
        let path = std::env::temp_dir();
        room::check_disk(
            &path,
            bytes,
            "set TMPDIR to a folder with more room, or use fewer tokens",
        )?;
        let file = tempfile::tempfile_in(&path).map_err(Error::io("write in", &path))?;
        Ok(Self { source: Arc::new(Source { path, file }), end: 0, store: Store::default() })
    }

    pub fn push(&mut self, name: &str, tensor: &Tensor) -> Result<()> {
        (&self.source.file)
            .write_all(&tensor.data)
            .map_err(Error::io("write in", &self.source.path))?;
        let entry =
            Entry::new(Spec::new(name, tensor.dtype, &tensor.shape), &self.source, self.end);
        self.store.entries.insert(name.into(), entry);
        self.end += tensor.data.len() as u64;
        Ok(())
    }
}
