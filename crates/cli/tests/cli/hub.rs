//! Hub ids, against a server on the loopback interface.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use serde_json::json;

use crate::support::{Run, Scratch, command, fixture, run};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// Serves the fixtures as `tiny/NAME`, and keeps the paths that were asked for.
struct Hub {
    endpoint: String,
    requests: Arc<Mutex<Vec<String>>>,
    home: Scratch,
}

impl Hub {
    /// With `cut`, each weights file ends that many bytes early.
    fn start(cut: usize) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let hub = Self {
            endpoint: format!("http://{}", listener.local_addr().unwrap()),
            requests: Arc::default(),
            home: Scratch::new(),
        };
        let requests = hub.requests.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().map(Result::unwrap) {
                let head: Vec<_> = BufReader::new(&stream)
                    .lines()
                    .map(Result::unwrap)
                    .take_while(|line| !line.is_empty())
                    .collect();
                let path = head[0].split(' ').nth(1).unwrap();
                requests.lock().unwrap().push(path.into());
                let (status, body) =
                    answer(path).map_or(("404 Not Found", Vec::new()), |body| ("200 OK", body));
                write!(
                    stream,
                    "HTTP/1.1 {status}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
                    body.len()
                )
                .unwrap();
                stream
                    .write_all(
                        &body[..body.len() - if path.ends_with(".safetensors") { cut } else { 0 }],
                    )
                    .unwrap();
            }
        });
        hub
    }

    fn run(&self, id: &str, offline: bool) -> Run {
        let mut command =
            command(&["run".as_ref(), id.as_ref(), "--ids=1,2".as_ref(), "-n2".as_ref()]);
        command
            .env("HF_ENDPOINT", &self.endpoint)
            .env("HF_HOME", &self.home)
            .env_remove("HF_HUB_CACHE")
            .env_remove("HF_TOKEN");
        run(command
            .env("HF_HUB_OFFLINE", if offline { "1" } else { "0" })
            .env("NO_PROXY", "127.0.0.1"))
    }

    fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}

fn answer(path: &str) -> Option<Vec<u8>> {
    match path.split('/').collect::<Vec<_>>()[..] {
        ["", "api", "models", "tiny", name, ..] => {
            let names = fs::read_dir(fixture(name))
                .ok()?
                .map(|entry| entry.unwrap().file_name().into_string().unwrap());
            let siblings: Vec<_> = names
                .chain(["pytorch_model.bin".into(), "onnx/config.json".into()])
                .map(|name| json!({"rfilename": name}))
                .collect();
            Some(json!({"sha": COMMIT, "siblings": siblings}).to_string().into())
        }
        ["", "tiny", name, "resolve", COMMIT, file] => fs::read(fixture(name).join(file)).ok(),
        _ => None,
    }
}

#[test]
fn a_sharded_model_is_downloaded_once_into_the_standard_cache() {
    let (hub, id) = (Hub::start(0), "tiny/llama-tied-rope3");
    hub.run(id, true).refuses(&["not in the cache"]);
    let text = hub.run(id, false).exits(0).stdout;
    assert_eq!(
        hub.take_requests().len(),
        1 + fs::read_dir(fixture("llama-tied-rope3")).unwrap().count()
    );
    let cache = hub.home.file("hub/models--tiny--llama-tied-rope3");
    assert_eq!(fs::read_to_string(cache.join("refs/main")).unwrap(), COMMIT);
    assert!(cache.join("snapshots").join(COMMIT).join("config.json").exists());

    assert_eq!(hub.run(id, false).exits(0).stdout, text);
    assert_eq!(hub.take_requests().len(), 1);
    assert_eq!(hub.run(id, true).exits(0).stdout, text);
    assert!(hub.take_requests().is_empty());
}

#[test]
fn an_unknown_id_and_a_broken_download_are_refused() {
    let hub = Hub::start(10);
    hub.run("tiny/nothing", false).refuses(&["tiny/nothing", "404"]);
    hub.run("tiny/llama", false).refuses(&["model.safetensors broke off"]);
    hub.run("tiny/llama", true).refuses(&["not in the cache"]);
}
