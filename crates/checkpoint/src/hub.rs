//! Hub ids, downloaded into the cache that the Python clients use:
//!
//! ```text
//! models--OWNER--NAME/refs/main              the commit
//!                     blobs/ETAG             a file's bytes
//!                     snapshots/COMMIT/FILE  a link to its blob
//! ```

use std::env;
use std::fs;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

use regex::Regex;
use serde::Deserialize;
use sha2::{Digest, Sha256};
use ureq::tls::{RootCerts, TlsConfig};

use crate::container::{NAMINGS, is_weights_file, shards};
use crate::gguf::choices;
use crate::{Error, Progress, Result, Unit};

static HUB_ID: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^[A-Za-z0-9][\w.-]*/[A-Za-z0-9][\w.-]*$").expect("valid pattern")
});

/// The folder that `name` stands for or, for `owner/name:Q4_K_M`, the GGUF file. Whatever exists
/// on disk is taken as it is.
pub fn resolve(name: &Path, progress: &dyn Progress) -> Result<PathBuf> {
    if name.exists() {
        return Ok(name.to_owned());
    }
    let text = name.to_str().unwrap_or_default();
    let (id, tag) = text.split_once(':').map_or((text, None), |(id, tag)| (id, Some(tag)));
    let id = Some(id).filter(|id| HUB_ID.is_match(id) && !is_weights_file(id));
    let missing = || {
        let hint =
            "check the path; a model is a folder, a GGUF file, or a hub id such as `owner/name`";
        Error::file(name, "does not exist", hint)
    };
    let repo = Repo::new(id.ok_or_else(missing)?)?;
    repo.snapshot(tag, progress).map_err(|error| {
        // `models/lama` beside a folder `models` is a typo, whatever the network says.
        let local = name.parent().is_some_and(Path::is_dir);
        if local && !repo.cache.exists() { missing() } else { error }
    })
}

#[derive(Deserialize)]
struct Listing {
    sha: String,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

struct Repo<'a> {
    id: &'a str,
    cache: PathBuf,
    endpoint: String,
    token: Option<String>,
    agent: ureq::Agent,
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_hex(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

impl<'a> Repo<'a> {
    fn new(id: &'a str) -> Result<Self> {
        let path = |name| variable(name).map(PathBuf::from);
        let user_cache =
            || path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(user_cache()?.join("huggingface")));
        let home = home
            .ok_or_else(|| failure(id, "there is no home folder to cache it in", "set HF_HOME"))?;
        let cache = path("HF_HUB_CACHE").unwrap_or_else(|| home.join("hub"));
        let token = variable("HF_TOKEN").or_else(|| fs::read_to_string(home.join("token")).ok());
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let agent = ureq::Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .redirect_auth_headers(ureq::config::RedirectAuthHeaders::SameHost)
            .user_agent(concat!("bloomery/", env!("CARGO_PKG_VERSION")))
            .timeout_connect(Some(Duration::from_secs(20)))
            .timeout_recv_response(Some(Duration::from_secs(300)))
            .build();
        Ok(Self {
            id,
            cache: cache.join(format!("models--{}", id.replace('/', "--"))),
            endpoint: endpoint.trim_end_matches('/').into(),
            token: token.map(|token| token.trim().into()),
            agent: agent.into(),
        })
    }

    fn snapshot(&self, tag: Option<&str>, progress: &dyn Progress) -> Result<PathBuf> {
        let offline = variable("HF_HUB_OFFLINE").is_some_and(|value| {
            ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str())
        });
        let listing = match offline {
            true => Err(failure(
                self.id,
                "it is not in the cache",
                "unset HF_HUB_OFFLINE to download it",
            )),
            false => self.listing(),
        };
        let listing = match listing {
            Ok(listing) => listing,
            Err(error) => return self.cached_choice(tag).ok_or(error),
        };

        let folder = self.cache.join("snapshots").join(&listing.sha);
        let names: Vec<_> = listing.siblings.iter().map(|file| file.rfilename.as_str()).collect();
        let fetch = |name: &str| self.fetch(&listing.sha, name, &folder.join(name), progress);
        let mut wanted = NAMINGS.iter().flat_map(|naming| [naming.single, naming.index]);
        let weights = wanted.find(|name| names.contains(name));
        let model = match weights.filter(|_| tag.is_none()) {
            Some(weights) => {
                names.iter().filter(|name| is_side_file(name)).try_for_each(|name| fetch(name))?;
                fetch(weights)?;
                if weights.ends_with(".index.json") {
                    shards(&folder.join(weights))?.iter().try_for_each(|shard| fetch(shard))?;
                }
                folder.clone()
            }
            None => {
                let files = choices::pick(self.id, &names, tag)?;
                files.iter().try_for_each(|name| fetch(name))?;
                folder.join(files[0])
            }
        };
        // Written last, so that offline use never finds half a snapshot of ours.
        let head = self.cache.join("refs/main");
        create_parent(&head)?;
        fs::write(&head, &listing.sha).map_err(Error::io("write", &head))?;
        Ok(model)
    }

    fn cached_choice(&self, tag: Option<&str>) -> Option<PathBuf> {
        let folder = self.cached()?;
        if tag.is_none() {
            return folder.join("config.json").exists().then_some(folder);
        }
        // Repositories keep a large model's splits in a folder of their own.
        let list = |inner: &str| -> Vec<String> {
            let entries = fs::read_dir(folder.join(inner)).into_iter().flatten().flatten();
            entries.map(|entry| format!("{inner}{}", entry.file_name().display())).collect()
        };
        let nested = |name: String| list(&format!("{name}/")).into_iter().chain([name]);
        let names: Vec<_> = list("").into_iter().flat_map(nested).collect();
        let names: Vec<_> = names.iter().map(String::as_str).collect();
        Some(folder.join(choices::pick(self.id, &names, tag).ok()?[0]))
    }

    fn cached(&self) -> Option<PathBuf> {
        let commit = fs::read_to_string(self.cache.join("refs/main")).ok()?;
        Some(self.cache.join("snapshots").join(commit.trim())).filter(|folder| folder.is_dir())
    }

    fn listing(&self) -> Result<Listing> {
        let mut response = self.get(&format!("api/models/{}/revision/main", self.id))?;
        let listing = serde_json::from_reader::<_, Listing>(
            response.body_mut().with_config().limit(64 << 20).reader(),
        );
        let odd =
            || failure(self.id, "the server's answer is not a file list", "check HF_ENDPOINT");
        listing.ok().filter(|listing| is_hex(&listing.sha)).ok_or_else(odd)
    }

    fn get(&self, path: &str) -> Result<ureq::http::Response<ureq::Body>> {
        let mut request = self.agent.get(format!("{}/{path}", self.endpoint));
        if let Some(token) = &self.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        request.call().map_err(|cause| match cause {
            ureq::Error::StatusCode(status @ (401 | 403 | 404)) => failure(
                self.id,
                format!("there is no such folder, and the hub answers {status}"),
                "check the spelling; a private or gated model needs HF_TOKEN",
            ),
            cause => failure(
                self.id,
                format!("there is no such folder, and the hub cannot be reached: {cause}"),
                "check the path, the network and HF_ENDPOINT",
            ),
        })
    }

    fn fetch(&self, commit: &str, name: &str, link: &Path, progress: &dyn Progress) -> Result<()> {
        if link.exists() {
            return Ok(());
        }
        let mut response =
            self.get(&format!("{}/resolve/{commit}/{}", self.id, name.replace(' ', "%20")))?;
        let blobs = self.cache.join("blobs");
        fs::create_dir_all(&blobs).map_err(Error::io("create", &blobs))?;
        let mut partial = tempfile::Builder::new()
            .suffix(".incomplete")
            .make_in(&blobs, |path| fs::File::create_new(path))
            .map_err(Error::io("write in", &blobs))?;

        progress.start(name, response.body().content_length().unwrap_or(0), Unit::Bytes);
        let etag = response.headers().get("etag").and_then(|etag| etag.to_str().ok());
        let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"').to_owned());
        let mut body = response.body_mut().as_reader();
        let (mut hash, mut buffer) = (Sha256::new(), vec![0; 1 << 20]);
        loop {
            let count = body.read(&mut buffer).map_err(|cause| {
                failure(
                    self.id,
                    format!("the download of {name} broke off: {cause}"),
                    "run the command again",
                )
            })?;
            if count == 0 {
                break;
            }
            hash.update(&buffer[..count]);
            partial.write_all(&buffer[..count]).map_err(Error::io("write in", &blobs))?;
            progress.advance(count as u64);
        }
        // The cache names a small file by its git hash, and a large one by its SHA-256.
        let git_hash = etag.filter(|etag| etag.len() == 40 && is_hex(etag));
        let blob = blobs.join(git_hash.unwrap_or_else(|| hex::encode(hash.finalize())));
        partial.as_file().sync_all().map_err(Error::io("write in", &blobs))?;
        partial.persist(&blob).map_err(|failed| Error::io("write", &blob)(failed.error))?;
        create_parent(link)?;
        link_blob(&blob, link, name).map_err(Error::io("write", link))
    }
}

/// Configs, tokenizers and licences: small top-level files that a conversion carries along.
fn is_side_file(name: &str) -> bool {
    const ENDINGS: [&str; 6] = [".json", ".jinja", ".txt", ".model", ".tiktoken", ".md"];
    let wanted = ENDINGS.iter().any(|ending| name.ends_with(ending))
        || ["LICENSE", "NOTICE", "tokenization_"].iter().any(|start| name.starts_with(start));
    wanted && !is_weights_file(name) && !name.contains(['/', '\\'])
}

#[cfg(unix)]
fn link_blob(blob: &Path, link: &Path, name: &str) -> io::Result<()> {
    let up = "../".repeat(Path::new(name).components().count() + 1);
    let target = Path::new(&up).join("blobs").join(blob.file_name().unwrap_or_default());
    // Another process may have fetched the same file meanwhile.
    std::os::unix::fs::symlink(target, link)
        .or_else(|cause| if link.exists() { Ok(()) } else { Err(cause) })
}

#[cfg(not(unix))]
fn link_blob(blob: &Path, link: &Path, _: &str) -> io::Result<()> {
    fs::rename(blob, link)
}

fn create_parent(path: &Path) -> Result<()> {
    let parent = path.parent().unwrap_or(path);
    fs::create_dir_all(parent).map_err(Error::io("create", parent))
}

pub(crate) fn failure(id: &str, problem: impl Into<String>, hint: &str) -> Error {
    Error::Hub { id: id.into(), problem: problem.into(), hint: hint.into() }
}
