//! What the cache keeps, reuses and refuses, and where it is.

use std::fs;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::server::{COMMIT, Reply, Request, Server};
use super::{Hub, TOKEN, weights};
use crate::support::run;

const CARD: &str = "hello\n";
/// From `git hash-object`.
const CARD_HASH: &str = "ce013625030ba8dba906f756967f9e9ca394464a";
const PAGE: &str = "\n<!DOCTYPE html><title>Sign in</title>";

/// A healthy hub's answer, at `commit` and with a README.md that `card` gives.
fn with_card(request: &Request, commit: &str, card: Reply) -> Reply {
    let mut reply = request.answer();
    if request.path.starts_with("/api/") {
        let mut listing: Value = serde_json::from_slice(&reply.body).unwrap();
        listing["siblings"].as_array_mut().unwrap().push(json!({"rfilename": "README.md"}));
        listing["sha"] = commit.into();
        reply.body = listing.to_string().into();
    }
    if request.path.ends_with("README.md") { card } else { reply }
}

fn body(text: &str) -> Reply {
    Reply { body: text.into(), ..Reply::new(200) }
}

#[test]
fn a_new_commit_downloads_only_what_it_changed() {
    for answers_head in [true, false] {
        let store = Server::start(Request::answer);
        let (elsewhere, mut commit) = (store.endpoint.clone(), 0);
        let hub = Hub::start(move |request| {
            commit += usize::from(request.path.starts_with("/api/"));
            match request.is_for_weights() {
                _ if request.is_head && !answers_head => Reply::new(405),
                true => Reply::new(302)
                    .with("Location", format!("{elsewhere}{}", request.path))
                    .with("X-Linked-Size", weights().len())
                    .with(
                        "X-Linked-Etag",
                        format!("\"{}\"", hex::encode(Sha256::digest(weights()))),
                    ),
                false => with_card(request, &format!("abc{commit}"), body(&commit.to_string())),
            }
        });
        assert_eq!(hub.run("tiny/llama").exits(0).stdout, hub.run("tiny/llama").exits(0).stdout);
        assert_eq!(store.take_requests().len(), 1);
        let cache = hub.home.file("hub/models--tiny--llama");
        assert_eq!(fs::read_to_string(cache.join("snapshots/abc2/README.md")).unwrap(), "2");
        assert!(
            !format!("{:?}", Vec::from_iter(fs::read_dir(cache.join("blobs")).unwrap()))
                .contains("incomplete")
        );
    }
}

#[test]
fn a_small_file_must_have_its_git_hash() {
    for header in ["ETag", "X-Linked-Etag"] {
        let mut cards = vec![CARD, "hullo\n"];
        let hub = Hub::start(move |request| {
            let text = request.path.ends_with(".md").then(|| cards.pop()).flatten();
            let card = body(text.unwrap_or_default()).with(header, format!("W/\"{CARD_HASH}\""));
            with_card(request, COMMIT, card)
        });
        hub.run("tiny/llama").refuses(&["README.md arrived damaged"]);
        hub.run("tiny/llama").exits(0);
        let blob = hub.home.file("hub/models--tiny--llama/blobs").join(CARD_HASH);
        assert_eq!(fs::read_to_string(blob).unwrap(), CARD);
    }
}

#[test]
fn a_proxys_page_is_not_cached_and_one_that_was_is_fetched_again() {
    let mut pages = vec![PAGE, "Access denied by policy", r#"{"error":"blocked"}"#];
    let hub = Hub::start(move |request| {
        let page = request.path.ends_with("/config.json").then(|| pages.pop()).flatten();
        page.map_or_else(|| request.answer(), body)
    });
    for _ in 0..3 {
        hub.run("tiny/llama").refuses(&["a web page arrived in place of config.json", "proxy"]);
    }
    hub.run("tiny/llama").exits(0);
    let cached = format!("hub/models--tiny--llama/snapshots/{COMMIT}/config.json");
    fs::write(hub.home.file(&cached), PAGE).unwrap();
    hub.run("tiny/llama").exits(0);
}

#[test]
fn paths_are_expanded_as_huggingface_hub_does() {
    let hub = Hub::start(Request::answer);
    for (variable, value, cache) in [
        ("HF_HOME", "~/a", "home/a/hub"),
        ("HF_HUB_CACHE", "$HOME/b", "home/b"),
        ("HUGGINGFACE_HUB_CACHE", "${HOME}/c", "home/c"),
        ("XDG_CACHE_HOME", "~/d", "home/d/huggingface/hub"),
    ] {
        let mut command = hub.command(&["run", "tiny/llama", "--ids=1", "-n0"]);
        run(command.env_remove("HF_HOME").env("HOME", hub.home.path("home")).env(variable, value))
            .exits(0);
        assert!(hub.home.path(cache).join("models--tiny--llama/refs/main").exists(), "{variable}");
    }
    assert_eq!(hub.home.entries(), ["home"]);
}

#[test]
fn the_older_variables_count_unless_a_newer_one_is_set() {
    let hub = Hub::start(|request| match request.headers.get("authorization") {
        Some(token) if token.ends_with(TOKEN) => request.answer(),
        _ => Reply::new(401),
    });
    let with = |variables: &[(&str, &str)]| {
        let mut command = hub.command(&["run", "tiny/llama", "--ids=1", "-n0"]);
        run(command.env("HUGGING_FACE_HUB_TOKEN", TOKEN).envs(variables.iter().copied()))
    };
    with(&[("TRANSFORMERS_OFFLINE", "1")]).refuses(&["unset TRANSFORMERS_OFFLINE"]);
    with(&[("HF_TOKEN", "another")]).refuses(&["401"]);
    with(&[("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")]).refuses(&["no token was sent"]);
    with(&[("TRANSFORMERS_OFFLINE", "1"), ("HF_HUB_OFFLINE", "0")]).exits(0);
}
