//! Downloads one file into the cache. What has arrived is kept, and the next attempt or the next
//! run goes on from there.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

use sha2::{Digest, Sha256};

use super::cache::Cache;
use super::client::{Answer, Client, Failure, header, retrying};
use super::{is_hex, variable};
use crate::{Error, ErrorExt, Progress, Result, Unit, file, hashing, room};

/// The seconds without a byte after which a connection counts as broken.
const PATIENCE: u64 = 60;

pub fn fetch(
    client: &Client,
    cache: &Cache,
    commit: &str,
    name: &str,
    progress: &dyn Progress,
) -> Result<()> {
    let link = cache.snapshot(commit).join(name);
    if link.exists() {
        return Ok(());
    }
    let key = hex::encode(Sha256::digest(format!("{commit}/{name}")));
    let path = cache.blob(&format!("{key}.incomplete"))?;
    let file = File::options().create(true).append(true).open(&path);
    let file = file.map_err(Error::io("write", &path))?;
    // Another process may be at the same file. Without locks, the hash still shows a mix.
    drop(file.lock());
    if !file::is_at(&file, &path) {
        drop(file);
        return fetch(client, cache, commit, name, progress);
    }
    if link.exists() {
        drop(fs::remove_file(&path));
        return Ok(());
    }

    let mut download = Download { client, name, path: &path, file, furthest: 0, progress };
    let (etag, expected) = retrying(|| download.attempt(commit))?;
    progress.start("checking its hash", 0, Unit::Steps);
    let found = hashing::hash(&path, |_| true)?;
    if expected.is_some_and(|expected| expected != found) {
        fs::remove_file(&path).map_err(Error::io("remove", &path))?;
        let problem =
            format!("{name} arrived damaged: its SHA-256 is not the one that the hub states");
        return Err(client.failure(problem, "run the command again"));
    }
    // The cache names a small file by its git hash, and a large one by its SHA-256.
    let blob = etag.filter(|etag| etag.len() == 40 && is_hex(etag)).unwrap_or(found);
    let place = cache.blob(&blob)?;
    download
        .file
        .sync_all()
        .and_then(|()| fs::rename(&path, &place))
        .map_err(Error::io("write", &place))?;
    cache.link(commit, name, &blob)
}

struct Download<'a> {
    client: &'a Client<'a>,
    name: &'a str,
    path: &'a Path,
    file: File,
    /// The most bytes that it has held.
    furthest: u64,
    progress: &'a dyn Progress,
}

impl Download<'_> {
    /// Appends the rest. Returns the file's ETag, and the SHA-256 that it should have.
    fn attempt(&mut self, commit: &str) -> Result<(Option<String>, Option<String>), Failure> {
        let Self { client, name, path, progress, .. } = *self;
        let unwritable = || Error::io("write", path);
        let broke_off = |cause: &dyn ToString| {
            let problem = format!("the download of {name} broke off: {}", cause.to_string());
            Failure::Passing(
                client.failure(problem, "run the command again, and it goes on from there"),
                0,
            )
        };
        let mut held = self.file.metadata().map_err(unwritable())?.len();
        self.furthest = self.furthest.max(held);
        let Answer { response, sha256 } = client.file(commit, name, held)?;
        if header(&response, "content-range") == Some(&format!("bytes */{held}")) {
            return Ok((None, sha256));
        }
        let from_held = |range: &str| range.starts_with(&format!("bytes {held}-"));
        if response.status() != 206 || !header(&response, "content-range").is_some_and(from_held) {
            self.file.set_len(0).map_err(unwritable())?;
            held = 0;
            if response.status() != 200 {
                return Err(broke_off(&"the server cannot resume it"));
            }
        }

        let (etag, rest) =
            (header(&response, "etag").map(String::from), response.body().content_length());
        let folder = path.parent().unwrap_or(path);
        room::check_disk(
            folder,
            rest.unwrap_or(0),
            "free some space, or set HF_HOME to another disk",
        )?;
        progress.start(name, rest.unwrap_or(0), Unit::Bytes);
        for piece in pieces(response.into_body().into_reader()) {
            let piece = match piece {
                Ok(piece) => piece,
                Err(_) if held > self.furthest => {
                    self.furthest = held;
                    return Err(Failure::Advanced);
                }
                Err(cause) => return Err(broke_off(&cause)),
            };
            self.file.write_all(&piece).map_err(unwritable())?;
            held += piece.len() as u64;
            progress.advance(piece.len() as u64);
        }
        Ok((etag, sha256))
    }
}

/// The bytes of `body`, read on a thread of their own so that a stalled connection can be left.
fn pieces(mut body: impl Read + Send + 'static) -> impl Iterator<Item = io::Result<Vec<u8>>> {
    let stated = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse().ok());
    let patience = Duration::from_secs(stated.unwrap_or(PATIENCE));
    let (sender, receiver) = mpsc::sync_channel(16);
    std::thread::spawn(move || {
        let mut buffer = vec![0; 1 << 18];
        while sender.send(body.read(&mut buffer).map(|count| buffer[..count].to_vec())).is_ok() {}
    });
    let next =
        move || receiver.recv_timeout(patience).unwrap_or(Err(io::ErrorKind::TimedOut.into()));
    std::iter::repeat_with(next).take_while(|piece| !piece.as_ref().is_ok_and(Vec::is_empty))
}
