//! Downloads one file into the cache. What has arrived is kept, and the next attempt or the next
//! run goes on from there.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;
use std::sync::mpsc;

use sha2::{Digest, Sha256};

use super::cache::Cache;
use super::client::{Answer, Ask, Client, header};
use super::environment;
use super::retry::{Failure, LONGEST_WAIT, retrying};
use super::stated::{Stated, is_web_page};
use crate::{Error, ErrorExt, Result, Unit, file, room};

const AGAIN: &str = "run the command again, and it goes on from there";

pub fn fetch(client: &Client, cache: &Cache, commit: &str, name: &str) -> Result<()> {
    let link = cache.snapshot(commit).join(name);
    // Other clients, and earlier versions, cache whatever a proxy sends.
    if is_web_page(name, &link) {
        fs::remove_file(&link).map_err(Error::io("remove", &link))?;
    }
    if link.exists() {
        return Ok(());
    }
    // A new commit keeps most files. If a server has no answer to this, the download tells too.
    if cache.has_a_version_of(name)
        && let Ok(answer) = client.file(commit, name, Ask::Headers)
        && let Some(blob) = cached_blob(cache, name, &answer.stated)
    {
        return cache.link(commit, name, &blob);
    }
    let key = hex::encode(Sha256::digest(format!("{commit}/{name}")));
    let path = cache.blob(&format!("{key}.incomplete"))?;
    let file = File::options().create(true).append(true).open(&path);
    let file = file.map_err(Error::io("write", &path))?;
    // Another process may be at the same file. Without locks, the hash still shows a mix.
    drop(file.lock());
    if !file::is_at(&file, &path) {
        drop(file);
        return fetch(client, cache, commit, name);
    }
    if link.exists() {
        drop(fs::remove_file(&path));
        return Ok(());
    }

    let mut download = Download { client, cache, name, path: &path, file, furthest: 0 };
    let discard = || fs::remove_file(&path).map_err(Error::io("remove", &path));
    let (stated, is_html) = match retrying(LONGEST_WAIT, client.progress, || {
        download.attempt(commit)
    })? {
        Arrival::Cached(blob) => return discard().and_then(|()| cache.link(commit, name, &blob)),
        Arrival::Whole { stated, is_html } => (stated, is_html),
    };
    client.progress.start("checking its hash", 0, Unit::Steps);
    let is_page = is_web_page(name, &path) || (is_html && stated.hash.is_none());
    let Some(blob) = stated.name_for(&path)?.filter(|_| !is_page) else {
        discard()?;
        return Err(match is_page {
            true => client.failure(
                format!("a web page arrived in place of {name}"),
                "a proxy or a login portal may be in the way; check the network and HF_ENDPOINT",
            ),
            false => client.failure(
                format!("{name} arrived damaged: its hash is not the one that the hub states"),
                "run the command again",
            ),
        });
    };
    let place = cache.blob(&blob)?;
    download
        .file
        .sync_all()
        .and_then(|()| fs::rename(&path, &place))
        .map_err(Error::io("write", &place))?;
    cache.link(commit, name, &blob)
}

/// The blob that holds the file already, if one does.
fn cached_blob(cache: &Cache, name: &str, stated: &Stated) -> Option<String> {
    let holds = |blob: &Path| stated.is_cached_as(blob) && !is_web_page(name, blob);
    stated.hash.clone().filter(|hash| cache.blob(hash).is_ok_and(|blob| holds(&blob)))
}

struct Download<'a> {
    client: &'a Client<'a>,
    cache: &'a Cache,
    name: &'a str,
    path: &'a Path,
    file: File,
    /// The most bytes that it has held.
    furthest: u64,
}

enum Arrival {
    /// Nothing was fetched, as this blob holds the file.
    Cached(String),
    /// With `is_html`, the server called it a web page, and it starts like one.
    Whole { stated: Stated, is_html: bool },
}

impl Download<'_> {
    /// Appends the rest.
    fn attempt(&mut self, commit: &str) -> Result<Arrival, Failure> {
        let Self { client, cache, name, path, .. } = *self;
        let unwritable = || Error::io("write", path);
        let broke_off = |cause: &dyn ToString| {
            format!("the download of {name} broke off: {}", cause.to_string())
        };
        let before = self.file.metadata().map_err(unwritable())?.len();
        let mut held = before;
        self.furthest = self.furthest.max(held);
        let is_cached = |stated: &Stated| cached_blob(cache, name, stated).is_some();
        let Answer { response, stated } = client.file(commit, name, Ask::Body(held, &is_cached))?;
        if let Some(blob) = cached_blob(cache, name, &stated) {
            return Ok(Arrival::Cached(blob));
        }
        if header(&response, "content-range") == Some(&format!("bytes */{held}")) {
            return Ok(Arrival::Whole { stated, is_html: false });
        }
        let from_held = |range: &str| range.starts_with(&format!("bytes {held}-"));
        if response.status() != 206 || !header(&response, "content-range").is_some_and(from_held) {
            self.file.set_len(0).map_err(unwritable())?;
            held = 0;
            if response.status() != 200 {
                let problem = broke_off(&"the server cannot resume it");
                return Err(Failure::Passing(client.failure(problem, AGAIN), 0));
            }
        }

        let (is_resumed, rest) = (held == before, response.body().content_length());
        let is_called_html = response.body().mime_type() == Some("text/html");
        room::check_disk(
            path.parent().unwrap_or(path),
            rest.unwrap_or(0),
            "free some space, or set HF_HOME to another disk",
        )?;
        client.progress.start(name, rest.unwrap_or(0), Unit::Bytes);
        for piece in pieces(response.into_body().into_reader()) {
            let piece = match piece {
                Ok(piece) => piece,
                // Starting again from the first byte is no progress, however far it gets.
                Err(cause) if !is_resumed => {
                    let hint = "the server does not resume downloads; try a steadier connection";
                    return Err(Failure::Passing(client.failure(broke_off(&cause), hint), 0));
                }
                Err(cause) => {
                    let error = client.failure(broke_off(&cause), AGAIN);
                    return Err(match held.saturating_sub(self.furthest) {
                        0 => Failure::Passing(error, 0),
                        gain => Failure::Advanced(error, gain),
                    });
                }
            };
            self.file.write_all(&piece).map_err(unwritable())?;
            held += piece.len() as u64;
            client.progress.advance(piece.len() as u64);
        }
        if stated.is_too_large_for_http() && stated.size != Some(held) {
            return Err(client.needs_xet(&format!("only {held} bytes of {name} arrived")).into());
        }
        let starts_with_tag =
            || file::head(path, 256).is_ok_and(|head| head.trim_ascii_start().starts_with(b"<"));
        Ok(Arrival::Whole { stated, is_html: is_called_html && starts_with_tag() })
    }
}

/// The bytes of `body`, read on a thread of their own so that a stalled connection can be left.
fn pieces(mut body: impl Read + Send + 'static) -> impl Iterator<Item = io::Result<Vec<u8>>> {
    let patience = environment::patience();
    let (sender, receiver) = mpsc::sync_channel(16);
    std::thread::spawn(move || {
        let mut buffer = vec![0; 1 << 18];
        while sender.send(body.read(&mut buffer).map(|count| buffer[..count].to_vec())).is_ok() {}
    });
    let next =
        move || receiver.recv_timeout(patience).unwrap_or(Err(io::ErrorKind::TimedOut.into()));
    std::iter::repeat_with(next).take_while(|piece| !piece.as_ref().is_ok_and(Vec::is_empty))
}
