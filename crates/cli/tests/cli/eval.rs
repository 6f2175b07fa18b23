//! `eval`, against the figures that transformers gives.

use approx::assert_relative_eq;
use serde_json::Value;

use crate::support::{Run, Scratch, bloomery, fixture, read_json};

/// Logits agree within 1e-4, and KL is the square of a difference of them.
const SAME_FIGURE: f64 = 1e-3;

fn eval(engine: impl AsRef<std::ffi::OsStr>, options: &[&str]) -> Run {
    let mut command =
        crate::support::command(&["eval".as_ref(), fixture("llama").as_ref(), engine.as_ref()]);
    crate::support::run(
        command.arg("--text").arg(fixture("eval/text.txt")).arg("--window=50").args(options),
    )
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

fn expected() -> Value {
    read_json(&fixture("eval/expected.json"))
}

#[test]
fn every_figure_is_that_of_transformers() {
    for (key, options) in [
        ("whole", &["--json"][..]),
        ("sampled", &["--json", "--samples=3"]),
        ("whole", &["--json", "--device=reference"]),
    ] {
        let found = eval(fixture("ct-w4a16-asym"), options).exits(0).json();
        for (name, value) in expected()[key].as_object().unwrap() {
            assert_relative_eq!(number(&found[name]), number(value), max_relative = SAME_FIGURE);
        }
    }
    let same = eval(fixture("llama"), &["--json"]).exits(0).json();
    assert_eq!((number(&same["kl"]), number(&same["top1"])), (0.0, 1.0));
}

#[test]
fn max_kl_is_a_gate_that_nan_never_passes() {
    let kl = number(&expected()["whole"]["kl"]);
    for (factor, status, word) in [(1.01, 0, "PASS"), (0.99, 1, "FAIL")] {
        let run = eval(fixture("ct-w4a16-asym"), &[&format!("--max-kl={}", factor * kl)]);
        assert!(run.exits(status).stdout.contains(word));
    }
    let broken = Scratch::copy_of("llama").with_weights(|tensors| {
        tensors
            .get_mut("lm_head.weight")
            .unwrap()
            .edit(|at, x| if at == 700 { f32::NAN } else { x });
    });
    assert!(eval(&broken, &["--max-kl=1000"]).exits(1).stdout.contains("are NaN"));
    eval(fixture("llama"), &["--max-kl=nan"]).refuses(&["expected a number"]);
}

#[test]
fn quantized_activations_count_unless_switched_off() {
    let kl = |options| number(&eval(fixture("ct-fp8-static"), options).exits(0).json()["kl"]);
    assert!(kl(&["--json"]) > 1.2 * kl(&["--json", "--set=quantize.activations=off"]));
}

#[test]
fn each_modules_cost_is_that_of_transformers() {
    let found =
        eval(fixture("ct-w4a16-asym"), &["--sensitivity", "--samples=3", "--json"]).exits(0).json();
    let (modules, costs) =
        (found["sensitivity"]["modules"].as_array().unwrap(), &expected()["costs"]);
    assert_eq!(modules.len(), costs.as_object().unwrap().len());
    assert!(modules.is_sorted_by_key(|module| -number(&module["kl"])));
    for module in modules {
        assert_relative_eq!(
            number(&module["kl"]),
            number(&costs[module["name"].as_str().unwrap()]),
            max_relative = SAME_FIGURE
        );
    }
}

#[test]
fn the_ignore_list_lowers_kl_at_the_size_that_it_states_even_after_awq() {
    /// The header changes with the list of tensors.
    const HEADER: f64 = 0.03;
    let source = Scratch::copy_of("llama").with_weights(|tensors| {
        tensors
            .get_mut("model.layers.0.input_layernorm.weight")
            .unwrap()
            .edit(|at, x| if at % 16 == 3 { 4.0 * x } else { x / 4.0 });
    });
    let (text, out) = (fixture("eval/text.txt"), Scratch::new());
    let convert = |ignore: &[Value]| {
        let mut command =
            crate::support::command(&["convert".as_ref(), source.as_ref(), out.as_ref()]);
        command
            .args([
                "--quantize=W4A16",
                "--group-size=32",
                "--method=awq",
                "--force",
                "--calibration",
            ])
            .arg(&text);
        crate::support::run(
            command.args(ignore.iter().map(|name| format!("--ignore={}", name.as_str().unwrap()))),
        )
        .exits(0);
        bloomery!(
            "eval",
            source,
            out,
            "--text",
            text,
            "--sensitivity",
            "--max-size=180kB",
            "--json"
        )
        .exits(0)
        .json()
    };
    let before = convert(&[]);
    let modules = before["sensitivity"]["modules"].as_array().unwrap();
    // A folded scale that was not undone would cost far more than all the rounding together.
    assert!(modules.iter().all(|module| number(&module["kl"]) < number(&before["kl"])));
    let suggestion = &before["sensitivity"]["suggestion"];
    let after = convert(suggestion["ignore"].as_array().unwrap());
    assert!(
        number(&after["kl"]) < 0.8 * number(&before["kl"]) && number(&suggestion["bytes"]) <= 180e3
    );
    let size = out.file("model.safetensors").metadata().unwrap().len() as f64;
    assert_relative_eq!(size, number(&suggestion["bytes"]), max_relative = HEADER);
}

#[test]
fn what_cannot_be_compared_is_refused() {
    eval(fixture("mistral"), &[]).refuses(&["one vocabulary"]);
    eval(fixture("llama"), &["--sensitivity"]).refuses(&["is not a quantization"]);
    bloomery!("eval", fixture("mistral"), fixture("mistral"), "--text", fixture("eval/text.txt"))
        .refuses(&["tokenizer"]);
    bloomery!("eval", fixture("llama"), fixture("llama"), "--text=absent.txt")
        .refuses(&["absent.txt"]);
}
