//! Files that are cut off, damaged or of an unknown version. The sweeps call the library, as they
//! try thousands.

use std::fs;
use std::path::Path;

use bloomery_checkpoint::Silent;
use bloomery_verify::internal::Subject;
use bloomery_verify::{Extras, Request, Sides};

use super::{diff, dump, llama};
use crate::support::{Run, Scratch};

const ARRAY: &str = "trtexec/0000__model_layers.0_self_attn_v_proj_MatMul_output_0_to_float.npy";
const FILES: [&str; 10] = [
    "llama-cpp/f16.session",
    "llama-cpp/slot.bin",
    "llama-cpp/gemma3-q8_0-cache.session",
    "edgellm.safetensors",
    "polygraphy.json",
    ARRAY,
    "numpy.npz",
    "own-names.npz",
    "vllm.safetensors",
    "sglang/TP0_PP0_Rank0_pid1/Pass00001.pt",
];
const TRIALS: usize = 200;

fn edited(name: &str, edit: impl FnOnce(&mut Vec<u8>)) -> Run {
    let (scratch, mut bytes) = (Scratch::new(), fs::read(dump(name)).unwrap());
    edit(&mut bytes);
    fs::write(Path::new(&scratch), bytes).unwrap();
    diff!(llama(), scratch)
}

fn replace(bytes: &mut [u8], old: &str, new: &str) {
    let at = bytes.windows(old.len()).position(|found| found == old.as_bytes()).unwrap();
    bytes[at..at + new.len()].copy_from_slice(new.as_bytes());
}

#[test]
fn an_unknown_version_is_refused_by_name() {
    edited("llama-cpp/f16.session", |bytes| bytes[4] = 12)
        .refuses(&["llama.cpp session file of version 12", "9 to 11"]);
    edited("llama-cpp/slot.bin", |bytes| bytes[4] = 1)
        .refuses(&["llama.cpp slot file of version 1", "2 to 4"]);
    edited(ARRAY, |bytes| bytes[6] = 4).refuses(&[".npy version 4.0"]);
    edited("llama-cpp/f16.session", |bytes| replace(bytes, "llama", "mamba"))
        .refuses(&["architecture \"mamba\""]);
}

#[test]
fn absurd_sizes_are_refused_before_anything_is_allocated() {
    edited("llama-cpp/f16.session", |bytes| bytes[8..12].fill(0xff))
        .refuses(&["at byte 12", "damaged"]);
    edited(ARRAY, |bytes| replace(bytes, "(1, 4, 32, ), }", "(99999999999,)}"))
        .refuses(&["[99999999999]"]);
    edited(ARRAY, |bytes| bytes[6..12].copy_from_slice(&[2, 0, 255, 255, 255, 255]))
        .refuses(&["header of 4294967295 bytes"]);
    edited("own-names.npz", |bytes| {
        // The size that the central directory gives for the first member.
        let entry = bytes.windows(4).position(|found| found == b"PK\x01\x02").unwrap();
        bytes[entry + 24..entry + 28].fill(0x7f);
    })
    .refuses(&["would inflate"]);
    edited("polygraphy.json", |bytes| *bytes = [&b"{\"a\":"[..], &[b'['; 500_000]].concat())
        .refuses(&["damaged"]);
}

#[test]
fn other_files_are_called_what_they_are() {
    edited("polygraphy.json", |bytes| *bytes = b"{\"model_type\": \"llama\"}".into())
        .refuses(&["not Polygraphy's results"]);
    edited(ARRAY, |bytes| *bytes = "Some notes, not a dump.\n".repeat(20).into())
        .refuses(&["not a trace, a model or a known dump"]);
    edited(ARRAY, Vec::clear).refuses(&["0 bytes"]);
}

#[test]
fn a_file_that_is_cut_off_anywhere_is_refused() {
    let (scratch, rng) = (Scratch::new(), &mut fastrand::Rng::with_seed(1));
    for name in FILES {
        let bytes = fs::read(dump(name)).unwrap();
        for length in (0..32).chain((0..TRIALS).map(|_| rng.usize(..bytes.len() - 1))) {
            fs::write(Path::new(&scratch), &bytes[..length]).unwrap();
            assert!(Subject::open(Path::new(&scratch), &Silent).is_err(), "{name} at {length}");
        }
    }
}

#[test]
fn a_damaged_file_gives_a_report_or_an_error_and_never_a_panic() {
    let (scratch, rng) = (Scratch::new(), &mut fastrand::Rng::with_seed(2));
    for name in FILES {
        let model = if name.contains("gemma3") { dump("gemma3-wide") } else { llama() };
        let (whole, mut refused) = (fs::read(dump(name)).unwrap(), 0);
        for _ in 0..TRIALS {
            // Headers are at the start, and a zip's directory is at the end.
            let (mut bytes, reach) = (whole.clone(), whole.len().min(1 << rng.usize(5..12)));
            let at = if rng.u8(..4) > 0 {
                rng.usize(..reach)
            } else {
                whole.len() - 1 - rng.usize(..reach)
            };
            bytes[at] = [rng.u8(..), rng.u8(..3), rng.u8(b'0'..=b'9'), 0xff][rng.usize(..4)];
            fs::write(Path::new(&scratch), bytes).unwrap();
            let sides = Sides::open(&model, Path::new(&scratch), &Extras::default(), &Silent);
            refused += usize::from(
                sides.and_then(|sides| sides.diff(&Request::default(), &Silent)).is_err(),
            );
        }
        assert!(refused > TRIALS / 20, "{name}: only {refused} were refused");
    }
}
