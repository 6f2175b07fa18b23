//! Tensors that wait on disk, in a file with no name, which goes when they do.

use std::io::Write;
use std::sync::Arc;

use super::{Entry, MappedFile, Spec, Store};
use crate::{Error, ErrorExt, Result, Tensor, room};

pub struct Scratch {
    source: Arc<MappedFile>,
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
        Ok(Self {
            source: Arc::new(MappedFile::growing(path, file)),
            end: 0,
            store: Store::default(),
        })
    }

    /// If `name` was pushed last, `tensor` is more rows of it.
    pub fn push(&mut self, name: &str, tensor: &Tensor) -> Result<()> {
        (&self.source.file)
            .write_all(&tensor.data)
            .map_err(Error::io("write in", &self.source.path))?;
        match self.store.entries.get_mut(name) {
            Some(entry) => {
                assert_eq!(entry.offset + entry.spec.bytes() as u64, self.end, "{name}");
                entry.spec.shape[0] += tensor.shape[0];
            }
            None => {
                let spec = Spec::new(name, tensor.dtype, &tensor.shape);
                self.store.entries.insert(name.into(), Entry::new(spec, &self.source, self.end));
            }
        }
        self.end += tensor.data.len() as u64;
        Ok(())
    }
}
