//! Module classes from PyTorch, and the proof that it runs.

use std::fs;

use serde_json::json;

use super::{FP8, convert_with, novel, quantization, quantized};
use crate::support::{Run, Scratch, trace_of};

fn convert(source: &Scratch, flags: &[&str]) -> Run {
    let python = std::env::var_os("BLOOMERY_TEST_PYTHON");
    convert_with(source, &python.expect("this test needs BLOOMERY_TEST_PYTHON"), flags)
}

/// Llama under a name of its own, with a Linear and an embedding whose names mislead.
const CODE: &str = r#"
import pathlib, torch
from transformers import LlamaConfig, LlamaForCausalLM

pathlib.Path(MARKER).touch()

class NovelConfig(LlamaConfig):
    model_type = "novel"

class NovelForCausalLM(LlamaForCausalLM):
    config_class = NovelConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.layers[0].table = torch.nn.Linear(64, 40, bias=False)
        self.model.layers[0].slot_proj = torch.nn.Embedding(40, 64)
"#;

fn with_own_code() -> Scratch {
    let source = novel("llama").with_config(|config| {
        config["auto_map"] = json!({
            "AutoConfig": "modeling_novel.NovelConfig",
            "AutoModelForCausalLM": "modeling_novel.NovelForCausalLM",
        });
    });
    let code = CODE.replace("MARKER", &format!("{:?}", source.path("ran")));
    fs::write(source.file("modeling_novel.py"), code).unwrap();
    source.with_weights(|all| {
        for name in ["table", "slot_proj"] {
            all.insert(format!("model.layers.0.{name}.weight"), super::floats(&[40, 64]));
        }
    })
}

#[test]
#[ignore = "needs PyTorch"]
fn classes_settle_what_names_do_not_and_own_code_runs_only_if_trusted() {
    let source = with_own_code();
    convert(&source, &FP8).refuses(&["model.layers.0.table", "--trust-remote-code"]);
    assert_eq!(source.entries(), ["model"]);

    let record =
        convert(&source, &[FP8[0], FP8[1], "--trust-remote-code", "--json"]).exits(0).json();
    assert!(source.path("ran").exists());
    assert_eq!(record["proof"]["probe"]["verdict"], "agree");
    let found = quantized(&source);
    assert!(found.contains(&"model.layers.0.table".into()) && found.len() == 15, "{found:?}");
    assert_eq!(quantization(&source)["ignore"], json!(["lm_head"]));
}

#[test]
#[ignore = "needs PyTorch"]
fn the_proof_compares_with_a_reference_trace() {
    // HyperCLOVA X can be Llama, with the scale of attention in its config.
    let scaled = |scale: f64| {
        super::renamed("llama", "hyperclovax").with_config(|config| {
            config["architectures"] = json!(["HyperCLOVAXForCausalLM"]);
            config["use_post_norm"] = json!(false);
            config["attention_multiplier"] = json!(scale);
        })
    };
    let trace = trace_of("llama");
    let flags = ["--reference", trace.to_str().unwrap()];
    assert!(convert(&scaled(0.25), &flags).exits(0).stdout.contains("with the reference trace"));

    let source = scaled(0.5);
    assert!(convert(&source, &flags).exits(1).stdout.contains("diverges from the reference trace"));
    super::convert(&source, &flags).refuses(&["does not start"]);
    assert_eq!(source.entries(), ["model"]);
}
