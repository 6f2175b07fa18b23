//! Launches the kernels of cuda/rowwise.cu, but for rope, which is with attention.

use bytemuck::{Pod, Zeroable};

use crate::error::require;
use crate::program::{Launch, RawView, Source};
use crate::repack::RawMatrix;
use crate::{Array, Matrix, Program, Result, View};

/// `Activation` in cuda/activation.cuh.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    Silu,
    GeluTanh,
    GeluErf,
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
    rows: u32,
    columns: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Gather {
    x: RawView,
    out: RawView,
    sources: u64,
    columns: u64,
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
    bias: u64,
    width: u64,
    operation: u32,
    activation: u32,
}

enum Operation<'a> {
    Add(&'a View),
    AddBias(&'a Array<f32>),
    Gate(Activation, &'a View),
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Argmax {
    logits: u64,
    best: u64,
    limit: u64,
}

/// A launch with a thread for each of `columns` in each row of `view`, `parts` times over.
pub(crate) fn per_column(name: &str, view: &View, columns: usize, parts: usize) -> Launch {
    let grid = [view.rows, columns.div_ceil(256), parts];
    Launch::new(Source::Rowwise, view.dtype, name).grid(grid, 256)
}

impl Program {
    /// Row `t` of `out` becomes row `ids[t]` of `w`, or NaN if there is no such row.
    pub fn embed(&mut self, ids: &Array<u32>, w: &Matrix, out: &View) -> Result<()> {
        let layout = &w.layout;
        require!(!layout.paired, "a paired matrix is not an embedding");
        require!(out.rows <= ids.len, "{} ids for {} tokens", ids.len, out.rows);
        out.require_shape("an embedding's output", out.dtype, out.rows, layout.cols)?;
        let mut launch = per_column("embed", out, layout.device_cols(), 1);
        let params = Embed {
            w: w.raw(&mut launch),
            out: launch.view(out),
            ids: launch.array(ids),
            sources: launch.array(&w.sources),
            rows: layout.rows as u32,
            columns: layout.device_cols() as u32,
        };
        launch.finish(params, self);
        Ok(())
    }

    /// `sources` must be the column map of a matrix as wide as `x`.
    pub(crate) fn gather(&mut self, x: &View, sources: &Array<i32>, out: &View) -> Result<()> {
        out.require_shape("a product's scratch", x.dtype, x.rows, sources.len)?;
        let mut launch = per_column("gather", out, out.cols, 1);
        let params = Gather {
            x: launch.view(x),
            out: launch.view(out),
            sources: launch.array(sources),
            columns: out.cols as u64,
        };
        launch.finish(params, self);
        Ok(())
    }

    pub fn rms_norm(&mut self, x: &View, weight: &Array<f32>, eps: f32, out: &View) -> Result<()> {
        out.require_like("a norm's output", x)?;
        require!(weight.len == x.cols, "a norm weight of {} for {} columns", weight.len, x.cols);
        let threads = x.cols.div_ceil(8).next_multiple_of(32).min(1024);
        let launch = Launch::new(Source::Rowwise, x.dtype, "rms_norm");
        let mut launch = launch.grid([x.rows, 1, 1], threads).shared(32 * size_of::<f32>());
        let params = RmsNorm {
            x: launch.view(x),
            out: launch.view(out),
            weight: launch.array(weight),
            width: x.cols as u32,
            eps,
        };
        launch.finish(params, self);
        Ok(())
    }

    pub fn add(&mut self, a: &View, b: &View, out: &View) -> Result<()> {
        self.elementwise(a, Operation::Add(b), out)
    }

    pub fn add_bias(&mut self, x: &View, bias: &Array<f32>, out: &View) -> Result<()> {
        require!(bias.len == x.cols, "a bias of {} for {} columns", bias.len, x.cols);
        self.elementwise(x, Operation::AddBias(bias), out)
    }

    /// `out = act(gate) * up`.
    pub fn gate(&mut self, act: Activation, gate: &View, up: &View, out: &View) -> Result<()> {
        self.elementwise(gate, Operation::Gate(act, up), out)
    }

    fn elementwise(&mut self, a: &View, operation: Operation, out: &View) -> Result<()> {
        let (operation, activation, b, bias) = match operation {
            Operation::Add(b) => (0, 0, Some(b), None),
            Operation::AddBias(bias) => (1, 0, None, Some(bias)),
            Operation::Gate(activation, up) => (2, activation as u32, Some(up), None),
        };
        out.require_like("an elementwise output", a)?;
        b.map_or(Ok(()), |b| b.require_like("an elementwise operand", a))?;
        let mut launch = per_column("elementwise", a, a.cols, 1);
        let params = Elementwise {
            a: launch.view(a),
            b: launch.view(b),
            out: launch.view(out),
            bias: launch.array(bias),
            width: a.cols as u64,
            operation,
            activation,
        };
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
