//! Requests to the server that was named, and to no other: no redirect is followed.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bloomery_checkpoint::Progress;
use bloomery_checkpoint::internal::{hub, json};
use serde_json::Value;
use ureq::http::Uri;
use ureq::tls::{RootCerts, TlsConfig};

use crate::{Error, Result};

const KEY_VARIABLE: &str = "OPENAI_API_KEY";
/// A shorter key, such as `EMPTY`, is a placeholder, and could be a part of any token.
const MIN_SECRET_KEY: usize = 8;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
const ATTEMPTS: u32 = 5;
/// Providers count requests by the minute.
const LONGEST_WAIT: Duration = Duration::from_secs(90);
const FIRST_PAUSE: Duration = Duration::from_millis(500);
/// A provider's list of models is the longest reply that has no tokens.
const MAX_BYTES: u64 = 8 << 20;
/// Twenty candidates with their bytes take a quarter of this.
const MAX_BYTES_PER_TOKEN: u64 = 8 << 10;
const QUOTED_CHARACTERS: usize = 300;

/// A server, as the user names it.
#[derive(Clone, Debug)]
pub struct Endpoint {
    pub url: String,
    pub served_model: Option<String>,
    /// For each request.
    pub timeout: Duration,
}

impl Endpoint {
    /// Long enough for a server that loads its model at the first request.
    pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);

    /// Whether it answers, and is not still loading.
    pub fn is_ready(&self) -> Result<bool> {
        let client = Client::new(self, &bloomery_checkpoint::Silent)?;
        let answer = client.send_once(&client.api("models"), None, MAX_BYTES);
        Ok(answer.is_ok_and(|answer| answer.status < 500))
    }
}

pub fn is_url(name: &str) -> bool {
    name.split_once("://")
        .is_some_and(|(scheme, _)| ["http", "https"].contains(&&*scheme.to_ascii_lowercase()))
}

fn key() -> Option<String> {
    std::env::var(KEY_VARIABLE).ok().map(|key| key.trim().to_owned()).filter(|key| !key.is_empty())
}

/// `text` without the key, which a server may quote.
pub fn redacted(text: &str) -> String {
    match key().filter(|key| key.len() >= MIN_SECRET_KEY) {
        Some(key) => text.replace(&key, KEY_VARIABLE),
        None => text.into(),
    }
}

/// Why a request gave no JSON.
pub enum Trouble {
    /// The server may take another request.
    Refused {
        status: Option<u16>,
        said: String,
    },
    Fatal(Error),
}

struct Answer {
    status: u16,
    wait: Duration,
    body: String,
}

pub struct Client<'a> {
    /// Such as `http://host:8080/v1`.
    pub base: String,
    agent: ureq::Agent,
    timeout: Duration,
    requests_left: AtomicUsize,
    progress: &'a dyn Progress,
}

impl<'a> Client<'a> {
    pub fn new(endpoint: &Endpoint, progress: &'a dyn Progress) -> Result<Self> {
        let refuse = |problem: &str, hint| Error::Incomparable { problem: problem.into(), hint };
        let uri = endpoint.url.trim().parse::<Uri>().ok();
        let parts = uri.as_ref().and_then(|uri| Some((uri, uri.scheme_str()?, uri.authority()?)));
        let (uri, scheme, authority) =
            parts.filter(|_| is_url(endpoint.url.trim())).ok_or_else(|| {
                refuse("the server's URL is malformed", "write it as http://127.0.0.1:8080/v1")
            })?;
        if authority.as_str().contains('@') || uri.query().is_some() {
            return Err(refuse(
                "the server's URL has a password or a query, which reports would repeat",
                "leave it out, and put the key in OPENAI_API_KEY",
            ));
        }
        let routes = ["/chat/completions", "/completions", "/models"];
        let path = uri.path().trim_end_matches('/');
        let path = routes.iter().find_map(|route| path.strip_suffix(route)).unwrap_or(path);
        // A proxy could read a request that is not encrypted.
        let proxy = ureq::Proxy::try_from_env().filter(|_| scheme == "https");
        let agent = ureq::Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .proxy(proxy)
            .max_redirects(0)
            // A server may close an idle connection just as it is used again.
            .max_idle_connections(0)
            .http_status_as_error(false)
            .user_agent(concat!("bloomery/", env!("CARGO_PKG_VERSION")))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_global(Some(endpoint.timeout))
            .build();
        Ok(Self {
            base: format!("{scheme}://{authority}{}", if path.is_empty() { "/v1" } else { path }),
            agent: agent.into(),
            timeout: endpoint.timeout,
            requests_left: AtomicUsize::new(usize::MAX),
            progress,
        })
    }

    /// From now on, at most `requests` that generate are sent, counting those that are sent again.
    pub fn cap(&self, requests: usize) {
        self.requests_left.store(requests, Ordering::Relaxed);
    }

    /// The URL of one of OpenAI's routes.
    pub fn api(&self, route: &str) -> String {
        format!("{}/{route}", self.base)
    }

    /// The URL of one of the server's own routes, which lie beside `/v1`.
    pub fn own(&self, route: &str) -> String {
        format!("{}/{route}", self.base.strip_suffix("/v1").unwrap_or(&self.base))
    }

    pub fn error(&self, problem: impl std::fmt::Display, hint: &'static str) -> Error {
        Error::Incomparable { problem: redacted(&format!("{} {problem}", self.base)), hint }
    }

    /// Sends `request`, or asks with GET if there is none. The reply may tell of `tokens` tokens.
    pub fn send(
        &self,
        url: &str,
        request: Option<&Value>,
        tokens: usize,
    ) -> Result<Value, Trouble> {
        let fatal = |problem: String, hint| Trouble::Fatal(self.error(problem, hint));
        let generates = request.is_some_and(|request| request.get("temperature").is_some());
        for attempt in 1.. {
            let spend = |left: usize| left.checked_sub(usize::from(generates));
            if self.requests_left.fetch_update(Ordering::Relaxed, Ordering::Relaxed, spend).is_err()
            {
                let problem = "has had all the requests that were announced".into();
                return Err(fatal(problem, "try again when it is less busy"));
            }
            let limit = MAX_BYTES + MAX_BYTES_PER_TOKEN * tokens as u64;
            let Answer { status, wait, body } = self.send_once(url, request, limit)?;
            let (reply, said) = (json::parse(&body).map(Value::Object), complaint(&body));
            let answers = format!("answers {status}: {said}");
            return Err(match status {
                200..=299 => match reply {
                    Ok(reply) if reply["error"].is_null() => return Ok(reply),
                    Ok(_) => Trouble::Refused { status: None, said: answers },
                    Err(_) => Trouble::Refused {
                        status: None,
                        said: format!("answers with something that is not a JSON object: {said}"),
                    },
                },
                300..=399 => fatal(
                    format!("answers {status}, and a redirect is not followed"),
                    "give the URL that it redirects to",
                ),
                401 | 403 if generates && key().is_none() => fatal(answers, "set OPENAI_API_KEY"),
                401 | 403 if generates => fatal(answers, "check OPENAI_API_KEY"),
                429 | 502..=504 if attempt < ATTEMPTS && wait <= LONGEST_WAIT => {
                    let wait = wait.max(FIRST_PAUSE * (1 << attempt));
                    let seconds = wait.as_secs();
                    self.progress.announce(&format!("waiting {seconds} s, as the server is busy"));
                    std::thread::sleep(wait);
                    continue;
                }
                429 | 502..=504 => fatal(answers, "try again later"),
                _ => Trouble::Refused { status: Some(status), said: answers },
            });
        }
        unreachable!("the last attempt returns")
    }

    fn send_once(&self, url: &str, request: Option<&Value>, limit: u64) -> Result<Answer, Trouble> {
        let exchange = || {
            let mut builder = ureq::http::Request::builder().uri(url);
            if let Some(key) = key() {
                builder = builder.header("Authorization", format!("Bearer {key}"));
            }
            let mut response = match request {
                Some(request) => {
                    let builder = builder.method("POST").header("Content-Type", "application/json");
                    self.agent.run(builder.body(request.to_string())?)?
                }
                None => self.agent.run(builder.body(())?)?,
            };
            let header = |name| hub::header(&response, name);
            let wait = hub::asked_wait(header("ratelimit"), header("retry-after"));
            let body = response.body_mut().with_config().limit(limit).read_to_vec()?;
            Ok(Answer {
                status: response.status().as_u16(),
                wait: Duration::from_secs(wait),
                body: redacted(&String::from_utf8_lossy(&body)),
            })
        };
        exchange().map_err(|cause| self.trouble(cause))
    }

    fn trouble(&self, cause: ureq::Error) -> Trouble {
        use std::io::ErrorKind::{ConnectionReset, UnexpectedEof};
        let (problem, hint) = match cause {
            ureq::Error::Timeout(ureq::Timeout::Connect) => {
                ("cannot be reached: it takes no connection".into(), "check the host and the port")
            }
            ureq::Error::Timeout(_) => (
                format!("has not finished its reply in {} s", self.timeout.as_secs_f64()),
                "if it is only slow, raise `--timeout`",
            ),
            ureq::Error::BodyExceedsLimit(limit) => (
                format!("sends a reply of over {limit} bytes"),
                "check that it heeds `max_tokens` and `\"stream\": false`",
            ),
            ureq::Error::Http(_) => {
                ("cannot be sent this key in a header".into(), "check OPENAI_API_KEY")
            }
            // Some servers answer a field that they do not take in this way.
            ureq::Error::Io(cause) if matches!(cause.kind(), ConnectionReset | UnexpectedEof) => {
                let said = "closes the connection before its reply is whole".into();
                return Trouble::Refused { status: None, said };
            }
            other => (
                format!("cannot be reached: {other}"),
                "check the URL, and that the server is running",
            ),
        };
        Trouble::Fatal(self.error(problem, hint))
    }
}

/// The message of an error's body, cut short.
fn complaint(body: &str) -> String {
    let parsed: Value = serde_json::from_str(body).unwrap_or_default();
    let places = ["/error/message", "/error", "/message", "/detail"];
    let message = places.iter().find_map(|place| parsed.pointer(place)?.as_str()).unwrap_or(body);
    message.trim().chars().take(QUOTED_CHARACTERS).collect()
}
