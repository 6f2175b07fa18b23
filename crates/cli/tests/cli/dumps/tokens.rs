//! The ids of a dump: its own, given or recovered.

use super::{agrees, diagnosis, diff, dump, halved, llama, mentions, prompt};
use crate::support::{Scratch, Stored, edit_tensors, ids_argument, trace_of};

const WRONG_IDS: [&str; 2] = ["input_ids", "token-ids"];
const WHOLE_PROMPT: [&str; 6] = [
    "llama-cpp/f16.session",
    "llama-cpp/generated.session",
    "llama-cpp/slot.bin",
    "llama-cpp/llamacpp-llama.bin",
    "edgellm.safetensors",
    "vllm.safetensors",
];

/// Edge-LLM's dump, with `edit` applied to the rows of layer 0's first head of V and its second.
fn with_values(scratch: &Scratch, edit: impl Fn(&mut [f32])) -> std::path::PathBuf {
    edit_tensors(&dump("edgellm.safetensors"), &scratch.path("dump"), |tensors| {
        let kv: &mut Stored = tensors.get_mut("round_2.layer_0.kv").unwrap();
        let mut values = kv.floats();
        let head = values.len() / 4;
        values.chunks_mut(head).skip(2).for_each(edit);
        kv.set_floats(kv.dtype, &values);
    });
    scratch.path("dump")
}

#[test]
fn the_prompt_agrees_with_a_dump_that_stops_short_of_it_or_goes_on() {
    for name in WHOLE_PROMPT {
        agrees(diff!(llama(), dump(name), "--prompt", prompt().0));
    }
    let report =
        agrees(diff!(llama(), dump("llama-cpp/generated.session"), "--prompt", prompt().0));
    mentions(&report, "notes", "continues after the prompt");
}

#[test]
fn a_bos_that_the_prompt_lacks_is_the_one_finding() {
    for name in WHOLE_PROMPT {
        let run = diff!(llama(), dump(name), ids_argument(&prompt().1[1..]));
        mentions(&run.json(), "findings", "the engine adds a first token");
        assert_eq!(diagnosis(run), WRONG_IDS, "{name}");
    }
}

#[test]
fn any_other_token_is_a_finding_and_so_is_a_cut_prompt() {
    let (mut other, mut longer) = (prompt().1, prompt().1);
    other[7] = 42;
    longer.extend([42, 43]);
    for name in WHOLE_PROMPT {
        for ids in [&other, &longer] {
            assert_eq!(
                diagnosis(diff!(llama(), dump(name), ids_argument(ids))),
                WRONG_IDS,
                "{name}"
            );
        }
    }
    assert_eq!(
        diagnosis(diff!(llama(), dump("polygraphy.json"), "--ids=276,257,42,261")),
        WRONG_IDS
    );
}

#[test]
fn other_ids_than_the_reference_traces_are_the_one_finding() {
    let scratch = Scratch::new();
    let trace = scratch.path("trace");
    edit_tensors(&trace_of("llama"), &trace, |tensors| {
        tensors.get_mut("input_ids").unwrap().data[8 * 5] ^= 1
    });
    for name in WHOLE_PROMPT {
        let run = diff!(trace, dump(name), "--model", llama());
        mentions(
            &run.json(),
            "findings",
            "21 ids and the engine 21"
                .replace("21", if name.ends_with("f16.session") { "20" } else { "21" })
                .as_str(),
        );
        assert_eq!(diagnosis(run), WRONG_IDS, "{name}");
    }
}

#[test]
fn recovered_ids_are_shown() {
    mentions(&agrees(diff!(llama(), dump("edgellm.safetensors"))), "notes", &prompt().0);
    mentions(
        &agrees(diff!(llama(), dump("trtexec"))),
        "notes",
        "recovered from `model.layers.0.self_attn.v_proj`",
    );
}

#[test]
fn ids_are_recovered_through_a_wrong_gain() {
    let run = diff!(halved("model.layers.0.self_attn.v_proj"), dump("edgellm.safetensors"));
    assert_eq!(run.findings(), ["model.layers.0.self_attn.v_cache"]);
}

#[test]
fn ids_are_not_guessed_from_broken_values() {
    let scratch = Scratch::new();
    let broken = with_values(&scratch, |head| head.chunks_mut(16).for_each(<[f32]>::reverse));
    diff!(llama(), broken).refuses(&["no token ids", "row 0", "--prompt"]);
    diff!(llama(), broken, "--ids=1,2").refuses(&["21 tokens where 2 were expected"]);
    assert_eq!(
        diff!(llama(), broken, "--prompt", prompt().0).findings()[0],
        "model.layers.0.self_attn.v_cache"
    );
}

#[test]
fn rows_in_each_others_slots_are_blamed_on_the_cache() {
    let scratch = Scratch::new();
    let moved = with_values(&scratch, |head| head[32..64].rotate_left(16));
    assert_eq!(
        diff!(llama(), moved, "--prompt", prompt().0).findings()[0],
        "model.layers.0.self_attn.v_cache"
    );
}

#[test]
fn with_no_model_the_other_sides_ids_are_taken_if_there_are_as_many() {
    mentions(
        &agrees(diff!(trace_of("llama"), dump("edgellm.safetensors"))),
        "notes",
        "is assumed to have run",
    );
    diff!(trace_of("llama"), dump("polygraphy.json")).refuses(&["4 tokens where 21 were expected"]);
}
