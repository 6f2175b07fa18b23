//! Launches the kernels of cuda/rowwise.cu, but for rope, which is with attention.

use bytemuck::{Pod, Zeroable};

use crate::error::require;
use crate::memory::require_extents;
use crate::program::{Launch, RawView, Source};
use crate::repack::RawMatrix;
use crate::{Array, Matrix, Program, Result, View};

/// `Activation` in cuda/activation.cuh.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    Silu,
    GeluTanh,
    GeluErf,
    Sigmoid,
}

/// The columns of `x` that each head takes in [`Program::join_runs`].
#[derive(Clone, Copy)]
pub struct Run<'a> {
    pub x: &'a View,
    pub start: usize,
    pub len: usize,
    /// From one column to the next.
    pub step: usize,
    /// From one head to the next. With 0, all heads share the run.
    pub stride: usize,
}

/// What [`Program::argmax`] found. `logit` is NaN if any logit was.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Best {
    pub logit: f32,
    pub id: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Embed {
    w: RawMatrix,
    out: RawView,
    ids: u64,
    sources: u64,
    column_scales: u64,
    rows: u32,
    scale: f32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct RmsNorm {
    x: RawView,
    out: RawView,
    weight: u64,
    width: u32,
    eps: f32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Elementwise {
    a: RawView,
    b: RawView,
    out: RawView,
    by_column: u64,
    width: u32,
    a_step: u32,
    operation: u32,
    activation: u32,
}

/// `Operation` in cuda/rowwise.cu.
enum Operation {
    Add,
    Multiply,
    /// Multiplies the activation of the first operand.
    Activate(Activation),
}

/// The second operand of an elementwise operation.
enum By<'a> {
    Value(&'a View),
    Column(&'a Array<f32>),
    One,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct RawRun {
    x: RawView,
    length: u32,
    step: u32,
    stride: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct JoinRuns {
    runs: [RawRun; 2],
    out: RawView,
    width: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Argmax {
    logits: u64,
    best: u64,
    limit: u64,
}

/// The most heads in a row, which lie on a grid's second axis.
const MAX_RUNS: usize = 65535;

impl Program {
    /// Row `t` of `out` becomes row `ids[t]` of `w` times `scale`, or NaN if there is no such row.
    pub fn embed(&mut self, ids: &Array<u32>, w: &Matrix, scale: f32, out: &View) -> Result<()> {
        let layout = &w.layout;
        require!(!layout.paired, "a paired matrix is not an embedding");
        require!(out.rows <= ids.len, "{} ids for {} tokens", ids.len, out.rows);
        out.require_shape("an embedding's output", out.dtype, out.rows, layout.cols)?;
        let mut launch = Launch::per_column(Source::Rowwise, "embed", out, layout.device_cols());
        w.lend(&mut launch);
        let params = Embed {
            w: w.raw(),
            out: launch.view(out),
            ids: launch.array(ids),
            sources: launch.array(&w.sources),
            column_scales: launch.array(&w.column_scales),
            rows: layout.rows as u32,
            scale,
        };
        launch.finish(params, self);
        Ok(())
    }

    /// Normalises each run of columns as wide as `weight`: the whole row, or each head.
    pub fn rms_norm(&mut self, x: &View, weight: &Array<f32>, eps: f32, out: &View) -> Result<()> {
        out.require_like("a norm's output", x)?;
        let (width, runs) = (weight.len, x.cols / weight.len);
        let divides = runs * width == x.cols && runs <= MAX_RUNS;
        require!(divides, "a norm weight of {width} for {} columns", x.cols);
        let threads = width.div_ceil(8).next_multiple_of(32).min(1024);
        let launch = Launch::new(Source::Rowwise, x.dtype, "rms_norm");
        let mut launch = launch.grid([x.rows, runs, 1], threads).shared(32 * size_of::<f32>());
        let params = RmsNorm {
            x: launch.view(x),
            out: launch.view(out),
            weight: launch.array(weight),
            width: width as u32,
            eps,
        };
        launch.finish(params, self);
        Ok(())
    }

    pub fn add(&mut self, a: &View, b: &View, out: &View) -> Result<()> {
        self.elementwise(a, Operation::Add, By::Value(b), out)
    }

    pub fn add_bias(&mut self, x: &View, bias: &Array<f32>, out: &View) -> Result<()> {
        self.elementwise(x, Operation::Add, By::Column(bias), out)
    }

    /// Multiplies each column by its scale.
    pub fn scale(&mut self, x: &View, scales: &Array<f32>, out: &View) -> Result<()> {
        self.elementwise(x, Operation::Multiply, By::Column(scales), out)
    }

    pub fn copy(&mut self, x: &View, out: &View) -> Result<()> {
        self.elementwise(x, Operation::Multiply, By::One, out)
    }

    pub fn activate(&mut self, act: Activation, x: &View, out: &View) -> Result<()> {
        self.elementwise(x, Operation::Activate(act), By::One, out)
    }

    /// `out = act(gate) * up`. A gate of one column serves every column of its row.
    pub fn gate(&mut self, act: Activation, gate: &View, up: &View, out: &View) -> Result<()> {
        self.elementwise(gate, Operation::Activate(act), By::Value(up), out)
    }

    fn elementwise(&mut self, a: &View, operation: Operation, by: By, out: &View) -> Result<()> {
        let (operation, activation) = match operation {
            Operation::Add => (0, 0),
            Operation::Multiply => (1, 0),
            Operation::Activate(activation) => (2, activation as u32),
        };
        let (b, by_column) = match by {
            By::Value(b) => (Some(b), None),
            By::Column(values) => {
                require!(values.len == out.cols, "{} values for {} columns", values.len, out.cols);
                (None, Some(values))
            }
            By::One => (None, None),
        };
        let by_row = a.cols == 1 && b.is_some();
        let cols = b.filter(|_| by_row).unwrap_or(a).cols;
        out.require_shape("an elementwise output", a.dtype, a.rows, cols)?;
        b.map_or(Ok(()), |b| b.require_like("an elementwise operand", out))?;
        let mut launch = Launch::per_column(Source::Rowwise, "elementwise", out, cols);
        let params = Elementwise {
            a: launch.view(a),
            b: launch.view(b),
            out: launch.view(out),
            by_column: launch.array(by_column),
            width: cols as u32,
            a_step: (!by_row).into(),
            operation,
            activation,
        };
        launch.finish(params, self);
        Ok(())
    }

    /// Each of the `heads` of `out` becomes its one or two `runs`, side by side.
    pub fn join_runs(&mut self, runs: &[Run], heads: usize, out: &View) -> Result<()> {
        require!((1..=2).contains(&runs.len()), "a head takes 1 or 2 runs, not {}", runs.len());
        let mut launch = Launch::per_column(Source::Rowwise, "join_runs", out, out.cols);
        let (mut raw, mut head_dim) = ([RawRun::zeroed(); 2], 0);
        for (raw, &Run { x, start, len, step, stride }) in raw.iter_mut().zip(runs) {
            require_extents("a run", heads, len)?;
            require!(start.max(step).max(stride) <= x.cols, "a run leaves {} columns", x.cols);
            let x = x.columns(start..start + (heads - 1) * stride + (len - 1) * step + 1)?;
            x.require_shape("a run's source", out.dtype, out.rows, x.cols)?;
            let (length, step, stride) = (len as u32, step as u32, stride as u64);
            *raw = RawRun { x: launch.view(&x), length, step, stride };
            head_dim += len;
        }
        out.require_shape("the joined runs", out.dtype, out.rows, heads * head_dim)?;
        let params = JoinRuns { runs: raw, out: launch.view(out), width: out.cols as u64 };
        launch.finish(params, self);
        Ok(())
    }

    /// Puts the largest of one row of `logits` in `best[0]`. Among equals the lowest id wins.
    pub fn argmax(&mut self, logits: &View, best: &Array<Best>) -> Result<()> {
        require!(logits.rows == 1, "argmax takes one row, not {}", logits.rows);
        let launch = Launch::new(Source::Rowwise, logits.dtype, "argmax");
        let mut launch = launch.grid([1, 1, 1], 1024).shared(32 * size_of::<Best>());
        let params = Argmax {
            logits: launch.view(logits).data,
            best: launch.array(best),
            limit: logits.cols as u64,
        };
        launch.finish(params, self);
        Ok(())
    }
}
