//! `--device cuda`, through the shipped binary, on a GPU or under `tools/emulated-gpu`.

mod emulated;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::LazyLock;

use bloomery_checkpoint::FloatType;
use safetensors::SafeTensors;
use serde_json::{Value, json};

/// The relative error allowed in each token's logits, against transformers in f32. That for f32
/// is the cpu backend's, that for f16 is the project's bar, and bf16 has three bits fewer.
const LOGIT_LIMITS: [(&str, f64); 3] = [("f32", 1e-4), ("f16", 2e-2), ("bf16", 8.0 * 2e-2)];

const FUSED: &[&str] = &["--set=fuse.qkv=on", "--set=fuse.gate_up=on", "--set=fuse.epilogues=2"];
const UNFUSED: &[&str] =
    &["--set=fuse.qkv=off", "--set=fuse.gate_up=off", "--set=fuse.epilogues=0"];

/// `tools/gpu-check` runs these tests away from the checkout, in the folder that it staged.
fn staged(name: &str, in_checkout: &str) -> PathBuf {
    let staging = std::env::var_os("BLOOMERY_STAGING");
    staging.map_or(in_checkout.into(), |staging| Path::new(&staging).join(name))
}

fn fixtures() -> PathBuf {
    staged("fixtures", concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures"))
}

fn bloomery(verb: &str) -> Command {
    let mut command = Command::new(staged("bloomery", env!("CARGO_BIN_EXE_bloomery")));
    command.args([verb, "--json", "--threads=2"]);
    command
}

fn on_cuda(verb: &str, paths: &[&Path]) -> Command {
    let mut command = bloomery(verb);
    command.arg("--device=cuda").args(paths);
    command
}

fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into()
}

/// The JSON result of a command that must exit with `status`.
#[track_caller]
fn result(command: &mut Command, status: i32) -> Value {
    let output = command.output().unwrap();
    let printed: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
    let (findings, stderr) = (&printed["findings"], stderr(&output));
    assert_eq!(output.status.code(), Some(status), "{command:?}\n{findings:#}\n{stderr}");
    printed
}

fn ids_argument(ids: impl IntoIterator<Item = impl ToString>) -> String {
    format!("--ids={}", ids.into_iter().map(|id| id.to_string()).collect::<Vec<_>>().join(","))
}

/// Says that a test did not run. It goes round the harness, which hides a passing test's output.
fn skip(reason: &str) {
    let line = format!("SKIPPED {}: {reason}\n", std::thread::current().name().unwrap_or("a test"));
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}

/// Whether to go on. With `BLOOMERY_REQUIRE_GPU` set, a test runs and fails where it would skip.
fn has_gpu() -> bool {
    static MISSING: LazyLock<bool> = LazyLock::new(|| {
        let output = on_cuda("run", &[&fixtures().join("llama")]).args(["--ids=1", "-n1"]).output();
        let said = stderr(&output.unwrap());
        ["no CUDA driver", "no device", "too old"].iter().any(|reason| said.contains(reason))
    });
    let present = std::env::var_os("BLOOMERY_REQUIRE_GPU").is_some() || !*MISSING;
    if !present {
        skip("there is no usable GPU");
    }
    present
}

/// The first pass of a trace.
struct Prefill {
    ids: Vec<i64>,
    logits: Vec<Vec<f32>>,
}

impl Prefill {
    fn read(trace: &Path) -> Self {
        let bytes = std::fs::read(trace).unwrap();
        let tensors = SafeTensors::deserialize(&bytes).unwrap();
        let (_, header) = SafeTensors::read_metadata(&bytes).unwrap();
        let stated = header.metadata().as_ref().and_then(|metadata| metadata.get("prefill"));
        let tokens = stated.map_or(usize::MAX, |tokens| tokens.parse().unwrap());

        let ids = tensors.tensor("input_ids").unwrap().data().as_chunks().0.iter().take(tokens);
        let head = tensors.tensor("lm_head").unwrap();
        let mut logits = vec![0.0; head.shape().iter().product()];
        FloatType::of(head.dtype()).unwrap().decode(head.data(), &mut logits);
        let rows = logits.chunks(*head.shape().last().unwrap()).take(tokens);
        Self {
            ids: ids.map(|&id| i64::from_le_bytes(id)).collect(),
            logits: rows.map(<[f32]>::to_vec).collect(),
        }
    }
}

fn relative_error(found: &[f32], expected: &[f32]) -> f64 {
    let error = found.iter().zip(expected).map(|(&x, &y)| f64::from(x - y).powi(2));
    (error.sum::<f64>() / expected.iter().map(|&y| f64::from(y).powi(2)).sum::<f64>()).sqrt()
}

/// `diff` must agree. Its run of `model` ends in decode steps, and its logits must be within `limit`.
#[track_caller]
fn assert_agrees(reference: &Path, model: &Path, options: &[&str], limit: f64) {
    let report = result(on_cuda("diff", &[reference, model]).args(options), 0);
    assert_eq!(report["execution"]["device"], "cuda");
    let head = report["stages"].as_array().unwrap().iter().find(|stage| stage["name"] == "lm_head");
    let drift = head.unwrap()["drift"].as_f64().unwrap();
    assert!(drift <= limit, "{model:?} {options:?}: the logits are off by {drift}");
}

/// Checks `model` against the trace from transformers that lies beside it.
fn check_model(model: &Path, (dtype, limit): (&str, f64), fusions: &[&str]) {
    let reference = model.with_extension("expect").join("trace.safetensors");
    let options = [&["--dtype", dtype], fusions].concat();
    let expected = Prefill::read(&reference);

    let scratch = tempfile::tempdir().unwrap();
    let trace = scratch.path().join("trace.safetensors");
    let mut run = on_cuda("run", &[model]);
    result(
        run.args(&options).args([&ids_argument(&expected.ids), "-n0", "--trace"]).arg(&trace),
        0,
    );
    let found = Prefill::read(&trace);
    assert_eq!(found.logits.len(), expected.logits.len());
    for (token, (found, expected)) in found.logits.iter().zip(&expected.logits).enumerate() {
        let error = relative_error(found, expected);
        assert!(error <= limit, "{model:?} {options:?}: token {token}'s logits are off by {error}");
    }
    assert_agrees(&reference, model, &options, limit);
}

/// The checkpoints in `folder` that have an expectation.
fn models_in(folder: &Path) -> Vec<PathBuf> {
    let entries = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let has_expectation = |path: &PathBuf| path.with_extension("expect").is_dir();
    let mut models: Vec<_> =
        entries.filter(|path| path.join("config.json").exists()).filter(has_expectation).collect();
    models.sort();
    assert!(!models.is_empty(), "{folder:?} holds no checkpoints");
    models
}

fn check_fixtures(dtype: usize, fusions: &[&str]) {
    if has_gpu() {
        for model in models_in(&fixtures()) {
            check_model(&model, LOGIT_LIMITS[dtype], fusions);
        }
    }
}

#[test]
fn fixtures_match_in_f32_fused() {
    check_fixtures(0, FUSED);
}

#[test]
fn fixtures_match_in_f32_unfused() {
    check_fixtures(0, UNFUSED);
}

#[test]
fn fixtures_match_in_f16_fused() {
    check_fixtures(1, FUSED);
}

#[test]
fn fixtures_match_in_f16_unfused() {
    check_fixtures(1, UNFUSED);
}

#[test]
fn fixtures_match_in_bf16_fused() {
    check_fixtures(2, FUSED);
}

#[test]
fn fixtures_match_in_bf16_unfused() {
    check_fixtures(2, UNFUSED);
}

#[test]
fn each_fusion_can_be_switched_alone() {
    if !has_gpu() {
        return;
    }
    for name in ["llama-bias-linear", "awq-llama"] {
        for setting in ["qkv=off", "gate_up=off", "epilogues=0", "epilogues=1"] {
            let setting = format!("--set=fuse.{setting}");
            check_model(&fixtures().join(name), LOGIT_LIMITS[1], &[&setting]);
        }
    }
}

#[test]
fn every_supported_corpus_checkpoint_matches() {
    let Some(corpus) = std::env::var_os("BLOOMERY_CORPUS") else {
        return skip("BLOOMERY_CORPUS is not set");
    };
    if !has_gpu() {
        return;
    }
    let runs_on_cpu = |model: &PathBuf| {
        bloomery("run").arg(model).args(["--ids=1", "-n1"]).output().unwrap().status.success()
    };
    let (supported, others): (Vec<_>, _) =
        models_in(Path::new(&corpus)).into_iter().partition(runs_on_cpu);
    assert!(!supported.is_empty(), "no checkpoint of the corpus is supported");
    for model in &supported {
        for limit in LOGIT_LIMITS {
            check_model(model, limit, FUSED);
            check_model(model, limit, UNFUSED);
        }
    }
    if !others.is_empty() {
        let (checked, left) = (supported.len(), others.len());
        skip(&format!(
            "{left} checkpoints that the cpu backend refuses too; {checked} were checked"
        ));
    }
}

#[test]
fn greedy_generation_gives_the_tokens_of_transformers() {
    if !has_gpu() {
        return;
    }
    let text = std::fs::read(fixtures().join("llama.expect/text.json")).unwrap();
    let text: Value = serde_json::from_slice(&text).unwrap();
    let ids = ids_argument(text["ids"].as_array().unwrap());
    let mut run = on_cuda("run", &[&fixtures().join("llama")]);
    assert_eq!(result(run.args([&ids, "-n12", "--dtype=f32"]), 0)["ids"], text["greedy"]);
}

/// Checks a prompt of `tokens` in f16 against the reference backend.
fn check_long_prompt(model: &Path, tokens: usize) {
    let ids = ids_argument((0..tokens).map(|index| index * index % 101));
    assert_agrees(model, model, &[&ids, "--dtype=f16"], LOGIT_LIMITS[1].1);
}

#[test]
fn a_prompt_longer_than_a_chunk_agrees() {
    if has_gpu() {
        // diff decodes the last four, so the second chunk has one token and then 20.
        check_long_prompt(&fixtures().join("llama-dynamic"), 517);
        check_long_prompt(&fixtures().join("llama-dynamic"), 536);
    }
}

/// A copy of the `llama` fixture, with its config and its weights' bytes edited.
fn edited_llama(edit: impl FnOnce(&mut Value, &mut [u8])) -> tempfile::TempDir {
    let read = |name| std::fs::read(fixtures().join("llama").join(name)).unwrap();
    let mut config = serde_json::from_slice(&read("config.json")).unwrap();
    let mut weights = read("model.safetensors");
    edit(&mut config, &mut weights);
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    std::fs::write(folder.path().join("model.safetensors"), weights).unwrap();
    folder
}

#[test]
fn a_sliding_window_and_gelu_agree() {
    if !has_gpu() {
        return;
    }
    for activation in ["gelu", "gelu_pytorch_tanh"] {
        let model = edited_llama(|config, _| {
            config["model_type"] = json!("mistral");
            config["architectures"] = json!(["MistralForCausalLM"]);
            config["sliding_window"] = json!(70);
            config["hidden_act"] = json!(activation);
        });
        check_long_prompt(model.path(), 100);
    }
}

#[test]
fn nan_logits_stop_a_run() {
    if !has_gpu() {
        return;
    }
    let model = edited_llama(|_, weights| {
        let (header_bytes, header) = SafeTensors::read_metadata(weights).unwrap();
        let end = 8 + header_bytes + header.info("lm_head.weight").unwrap().data_offsets.1;
        weights[end - 2..end].fill(0xff);
    });
    let refusal = result(on_cuda("run", &[model.path()]).args(["--ids=1,2", "-n2"]), 2);
    assert!(refusal["error"].as_str().unwrap().contains("NaN"), "{refusal}");
}

#[test]
fn with_no_driver_cuda_is_refused() {
    let mut run = on_cuda("run", &[&fixtures().join("llama")]);
    run.args(["--ids=1", "-n1"]).env_remove("LD_LIBRARY_PATH");
    let ldconfig = Command::new("/sbin/ldconfig").arg("-p").output();
    if !ldconfig.is_ok_and(|listed| !String::from_utf8_lossy(&listed.stdout).contains("libcuda.so"))
    {
        return skip("this machine may have a driver");
    }
    let refusal = result(&mut run, 2);
    assert!(refusal["error"].as_str().unwrap().contains("no CUDA driver"), "{refusal}");
}
