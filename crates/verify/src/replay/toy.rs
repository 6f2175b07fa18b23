//! A replayer for tests. It has no graph and no checkpoint: its model is a chain of functions on
//! rows, and it knows nothing of what they do.

use std::rc::Rc;

use bloomery_checkpoint::internal::FloatTypeExt;
use bloomery_checkpoint::{FloatType, Progress};
use bloomery_runtime::internal::Matrix;
use fastrand::Rng;

use super::{
    Category, Comparison, Replayer, Reviewer, Span, SpanInfo, StageId, StageInfo, TraceInfo,
    Verdicts,
};
use crate::tolerance::{NoiseFloor, Quantization};
use crate::{Result, columns};

pub const TOKENS: usize = 16;
pub const WIDTH: usize = 32;
const PRECISION: FloatType = FloatType::Bf16;

/// Each layer's stages, as functions of a column and its value.
type Function = fn(usize, f32) -> f32;
const LAYER: [(&str, Category, Function); 2] = [
    ("proj", Category::Projection, |column, x| x * (1.0 + column as f32 / WIDTH as f32)),
    ("act", Category::Activation, |_, x| x / (1.0 + x.abs()).sqrt()),
];

/// Changes the output of a stage, given the last part of its name, or leaves it alone.
pub type Edit = Rc<dyn Fn(&str, &Matrix) -> Option<Matrix>>;

/// An edit that replaces each value of the stages called `name` by `f(token, column, value)`.
pub fn edit(name: &'static str, f: impl Fn(usize, usize, f32) -> f32 + 'static) -> Edit {
    Rc::new(move |stage, y| (stage == name).then(|| columns::edit(y.clone(), &f)))
}

fn run(id: StageId, x: Matrix) -> Matrix {
    columns::edit(x, |_, column, x| LAYER[id % LAYER.len()].2(column, x))
}

fn input() -> Matrix {
    let mut rng = Rng::with_seed(7);
    Matrix::zeros(TOKENS, WIDTH).map(|_| PRECISION.round(4.0 * rng.f32() - 2.0))
}

pub struct ToyReplayer {
    stages: Vec<StageInfo>,
    recorded: Vec<Option<Matrix>>,
}

impl ToyReplayer {
    /// The trace of a bf16 engine of `layers` layers. It passes each stage's output through
    /// `fault(stage's name, output)`, and records the stages whose names end in `recorded`.
    pub fn new(layers: usize, recorded: &str, fault: impl Fn(&str, Matrix) -> Matrix) -> Self {
        let (mut toy, mut x) = (Self { stages: Vec::new(), recorded: Vec::new() }, input());
        for id in 0..layers * LAYER.len() {
            let (name, category, _) = LAYER[id % LAYER.len()];
            let name = format!("h.{}.{name}", id / LAYER.len());
            x = fault(&name, run(id, x)).map(|y| PRECISION.round(y));
            toy.recorded.push(name.ends_with(recorded).then(|| x.clone()));
            let inputs = id.checked_sub(1).into_iter().collect();
            toy.stages.push(StageInfo { name, category, inputs, stored_as: None });
        }
        toy
    }
}

impl Replayer for ToyReplayer {
    type Span = ToySpan;

    fn stages(&self) -> &[StageInfo] {
        &self.stages
    }

    fn trace(&self) -> TraceInfo<'_> {
        TraceInfo {
            name: "toy",
            precision: PRECISION,
            unknown: &[],
            after_head: bloomery_checkpoint::internal::Logits::UNCHANGED,
        }
    }

    fn is_recorded(&self, stage: StageId) -> bool {
        self.recorded[stage].is_some()
    }

    fn is_quantized(&self, _: StageId) -> bool {
        false
    }

    fn replay(
        &self,
        verdicts: &mut Verdicts<impl Reviewer<ToySpan>>,
        _: &str,
        _: &dyn Progress,
    ) -> Result<()> {
        let (mut first, mut input) = (0, input());
        for (id, recorded) in self.recorded.iter().enumerate() {
            let Some(recorded) = recorded else { continue };
            let span = ToySpan { stages: (first..=id).collect(), input, edits: Vec::new() };
            verdicts.enter(&span.stages(), &mut Comparison::new(span, recorded.clone()));
            (first, input) = (id + 1, recorded.clone());
        }
        Ok(())
    }

    fn replay_end_to_end(
        &self,
        last: StageId,
        verdicts: &mut Verdicts<impl Reviewer<ToySpan>>,
        task: &str,
        progress: &dyn Progress,
    ) -> Result<()> {
        let mut recorded = vec![None; last];
        recorded.push(self.recorded[last].clone());
        Self { stages: self.stages.clone(), recorded }.replay(verdicts, task, progress)
    }
}

#[derive(Clone)]
pub struct ToySpan {
    stages: Vec<StageId>,
    input: Matrix,
    edits: Vec<Edit>,
}

pub struct Output(Matrix);

impl AsRef<Matrix> for Output {
    fn as_ref(&self) -> &Matrix {
        &self.0
    }
}

impl ToySpan {
    /// The span's output, with each stage's input passed through `perturb`.
    fn output(&self, mut perturb: impl FnMut(f32) -> f32) -> Matrix {
        self.stages.iter().fold(self.input.clone(), |x, &id| {
            let name = LAYER[id % LAYER.len()].0;
            let y = run(id, x.map(&mut perturb));
            self.edits.iter().fold(y, |y, edit| edit(name, &y).unwrap_or(y))
        })
    }
}

/// That of a uniform error within one unit roundoff.
fn deviation() -> f32 {
    PRECISION.unit_roundoff() / 3f32.sqrt()
}

impl Span for ToySpan {
    type Edit = Edit;
    type Replayed = Output;

    fn stages(&self) -> Vec<StageId> {
        self.stages.clone()
    }

    fn info(&self) -> SpanInfo {
        SpanInfo {
            trace_is_reference: false,
            precision: PRECISION,
            roundoff: PRECISION.unit_roundoff(),
            head_dim: None,
            prefill: Some(TOKENS),
            feeds_later_spans: false,
            floor_is_in_doubt: false,
            has_lone_logits: false,
        }
    }

    fn replay(&self, _: &Matrix) -> Output {
        Output(self.output(|x| x))
    }

    fn noise_floor(&self, replayed: &Output) -> NoiseFloor {
        let variance = replayed.0.map(|y| (deviation() * y).powi(2));
        NoiseFloor {
            variance,
            quantization: Quantization::None,
            near_tied: Default::default(),
            tuned_floor: None,
        }
    }

    fn perturbed(&self, _: &Output) -> impl Iterator<Item = Matrix> {
        let mut rng = Rng::with_seed(0);
        let mut perturb = move |x| x * (1.0 + if rng.bool() { deviation() } else { -deviation() });
        std::iter::repeat_with(move || self.output(&mut perturb))
    }

    fn edited(&self, edits: &[&Edit]) -> Self {
        let mut span = self.clone();
        span.edits.extend(edits.iter().copied().cloned());
        span
    }

    fn nudges(&self) -> Vec<Edit> {
        vec![edit("proj", |_, _, y| 1.01 * y)]
    }

    fn output_with(&self, replayed: &Output, edits: &[&Edit]) -> Option<Matrix> {
        Some(self.edited(edits).output(|x| x)).filter(|output| *output != replayed.0)
    }
}
