//! Requests to the hub. The token goes to the endpoint's own scheme, host and port, and nowhere else.

use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use ureq::http::{Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};

use super::retry::{Failure, asked_wait, retrying};
use super::stated::Stated;
use super::{environment, failure, is_hex};
use crate::{Error, Progress, Result};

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
    pub stated: Stated,
}

/// What is asked of the server.
#[derive(Clone, Copy)]
pub enum Ask<'a> {
    /// Only what the hub states of a file.
    Headers,
    /// The body from this byte on, though the server may send all of it. A redirect is not followed
    /// if the function finds that what is stated by then is enough.
    Body(u64, &'a dyn Fn(&Stated) -> bool),
}

pub struct Client<'a> {
    repository: &'a str,
    endpoint: String,
    token: Option<String>,
    agent: ureq::Agent,
    pub progress: &'a dyn Progress,
}

impl<'a> Client<'a> {
    pub fn new(repository: &'a str, progress: &'a dyn Progress) -> Self {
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
            endpoint: environment::endpoint(),
            token: environment::token(),
            progress,
            agent: agent.into(),
        }
    }

    pub fn failure(&self, problem: impl Into<String>, hint: &str) -> Error {
        failure(self.repository, problem, hint)
    }

    /// The error for a file that the hub has, and that plain HTTP did not get.
    pub fn needs_xet(&self, problem: &str) -> Error {
        let hint = format!(
            "fetch it with `hf download {}` and the package hf_xet; bloomery then finds it in the cache",
            self.repository
        );
        self.failure(format!("{problem}; the file needs Xet, which bloomery does not speak"), &hint)
    }

    /// It waits at most `longest` seconds at a time for a busy hub.
    pub fn listing(&self, revision: &str, longest: u64) -> Result<Listing> {
        if let Some(variable) = environment::offline() {
            let hint = format!("check the path, or unset {variable} to download it");
            return Err(self.failure("there is no such folder, and it is not in the cache", &hint));
        }
        let path = format!(
            "api/models/{}/revision/{}",
            self.repository,
            utf8_percent_encode(revision, ESCAPED)
        );
        let odd = || self.failure("the server's answer is not a file list", "check HF_ENDPOINT");
        retrying(longest, self.progress, || {
            let mut answer = self
                .get(&path, Ask::Body(0, &|_| false), "there is no such folder")
                .map_err(|failure| match failure {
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

    pub fn file(&self, commit: &str, name: &str, ask: Ask) -> Result<Answer, Failure> {
        let parts: Vec<_> =
            name.split('/').map(|part| utf8_percent_encode(part, ESCAPED).to_string()).collect();
        let path = format!("{}/resolve/{commit}/{}", self.repository, parts.join("/"));
        self.get(&path, ask, &format!("{name} was not fetched"))
    }

    /// No message holds a URL, as one that the hub redirects to is signed.
    fn get(&self, path: &str, ask: Ask, context: &str) -> Result<Answer, Failure> {
        let error = |problem: String, hint: &str| {
            self.failure(format!("{context}, and the hub {problem}"), hint)
        };
        let (mut url, mut stated) = (format!("{}/{path}", self.endpoint), Stated::default());
        for _ in 0..=MAX_REDIRECTS {
            let is_hub = origin(&url) == origin(&self.endpoint);
            let mut request = match ask {
                Ask::Headers => self.agent.head(&url),
                Ask::Body(0, _) => self.agent.get(&url),
                Ask::Body(from, _) => {
                    self.agent.get(&url).header("Range", format!("bytes={from}-"))
                }
            };
            if let Some(token) = self.token.as_ref().filter(|_| is_hub) {
                request = request.header("Authorization", format!("Bearer {token}"));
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
            stated.note(&response, is_hub);
            let is_enough = || match ask {
                Ask::Headers => stated.hash.is_some(),
                Ask::Body(_, is_enough) => is_enough(&stated),
            };
            let status = response.status().as_u16();
            let answers = |hint: &str| error(format!("answers {status}"), hint);
            url = match (status, header(&response, "location")) {
                (200 | 206 | 416, _) => return Ok(Answer { response, stated }),
                (300..400, _) if is_enough() => return Ok(Answer { response, stated }),
                (300..400, Some(to)) if to.starts_with('/') => {
                    origin(&url).unwrap_or_default() + to
                }
                (300..400, Some(to)) => to.into(),
                (408 | 429 | 500.., _) => {
                    let limit = header(&response, "ratelimit").filter(|_| status == 429);
                    let asked = asked_wait(limit, header(&response, "retry-after"));
                    let hint = match asked {
                        0 => "try again later".into(),
                        _ => format!("try again in {asked} seconds, as it asks"),
                    };
                    return Err(Failure::Passing(answers(&hint), asked));
                }
                // The hub states these only to those who may read the file.
                _ if stated.is_too_large_for_http() || (stated.is_in_xet && status != 404) => {
                    let problem = format!("{context}, as the hub answers {status} over plain HTTP");
                    return Err(self.needs_xet(&problem).into());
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
            _ if environment::withholds_token() => {
                "check the spelling; HF_HUB_DISABLE_IMPLICIT_TOKEN is set, so no token was sent"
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
