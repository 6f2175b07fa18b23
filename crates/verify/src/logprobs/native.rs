//! Scores with bloomery's graph and its cpu kernels.
//!
//! One stage at a time takes the tokens of many sequences, so that each weight is read once and
//! only one is held.

use std::sync::Arc;

use bloomery_checkpoint::internal::{
    Activation, Category, Code, Dense, Dependence, Graph, Op, Rope, RopeScaling, Stage, Weight,
};
use bloomery_checkpoint::{FloatType, Model};
use bloomery_runtime::internal::{Activations, Kernel, Loader, Matrix, Pass, logit_pieces};
use fastrand::Rng;
use rayon::prelude::*;

use super::assess::{K_BLOCK, Q8_0, Q8_K};
use super::edit::{Edit, Kind, Settings};
use super::scorer::{Query, Receiver, Scorer};
use crate::Result;
use crate::replay::native::arithmetic::Inputs;
use crate::replay::native::assumed;
use crate::replay::native::narrow::Rounder;
use crate::replay::torch::Numerics;
use crate::report::wording::label_model;
use crate::tolerance::precision::roundoff;
use crate::tolerance::thresholds::{MEAN_ROUNDING_SHARE, ROUNDINGS_PER_OP};

/// Sequences run together until they have this many tokens.
const BATCH_TOKENS: usize = 4096;

pub struct NativeScorer<'a> {
    model: &'a Model,
    settings: Settings,
    /// GELU and its approximation are too alike to count as two.
    other_activation: Activation,
}

impl<'a> NativeScorer<'a> {
    pub fn new(model: &'a Model) -> Self {
        let own = &model.settings;
        let activation = own.mlp().activation;
        let other_activation =
            if activation == Activation::Silu { Activation::GeluTanh } else { Activation::Silu };
        let settings = Settings {
            vocabulary: own.vocab_size,
            context: Some(own.max_position_embeddings),
            positions: own.position_limit(),
            theta: own.rope().map(|rope| rope.theta),
            has_rope_scaling: own.rope().is_some_and(|rope| rope.scaling != RopeScaling::None),
            eps: Some(own.final_norm.eps),
            attention_scale: Some(own.attention().query_pre_attn_scalar.powf(-0.5)),
            window: own.sliding_window(),
            activation: activation.name().into(),
            other_activations: vec![other_activation.name().into()],
            keys: Vec::new(),
            has_choices: own.layers.iter().any(|layer| layer.moe().is_some()),
            is_quantized: model.is_quantized(),
        };
        Self { model, settings, other_activation }
    }

    fn edit(&self, op: &mut Op, Edit { kind, value }: Edit) {
        let own = &self.model.settings;
        match (op, kind) {
            // Layers with a window may have a rope of their own, which these settings leave alone.
            (Op::Rope { rope, .. }, _) if Some(&*rope) == own.local_rope() => {}
            (Op::Rope { rope, .. }, Kind::Theta) => rope.theta = value,
            (Op::Rope { rope, head_dim }, Kind::Linear) => slow_down(rope, *head_dim, value),
            (Op::Rope { rope, .. }, Kind::NoScaling) => {
                (rope.scaling, rope.amplitude) = (RopeScaling::None, 1.0);
            }
            (Op::Rope { rope, .. }, Kind::Yarn) => {
                let (factor, trained) = (value, own.max_position_embeddings);
                // The defaults, and the amplitude, of YaRN's paper.
                rope.scaling = RopeScaling::Yarn {
                    factor,
                    beta_fast: 32.0,
                    beta_slow: 1.0,
                    truncate: true,
                    trained,
                };
                rope.amplitude = 1.0 + 0.1 * factor.ln();
            }
            (
                Op::Rope { rope: Rope { scaling: RopeScaling::Yarn { trained, .. }, .. }, .. },
                Kind::YarnLength,
            ) => {
                *trained = value as usize;
            }
            (
                Op::RmsNorm { eps, .. } | Op::LayerNorm { eps, .. } | Op::UnitNorm { eps, .. },
                Kind::Eps,
            ) => *eps = value as f32,
            (Op::Attention(shape), Kind::AttentionScale) => shape.scale *= value as f32,
            (Op::Attention(shape), Kind::Window) => {
                shape.window = (value > 0.0).then_some(value as usize);
            }
            (Op::Gated(activation) | Op::Activate(activation), Kind::Activation) => {
                *activation = self.other_activation;
            }
            (Op::Experts(experts), Kind::Activation) => experts.activation = self.other_activation,
            _ => {}
        }
    }
}

impl Scorer for NativeScorer<'_> {
    fn settings(&self) -> &Settings {
        &self.settings
    }

    fn describe(&self) -> String {
        label_model(self.model)
    }

    fn ignores_prefill(&self, tokens: usize) -> bool {
        !self.model.settings.rope().is_some_and(|rope| rope.is_stretched(tokens))
    }

    fn score(
        &self,
        mut queries: &[Query],
        edits: &[Edit],
        noise: Option<&Numerics>,
        receive: &mut Receiver,
    ) -> Result<()> {
        let mut graph = Graph::new(&self.model.settings, false);
        for stage in &mut graph.stages {
            edits.iter().for_each(|&edit| self.edit(&mut stage.op, edit));
        }
        let is_stated = noise.is_some_and(|own| own.arithmetic.activations == Some(Inputs::Stated));
        let activations = if is_stated { Activations::AsStated } else { Activations::Float };
        let pairing = edits.iter().find(|edit| edit.kind == Kind::Pairing).map(|edit| edit.value);
        let walk = Walk { loader: Loader::new(self.model, activations)?, graph, noise, pairing };
        while !queries.is_empty() {
            let mut tokens = 0;
            let fits = |query: &&Query| {
                tokens += query.ids.len();
                tokens <= BATCH_TOKENS
            };
            let count = queries.iter().take_while(fits).count().max(1);
            walk.run(&queries[..count], receive)?;
            queries = &queries[count..];
        }
        Ok(())
    }
}

/// Divides the frequencies of `rope`, however it is scaled already.
fn slow_down(rope: &mut Rope, head_dim: usize, factor: f64) {
    let plain = Rope { scaling: RopeScaling::None, ..rope.clone() }.frequencies(head_dim, 1);
    let pairs = plain.into_iter().zip(rope.frequencies(head_dim, 1));
    let short: Arc<[f64]> = pairs.map(|(plain, own)| factor * f64::from(plain / own)).collect();
    rope.scaling = RopeScaling::Factors { long: short.clone(), short, trained: usize::MAX };
}

struct Walk<'a> {
    loader: Loader<'a>,
    graph: Graph,
    noise: Option<&'a Numerics>,
    pairing: Option<f64>,
}

impl Walk<'_> {
    fn run(&self, queries: &[Query], receive: &mut Receiver) -> Result<()> {
        let ids: Vec<_> = queries.iter().flat_map(|query| &query.ids).copied().collect();
        let (head, layers) = self.graph.stages.split_last().expect("a graph has a head");
        let (last_uses, mut live) = (self.graph.last_uses(), Vec::<Matrix>::new());
        for (id, stage) in layers.iter().enumerate() {
            let mut inputs: Vec<_> = stage.inputs.iter().map(|&input| &live[input]).collect();
            let (kernel, changed) = (
                self.kernel(id, stage)?,
                inputs.first().and_then(|x| self.changed_input(stage, x)),
            );
            changed.iter().for_each(|x| inputs[0] = x);
            let output = match stage.op.dependence() {
                Dependence::None => kernel.run(&inputs, Pass::together(&ids, 0)),
                _ => by_sequence(&kernel, &inputs, queries),
            };
            live.push(self.rounded(id, stage, output));
            for &input in stage.inputs.iter().filter(|&&input| last_uses[input] == id) {
                live[input] = Matrix::zeros(0, 1);
            }
        }
        let (hidden, mut start, mut wanted) = (&live[head.inputs[0]], 0, Vec::new());
        for query in queries {
            wanted.extend(query.rows.iter().flat_map(|row| hidden.row(start + row)));
            start += query.ids.len();
        }
        let (wanted, kernel) =
            (Matrix::new(hidden.width(), wanted), self.kernel(layers.len(), head)?);
        let wanted = self.changed_input(head, &wanted).unwrap_or(wanted);
        for piece in logit_pieces(wanted.tokens(), head.width) {
            let logits = kernel.run(&[&wanted.piece(piece.clone())], Pass::together(&[], 0));
            let logits = self.rounded(layers.len() + piece.start, head, logits);
            receive(&crate::columns::finish_logits(logits, self.loader.model.settings.logits));
        }
        Ok(())
    }

    fn kernel(&self, id: usize, stage: &Stage) -> Result<Kernel> {
        let mut operands = self.loader.load(&stage.op)?;
        // Quantizers spare the embedding, the head and the routers, or give them more bits.
        let is_quantized =
            stage.op.is_product() && stage.place.layer.is_some() && !is_router(stage);
        if let Some(code) =
            self.noise.and_then(|own| own.arithmetic.weights).filter(|_| is_quantized)
        {
            for (index, weight) in operands.weights.iter_mut().enumerate() {
                *weight = with_quantization_noise(weight, code, (id << 16 | index) as u64);
            }
        }
        Ok(Kernel::new(stage, operands))
    }

    /// The stage's first input as the engine has it, if that differs.
    fn changed_input(&self, stage: &Stage, x: &Matrix) -> Option<Matrix> {
        if let (Op::Rope { rope, head_dim }, Some(way)) = (&stage.op, self.pairing) {
            return Some(paired_otherwise(x, *head_dim, rope.rotary_dim(*head_dim), way == 0.0));
        }
        let arithmetic = self.noise?.arithmetic;
        let rounder = match (stage.op.category(), arithmetic.activations) {
            (Category::Cache, _) => arithmetic.cache?.rounder,
            // A row that is no multiple of a k-quant's block has one of the older types.
            (_, Some(Inputs::Rounded(Q8_K)))
                if stage.op.is_product() && !x.width().is_multiple_of(K_BLOCK) =>
            {
                Q8_0
            }
            (_, Some(Inputs::Rounded(rounder))) if stage.op.is_product() => rounder,
            _ => Rounder::unscaled(arithmetic.operands.filter(|_| stage.op.is_product())?),
        };
        Some(rounder.round(x))
    }

    /// Moves each value up or down by one standard deviation of its roundings.
    fn rounded(&self, seed: usize, stage: &Stage, output: Matrix) -> Matrix {
        let Some(noise) = self.noise.filter(|_| !stage.op.only_copies()) else { return output };
        let deviation =
            roundoff(noise.precision) * (ROUNDINGS_PER_OP * MEAN_ROUNDING_SHARE / 3.0).sqrt();
        let mut rng = Rng::with_seed(seed as u64);
        output.map(|x| x * (1.0 + deviation * sign(&mut rng)))
    }
}

fn is_router(stage: &Stage) -> bool {
    stage.kind().is_gate()
}

fn sign(rng: &mut Rng) -> f32 {
    f32::from_bits(1f32.to_bits() | rng.u32(..) << 31)
}

/// Runs a stage that depends on the tokens' places on each sequence by itself.
fn by_sequence(kernel: &Kernel, inputs: &[&Matrix], queries: &[Query]) -> Matrix {
    let (mut start, mut all) = (0, None::<Matrix>);
    for Query { ids, prefill, .. } in queries {
        let own: Vec<_> = inputs.iter().map(|x| x.piece(start..start + ids.len())).collect();
        let pass = Pass { prefill: *prefill, ..Pass::together(ids, 0) };
        let output = kernel.run(&own.iter().collect::<Vec<_>>(), pass);
        match &mut all {
            Some(all) => all.append(&output),
            None => all = Some(output),
        }
        start += ids.len();
    }
    all.expect("a batch has a sequence")
}

/// Reorders each head so that rope turns its adjacent dimensions together, or else the other way.
/// q and k are reordered alike, so their products do not see it.
fn paired_otherwise(x: &Matrix, head_dim: usize, rotary_dim: usize, is_adjacent: bool) -> Matrix {
    let (mut y, half) = (x.clone(), rotary_dim / 2);
    for (to, from) in y.values_mut().chunks_mut(head_dim).zip(x.values().chunks(head_dim)) {
        for by_halves in 0..rotary_dim {
            let side_by_side = 2 * (by_halves % half) + by_halves / half;
            match is_adjacent {
                true => to[by_halves] = from[side_by_side],
                false => to[side_by_side] = from[by_halves],
            }
        }
    }
    y
}

/// Moves each weight by one standard deviation of its error on the assumed grid.
fn with_quantization_noise(weight: &Weight, code: Code, seed: u64) -> Weight {
    let (grid, shape) = (assumed::grid(weight, code), weight.shape());
    let (grid, mut values) = (grid.quantized().expect("a grid has codes"), weight.to_f32());
    values.par_chunks_mut(shape[1]).enumerate().for_each(|(row, values)| {
        let (mut rng, mut steps) = (Rng::with_seed(seed << 24 | row as u64), vec![0.0; shape[1]]);
        grid.row_steps(row, &mut steps);
        let pairs = values.iter_mut().zip(steps);
        pairs.for_each(|(value, step)| *value += sign(&mut rng) * step / 12f32.sqrt());
    });
    Weight::Dense(Dense::from_f32(FloatType::F32, shape, &values))
}
