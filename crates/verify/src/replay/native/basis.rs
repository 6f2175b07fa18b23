//! Harmless changes of basis. AWQ and SmoothQuant scale a stage's columns and undo that in the next
//! projection. GGUF interleaves the halves of each q and k head, which leaves attention unchanged.

use bloomery_checkpoint::internal::{Effect, Graph, Op, Stage, StageId, StageKind};
use bloomery_runtime::internal::Matrix;
use fastrand::Rng;

use super::span::{NativeSpan, Value};
use crate::columns;
use crate::replay::{BasisChange, Judged};
use crate::tolerance::thresholds::PERTURBED_REPLAYS;

/// The basis that a stage was recorded in, where that is not the model's.
#[derive(Clone, Debug)]
pub enum Basis {
    /// Each recorded column times its factor is the model's. Factors that were fitted through
    /// quantization noise come with their standard deviations.
    Scaled {
        factors: Vec<f32>,
        deviations: Option<Vec<f32>>,
    },
    Interleaved {
        head_dim: usize,
    },
}

impl BasisChange {
    pub fn effect(self, stage: &Stage, slot: usize) -> Effect {
        match self {
            Self::Scaled => stage.op.under_column_scales(slot),
            // Latent attention's rotated parts join the heads of q and of k, whose products undo it.
            Self::Interleaved
                if slot == 1 && matches!(stage.kind(), StageKind::Queries | StageKind::Keys) =>
            {
                Effect::Undoes
            }
            Self::Interleaved => stage.op.under_interleaving(slot),
        }
    }

    /// The stages that would have to undo this change to `id`'s output, if all of them can.
    pub fn undone_by(self, graph: &Graph, id: StageId) -> Option<Vec<StageId>> {
        let mut found = Vec::new();
        for (next, stage) in graph.stages.iter().enumerate().skip(id + 1) {
            let Some(slot) = stage.inputs.iter().position(|&input| input == id) else { continue };
            match self.effect(stage, slot) {
                Effect::Carries => found.extend(self.undone_by(graph, next)?),
                Effect::Undoes => found.push(next),
                Effect::Breaks => return None,
            }
        }
        (!found.is_empty()).then_some(found)
    }
}

impl Basis {
    /// The basis in which `recorded` comes nearest to its replay, if stage `id` may have one.
    pub fn fit(
        graph: &Graph,
        id: StageId,
        recorded: &Matrix,
        judged: &Judged<NativeSpan>,
    ) -> Option<Self> {
        let stage = &graph.stages[id];
        if let Some(head_dim) = stage.head_dim.filter(|_| stage.per_tile.is_none())
            && BasisChange::Interleaved.undone_by(graph, id).is_some()
        {
            return Some(Self::Interleaved { head_dim });
        }
        BasisChange::Scaled.undone_by(graph, id)?;
        let replayed = judged.expected();
        let [cross, squares, variance] = [
            columns::weighted_sums(replayed, &recorded.zip(replayed, |a, b| a * b)),
            columns::weighted_sums(replayed, &recorded.map(|x| x * x)),
            columns::weighted_sums(replayed, &judged.variance),
        ];
        let over_squares = |sums: Vec<f64>, absent: f64| {
            let ratio = move |(sum, &squares): (f64, &f64)| {
                if squares > 0.0 { sum / squares } else { absent }
            };
            sums.into_iter().zip(&squares).map(ratio)
        };
        Some(Self::Scaled {
            factors: over_squares(cross, 1.0).map(|x| x as f32).collect(),
            // Tokens are much alike, so their errors are taken not to average out.
            deviations: judged
                .quantized
                .then(|| over_squares(variance, 0.0).map(|x| x.sqrt() as f32).collect()),
        })
    }

    pub fn kind(&self) -> BasisChange {
        match self {
            Self::Scaled { .. } => BasisChange::Scaled,
            Self::Interleaved { .. } => BasisChange::Interleaved,
        }
    }

    /// The basis of the output of `stage`, which carries this one.
    pub fn through(&self, stage: &Stage) -> Self {
        match self {
            Self::Scaled { factors, deviations } => Self::Scaled {
                factors: spread(factors, stage),
                deviations: deviations.as_ref().map(|deviations| spread(deviations, stage)),
            },
            Self::Interleaved { .. } => self.clone(),
        }
    }

    /// `recorded` in the model's basis.
    pub fn undo(&self, recorded: &Matrix) -> Matrix {
        match self {
            Self::Scaled { factors, .. } => columns::scale(recorded, factors),
            Self::Interleaved { head_dim } => {
                columns::gather(recorded, &columns::deinterleave(recorded.width(), *head_dim))
            }
        }
    }

    /// The same, with perturbed values for the uncertainty of the factors.
    pub fn undo_with_noise(&self, recorded: &Matrix) -> Value {
        let mut value = Value::from(self.undo(recorded));
        if let Self::Scaled { factors, deviations: Some(deviations) } = self {
            let rng = &mut Rng::with_seed(0);
            for _ in 0..PERTURBED_REPLAYS {
                let nudge = |(factor, deviation): (&f32, &f32)| {
                    if rng.bool() { factor + deviation } else { factor - deviation }
                };
                let nudged: Vec<_> = factors.iter().zip(deviations).map(nudge).collect();
                value.perturbed.push(columns::scale(recorded, &nudged));
            }
            value.quantized = true;
        }
        value
    }
}

/// A value for each column of `stage`'s output, from those of the input that it carries.
pub fn spread(values: &[f32], stage: &Stage) -> Vec<f32> {
    let Op::Attention(shape) = &stage.op else { return values.to_vec() };
    let heads = values.chunks(shape.value_dim);
    heads.flat_map(|head| head.repeat(shape.heads / shape.kv_heads)).collect()
}
