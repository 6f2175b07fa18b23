//! A server on the loopback interface that answers as a test says.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use super::Recorded;

/// The tokens of the fixture's trace that are its prompt.
pub const PROMPT: usize = 5;

#[derive(Clone)]
pub struct Request {
    pub path: String,
    pub headers: String,
    pub body: Value,
}

pub struct Server {
    pub url: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

pub fn send(stream: &mut TcpStream, status: &str, body: impl ToString) {
    // The client may have gone.
    let _ = write!(stream, "HTTP/1.1 {status}\r\nConnection: close\r\n\r\n{}", body.to_string());
}

impl Server {
    /// `answer` gets each request to complete, with the number of those before it.
    pub fn start(answer: impl Fn(&Request, usize, &mut TcpStream) + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/v1", listener.local_addr().unwrap());
        let requests = Arc::<Mutex<Vec<_>>>::default();
        let (log, mut count) = (requests.clone(), 0);
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let request = read(&stream);
                log.lock().unwrap().push(request.clone());
                match request.path.as_str() {
                    "/v1/models" => send(&mut stream, "200 OK", json!({"data": [{"id": "tiny"}]})),
                    path if path.ends_with("completions") => {
                        answer(&request, count, &mut stream);
                        count += 1;
                    }
                    _ => send(&mut stream, "404 Not Found", "{}"),
                }
            }
        });
        Self { url, requests }
    }

    /// It continues the prompt of the fixture `llama`'s trace as that does, and no other.
    pub fn healthy() -> Self {
        Self::start(|request, _, stream| send(stream, "200 OK", completion(request, 0.0)))
    }

    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }
}

fn read(stream: &TcpStream) -> Request {
    let (mut reader, mut headers) = (BufReader::new(stream), String::new());
    while reader.read_line(&mut headers).unwrap() > "\r\n".len() {}
    let lowercase = headers.to_lowercase();
    let length = lowercase.lines().find_map(|line| line.strip_prefix("content-length: "));
    let mut body = vec![0; length.map_or(0, |length| length.parse().unwrap())];
    reader.read_exact(&mut body).unwrap();
    let path = headers.split(' ').nth(1).unwrap_or_default().into();
    Request { path, headers, body: serde_json::from_slice(&body).unwrap_or_default() }
}

pub fn prompt_argument() -> String {
    crate::support::ids_argument(&Recorded::of("llama").ids[..PROMPT])
}

/// The healthy server's reply to `request`, with the `error` of a [`continuation`].
pub fn completion(request: &Request, error: f64) -> Value {
    let positions = match &request.body["prompt"] {
        Value::Array(_) => PROMPT..Recorded::of("llama").ids.len(),
        // The trial that finds how to ask.
        _ if request.body["max_tokens"] == 3 => 1..2,
        _ => 0..0,
    };
    continuation(positions, error)
}

/// In llama.cpp's layout. Each token's likeliest candidate is off by `error`.
pub fn continuation(positions: Range<usize>, error: f64) -> Value {
    let recorded = Recorded::of("llama");
    let entry = |position: usize| {
        let id = recorded.ids[position] as usize;
        let mut top = recorded.top(position);
        top[0].1 -= error;
        let top: Vec<_> = top.iter().map(|(id, own)| json!({"id": id, "logprob": own})).collect();
        json!({"id": id, "token": "x", "logprob": recorded.logprobs(position, 1.0)[id], "top_logprobs": top})
    };
    let content: Vec<_> = positions.map(entry).collect();
    json!({"choices": [{"text": "", "logprobs": {"content": content}}]})
}

/// The whole trace in vLLM's layout, of which the first `prompt` tokens are the echoed prompt.
pub fn echo(prompt: usize) -> Value {
    echo_with_names(prompt, |id| format!("token_id:{id}"))
}

pub fn echo_with_names(prompt: usize, name: impl Fn(usize) -> String) -> Value {
    let recorded = Recorded::of("llama");
    let top = |at| Value::from_iter(recorded.top(at).into_iter().map(|(id, x)| (name(id), x)));
    let own = |at: usize| json!(recorded.logprobs(at, 1.0)[recorded.ids[at] as usize]);
    let later = || 1..recorded.ids.len();
    let logprobs = json!({
        "tokens": Vec::from_iter(recorded.ids.iter().map(|&id| name(id as usize))),
        "token_logprobs": Vec::from_iter([Value::Null].into_iter().chain(later().map(own))),
        "top_logprobs": Vec::from_iter([Value::Null].into_iter().chain(later().map(top))),
    });
    let usage = json!({"prompt_tokens": prompt, "completion_tokens": recorded.ids.len() - prompt});
    json!({"choices": [{"text": "", "logprobs": logprobs}], "usage": usage})
}
