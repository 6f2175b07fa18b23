//! Requests to the hub. The token goes to the endpoint's own scheme, host and port, and nowhere else.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use ureq::http::{Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};

use super::{failure, is_hex, variable};
use crate::{Error, Result};

/// After this many failures in a row, with no byte gained, it gives up.
const ATTEMPTS: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// The most that a server's `Retry-After` is heeded for.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const MAX_REDIRECTS: usize = 10;
const MAX_LISTING_BYTES: u64 = 64 << 20;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

#[derive(Deserialize)]
pub struct Listing {
    pub sha: String,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

impl Listing {
    pub fn names(&self) -> Vec<&str> {
        self.siblings.iter().map(|file| file.rfilename.as_str()).collect()
    }
}

pub struct Answer {
    pub response: Response<ureq::Body>,
    /// What the hub says that a large file's SHA-256 is, before it redirects to it.
    pub sha256: Option<String>,
}

pub enum Failure {
    Final(Error),
    /// Another attempt may work, after at least this many seconds.
    Passing(Error, u64),
    /// No connection was made.
    Unreachable(Error),
    /// It broke off after it had got further than before.
    Advanced,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

/// Repeats `attempt` while its failures may pass.
pub fn retrying<T>(mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T> {
    let mut failures = 0;
    loop {
        let (error, asked) = match attempt() {
            Ok(done) => return Ok(done),
            Err(Failure::Final(error)) => return Err(error),
            Err(Failure::Passing(error, asked)) => (error, asked),
            Err(Failure::Unreachable(error)) => (error, 0),
            Err(Failure::Advanced) => {
                failures = 0;
                continue;
            }
        };
        if failures + 1 == ATTEMPTS {
            return Err(error);
        }
        std::thread::sleep(
            Duration::from_secs(asked).clamp(FIRST_PAUSE * (1 << failures), LONGEST_PAUSE),
        );
        failures += 1;
    }
}

pub struct Client<'a> {
    repository: &'a str,
    endpoint: String,
    token: Option<String>,
    agent: ureq::Agent,
}

impl<'a> Client<'a> {
    pub fn new(home: &Path, repository: &'a str) -> Self {
        let token_file =
            variable("HF_TOKEN_PATH").map_or_else(|| home.join("token"), PathBuf::from);
        let token = variable("HF_TOKEN").or_else(|| fs::read_to_string(token_file).ok());
        let token = token.map(|token| token.trim_start_matches('\u{feff}').trim().to_owned());
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let agent = ureq::Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .max_redirects(0)
            .http_status_as_error(false)
            .user_agent(concat!("bloomery/", env!("CARGO_PKG_VERSION")))
            .timeout_connect(Some(Duration::from_secs(20)))
            .timeout_recv_response(Some(Duration::from_secs(300)))
            .build();
        Self {
            repository,
            endpoint: endpoint.trim_end_matches('/').into(),
            token: token.filter(|token| !token.is_empty()),
            agent: agent.into(),
        }
    }

    pub fn failure(&self, problem: impl Into<String>, hint: &str) -> Error {
        failure(self.repository, problem, hint)
    }

    pub fn listing(&self, revision: &str) -> Result<Listing> {
        let is_on =
            |value: String| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str());
        if variable("HF_HUB_OFFLINE").is_some_and(is_on) {
            let hint = "check the path, or unset HF_HUB_OFFLINE to download it";
            return Err(self.failure("there is no such folder, and it is not in the cache", hint));
        }
        let path = format!(
            "api/models/{}/revision/{}",
            self.repository,
            utf8_percent_encode(revision, ESCAPED)
        );
        let odd = || self.failure("the server's answer is not a file list", "check HF_ENDPOINT");
        retrying(|| {
            let mut answer =
                self.get(&path, 0, "there is no such folder").map_err(|failure| match failure {
                    // With no network, the cache should answer at once.
                    Failure::Unreachable(error) => Failure::Final(error),
                    other => other,
                })?;
            let body =
                answer.response.body_mut().with_config().limit(MAX_LISTING_BYTES).read_to_vec();
            let body = body.map_err(|_| Failure::Passing(odd(), 0))?;
            let listing = serde_json::from_slice::<Listing>(&body).ok();
            Ok(listing.filter(|listing| is_hex(&listing.sha)).ok_or_else(odd)?)
        })
    }

    /// Asks for a file from byte `from` on. The server may send all of it instead.
    pub fn file(&self, commit: &str, name: &str, from: u64) -> Result<Answer, Failure> {
        let parts: Vec<_> =
            name.split('/').map(|part| utf8_percent_encode(part, ESCAPED).to_string()).collect();
        let path = format!("{}/resolve/{commit}/{}", self.repository, parts.join("/"));
        self.get(&path, from, &format!("{name} was not fetched"))
    }

    /// No message holds a URL, as one that the hub redirects to is signed.
    fn get(&self, path: &str, from: u64, context: &str) -> Result<Answer, Failure> {
        let error =
            |problem: String, hint| self.failure(format!("{context}, and the hub {problem}"), hint);
        let (mut url, mut sha256) = (format!("{}/{path}", self.endpoint), None);
        for _ in 0..=MAX_REDIRECTS {
            let mut request = self.agent.get(&url);
            if let Some(token) =
                self.token.as_ref().filter(|_| origin(&url) == origin(&self.endpoint))
            {
                request = request.header("Authorization", format!("Bearer {token}"));
            }
            if from > 0 {
                request = request.header("Range", format!("bytes={from}-"));
            }
            let response = request.call().map_err(|cause| {
                use std::io::ErrorKind::{ConnectionReset, UnexpectedEof};
                let said = match &cause {
                    ureq::Error::BadUri(_) | ureq::Error::Http(_) => {
                        "the address or the token is malformed".into()
                    }
                    other => other.to_string(),
                };
                let error = error(
                    format!("cannot be reached: {said}"),
                    "check the path, the network and HF_ENDPOINT",
                );
                match cause {
                    ureq::Error::Io(cause)
                        if matches!(cause.kind(), ConnectionReset | UnexpectedEof) =>
                    {
                        Failure::Passing(error, 0)
                    }
                    _ => Failure::Unreachable(error),
                }
            })?;
            let linked =
                header(&response, "x-linked-etag").filter(|hash| hash.len() == 64 && is_hex(hash));
            sha256 = sha256.or(linked.map(str::to_ascii_lowercase));
            let status = response.status().as_u16();
            let answers = |hint| error(format!("answers {status}"), hint);
            url = match (status, header(&response, "location")) {
                (200 | 206 | 416, _) => return Ok(Answer { response, sha256 }),
                (300..400, Some(to)) if to.starts_with('/') => {
                    origin(&url).unwrap_or_default() + to
                }
                (300..400, Some(to)) => to.into(),
                (408 | 429 | 500.., _) => {
                    let asked =
                        header(&response, "retry-after").and_then(|seconds| seconds.parse().ok());
                    return Err(Failure::Passing(answers("try again later"), asked.unwrap_or(0)));
                }
                _ => return Err(answers(self.advice(header(&response, "x-error-code"))).into()),
            };
        }
        Err(error("redirects without end".into(), "check HF_ENDPOINT").into())
    }

    fn advice(&self, error_code: Option<&str>) -> &'static str {
        match (error_code, &self.token) {
            (Some("RevisionNotFound"), _) => {
                "it has no such revision; give a branch, a tag or a commit"
            }
            (Some("GatedRepo"), None) => {
                "the model is gated: accept its terms on its page, and set HF_TOKEN"
            }
            (Some("GatedRepo"), _) => {
                "the model is gated: accept its terms with the account of HF_TOKEN"
            }
            (_, None) => "check the spelling; a private or gated model needs HF_TOKEN",
            (_, _) => "check the spelling, and that HF_TOKEN may read the model",
        }
    }
}

/// A header's text, without the marks that an ETag has.
pub fn header<'a>(response: &'a Response<ureq::Body>, name: &str) -> Option<&'a str> {
    Some(response.headers().get(name)?.to_str().ok()?.trim_start_matches("W/").trim_matches('"'))
}

fn origin(url: &str) -> Option<String> {
    let url: Uri = url.parse().ok()?;
    Some(format!("{}://{}", url.scheme()?, url.authority()?))
}
