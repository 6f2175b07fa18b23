//! Computes parts of a model, to work out how a dump is laid out by comparing it with them.

use bloomery_checkpoint::internal::Weight;
use bloomery_checkpoint::{Model, Progress, Unit};
use bloomery_runtime::internal::{
    Activations, Graph, Loader, Matrix, Op, Operands, Pass, Session, Stage, reference,
};
use bloomery_runtime::{Device, Options};

use crate::Result;
use crate::columns::dot;

/// The stages from the embedding to one that comes before the first attention. Each has one input,
/// so no token depends on another.
#[derive(Clone)]
pub struct Chain {
    steps: Vec<(Stage, Operands)>,
}

impl Chain {
    pub fn to(model: &Model, stage: &str) -> Result<Self> {
        let (graph, loader) =
            (Graph::new(&model.settings, false), Loader::new(model, Activations::Float)?);
        let last = graph.stages.iter().find(|found| found.label() == stage);
        let input = |stage: &&Stage| stage.inputs.first().map(|&input| &graph.stages[input]);
        let mut steps = Vec::new();
        for stage in std::iter::successors(last, input) {
            steps.insert(0, (stage.clone(), loader.load(&stage.op)?));
        }
        Ok(Self { steps })
    }

    pub fn run(&self, ids: &[u32]) -> Matrix {
        self.run_with(ids, Matrix::clone)
    }

    /// Runs it with each matmul's input passed through `round`.
    pub fn run_with(&self, ids: &[u32], round: impl Fn(&Matrix) -> Matrix) -> Matrix {
        self.steps.iter().fold(Matrix::zeros(0, 1), |x, (stage, operands)| {
            let x = if matches!(stage.op, Op::Linear { .. }) { round(&x) } else { x };
            reference::eval(stage, operands, &[&x], Pass::together(ids, 0))
        })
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
        self.edited(|op| matches!(op, Op::Embed { .. }), edit)
    }

    pub fn with_projection(&self, edit: impl Fn(&Weight) -> Weight) -> Self {
        self.edited(|op| matches!(op, Op::Linear { .. }), edit)
    }

    fn edited(&self, wanted: fn(&Op) -> bool, edit: impl Fn(&Weight) -> Weight) -> Self {
        let mut edited = self.clone();
        for (_, operands) in edited.steps.iter_mut().filter(|(stage, _)| wanted(&stage.op)) {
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
