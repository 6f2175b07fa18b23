use std::path::Path;

use bloomery_checkpoint::internal::container::Store;
use bloomery_checkpoint::internal::{FloatTypeExt, Op};
use bloomery_checkpoint::{FloatType, Model};
use bloomery_runtime::internal::{Activations, Loader, Matrix, Pass, reference};

use super::*;
use crate::{Options, Preset};

/// The relative L2 error that every backend is allowed against transformers.
const LOGITS: f32 = 1e-4;

/// The logits of the float model that `layer` holds, on the reference backend.
fn logits(layer: &Layer, pass: Pass) -> Matrix {
    let (loader, mut values) =
        (Loader::new(layer.model(), Activations::Float).unwrap(), Vec::new());
    for stage in Graph::new(&layer.model().settings, false).stages {
        let mut operands = loader.load(&stage.op).unwrap();
        for (weight, module) in operands.weights.iter_mut().zip(stage.op.modules()) {
            let (folded, bias) = layer.floats(module).unwrap();
            // A norm is rounded here as it is in the output.
            *weight = match stage.op {
                Op::RmsNorm { .. } => {
                    let dtype = layer.step(module).target.encoding.float_type();
                    layer::edited(&folded, |_, _, x| {
                        dtype.round(x) + layer.step(module).source.role.gain_offset()
                    })
                }
                _ => folded,
            };
            // No fold changes an expert's bias.
            if !matches!(stage.op, Op::Experts(_)) {
                operands.bias = bias.iter().flat_map(Weight::to_f32).collect();
            }
        }
        let inputs: Vec<_> = stage.inputs.iter().map(|&id| &values[id]).collect();
        values.push(reference::eval(&stage, &operands, &inputs, pass));
    }
    values.pop().unwrap()
}

#[test]
fn folded_scales_leave_the_logits_of_transformers_in_every_family() {
    // Each with its folds: four in a dense layer, and one more for each further expert.
    let families = [
        ("llama", 8),
        ("llama-bias-linear", 8),
        ("internlm2", 8),
        ("mistral", 8),
        ("mixtral", 12),
        ("qwen2-yarn-window", 8),
        ("qwen3-bias", 8),
        ("qwen3-moe", 34),
        ("gemma3", 8),
        ("phi3-longrope", 8),
        ("internvl-chat", 8),
        ("granite", 8),
        ("gemma2", 8),
        // It has no norm before its projections.
        ("olmo3", 4),
        // Nothing is folded through a delta net, a gate on attention, a latent's heads or a norm on v.
        ("qwen3-next", 10),
        ("qwen3_5-moe-wrapper", 14),
        ("deepseek-v3", 19),
        ("glm4-moe-lite", 12),
        ("gemma4-wrapper", 12),
        ("gemma4-experts", 16),
        // Nor through a clamp.
        ("gpt-oss", 6),
    ];
    let (fixtures, rng) = (
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures"),
        &mut fastrand::Rng::with_seed(1),
    );
    for (name, count) in families {
        let source = Model::open(&fixtures.join(name)).unwrap();
        let options = Options {
            quantize: Some(Preset::W8A8),
            dtype: Some(FloatType::Bf16),
            targets: vec![r"re:model\.layers\.\d+\.(\w+_attn|mlp\.\w+_proj|.*experts?\.)".into()],
            ..Options::default()
        };
        let plan = Plan::new(&source, &options).unwrap();
        let (mut layer, folds) = (Layer::new(&source, &plan), folds(&source, &plan.steps));
        assert_eq!(folds.len(), count, "{name}");

        let (trace, metadata) =
            Store::open_safetensors(&fixtures.join(format!("{name}.expect/trace.safetensors")))
                .unwrap();
        let ids: Vec<_> = trace
            .load("input_ids")
            .unwrap()
            .to_i64()
            .unwrap()
            .iter()
            .map(|&id| id as u32)
            .collect();
        let expected = match source.settings.vision {
            // Its trace is of a picture, so the decoder before folding stands in.
            Some(_) => unfolded(&source, &ids),
            None => trace.load("lm_head").unwrap().to_f32().unwrap(),
        };
        for fold in &folds {
            let outputs = layer.step(&fold.producer).source.role.outputs();
            fold.apply(&mut layer, (0..outputs).map(|_| (4.0 * rng.f32() - 2.0).exp2()).collect())
                .unwrap();
        }
        let prefill = metadata.get("prefill").map_or(ids.len(), |count| count.parse().unwrap());
        let found = logits(&layer, Pass { prefill, ..Pass::together(&ids, 0) });
        for (found, expected) in found.rows().zip(expected.chunks(found.width())) {
            let error: f32 = found.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
            let norm: f32 = expected.iter().map(|x| x * x).sum();
            assert!((error / norm).sqrt() <= LOGITS, "{name}: {}", (error / norm).sqrt());
        }
    }
}

fn unfolded(source: &Model, ids: &[u32]) -> Vec<f32> {
    let mut session =
        bloomery_runtime::internal::Session::for_logits(source, &Default::default(), ids.len())
            .unwrap();
    session.logits(ids).unwrap().values().to_vec()
}
