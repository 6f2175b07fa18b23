//! An open file whose parts are mapped on demand.
//!
//! A part normally has a map of its own, so that a file need not fit under `ulimit -v`. Linux
//! limits the number of maps, so once many are alive, further parts share one map of their file.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use bytes::Bytes;
use memmap2::{Mmap, MmapOptions, UncheckedAdvice};

use super::stamp::Stamp;
use crate::{Error, ErrorExt, Result, file};

/// A quarter of the default `vm.max_map_count`. The rest is for the heap, the threads and the
/// shared maps.
const MAX_OWN_MAPS: usize = 1 << 14;

static OWN_MAPS: AtomicUsize = AtomicUsize::new(0);

/// Every file that this process has opened for mapping, as it was then.
static OPENED: Mutex<BTreeMap<PathBuf, Stamp>> = Mutex::new(BTreeMap::new());

pub struct MappedFile {
    pub path: PathBuf,
    pub file: File,
    /// `None` for a file that this process is still writing.
    stamp: Option<Stamp>,
    whole: Mutex<Weak<Mmap>>,
}

impl MappedFile {
    pub fn open(path: &Path) -> Result<Arc<Self>> {
        file::refuse_lfs_pointer(path, &file::head(path, 64)?)?;
        let mut opened = Self::growing(path.to_owned(), file::open(path)?);
        let stamp = *opened.stamp.insert(opened.now()?);
        OPENED.lock().unwrap_or_else(PoisonError::into_inner).insert(path.to_owned(), stamp);
        Ok(Arc::new(opened))
    }

    /// For a file that the caller goes on appending to.
    pub(crate) fn growing(path: PathBuf, file: File) -> Self {
        Self { path, file, stamp: None, whole: Mutex::default() }
    }

    fn now(&self) -> Result<Stamp> {
        Ok(Stamp::of(&self.file.metadata().map_err(Error::io("read", &self.path))?))
    }

    /// Fails if the file has been written to since it was opened. It may have been renamed, or
    /// replaced by another, as neither changes what is read.
    pub fn check(&self) -> Result<()> {
        self.stamp.map_or(Ok(()), |stamp| stamp.check(Some(self.now()?), &self.path))
    }

    /// Whether its path now leads to another file, or to none.
    pub fn is_replaced(&self) -> bool {
        !file::is_at(&self.file, &self.path)
    }

    pub fn size(&self) -> Result<usize> {
        Ok(self.stamp.map_or_else(|| self.now(), Ok)?.size as usize)
    }

    /// Maps as much of `range` as the file has.
    pub fn map_part(&self, range: Range<usize>) -> Result<Bytes> {
        let end = range.end.min(self.size()?);
        let start = range.start.min(end);
        self.map(start, end - start)
    }

    /// Maps `len` bytes, which must lie in the file. Dropping them gives their pages back.
    pub fn map(&self, start: usize, len: usize) -> Result<Bytes> {
        self.check()?;
        if len == 0 {
            return Ok(Bytes::new());
        }
        if !are_maps_scarce() {
            let map = self.map_with(MmapOptions::new().offset(start as u64).len(len))?;
            OWN_MAPS.fetch_add(1, Ordering::Relaxed);
            return Ok(Bytes::from_owner(Own(map)));
        }
        let mut shared = self.whole.lock().unwrap_or_else(PoisonError::into_inner);
        let whole = match shared.upgrade().filter(|whole| start + len <= whole.len()) {
            Some(whole) => whole,
            None => Arc::new(self.map_with(MmapOptions::new().len(self.size()?))?),
        };
        *shared = Arc::downgrade(&whole);
        Ok(Bytes::from_owner(Share(whole, start..start + len)))
    }

    fn map_with(&self, options: &MmapOptions) -> Result<Mmap> {
        // SAFETY: the map is read-only and its bytes are only ever read as plain numbers. As with
        // every loader that maps weights, the file must not be rewritten while it is in use.
        unsafe { options.map(&self.file) }.map_err(Error::io("read", &self.path))
    }
}

fn are_maps_scarce() -> bool {
    OWN_MAPS.load(Ordering::Relaxed) >= MAX_OWN_MAPS
}

/// All of a file. The file itself is closed again, so that any number can be held.
pub fn map_file(path: &Path) -> Result<Bytes> {
    let opened = MappedFile::open(path)?;
    if !are_maps_scarce() {
        return opened.map(0, opened.size()?);
    }
    let mut bytes = vec![0; opened.size()?];
    opened.file.read_exact_at(&mut bytes, 0).map_err(Error::io("read", path))?;
    Ok(bytes.into())
}

/// Fails if a file that this process has mapped was written to since. What was read of it may
/// then be a mix of two versions.
pub fn check_all() -> Result<()> {
    let opened = OPENED.lock().unwrap_or_else(PoisonError::into_inner);
    opened.iter().try_for_each(|(path, stamp)| match Stamp::at(path) {
        Some(now) if now.is_same_file(*stamp) => stamp.check(Some(now), path),
        _ => Ok(()),
    })
}

struct Own(Mmap);

impl AsRef<[u8]> for Own {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Own {
    fn drop(&mut self) {
        OWN_MAPS.fetch_sub(1, Ordering::Relaxed);
    }
}

/// A part of the map of a whole file.
struct Share(Arc<Mmap>, Range<usize>);

impl AsRef<[u8]> for Share {
    fn as_ref(&self) -> &[u8] {
        &self.0[self.1.clone()]
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let Self(whole, range) = self;
        // SAFETY: the map is read-only and backed by its file, so a page that another part still
        // uses is read again with the same bytes.
        drop(unsafe {
            whole.unchecked_advise_range(UncheckedAdvice::DontNeed, range.start, range.len())
        });
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_million_parts_can_be_held_at_once() {
        let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
        let numbers = 0..1u32 << 20;
        fs::write(&path, numbers.clone().flat_map(u32::to_le_bytes).collect::<Vec<_>>()).unwrap();
        let opened = MappedFile::open(&path).unwrap();
        let parts: Vec<_> = numbers.map(|n| opened.map(4 * n as usize, 4).unwrap()).collect();
        assert!(parts.iter().zip(0u32..).all(|(part, n)| part[..] == n.to_le_bytes()));
        assert_eq!(map_file(&path).unwrap()[4..8], [1, 0, 0, 0]);
    }

    #[test]
    fn a_file_that_was_cut_short_is_mapped_no_more_and_one_that_was_replaced_still_is() {
        let folder = tempfile::tempdir().unwrap();
        let [cut, replaced, other] = ["cut", "replaced", "other"].map(|name| {
            fs::write(folder.path().join(name), name).unwrap();
            MappedFile::open(&folder.path().join(name)).unwrap()
        });
        fs::write(&cut.path, "c").unwrap();
        fs::rename(&other.path, &replaced.path).unwrap();
        assert!(cut.map(0, 3).unwrap_err().to_string().contains("was cut short"));
        assert!(replaced.is_replaced() && replaced.map(0, 8).unwrap() == "replaced");
    }
}
