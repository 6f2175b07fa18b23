//! Servers that refuse, stall or babble, and where the key goes.

use std::io::Write;
use std::net::TcpListener;
use std::time::{Duration, Instant};

use serde_json::json;

use super::server::{Server, completion, prompt_argument, send};
use crate::support::{Run, Scratch, bloomery, command, fixture, run};

const KEY: &str = "sk-a-key-for-tests";

fn diff_with_key(url: &str, more: &[&str]) -> Run {
    let mut diff = command(&["diff".as_ref(), fixture("llama").as_ref(), url.as_ref()]);
    run(diff.arg(prompt_argument()).args(more).env("OPENAI_API_KEY", KEY))
}

fn answering(status: &'static str, body: &'static str) -> Run {
    diff_with_key(&Server::start(move |_, _, stream| send(stream, status, body)).url, &[])
}

#[test]
fn the_key_goes_to_the_server_and_into_no_output() {
    let scratch = Scratch::new();
    let server = Server::start(|request, _, stream| {
        let mut reply = completion(request, 0.0);
        reply["choices"][0]["debug"] = json!(request.headers);
        send(stream, "200 OK", reply);
    });
    let file = scratch.path("replies.json");
    let done = diff_with_key(&server.url, &["--save", file.to_str().unwrap()]).exits(0);
    assert!(server.requests().iter().all(|request| request.headers.contains(KEY)));
    let written = [done.stdout, done.stderr, std::fs::read_to_string(file).unwrap()];
    assert!(written.iter().all(|text| !text.contains(KEY)));

    let quoting =
        answering("401 Unauthorized", r#"{"error": {"message": "bad key sk-a-key-for-tests"}}"#);
    assert!(!quoting.refuses(&["401", "bad key", "check OPENAI_API_KEY"]).stderr.contains(KEY));
    let in_url = diff_with_key(&server.url.replace("://", "://me:hunter2@"), &[]);
    assert!(!in_url.refuses(&["password"]).stderr.contains("hunter2"));
}

#[test]
fn neither_a_redirect_nor_a_proxy_gets_a_request() {
    let other = Server::healthy();
    let elsewhere = format!("307 Temporary Redirect\r\nLocation: {}/completions", other.url);
    let server = Server::start(move |_, _, stream| send(stream, &elsewhere, ""));
    diff_with_key(&server.url, &[]).refuses(&["redirect is not followed"]);

    let (server, proxy) = (Server::healthy(), other.url.replace("/v1", ""));
    let mut diff = command(&["diff".as_ref(), fixture("llama").as_ref(), server.url.as_ref()]);
    run(diff.arg(prompt_argument()).env("ALL_PROXY", &proxy).env("HTTP_PROXY", &proxy)).exits(0);
    assert!(other.requests().is_empty());
}

#[test]
fn a_rate_limit_is_waited_out_unless_it_is_long() {
    let server = Server::start(|request, count, stream| match count {
        1 => send(stream, "429 Too Many Requests\r\nRetry-After: 2", "{}"),
        _ => send(stream, "200 OK", completion(request, 0.0)),
    });
    let started = Instant::now();
    assert!(diff_with_key(&server.url, &[]).exits(0).stderr.contains("waiting 2 s"));
    assert!(started.elapsed() >= Duration::from_secs(2));
    answering("429 Too Many Requests\r\nRetry-After: 3600", "quota").refuses(&["429", "later"]);
}

#[test]
fn each_bad_reply_has_its_message() {
    answering("200 OK", "<html>Welcome</html>").refuses(&["not a JSON object", "Welcome"]);
    answering("200 OK", r#"{"choices": []}"#).refuses(&["malformed completion"]);
    answering("200 OK", r#"{"error": "out of memory"}"#).refuses(&["out of memory"]);
    answering("200 OK", r#"{"choices": [{"text": ""}]}"#).refuses(&["no token"]);
    answering("404 Not Found", r#"{"detail": "no such model"}"#)
        .refuses(&["no such model", "--served-model"]);
    answering("500 Internal Server Error", "").refuses(&["500"]);
    diff_with_key(&Server::start(|_, _, _| {}).url, &[]).refuses(&["closes the connection"]);
}

#[test]
fn a_reply_that_stalls_or_never_ends_is_cut_off() {
    let stalling = Server::start(|_, _, _| std::thread::sleep(Duration::from_secs(30)));
    diff_with_key(&stalling.url, &["--timeout=1"]).refuses(&["in 1 s", "--timeout"]);
    let endless = Server::start(|_, _, stream| {
        send(stream, "200 OK", "[");
        while stream.write_all(&[b' '; 1 << 16]).is_ok() {}
    });
    diff_with_key(&endless.url, &[]).refuses(&["a reply of over"]);
}

#[test]
fn a_server_that_is_not_there_and_flags_that_do_not_fit_are_refused() {
    let closed = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let (url, model) = (format!("http://{closed}"), fixture("llama"));
    bloomery!("diff", model, url).refuses(&["cannot be reached"]);
    bloomery!("diff", url, model).refuses(&["cannot be REF"]);
    bloomery!("diff", fixture("llama-dynamic"), url).refuses(&["no tokenizer"]);
    bloomery!("diff", model, url, "--model", model).refuses(&["as REF"]);
    bloomery!("diff", model, model, "--served-model=x").refuses(&["for a server"]);
    bloomery!("bisect", model, url).refuses(&["`command`"]);
}
