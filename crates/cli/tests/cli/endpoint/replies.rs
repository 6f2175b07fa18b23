//! Verdicts on a server's replies, and the file that keeps them.

use std::fs;

use serde_json::json;

use super::server::{PROMPT, Server, completion, echo, echo_with_names, prompt_argument, send};
use super::{Recorded, only_cause};
use crate::support::{Scratch, bloomery, fixture, ids_argument, read_json};

#[test]
fn a_healthy_server_agrees_and_says_what_that_leaves_open() {
    let server = Server::healthy();
    let run = bloomery!("diff", fixture("llama"), server.url, prompt_argument()).exits(0);
    assert!(run.stdout.starts_with("AGREE in part: untested: small-faults"), "{}", run.stdout);
    assert!(run.stdout.contains("`bloomery diff MODEL -- COMMAND`"), "{}", run.stdout);
    assert!(run.stderr.contains("5 requests, with about"), "{}", run.stderr);
}

#[test]
fn a_setting_that_the_server_lacks_is_named_in_the_first_line() {
    let server = Server::healthy();
    let model = Scratch::copy_of("llama")
        .with_config(|config| config["rope_parameters"]["rope_theta"] = json!(5000.0));
    let run = bloomery!("diff", model, server.url, prompt_argument()).exits(1);
    let expected = "DIVERGE: the server's rope theta is 100000, the model's 5000; with that change";
    assert!(run.stdout.starts_with(expected), "{}", run.stdout);
}

#[test]
fn saved_replies_give_the_same_report_with_no_server() {
    let (server, scratch) = (Server::healthy(), Scratch::new());
    let (model, file) = (fixture("llama"), scratch.path("replies.json"));
    let live = bloomery!("diff", model, server.url, prompt_argument(), "--json", "--save", file);
    let sent = server.requests().len();
    assert_eq!(bloomery!("diff", model, file, "--json").exits(0).json(), live.exits(0).json());
    assert_eq!(server.requests().len(), sent);

    let mut newer = read_json(&file);
    newer["bloomery_replies"] = json!(2);
    fs::write(&file, newer.to_string()).unwrap();
    bloomery!("diff", model, file).refuses(&["format 2", "upgrade"]);
    bloomery!("diff", model, server.url, "--save", file).refuses(&["exists and is not"]);
}

#[test]
fn replies_in_format_1_still_open() {
    let replies = fixture("stored/v1/replies.json");
    bloomery!("diff", fixture("llama"), replies).exits(0);
}

#[test]
fn an_echoed_prompt_is_judged_and_shows_a_doubled_bos() {
    let report = |with_bos: bool| {
        let server = Server::start(move |request, _, stream| {
            let is_known = request.body["prompt"].is_array() || request.body["max_tokens"] == 3;
            let reply = if is_known { echo(PROMPT) } else { json!({"choices": [{"text": ""}]}) };
            send(stream, "200 OK", reply);
        });
        let sent = &Recorded::of("llama").ids[usize::from(!with_bos)..PROMPT];
        bloomery!("diff", fixture("llama"), server.url, ids_argument(sent), "--json").json()
    };
    let whole = report(true);
    assert_eq!((&whole["verdict"], &whole["tokens"]), (&json!("agree"), &json!(20)));
    assert_eq!(only_cause(&report(false)).0, "token-ids");
}

#[test]
fn parts_of_characters_that_sglang_writes_as_latin_1_are_not_taken_for_characters() {
    let tokenizer = read_json(&fixture("llama/tokenizer.json"));
    let vocabulary = tokenizer["model"]["vocab"].as_object().unwrap();
    // GPT-2's alphabet: the bytes that do not print follow U+00FF, in their order.
    let hidden = Vec::from_iter((0..=0x20).chain(0x7f..=0xa0).chain([0xad]));
    let byte = |own: char| u8::try_from(own).unwrap_or_else(|_| hidden[own as usize - 0x100]);
    let name = |id: usize| match vocabulary.iter().find(|(_, own)| **own == id) {
        Some((piece, _)) => String::from_utf8(piece.chars().map(byte).collect())
            .unwrap_or_else(|_| piece.chars().map(byte).map(char::from).collect()),
        None => format!("token_id:{id}"),
    };
    let ids = Recorded::of("llama").ids;
    let mut reply = echo_with_names(ids.len(), name);
    // The vocabulary has both "é" and the byte E9, and the prompt has the former.
    let part = vocabulary["é"].as_u64().unwrap() as usize;
    for at in 1..ids.len() {
        reply["choices"][0]["logprobs"]["top_logprobs"][at][name(part)] =
            json!(Recorded::of("llama").logprobs(at, 1.0)[part]);
    }
    let server = Server::start(move |request, _, stream| {
        let is_known = request.body["prompt"].is_array() || request.body["max_tokens"] == 3;
        send(
            stream,
            "200 OK",
            if is_known { reply.clone() } else { json!({"choices": [{"text": ""}]}) },
        );
    });
    let run =
        bloomery!("diff", fixture("llama"), server.url, ids_argument(&ids), "--strict", "--json");
    assert_eq!(run.exits(0).json()["tokens"], ids.len() - 1);
}

#[test]
fn a_page_shows_a_servers_finding_and_its_stages() {
    let server = Server::healthy();
    let model = Scratch::copy_of("llama").with_config(|config| config["rms_norm_eps"] = json!(0.1));
    let replies = model.path("replies.json");
    bloomery!("diff", model, server.url, prompt_argument(), "--save", replies).exits(1);
    let (page, report) = crate::html::page(&model, replies);
    assert_eq!(only_cause(&report).0, "norm-eps");
    assert!(!page.contains("id=\"chart\""));
}

#[test]
fn noise_passes_for_quantization_only_where_that_is_allowed() {
    let server =
        Server::start(|request, _, stream| send(stream, "200 OK", completion(request, 0.5)));
    let diff = |flag: &str| {
        bloomery!("diff", fixture("llama"), server.url, prompt_argument(), "--json", flag)
    };
    let report = diff("--threads=1").exits(0).json();
    assert_eq!(report["healthy"][0]["id"], "quantized-weights");
    assert!(report["healthy"][0]["detail"].as_str().unwrap().contains("bits"));
    assert_eq!(only_cause(&diff("--strict").exits(1).json()).0, "reduced-precision");
}

#[test]
fn log_probabilities_that_are_not_numbers_diverge() {
    let server =
        Server::start(|request, _, stream| send(stream, "200 OK", completion(request, f64::NAN)));
    let run = bloomery!("diff", fixture("llama"), server.url, prompt_argument()).exits(1);
    assert!(run.stdout.contains("not numbers"), "{}", run.stdout);
}

#[test]
fn ids_beyond_the_vocabulary_are_another_models() {
    let server = Server::start(|request, _, stream| {
        send(
            stream,
            "200 OK",
            completion(request, 0.0).to_string().replace("\"id\":", "\"id\":900"),
        );
    });
    let run = bloomery!("diff", fixture("llama"), server.url, prompt_argument()).exits(1);
    assert!(run.stdout.contains("serves another model"), "{}", run.stdout);
}

#[test]
fn a_stop_token_that_is_passed_over_among_others_is_a_penaltys_doing() {
    // The trace's tokens are not greedy, so every position passes over its likeliest.
    let likeliest = Recorded::of("llama").top(PROMPT)[0].0;
    let model = Scratch::copy_of("llama")
        .with_json("generation_config.json", |config| config["eos_token_id"] = json!(likeliest));
    let server = Server::healthy();
    let report = bloomery!("diff", model, server.url, prompt_argument(), "--json").exits(0).json();
    assert!(report["notes"].to_string().contains("a penalty"), "{report}");
}

#[test]
fn a_reply_to_the_given_prompt_that_cannot_be_read_is_no_agreement() {
    let scratch = Scratch::new();
    let replies = scratch.path("replies.json");
    let mut saved = read_json(&fixture("stored/v1/replies.json"));
    saved["exchanges"][0]["reply"]["choices"][0] = json!({"message": {"content": ""}});
    fs::write(&replies, saved.to_string()).unwrap();
    bloomery!("diff", fixture("llama"), replies).refuses(&["the given prompt"]);
}
