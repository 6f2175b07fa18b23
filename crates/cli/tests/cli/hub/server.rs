//! A hub on the loopback interface. It serves each fixture as `tiny/NAME`.

use std::collections::HashMap;
use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use serde_json::json;

use crate::support::fixture;

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

#[derive(Clone, Debug)]
pub struct Request {
    pub is_head: bool,
    pub path: String,
    /// By lower-case name.
    pub headers: HashMap<String, String>,
}

#[derive(Default)]
pub struct Reply {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub body: Vec<u8>,
    /// The connection ends after this many bytes of the body.
    pub cut: Option<usize>,
    /// It then stays open, and silent.
    pub stalls: bool,
}

impl Reply {
    pub fn new(status: u16) -> Self {
        Self { status, ..Self::default() }
    }

    pub fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }
}

impl Request {
    pub fn is_for_weights(&self) -> bool {
        self.path.ends_with(".safetensors")
    }

    /// The first byte that is asked for.
    pub fn start(&self) -> Option<usize> {
        self.headers.get("range")?.strip_prefix("bytes=")?.strip_suffix('-')?.parse().ok()
    }

    /// What a healthy hub answers.
    pub fn answer(&self) -> Reply {
        match (self.contents(), self.start()) {
            (None, _) => Reply::new(404),
            (Some(body), None) => Reply { body, ..Reply::new(200) },
            (Some(body), Some(from)) if from >= body.len() => Reply::new(416),
            (Some(body), Some(from)) => Reply { body: body[from..].into(), ..Reply::new(206) }
                .with("Content-Range", format!("bytes {from}-{}/{}", body.len() - 1, body.len())),
        }
    }

    fn contents(&self) -> Option<Vec<u8>> {
        match self.path.split('/').collect::<Vec<_>>()[..] {
            ["", "api", "models", "tiny", name, "revision", _] => {
                let own = fs::read_dir(fixture(name))
                    .ok()?
                    .map(|entry| entry.unwrap().file_name().into_string().unwrap());
                let unneeded =
                    ["pytorch_model.bin", "onnx/config.json", "logo.png"].map(String::from);
                let siblings: Vec<_> =
                    own.chain(unneeded).map(|name| json!({"rfilename": name})).collect();
                Some(json!({"sha": COMMIT, "siblings": siblings}).to_string().into())
            }
            ["", "tiny", name, "resolve", _, file] => fs::read(fixture(name).join(file)).ok(),
            _ => None,
        }
    }
}

pub struct Server {
    pub endpoint: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    pub fn start(mut reply: impl FnMut(&Request) -> Reply + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self {
            endpoint: format!("http://{}", listener.local_addr().unwrap()),
            requests: Arc::default(),
        };
        let requests = server.requests.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                let headers = head.iter().filter_map(|line| line.split_once(": "));
                let request = Request {
                    is_head: head[0].starts_with("HEAD"),
                    path: head[0].split(' ').nth(1).unwrap().into(),
                    headers: headers
                        .map(|(name, value)| (name.to_lowercase(), value.into()))
                        .collect(),
                };
                requests.lock().unwrap().push(request.clone());
                let Reply { status, headers, body, cut, stalls } = reply(&request);
                let headers: String =
                    headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
                let head = format!(
                    "HTTP/1.1 {status} X\r\n{headers}Content-Length: {}\r\nConnection: close\r\n\r\n",
                    body.len()
                );
                let cut = if request.is_head { Some(0) } else { cut };
                let sent = &body[..cut.unwrap_or(usize::MAX).min(body.len())];
                // The client may hang up first.
                drop(stream.write_all(&[head.as_bytes(), sent].concat()));
                if stalls {
                    std::thread::spawn(move || stream.read(&mut [0]));
                }
            }
        });
        server
    }

    pub fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}
