//! What the hub's headers say of a file, and whether some bytes are that file.

use std::path::Path;

use sha1::{Digest, Sha1};
use ureq::http::Response;

use super::client::header;
use super::is_hex;
use crate::{Error, ErrorExt, Result, file, hashing};

/// The hub serves a larger file only through Xet. huggingface_hub has the same figure.
const MAX_HTTP_BYTES: u64 = 50_000_000_000;
const SHA1_DIGITS: usize = 40;
const SHA256_DIGITS: usize = 64;

#[derive(Clone, Default)]
pub struct Stated {
    /// The git hash of a small file, or the SHA-256 of a large one. It names the blob in the cache.
    pub hash: Option<String>,
    pub size: Option<u64>,
    pub is_in_xet: bool,
}

impl Stated {
    /// Adds what one answer in a chain of redirects says. A store that the hub redirects to has
    /// ETags of its own, so a plain one counts only if it `is_from_hub`.
    pub fn note(&mut self, response: &Response<ureq::Body>, is_from_hub: bool) {
        let xet = header(response, "x-xet-hash");
        let plain = header(response, "etag")
            .filter(|&etag| is_from_hub && response.status().is_success() && Some(etag) != xet);
        let hash = header(response, "x-linked-etag").or(plain);
        let hash =
            hash.filter(|hash| matches!(hash.len(), SHA1_DIGITS | SHA256_DIGITS) && is_hex(hash));
        self.hash = self.hash.take().or(hash.map(str::to_ascii_lowercase));
        self.size = self.size.or(header(response, "x-linked-size").and_then(|n| n.parse().ok()));
        self.is_in_xet |= xet.is_some();
    }

    pub fn is_too_large_for_http(&self) -> bool {
        self.size.is_some_and(|size| size > MAX_HTTP_BYTES)
    }

    /// Whether the cache's `blob` can stand for the file. A large one is not hashed again.
    pub fn is_cached_as(&self, blob: &Path) -> bool {
        let Ok(found) = blob.metadata() else { return false };
        match &self.hash {
            Some(hash) if hash.len() == SHA256_DIGITS => {
                self.size.is_none_or(|size| size == found.len())
            }
            _ => self.name_for(blob).is_ok_and(|name| name.is_some()),
        }
    }

    /// The blob's name for the file at `path`, or `None` if that lacks the stated hash.
    pub fn name_for(&self, path: &Path) -> Result<Option<String>> {
        let Some(hash) = self.hash.as_ref().filter(|hash| hash.len() == SHA1_DIGITS) else {
            let found = hashing::hash(path, |_| true)?;
            return Ok(
                Some(found).filter(|found| self.hash.as_ref().is_none_or(|hash| hash == found))
            );
        };
        let file = file::open(path)?;
        let size = file.metadata().map_err(Error::io("read", path))?.len();
        // Git hashes a header before the bytes. A mirror may state the SHA-1 of the bytes alone.
        for prefix in [format!("blob {size}\0"), String::new()] {
            if hashing::digest(Sha1::new_with_prefix(prefix), &file, path, |_| true)? == *hash {
                return Ok(Some(hash.clone()));
            }
        }
        Ok(None)
    }
}

/// Whether `path`, which should be the repository's file `name`, holds a page or an error such as a
/// proxy or a login portal answers with. Of a model's files, only its card and licence may be one.
pub fn is_web_page(name: &str, path: &Path) -> bool {
    let head = file::head(path, 256).unwrap_or_default();
    let head = String::from_utf8_lossy(&head).to_lowercase();
    let head = head.trim_start_matches('\u{feff}').trim_start();
    let is_prose =
        name.ends_with(".md") || name.starts_with("LICENSE") || name.starts_with("NOTICE");
    let is_no_json = head.starts_with(|first: char| first == '<' || first.is_ascii_alphabetic());
    let starts = ["<!doctype html", "<html", "{\"error\":"];
    (is_no_json && name.ends_with(".json"))
        || (!is_prose && starts.iter().any(|start| head.starts_with(start)))
}
