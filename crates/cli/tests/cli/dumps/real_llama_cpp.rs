//! Stock llama.cpp, whose programs are in the folder `LLAMA_CPP`, diagnosed from its KV cache alone.
//! It runs the SmolLM2 of `BLOOMERY_SMOLLM2`.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use serde_json::json;

use super::{agrees, copy_folder, diagnosis, diff, mentions, passed};
use crate::support::{Scratch, Tensors, bloomery, edit_tensors, folder_from, run};

const PROMPT: &str = "The harbour froze in 1709, and for eleven weeks no ship could leave.";
const FIRST_KEYS: &str = "model.layers.0.self_attn.k_cache";

struct LlamaCpp {
    programs: PathBuf,
    scratch: Scratch,
}

/// SmolLM2's folder and its GGUF files, which all tests share.
struct SmolLm2 {
    folder: PathBuf,
    f16: PathBuf,
    q8_0: PathBuf,
    q4_0: PathBuf,
}

impl LlamaCpp {
    fn new() -> Self {
        Self { programs: folder_from("LLAMA_CPP"), scratch: Scratch::new() }
    }

    fn with_smollm2() -> (Self, &'static SmolLm2) {
        static MODEL: OnceLock<SmolLm2> = OnceLock::new();
        let (llama, folder) = (Self::new(), folder_from("BLOOMERY_SMOLLM2").join("source"));
        let model = MODEL.get_or_init(|| {
            let file = |kind: &str| {
                Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("smollm2-{kind}.gguf"))
            };
            let f16 = convert(&folder, file("f16"));
            let [q8_0, q4_0] = ["q8_0", "q4_0"].map(|kind| llama.quantize(&f16, kind, file(kind)));
            SmolLm2 { folder, f16, q8_0, q4_0 }
        });
        (llama, model)
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(self.programs.join(program));
        command.stdin(Stdio::null()).env_remove("LLAMA_ATTN_ROT_DISABLE");
        command
    }

    fn quantize(&self, gguf: &Path, kind: &str, out: PathBuf) -> PathBuf {
        run(self.command("llama-quantize").args([gguf, &out]).args([kind, "1"])).exits(0);
        out
    }

    /// The recipe of docs/dumps.md, with `options`.
    fn session(&self, gguf: &Path, options: &str) -> PathBuf {
        self.session_by(self.command("llama-completion"), gguf, options)
    }

    fn session_by(&self, mut command: Command, gguf: &Path, options: &str) -> PathBuf {
        // llama.cpp would load a file that is already there.
        let session = self.scratch.path(&format!("{}.session", self.scratch.entries().len()));
        command.arg("-m").arg(gguf).args(["-p", PROMPT, "--prompt-cache"]).arg(&session);
        let options = format!("-n 1 -no-cnv -t 1 -c 256 --no-warmup {options}");
        run(command.args(options.split_whitespace())).exits(0);
        session
    }
}

fn convert(folder: &Path, gguf: PathBuf) -> PathBuf {
    bloomery!("convert", folder, gguf, "--dtype=f16", "--no-verify", "--force").exits(0);
    gguf
}

#[test]
#[ignore = "needs BLOOMERY_SMOLLM2 and LLAMA_CPP"]
fn healthy_runs_agree_with_the_folder_and_with_their_gguf() {
    let (llama, model) = LlamaCpp::with_smollm2();
    for (gguf, options, healthy) in [
        (&model.f16, "-fa off", "gguf-row-order"),
        (&model.f16, "-fa on", "gguf-row-order"),
        (&model.f16, "-fa on -ctk q8_0 -ctv q8_0", "v_cache in Q8_0, after a Hadamard rotation"),
        (&model.q8_0, "", "Q8_0 projections"),
        (&model.q4_0, "", "Q4_0 projections and a Q8_0 embedding"),
    ] {
        let session = llama.session(gguf, options);
        let report = agrees(diff!(model.folder, session, "--prompt", PROMPT));
        mentions(&report, "healthy", healthy);
        assert_eq!(passed(&report).len(), 60);
        assert_eq!(passed(&agrees(diff!(gguf, session))).len(), 60);
    }
}

#[test]
#[ignore = "needs BLOOMERY_SMOLLM2 and LLAMA_CPP"]
fn a_quantized_cache_that_is_not_rotated_agrees() {
    let (llama, model) = LlamaCpp::with_smollm2();
    let mut command = llama.command("llama-completion");
    command.env("LLAMA_ATTN_ROT_DISABLE", "1");
    let session = llama.session_by(command, &model.f16, "-fa on -ctk q8_0 -ctv q8_0");
    mentions(&agrees(diff!(model.f16, session)), "healthy", "v_cache in Q8_0\"");
}

#[test]
#[ignore = "needs BLOOMERY_SMOLLM2 and LLAMA_CPP"]
fn each_harmful_flag_is_one_finding_with_its_cause() {
    let (llama, model) = LlamaCpp::with_smollm2();
    for (gguf, options, cause) in [
        (&model.f16, "--rope-freq-base 10000", "rope-theta"),
        (&model.q4_0, "--rope-freq-base 10000", "rope-theta"),
        (&model.f16, "--rope-freq-scale 0.5", "rope-scaling"),
        (
            &model.f16,
            "--override-kv llama.attention.layer_norm_rms_epsilon=float:0.001",
            "norm-eps",
        ),
    ] {
        let run = diff!(model.folder, llama.session(gguf, options));
        assert_eq!(diagnosis(run), [FIRST_KEYS, cause], "{options}");
    }
}

#[test]
#[ignore = "needs BLOOMERY_SMOLLM2 and LLAMA_CPP"]
fn a_gguf_with_gate_and_up_swapped_is_one_finding_in_the_next_layers_cache() {
    let (llama, model) = LlamaCpp::with_smollm2();
    let folder = copy_folder(&model.folder, llama.scratch.path("swapped"));
    let weights = folder.join("model.safetensors");
    edit_tensors(&weights, &weights, |tensors| {
        let [gate, up] =
            ["gate", "up"].map(|name| format!("model.layers.17.mlp.{name}_proj.weight"));
        let old_up = tensors.insert(up, tensors[&gate].clone()).unwrap();
        tensors.insert(gate, old_up);
    });
    let session = llama.session(&convert(&folder, llama.scratch.path("swapped.gguf")), "");
    let run = diff!(model.folder, session);
    mentions(&run.json(), "findings", "17");
    assert_eq!(diagnosis(run), ["model.layers.18.self_attn.k_cache", "swapped-projections"]);
}

/// llama-quantize gives a tied embedding Q6_K only if its rows are whole blocks of 256, and
/// SmolLM2's are not.
#[test]
#[ignore = "needs LLAMA_CPP"]
fn a_tied_embedding_in_q6_k_is_reproduced() {
    let llama = LlamaCpp::new();
    let widen = |tensors: &mut Tensors| {
        let rng = &mut fastrand::Rng::with_seed(3);
        tensors.remove("lm_head.weight");
        for (name, tensor) in tensors {
            tensor.shape.iter_mut().filter(|len| **len == 64).for_each(|len| *len = 256);
            let mean = f32::from(name.contains("norm"));
            let values: Vec<_> = (0..tensor.shape.iter().product())
                .map(|_| mean + (rng.f32() - 0.5) / 4.0)
                .collect();
            tensor.set_floats(tensor.dtype, &values);
        }
    };
    let model = Scratch::copy_of("llama").with_weights(widen).with_config(|config| {
        (config["hidden_size"], config["tie_word_embeddings"]) = (json!(256), json!(true));
    });
    let f16 = convert(&model.file(""), model.path("f16.gguf"));
    let session = llama.session(&llama.quantize(&f16, "q4_0", model.path("q4_0.gguf")), "");
    mentions(&agrees(diff!(model, session)), "healthy", "Q4_0 projections and a Q6_K embedding");
}
