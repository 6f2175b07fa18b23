//! A router may break a near tie either way, for that token alone.

use super::*;

#[test]
fn a_near_tied_router_may_go_either_way_and_a_clear_one_may_not() {
    let (trace, model) = (fixture("qwen3-moe.expect/trace-bf16.safetensors"), fixture("qwen3-moe"));
    assert_eq!(findings(&model, &trace), NONE);
    // Experts 1 and 2 get one router row, so that they tie. An engine with them exchanged takes the other.
    let tie = |tensors: &mut Tensors| {
        let router = tensors["model.layers.0.mlp.gate.weight"].floats();
        edit(tensors, "model.layers.0.mlp.gate.weight", |at, x| {
            if at / 24 == 2 { router[at - 24] } else { x }
        });
    };
    let exchange = |tensors: &mut Tensors| {
        for part in ["gate", "up", "down"] {
            let [a, b] = [1, 2]
                .map(|expert| format!("model.layers.0.mlp.experts.{expert}.{part}_proj.weight"));
            let old = tensors.insert(a, tensors[&b].clone()).unwrap();
            tensors.insert(b, old);
        }
    };
    let (ids, scratch) = (ids_argument(1..60), Scratch::new());
    let trace_with = |model: &Scratch| {
        bloomery!("run", model, ids, "-n0", "--trace", scratch.path("t")).exits(0);
        scratch.path("t")
    };
    let tied = Scratch::copy_of("qwen3-moe").with_weights(tie);
    let run = bloomery!(
        "diff",
        tied,
        trace_with(&Scratch::copy_of("qwen3-moe").with_weights(tie).with_weights(exchange)),
        "--json"
    );
    assert!(run.json()["logits"]["kl"].as_f64().unwrap() > 1e-6, "no token took the other expert");
    assert_eq!(run.findings(), NONE);
    assert_eq!(
        findings(&model, trace_with(&Scratch::copy_of("qwen3-moe").with_weights(exchange))),
        ["model.layers.0.mlp"]
    );
}

#[test]
fn one_token_s_near_tie_loosens_no_other_s_limit() {
    let scratch = Scratch::new();
    let trace = scratch.path("trace");
    bloomery!("run", fixture("mixtral"), ids_argument(1..100), "-n0", "--trace", trace).exits(0);
    edit_tensors(&trace, &trace, |tensors| tensors.retain(|name, _| is_layer_output(name)));
    assert_eq!(findings(&trace, fixture("mixtral")), NONE);
    let quiet = Scratch::copy_of("mixtral").with_weights(|t| {
        edit(t, "model.layers.1.block_sparse_moe.experts.0.w2.weight", |_, x| 0.8 * x)
    });
    assert_eq!(findings(&trace, quiet), ["model.layers.1"]);
}
