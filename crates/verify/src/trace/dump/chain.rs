//! Computes parts of a model, to work out how a dump is laid out by comparing it with them.

use std::collections::{BTreeMap, BTreeSet};

use bloomery_checkpoint::internal::{Dependence, Graph, Stage, StageId, StageKind, Weight};
use bloomery_checkpoint::{Model, Progress, Unit};
use bloomery_runtime::internal::{Activations, Loader, Matrix, Operands, Pass, Session, reference};
use bloomery_runtime::{Device, Options};

use crate::Result;
use crate::columns::dot;

/// A stage before the first attention, with all that lead to it. No token depends on another.
#[derive(Clone)]
pub struct Chain {
    steps: Vec<(StageId, Stage, Operands)>,
}

impl Chain {
    pub fn to(model: &Model, stage: &str) -> Result<Self> {
        let (graph, loader) =
            (Graph::new(&model.settings, false), Loader::new(model, Activations::Float)?);
        let (mut needed, mut steps) = (BTreeSet::from_iter(graph.named(stage)), Vec::new());
        while let Some(id) = needed.pop_last() {
            let stage = &graph.stages[id];
            needed.extend(&stage.inputs);
            steps.insert(0, (id, stage.clone(), loader.load(&stage.op)?));
        }
        Ok(Self { steps })
    }

    /// Whether a token gives the same row at every position.
    pub fn ignores_position(&self) -> bool {
        self.steps.iter().all(|(_, stage, _)| stage.op.dependence() == Dependence::None)
    }

    pub fn run(&self, ids: &[u32]) -> Matrix {
        self.run_with(ids, Matrix::clone)
    }

    /// Runs it with each matmul's input passed through `round`.
    pub fn run_with(&self, ids: &[u32], round: impl Fn(&Matrix) -> Matrix) -> Matrix {
        let mut outputs = BTreeMap::new();
        for (id, stage, operands) in &self.steps {
            let mut inputs: Vec<&Matrix> =
                stage.inputs.iter().map(|input| &outputs[input]).collect();
            let rounded = stage.op.is_product().then(|| round(inputs[0]));
            rounded.iter().for_each(|rounded| inputs[0] = rounded);
            let output = reference::eval(stage, operands, &inputs, Pass::together(ids, 0));
            outputs.insert(*id, output);
        }
        outputs.pop_last().map_or(Matrix::zeros(0, 1), |(_, output)| output)
    }

    /// The same chain with an embedding of only these rows, which then have the ids 0, 1, 2, …
    pub fn narrowed(&self, ids: &[u32]) -> Self {
        self.with_embedding(|table| {
            let mut rows = Matrix::zeros(ids.len(), table.shape()[1]);
            rows.rows_mut().zip(ids).for_each(|(row, &id)| table.decode_row(id as usize, row));
            as_weight(&rows)
        })
    }

    pub fn with_embedding(&self, edit: impl Fn(&Weight) -> Weight) -> Self {
        self.edited(|stage| stage.kind() == StageKind::Embedding, edit)
    }

    pub fn with_projection(&self, edit: impl Fn(&Weight) -> Weight) -> Self {
        self.edited(|stage| stage.op.is_product(), edit)
    }

    fn edited(&self, wanted: fn(&Stage) -> bool, edit: impl Fn(&Weight) -> Weight) -> Self {
        let mut edited = self.clone();
        for (_, _, operands) in edited.steps.iter_mut().filter(|(_, stage, _)| wanted(stage)) {
            operands.weights[0] = edit(&operands.weights[0]);
        }
        edited
    }
}

pub fn as_weight(x: &Matrix) -> Weight {
    Weight::from_f32([x.tokens(), x.width()], x.values())
}

/// Every stage of one pass, in order.
pub fn record(model: &Model, pass: Pass, progress: &dyn Progress) -> Result<Vec<(String, Matrix)>> {
    progress.start("matching the dump to the model", 0, Unit::Steps);
    Ok(Session::record(model, &Options::new(Device::Reference), pass)?.stages)
}

/// The distance between two rows once both have length 1, so that their scale does not matter. It
/// is about their relative error where that is small, √2 for unrelated rows, and 2 if either is
/// zero or not finite.
pub fn separation(a: &[f32], b: &[f32]) -> f64 {
    of_cosine(dot(a, b) / (dot(a, a) * dot(b, b)).sqrt())
}

/// The mean [`separation`] of the rows that both have.
pub fn mean_separation(a: &Matrix, b: &Matrix) -> f64 {
    let total: f64 = a.rows().zip(b.rows()).map(|(a, b)| separation(a, b)).sum();
    total / a.tokens().min(b.tokens()) as f64
}

pub fn of_cosine(cosine: f64) -> f64 {
    if cosine.is_finite() { (2.0 - 2.0 * cosine).max(0.0).sqrt() } else { 2.0 }
}
