//! A file of tensors while it is written. Its header goes in last, so no program loads half of one.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::{Error, ErrorExt, Result};

/// The disk is given this much at a time.
const PIECE: usize = 8 << 20;

pub struct Output {
    path: PathBuf,
    file: File,
    header: Vec<u8>,
    /// The bytes since the disk was last set to work.
    waiting: usize,
}

impl Output {
    /// `data_bytes` will follow `header`.
    pub fn create(path: &Path, header: Vec<u8>, data_bytes: usize) -> Result<Self> {
        let file = File::create(path).map_err(Error::io("create", path))?;
        file.set_len((header.len() + data_bytes) as u64).map_err(Error::io("write", path))?;
        Ok(Self { path: path.to_owned(), file, header, waiting: 0 })
    }

    /// Writes `bytes` at `offset` from the end of the header.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        for (at, piece) in (self.header.len() + offset..).step_by(PIECE).zip(bytes.chunks(PIECE)) {
            self.file.write_all_at(piece, at as u64).map_err(Error::io("write", &self.path))?;
            self.waiting += piece.len();
            if self.waiting >= PIECE {
                self.waiting = 0;
                start_writeback(&self.file);
            }
        }
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        self.file.write_all_at(&self.header, 0).map_err(Error::io("write", &self.path))
    }
}

/// Left alone, Linux keeps gigabytes back, and the disk would start only at the final sync. That
/// sync still reports any error.
#[cfg(target_os = "linux")]
fn start_writeback(file: &File) {
    use std::os::fd::AsRawFd;
    // SAFETY: the descriptor is open, and the call touches no memory of this process.
    unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
}

#[cfg(not(target_os = "linux"))]
fn start_writeback(_: &File) {}
