//! What a capture saw of its engine, besides the tensors. It is kept in the trace's metadata.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Captured {
    pub is_ggml: bool,
    /// The type that the engine computes in, if its tensors are stored in a finer one.
    pub precision: Option<String>,
    /// Whether the input of quantized weights is rounded to 8 bits, in blocks of 32.
    pub int8_blocks: bool,
    /// Losses of precision, as `--assume` takes them.
    pub assume: Vec<String>,
    /// The same, for a diff that does not have the engine's weights.
    pub assume_without_weights: Vec<String>,
    /// The checkpoint that the engine loaded.
    pub checkpoint: Option<Loaded>,
    /// By tensor, the ggml type of a cache that is coarser than f16, and its relative error.
    pub caches: BTreeMap<String, (u32, f32)>,
    pub notes: Vec<String>,
    /// What the engine computed after the request, and is not in the trace.
    pub left_out: Option<String>,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Loaded {
    path: PathBuf,
    modified: SystemTime,
}

/// Of a folder, the latest of its files.
fn modified(path: &Path) -> Option<SystemTime> {
    let files = std::fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path());
    files.chain([path.into()]).filter_map(|file| file.metadata().ok()?.modified().ok()).max()
}

impl Loaded {
    pub fn at(path: PathBuf) -> Option<Self> {
        Some(Self { modified: modified(&path)?, path })
    }

    /// Its path, if that still holds what the engine loaded.
    pub fn unchanged(&self) -> Option<&Path> {
        (modified(&self.path) == Some(self.modified)).then_some(&self.path)
    }
}
