//! The proof of generated tokens. What is right comes from transformers.

use serde_json::Value;

use crate::bisect::engine::Bench;
use crate::support::{Run, Scratch, bloomery, fixture, read_json};

fn transformers() -> (Value, Vec<u64>) {
    let text = read_json(&fixture("llama.expect/text.json"));
    let greedy = text["greedy"].as_array().unwrap().iter().map(|id| id.as_u64().unwrap()).collect();
    (text, greedy)
}

/// Checks an engine with right tensors, which prints `reply`.
fn replying(prints: &str, reply: &str, keys: &str) -> Run {
    let generate = format!("generate = {{ command = ['cat', 'reply'], prints = '{prints}' }}");
    let keys = format!("ids = {}\n{keys}", transformers().0["ids"]);
    let bench = Bench::scripted("cp right \"$1\"", &generate).with_keys(&keys);
    bench.write("reply", reply);
    bench.check()
}

/// `llama`, in which the token 0 has the logit of `token` times `gain`.
pub fn with_token_0_like(token: u64, gain: f32) -> Scratch {
    Scratch::copy_of("llama").with_weights(|weights| {
        let head = weights.get_mut("lm_head.weight").unwrap();
        let (values, width) = (head.floats(), head.shape[1]);
        head.edit(|at, x| if at < width { gain * values[token as usize * width + at] } else { x });
    })
}

#[test]
fn ids_are_held_to_the_expected_tokens_or_else_to_the_model() {
    let (_, greedy) = transformers();
    let mut wrong = greedy.clone();
    wrong[5] = 7;
    for keys in [format!("tokens = {greedy:?}"), "max_new_tokens = 12".into()] {
        let says = |ids: &[u64], status, words| {
            let text = replying("ids", &format!("{ids:?}"), &keys).exits(status).stdout;
            assert!(text.contains(words), "{text}");
        };
        says(&greedy, 0, "12 tokens as");
        says(&wrong, 1, "at token 6 the engine gives 7");
        says(&greedy[..3], 1, "at token 4 the engine stops");
        says(&[], 1, "at token 1 the engine stops");
    }
    assert!(replying("ids", "loading...", "").exits(2).stdout.contains("expected a token id"));
    replying("ids", &format!("{greedy:?}"), &format!("tokens = {wrong:?}")).exits(1);
}

#[test]
fn text_is_followed_token_by_token() {
    let (text, greedy) = transformers();
    let right = text["greedy_text"].as_str().unwrap();
    let cut: String = right.chars().take(right.chars().count() / 2).collect();
    for keys in [format!("tokens = {greedy:?}"), "max_new_tokens = 12".into()] {
        replying("text", &format!("{right}\n\n"), &keys).exits(0);
        for wrong in [&format!("{cut}nonsense"), &cut, ""] {
            replying("text", wrong, &keys).exits(1);
        }
    }
}

#[test]
fn a_near_tie_is_excused_and_what_follows_it_is_still_checked() {
    let (text, greedy) = transformers();
    let mut prompt = text["ids"].as_array().unwrap().clone();
    prompt.push(0.into());
    for (gain, tail, status) in [(1.0, None, 0), (1.0, Some("7,7,7"), 1), (0.8, None, 1)] {
        let model = with_token_0_like(greedy[0], gain);
        let after = bloomery!("run", model, crate::support::ids_argument(&prompt), "-n3", "--json")
            .exits(0)
            .json();
        let reply = format!("0,{}", tail.map_or(after["ids"].to_string(), String::from));
        let bench = Bench::of(&format!(
            "format = 1\nreference = {:?}\nids = {}\ntokens = {:?}\n[engine]\n\
             command = ['{{bloomery}}', 'run', '{{reference}}', '--ids={{ids}}', '-n0', '--trace={{dump}}']\n\
             generate = {{ command = ['echo', '{reply}'], prints = 'ids' }}",
            model.file(""),
            text["ids"],
            &greedy[..4],
        ));
        let line = bench.check().exits(status).stdout;
        assert_eq!(line.contains("1 near tie"), status == 0, "{line}");
    }
}
