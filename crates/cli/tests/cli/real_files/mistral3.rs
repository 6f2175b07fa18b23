//! GGUF files of the architecture `mistral3`, against llama.cpp.

use std::fs;

use bloomery_checkpoint::Model;
use serde_json::json;

use crate::support::{Scratch, bloomery, fixture, read_json};

#[test]
fn ids_and_logits_are_llama_cpps_in_the_file_and_in_its_folder() {
    let (gguf, folder) = (fixture("gguf/mistral3.gguf"), Scratch::new());
    bloomery!("convert", gguf, folder, "--to=dense").exits(0);
    let config = read_json(&folder.file("config.json"));
    assert_eq!(json!([config["model_type"], config["sliding_window"]]), json!(["mistral", null]));
    let expected = read_json(&fixture("gguf/mistral3.json"));
    for path in [gguf, folder.file("")] {
        bloomery!("diff", fixture("gguf/mistral3.trace.safetensors"), path).exits(0);
        let tokenizer = Model::open(&path).unwrap().tokenizer().unwrap().unwrap();
        let ids = tokenizer.encode(expected["prompt"].as_str().unwrap()).unwrap();
        assert_eq!(json!(ids), expected["ids"]);
    }
}

#[test]
fn a_scale_on_late_queries_makes_it_ministral_3_if_the_context_reaches_it() {
    const KEY: &[u8] = b"mistral3.context_length";
    let (mut bytes, scratch) = (fs::read(fixture("gguf/mistral3.gguf")).unwrap(), Scratch::new());
    // The value follows the key and its four bytes of type.
    let at = bytes.windows(KEY.len()).position(|window| window == KEY).unwrap() + KEY.len() + 4;
    bytes[at..at + 4].copy_from_slice(&257u32.to_le_bytes());
    fs::write(scratch.path("m.gguf"), bytes).unwrap();
    let model = Model::open(&scratch.path("m.gguf")).unwrap();
    assert_eq!(model.naming.model_type(), "ministral3");
    assert_eq!(model.settings.attention().temperature.unwrap().to_string(), "beta 0.1 past 256");
}
