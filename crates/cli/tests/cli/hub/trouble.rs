//! Servers that are busy, that keep breaking off, or that will not serve a file over HTTP.

use super::Hub;
use super::server::{Reply, Request};

#[test]
fn a_server_that_keeps_breaking_off_is_asked_a_bounded_number_of_times() {
    for (resumes, requests) in [(false, 6), (true, 41)] {
        let mut sent = 0;
        let hub = Hub::start(move |request| {
            if !request.is_for_weights() {
                return request.answer();
            }
            // Each attempt gets further than the last.
            sent += 10;
            let whole = Request { headers: Default::default(), ..request.clone() };
            Reply { cut: Some(sent), ..if resumes { request.answer() } else { whole.answer() } }
        });
        hub.run("tiny/llama").refuses(&["model.safetensors broke off"]);
        assert_eq!(hub.starts().len(), requests);
    }
}

#[test]
fn a_rate_limit_is_waited_for_unless_it_is_too_long_or_the_cache_can_answer() {
    let mut waits = vec![Some(200), None, Some(0), Some(3600)];
    let hub =
        Hub::start(move |request| match request.path.starts_with("/api/").then(|| waits.pop()) {
            Some(Some(Some(wait))) => {
                Reply::new(429).with("RateLimit", format!("\"api\";r=0;t={wait}"))
            }
            _ => request.answer(),
        });
    hub.run("tiny/llama").refuses(&["429", "try again in 3601 seconds"]);
    assert!(hub.run("tiny/llama").exits(0).stderr.contains("waiting 1 s"));
    assert!(!hub.run("tiny/llama").exits(0).stderr.contains("waiting"));
}

#[test]
fn a_file_that_only_xet_serves_is_named() {
    for (name, value) in [("X-Xet-Hash", "ab".repeat(32)), ("X-Linked-Size", "50000000001".into())]
    {
        let hub = Hub::start(move |request| match request.path.as_str() {
            "/bridge" => Reply::new(400),
            _ if request.is_for_weights() => {
                Reply::new(302).with("Location", "/bridge").with(name, &value)
            }
            _ => request.answer(),
        });
        hub.run("tiny/llama").refuses(&[
            "model.safetensors",
            "needs Xet",
            "hf download tiny/llama",
        ]);
    }
}
