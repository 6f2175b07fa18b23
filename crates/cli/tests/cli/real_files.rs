//! Checkpoints as people really have them. Each must give the clean file's result, or a refusal
//! that says what is wrong.

mod configs;
mod files;
mod mistral3;
mod published;
mod quantization;
mod recent;
mod templates;
mod tokenizers;
mod vocab_files;

use std::ffi::OsStr;
use std::mem;

use crate::support::{Scratch, Stored, bloomery, fixture, read_tensors};

/// The logits for a few ids, and what was said on the way.
#[track_caller]
fn logits(model: impl AsRef<OsStr>) -> (Vec<u8>, String) {
    let scratch = Scratch::new();
    let trace = scratch.path("trace");
    let run = bloomery!("run", model, "--ids=1,5,9,2,30,7,7,41,3,8,20,6", "-n0", "--trace", trace);
    let said = run.exits(0).stderr;
    (read_tensors(&trace).remove("lm_head").unwrap().data, said)
}

/// `model` must give the logits of `clean` to the bit, and say each of `words`.
#[track_caller]
fn same_as(model: &Scratch, clean: impl AsRef<OsStr>, words: &[&str]) -> String {
    let (found, said) = logits(model);
    assert!(found == logits(clean).0, "the logits differ: {said}");
    words.iter().for_each(|word| assert!(said.contains(word), "`{word}` is not in: {said}"));
    said
}

#[track_caller]
fn reads_as(model: &Scratch, name: &str, words: &[&str]) {
    let said = same_as(model, fixture(name), words);
    assert!(!words.is_empty() || !said.contains("warning"), "{said}");
}

#[track_caller]
fn is_refused(model: &Scratch, words: &[&str]) {
    bloomery!("run", model, "--ids=1,2", "-n0").refuses(words);
}

fn renamed(name: &str, rename: impl Fn(&str) -> String) -> Scratch {
    Scratch::copy_of(name).with_weights(|tensors| {
        *tensors = mem::take(tensors).into_iter().map(|(name, t)| (rename(&name), t)).collect();
    })
}

fn one_float() -> Stored {
    Stored { dtype: safetensors::Dtype::F32, shape: vec![1], data: 0.5f32.to_le_bytes().into() }
}

fn remove(object: &mut serde_json::Value, key: &str) -> serde_json::Value {
    object.as_object_mut().unwrap().shift_remove(key).unwrap()
}
